"""Line search for the smallest multiple of a direction that fools a model."""

from collections.abc import Callable

import torch
from torch import Tensor

from foveate.data.per_image import unsqueeze_chw
from foveate.evaluation.judge import Judge


def find_smallest_scale(
    is_adversarial: Callable[[Tensor, Tensor], Tensor],
    start: Tensor,
    stop: Tensor,
    growth: float = 1.5,
    tolerance: float = 0.01,
    floor: float = 0,
) -> Tensor:
    """Return the (N,) smallest adversarial scales, or infinity where none up to `stop` is.

    `is_adversarial(indices, scales)` tests some of the images. Success is not monotone in the
    scale, so the search first scans up from `start` by factors of `growth`. It then bisects to the
    relative `tolerance`, staying above `floor * start`.
    """
    low, high = floor * start, torch.full_like(start, torch.inf)
    while True:
        is_scanning = high.isinf()
        is_bisecting = (high - low > tolerance * high) & (high > 1e-3 * start)
        indices = torch.where(is_scanning, low < stop, is_bisecting).nonzero()[:, 0]
        if not len(indices):
            return high
        scan_scales = torch.maximum(low * growth, start).minimum(stop)
        scales = torch.where(is_scanning, scan_scales, (low + high) / 2)[indices]
        fooled = is_adversarial(indices, scales)
        high[indices[fooled]], low[indices[~fooled]] = scales[fooled], scales[~fooled]


def run_line_search(
    judge: Judge,
    rows: Tensor,
    direction: Tensor,
    start: float | Tensor,
    stop: float | None = None,
    **options: float,
) -> None:
    """Offer `judge` multiples of the NCHW `direction`, with `find_smallest_scale`'s `options`.

    By default `stop` is the scale at which the changed pixel values move by 1 on average.
    """

    def offer_scales(indices: Tensor, scales: Tensor) -> Tensor:
        active_rows = rows[indices]
        source = judge.source.pixels[active_rows]
        pixels = torch.addcmul(source, direction[indices], unsqueeze_chw(scales))
        return judge.offer(active_rows, judge.threat[active_rows].project(pixels, source))

    mean_change = direction.abs().sum((1, 2, 3)) / direction.count_nonzero((1, 2, 3))
    stops = (1 / mean_change).nan_to_num(0) if stop is None else torch.full_like(mean_change, stop)
    find_smallest_scale(offer_scales, start * torch.ones_like(stops), stops, **options)

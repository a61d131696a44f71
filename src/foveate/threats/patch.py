"""The adversarial patch threat."""

import torch
import torch.nn.functional as F
from torch import Tensor

from foveate.core.errors import require
from foveate.data.per_image import unsqueeze_chw
from foveate.threats.base import Ball, parse_eps
from foveate.threats.linf import Linf


class AnyPatch(Ball):
    """One square of any content and position, `eps` pixels a side. Also named `norm="patch"`."""

    default_budgets = (32,)

    def __post_init__(self) -> None:
        self.eps = None if self.eps is None else parse_eps(self.eps)
        require(
            self.eps is None or (self.eps >= 1 and self.eps % 1 == 0),
            f"A patch's side must be a positive integer number of pixels, got {self.eps}.",
        )

    def size(self, delta: Tensor) -> Tensor:
        """Return the (N,) sides of the smallest squares that contain every changed pixel."""
        is_changed = (delta != 0).any(1)
        width, height = _measure_span(is_changed.any(1)), _measure_span(is_changed.any(2))
        return torch.maximum(width, height).to(delta.dtype)

    @property
    def radius(self) -> float:
        return 1

    def step(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def unit(self, delta: Tensor) -> Tensor:
        return Linf().unit(delta)

    def project(self, pixels: Tensor, source: Tensor) -> Tensor:
        pixels = pixels.clamp_(0, 1)
        if self.eps is None:
            return pixels
        return pixels.where(create_max_window_mask(pixels - source, int(self.eps)), source)

    def __str__(self) -> str:
        return "patch"


def compute_window_sums(values: Tensor, side: int) -> Tensor:
    """Return (N, 1, y, x): the sum of NCHW `|values|` in the square window at each top left."""
    height, width = (min(side, length) for length in values.shape[2:])
    sums = F.pad(values.abs().sum(1, keepdim=True).cumsum(2), (0, 0, 1, 0))
    sums = F.pad((sums[:, :, height:] - sums[:, :, :-height]).cumsum(3), (1, 0))
    return sums[..., width:] - sums[..., :-width]


def create_max_window_mask(values: Tensor, side: int) -> Tensor:
    """Return the (N, 1, H, W) mask of the square window with the largest sum of `|values|`."""
    sums = compute_window_sums(values, side)
    best = unsqueeze_chw(sums.flatten(1).argmax(1))
    y, x = (torch.arange(length, device=values.device) for length in values.shape[2:])
    dy, dx = y[:, None] - best // sums.shape[3], x - best % sums.shape[3]
    return (dy >= 0) & (dy < side) & (dx >= 0) & (dx < side)


def _measure_span(mask: Tensor) -> Tensor:
    """Return the (N,) lengths from the first true value in each row of `mask` to the last."""
    return ((mask.cumsum(1) > 0) & (mask.flip(1).cumsum(1).flip(1) > 0)).sum(1)

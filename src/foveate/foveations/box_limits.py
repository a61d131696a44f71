"""The properties of boxes that determine tensor shapes, and so must be known on the host."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class BoxLimits:
    count: int  # of the boxes that are not NaN
    max_size: Sequence[float]  # no box is taller or wider, in pixels
    has_empty_row: bool = False  # whether some image has no box


@torch.compiler.disable
def get_box_limits(boxes: Tensor) -> BoxLimits:
    """Return the limits of (N, K, 4) or (K, 4) `boxes`, with one read for each version of them.

    The result is stored on the tensor, because every step of an attack passes the same one.
    """
    if not boxes.numel():
        return BoxLimits(0, (0, 0), has_empty_row=len(boxes) > 0)
    version = None if boxes.is_inference() else boxes._version
    stored_version, limits = vars(boxes).get("_limits", (None, None))
    if version is None or stored_version != version:
        is_present = ~boxes[..., 0].isnan()
        sizes = (boxes[..., 2:] - boxes[..., :2]).reshape(-1, 2).nan_to_num().abs().amax(0)
        counts = torch.stack([is_present.sum(), (~is_present.any(-1)).sum()])
        count, empty_count, width, height = torch.cat([counts, sizes.ceil().long()]).tolist()
        limits = count, (height, width), empty_count > 0  # plain values, which torch.load accepts
        vars(boxes)["_limits"] = version, limits
    return BoxLimits(*limits)

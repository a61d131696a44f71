"""Log-polar pooling fields (Freeman and Simoncelli 2011) on a feature map of any size."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_CANVAS_SIZE = 512  # longer side, in pixels: windows are evaluated here and then downsampled
_INNERMOST_RADIUS = 6  # in canvas pixels
_MIN_WINDOW_SUM = 100  # smaller windows are merged into the fovea
_MASK_THRESHOLD = 0.5 / 255


@dataclass(frozen=True)
class PoolingFields:
    """Field 0 is the fovea. The others are ordered by sector, then from the centre outwards."""

    masks: Tensor  # (fields, H, W) bool; fields overlap
    field_indices: Tensor  # (H, W): the last field that contains each cell
    alpha: Tensor  # (fields,): the weight of texture against content


def compute_log_polar_fields(
    size: tuple[int, int], scale: float = 0.4, fixation: tuple[float, float] = (0.5, 0.5)
) -> PoolingFields:
    """Return the fields of a map of (height, width) `size`. `fixation` is (x, y) in [0, 1]."""
    height, width = (2 * max(1, round(_CANVAS_SIZE / 2 * side / max(size))) for side in size)
    window_ids, weights = _evaluate_windows(height, width, scale, fixation)
    window_count = int(window_ids.max()) + 1
    row_sums = torch.zeros(4, height, window_count).scatter_add_(2, window_ids, weights).sum(0).T
    column_sums = torch.zeros(4, window_count, width).scatter_add_(1, window_ids, weights).sum(0)

    fovea, field_masks, areas = torch.ones(height, width), [], [0]
    for window_id in (row_sums.sum(1) >= _MIN_WINDOW_SUM).nonzero()[:, 0].tolist():
        top, bottom = _find_support(row_sums[window_id])
        left, right = _find_support(column_sums[window_id])
        box = ..., slice(top, bottom), slice(left, right)
        window = (weights[box] * (window_ids[box] == window_id)).sum(0)
        fovea[box] -= window
        # Area is always measured at 256 px, so that alpha does not depend on `size`.
        halved = _resize_window(window, ((bottom - top) // 2, (right - left) // 2))
        areas.append(int((halved > 0.5).sum()))
        # Resizing the width first skips the rows that are zero.
        strip = _resize_window(F.pad(window, (left, width - right)), (bottom - top, size[1]))
        resized = _resize_window(F.pad(strip, (0, 0, top, height - bottom)), size)
        field_masks.append(resized > _MASK_THRESHOLD)
    masks = torch.stack([_resize_window(fovea, size) > _MASK_THRESHOLD, *field_masks])
    field_indices = (masks * torch.arange(len(masks))[:, None, None]).amax(0)
    alpha = torch.tanh(0.6405 * (torch.tensor(areas) / 3.14).sqrt() * 26 / 512)
    return PoolingFields(masks, field_indices, alpha)


def _evaluate_windows(
    height: int, width: int, scale: float, fixation: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Return the (4, H, W) ids and weights of the windows that can be non-zero at each pixel.

    A window is the product of a sector and a ring, and a pixel is in at most two of each.
    """
    y = torch.arange(height)[:, None] + 0.5 - fixation[1] * height
    x = torch.arange(width) + 0.5 - fixation[0] * width
    neighbors = torch.arange(2)[:, None, None]

    log_radius = (torch.hypot(x, y).clamp_min(1e-3) / _INNERMOST_RADIUS).log()
    radial = log_radius / (2 * math.asinh(scale / 2))
    rings = radial.floor().clamp_min(0) + neighbors
    sector_count = round(4 * math.pi / scale)
    angular = (torch.atan2(y, x) + math.pi) * sector_count / (2 * math.pi) + 0.25
    sectors = (angular.floor() + neighbors) % sector_count
    offsets = (angular - sectors + sector_count / 2) % sector_count - sector_count / 2

    window_ids = sectors[:, None] * (rings.max() + 1) + rings
    weights = _apply_raised_cosine(offsets)[:, None] * _apply_raised_cosine(radial - rings)
    return window_ids.flatten(0, 1).long(), weights.flatten(0, 1)


def _find_support(sums: Tensor) -> tuple[int, int]:
    """Return even bounds around the non-zero `sums`, with a margin for the 2x downsampling."""
    indices = sums.nonzero() // 2 * 2
    return max(0, int(indices[0]) - 2), min(len(sums), int(indices[-1]) + 4)


def _apply_raised_cosine(distance: Tensor) -> Tensor:
    return (1 + torch.cos(2 * math.pi * (distance.abs() - 0.25).clamp(0, 0.5))) / 2


def _resize_window(window: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(window[None, None], size, mode="bilinear", antialias=True)[0, 0]

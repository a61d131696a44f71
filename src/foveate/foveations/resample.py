"""Differentiable resampling: crop, shift, flip and resize as a single linear operation.

A box is (left, top, right, bottom) in pixel edges, so (0, 0, W, H) is the whole image. A box whose
left exceeds its right is mirrored. Outside the image, its edge pixels repeat.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from foveate.core.tracing import is_traced
from foveate.data.batch import Batch
from foveate.foveations.box_limits import get_box_limits

Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
MaxSize = Sequence[float] | None  # a bound on the height and width of boxes, in pixels


def resample_boxes(
    images: Batch,
    boxes: Tensor,
    size: tuple[int, int],
    interpolation: Interpolation = "bilinear",
    sources: Tensor | None = None,
    max_size: MaxSize = None,
) -> Tensor:
    """Return (V, C, *size): box `v` of image `sources[v]`, antialiased with Pillow's filters.

    Each output row or column is a weighted sum of a few input ones, which `embedding_bag` computes.
    On a CPU that is several times faster than multiplying by the mostly zero matrix. `max_size`
    sets their number; without it, the boxes are read from the device.
    """
    count, channels, height, width = images.pixels.shape
    view_indices = torch.arange(boxes.shape[0], device=images.device)
    sources = view_indices if sources is None else sources
    left, top, right, bottom = boxes.to(images.pixels.dtype).unbind(1)
    heights, widths = images.sizes[sources].unbind(1)
    if max_size is None:  # a traced graph cannot read the boxes, so it assumes a large bound
        max_size = [2 * max(height, width)] * 2 if is_traced() else get_box_limits(boxes).max_size
    rows, y_weights = _compute_taps(top, bottom, heights, size[0], interpolation, max_size[0])
    columns, x_weights = _compute_taps(left, right, widths, size[1], interpolation, max_size[1])
    if is_traced():  # other runtimes have no fast `embedding_bag`
        resampled = _make_tap_matrix(rows, y_weights, height) @ images.pixels[sources]
        return resampled @ _make_tap_matrix(columns, x_weights, width).mT

    planes = sources[:, None] * channels + torch.arange(channels, device=images.device)
    rows = planes[:, :, None, None] * height + rows[:, None]
    table = images.pixels.reshape(count * channels * height, width)
    table = _apply_taps(table, rows, y_weights[:, None].expand_as(rows))

    table = table.view(len(boxes), channels * size[0], width).mT.flatten(0, 1)
    table = _apply_taps(table, view_indices[:, None, None] * width + columns, x_weights)
    return table.view(len(boxes), size[1], channels, size[0]).permute(0, 2, 3, 1).contiguous()


def resize_images(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize NCHW `pixels` to (height, width) `size` with the antialiased bilinear filter."""
    images = Batch.wrap(pixels)
    return resample_boxes(images, images.frames(), size, max_size=pixels.shape[2:])


def compute_inside_mask(boxes: Tensor, image_sizes: Tensor, size: tuple[int, int]) -> Tensor:
    """Return a (V, 1, *size) mask of the view pixels whose centres lie inside their image."""
    left, top, right, bottom = boxes.unbind(1)
    y, x = _compute_centers(top, bottom, size[0]), _compute_centers(left, right, size[1])
    rows, columns = (y > 0) & (y < image_sizes[:, :1]), (x > 0) & (x < image_sizes[:, 1:])
    return (rows[:, :, None] & columns[:, None])[:, None]


def _compute_centers(start: Tensor, stop: Tensor, output_length: int) -> Tensor:
    step = ((stop - start) / output_length)[:, None]
    return start[:, None] + (torch.arange(output_length, device=start.device) + 0.5) * step


def _apply_taps(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    indices, weights = indices.flatten(0, -2), weights.flatten(0, -2)
    return F.embedding_bag(indices, table.contiguous(), per_sample_weights=weights, mode="sum")


def _make_tap_matrix(indices: Tensor, weights: Tensor, input_length: int) -> Tensor:
    matrix = weights.new_zeros(*indices.shape[:2], input_length)
    return matrix.scatter_add(2, indices, weights)[:, None]


def _compute_taps(
    start: Tensor,
    stop: Tensor,
    input_lengths: Tensor,
    output_length: int,
    interpolation: Interpolation,
    max_extent: float,
) -> tuple[Tensor, Tensor]:
    """Return the input indices and weights along one axis, each (V, output_length, taps)."""
    centers = _compute_centers(start, stop, output_length) - 0.5
    radius, kernel = _FILTERS[interpolation]
    # Antialiasing stretches the filter when downsampling. Nearest-neighbour has none.
    max_stretch = 1 if interpolation == "nearest" else None
    stretch = ((stop - start) / output_length)[:, None].abs().clamp(1, max_stretch)
    tap_count = math.ceil(2 * radius * (max_stretch or max(1, max_extent / output_length)))
    offsets = torch.arange(tap_count, device=start.device)
    indices = (centers - stretch * radius).floor().long()[..., None] + 1 + offsets
    weights = kernel((indices - centers[..., None]).abs() / stretch[..., None])
    indices = torch.minimum(indices.clamp_min(0), input_lengths[:, None, None] - 1)
    return indices, weights / weights.sum(2, keepdim=True)


def _evaluate_cubic(distance: Tensor) -> Tensor:
    """Evaluate Keys's cubic convolution kernel with a = -1/2."""
    near = (1.5 * distance - 2.5) * distance**2 + 1
    far = -0.5 * (distance - 1) * (distance - 2).clamp_max(0) ** 2
    return torch.where(distance < 1, near, far)


_FILTERS: dict[str, tuple[float, Callable[[Tensor], Tensor]]] = {  # (radius, kernel) by name
    "nearest": (0.5, torch.ones_like),
    "bilinear": (1, lambda distance: (1 - distance).clamp_min(0)),
    "bicubic": (2, _evaluate_cubic),
    "lanczos": (3, lambda distance: distance.sinc() * (distance / 3).sinc() * (distance < 3)),
}

"""PatchCleanser's R-covering masks, one of which covers any patch, and views that exclude them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.data.batch import Batch
from foveate.foveations.resample import resample_boxes

Box = tuple[int, int, int, int]  # left, top, right and bottom edges in pixels
_MASK_VALUE = 0.5


class MaskRegion(NamedTuple):
    """A mask, as the square block of `MaskGrid` cells whose patches it covers."""

    row: int
    column: int
    side: int  # in cells

    def split_into(self, max_side: int) -> list["MaskRegion"]:
        """Return sub-masks of at most `max_side` cells per side, which must divide `side`."""
        side = min(max_side, self.side)
        offsets = product(range(0, self.side, side), repeat=2)
        return [MaskRegion(self.row + row, self.column + column, side) for row, column in offsets]


MaskPair = tuple[MaskRegion, MaskRegion]


@dataclass(frozen=True)
class MaskGrid:
    """Partitions the positions of a patch's top-left corner into a square grid of cells."""

    height: int
    width: int
    patch_size: int
    cells_per_side: int

    @property
    def frame(self) -> Box:
        return 0, 0, self.width, self.height

    def list_masks(self, side: int) -> list[MaskRegion]:
        return MaskRegion(0, 0, self.cells_per_side).split_into(side)

    def get_box(self, mask: MaskRegion) -> Box:
        """Return the pixels that a patch can cover if its corner is in one of `mask`'s cells."""
        top, bottom = self._compute_span(self.height, mask.row, mask.side)
        left, right = self._compute_span(self.width, mask.column, mask.side)
        return left, top, right, bottom

    def list_cells(self, mask: MaskRegion) -> list[int]:
        return [cell.row * self.cells_per_side + cell.column for cell in mask.split_into(1)]

    def compute_eccentricity(self, mask: MaskRegion) -> int:
        return sum((2 * start + mask.side - self.cells_per_side) ** 2 for start in mask[:2])

    def _compute_span(self, length: int, first_cell: int, cell_count: int) -> tuple[int, int]:
        position_count = length - self.patch_size + 1
        start = first_cell * position_count // self.cells_per_side
        stop = (first_cell + cell_count) * position_count // self.cells_per_side
        return start, max(start, stop - 1) + self.patch_size


class View(NamedTuple):
    """The pixels of `box` outside `masked_boxes`, enlarged to the image's size."""

    box: Box
    masked_boxes: tuple[Box, ...] = ()
    is_mirrored: bool = False


def render_views(image: Tensor, views: Sequence[View]) -> Tensor:
    """Return (V, C, H, W). Excluded pixels are masked before the resampling filter reads them."""
    pixels = torch.full_like(image, _MASK_VALUE).repeat(len(views), 1, 1, 1)
    for index, view in enumerate(views):
        _slice_box(pixels[index], view.box).copy_(_slice_box(image, view.box))
        for box in view.masked_boxes:
            _slice_box(pixels[index], box).fill_(_MASK_VALUE)
    height, width = image.shape[1:]
    if cropped := [i for i, view in enumerate(views) if _compute_area(view.box) < height * width]:
        boxes = image.new_tensor([views[i].box for i in cropped])
        enlarged = resample_boxes(Batch.wrap(pixels[cropped]), boxes, (height, width), "bicubic")
        pixels[cropped] = enlarged.clamp(0, 1)
    mirrored = [i for i, view in enumerate(views) if view.is_mirrored]
    pixels[mirrored] = pixels[mirrored].flip(3)
    return pixels


def find_maximal_crops(frame: Box, boxes: Sequence[Box]) -> list[Box]:
    """Return the maximal rectangles in `frame` that intersect none of `boxes`, largest first."""
    crops = {frame}
    for left, top, right, bottom in boxes:
        crops = {
            part
            for x0, y0, x1, y1 in crops
            for part in (
                (x0, y0, min(x1, left), y1),
                (max(x0, right), y0, x1, y1),
                (x0, y0, x1, min(y1, top)),
                (x0, max(y0, bottom), x1, y1),
            )
            if _compute_area(part)
        }
    maximal = (box for box in crops if not any(_is_inside(box, other) for other in crops - {box}))
    return sorted(maximal, key=lambda box: (-_compute_area(box), box))


def _compute_area(box: Box) -> int:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def _is_inside(inner: Box, outer: Box) -> bool:
    return all(outer[axis] <= inner[axis] and inner[axis + 2] <= outer[axis + 2] for axis in (0, 1))


def _slice_box(image: Tensor, box: Box) -> Tensor:
    return image[:, box[1] : box[3], box[0] : box[2]]

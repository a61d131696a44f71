"""Crops that are positioned by the object's ground-truth boxes."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from foveate.core.constants import create_constant
from foveate.core.errors import require, require_choice
from foveate.data.batch import Batch
from foveate.foveations.base import Fixations, Foveation, Framing
from foveate.foveations.box_limits import get_box_limits
from foveate.foveations.crops import oversample_boxes


@dataclass(frozen=True)
class ObjectCrop(Foveation):
    """Each of the object's boxes, resized to the network's input. Every image needs a box."""

    needs_boxes: ClassVar[bool] = True

    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        require(
            not get_box_limits(images.boxes).has_empty_row,
            f"{self} needs a box for every image. Use data with boxes, "
            "or foveate.Batch.of(images, boxes).",
        )
        return Fixations(images.boxes, images.draw_keys())


@dataclass(frozen=True)
class TenShift(ObjectCrop):
    """`TenCrop`'s ten shifts and mirror images, applied to each object box at unchanged scale."""

    fixations = 10

    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        objects = super().draw(images, framing, model)
        return Fixations(oversample_boxes(objects.boxes, self.views, objects.keys), objects.keys)


@dataclass(frozen=True)
class OneShift(TenShift):
    """One of `TenShift`'s ten views, chosen at random."""

    fixations = 1


@dataclass(frozen=True)
class Shrink(Foveation):
    """The whole image or the object's box, with a margin removed from each side.

    Args:
        pixels: Width of the margin, in pixels of the network's input.
        shift: Offset of the box to the right and down, in the same unit.
        around: `image` or `object`.
    """

    pixels: float = 3
    shift: float = 0
    around: str = "image"

    def __post_init__(self) -> None:
        require_choice("around", self.around, ("image", "object"))

    @property
    def needs_boxes(self) -> bool:  # type: ignore[override]
        return self.around == "object"

    @property
    def _has_bounded_boxes(self) -> bool:
        return super()._has_bounded_boxes and self.pixels >= 0

    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        limit = min(framing.size) / 2
        require(self.pixels < limit, f"shrink's pixels must be below {limit:g}, got {self.pixels}.")
        if self.needs_boxes:
            boxes = ObjectCrop().draw(images, framing, model).boxes
        else:
            boxes = images.frames()[:, None]
        scale = (boxes[..., 2:] - boxes[..., :2]) / create_constant(boxes, framing.size[::-1])
        offsets = create_constant(boxes, [1, 1, -1, -1]) * self.pixels + self.shift
        return Fixations(boxes + offsets * scale.repeat(1, 1, 2), images.draw_keys())

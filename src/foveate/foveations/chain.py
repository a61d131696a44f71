"""Composition of two foveations, written `retinal+noise` on the command line."""

from dataclasses import dataclass

from torch import nn

from foveate.core.errors import require
from foveate.data.batch import Batch
from foveate.foveations.base import Fixations, Foveation, Framing


@dataclass(frozen=True)
class Chain(Foveation):
    """Two foveations in sequence.

    Args:
        first: Produces the views, and so sets their number.
        then: Transforms each view with one fixation. It cannot use object boxes or saliency.
    """

    first: Foveation
    then: Foveation

    def __post_init__(self) -> None:
        needs_source_image = self.then.needs_boxes or self.then.needs_saliency
        mixes_tiles = self.first.tiles > 1 and not self.then.is_control
        require(
            self.then.single().views == 1 and not (needs_source_image or mixes_tiles),
            f"{self.then} cannot come after {self.first}. Put it first in the chain.",
        )
        require(
            self.then.views in (1, getattr(type(self.then), "fixations", 1)),
            f"In {self}, only the first step sets the number of fixations.",
        )

    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        return self.first.draw(images, framing, model)

    def apply(self, images: Batch, fixations: Fixations, framing: Framing) -> Batch:
        views, second = self.first.apply(images, fixations, framing), self.then.single()
        return second.apply(views, second._sample(views, framing, nn.Identity()), framing)

    def single(self) -> Foveation:
        return Chain(self.first.single(), self.then)

    @property
    def _has_bounded_boxes(self) -> bool:
        return super()._has_bounded_boxes and self.first._has_bounded_boxes

    @property
    def views(self) -> int:
        return self.first.views

    @property
    def needs_saliency(self) -> bool:  # type: ignore[override]
        return self.first.needs_saliency

    @property
    def needs_boxes(self) -> bool:  # type: ignore[override]
        return self.first.needs_boxes

    @property
    def is_control(self) -> bool:  # type: ignore[override]
        return self.first.is_control and self.then.is_control

    @property
    def tiles(self) -> int:  # type: ignore[override]
        return max(self.first.tiles, self.then.tiles)

    def __str__(self) -> str:
        return f"{self.first}+{self.then}"

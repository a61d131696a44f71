"""Base classes of the foveations that are centred on a fixation point."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from foveate.core import rng
from foveate.core.constants import create_constant
from foveate.core.errors import require_choice, require_range
from foveate.data.batch import Batch
from foveate.foveations.base import Fixations, Foveation, Framing, make_boxes
from foveate.foveations.crops import compute_center_crop, repeat_center_crop
from foveate.foveations.saliency import Saliency, check_saliency, find_salient_points

_MARKER_SIZE = 1 / 8  # a point is stored as a box centred on it, of this fraction of the frame


@dataclass(frozen=True)
class PointFoveation(Foveation):
    """Samples fixation points within the frame. `Gaze` describes the settings."""

    fixations: int = 5
    at: str = "random"
    x: float = 0.5
    y: float = 0.5
    spread: float = 0.25
    saliency: Saliency = "features"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("at", self.at, ("fixed", "random", "salient"))
        for name in ("x", "y", "spread"):
            require_range(f"{name}, a fraction of the frame,", getattr(self, name), 0, 1)
        check_saliency(self.saliency)

    @abstractmethod
    def apply(self, images: Batch, fixations: Fixations, framing: Framing) -> Batch:
        """Return one view for each of `fixations.centres`."""

    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        keys = images.draw_keys()
        origin, extent = compute_frame(images, framing)
        if self.needs_saliency:
            keyed = images.with_keys(keys)
            centers = find_salient_points(keyed, framing, model, self.saliency, self.fixations)
            points = (centers - origin) / extent
        else:
            offsets = self.spread * self._sample_offsets(keys)
            points = create_constant(origin, [self.x, self.y]) + offsets
        corners = origin + (points.clamp(0, 1) - _MARKER_SIZE / 2) * extent
        return Fixations(make_boxes(corners, _MARKER_SIZE * extent), keys)

    @property
    def needs_saliency(self) -> bool:  # type: ignore[override]
        return self.at == "salient"

    def single(self) -> Foveation:
        """Replace several points with a random one, so that training covers their whole range."""
        return self if self.fixations == 1 else replace(self, fixations=1, at="random")

    def _sample_offsets(self, keys: Tensor) -> Tensor:
        if self.at == "random":
            return 2 * rng.sample_uniform(rng.derive_keys(keys, "gaze"), self.fixations, 2) - 1
        angles = torch.linspace(0, 2 * math.pi, self.fixations, device=keys.device) + math.pi / 4
        ring = (math.sqrt(2) * torch.stack([angles.cos(), angles.sin()], 1)).clamp(-1, 1)
        ring[0].zero_()  # the first point duplicates the last, so the centre replaces it
        return ring


@dataclass(frozen=True)
class Gaze(PointFoveation):
    """Base class of foveations that transform the frame around a point. Subclasses define `see`.

    The frame is the model's default centre crop.

    Args:
        fixations: Number of points, and so of views.
        at: `random` samples each point within `spread` of (`x`, `y`). `fixed` uses (`x`, `y`) and
            a ring around it: for five, that square's corners. `salient` uses saliency centroids.
        x: Horizontal position, as a fraction of the frame in [0, 1].
        y: Vertical position, in the same unit.
        spread: Maximum offset along each axis, in the same unit.
        saliency: The map for `at="salient"`, as in `SaliencyCrop`.
    """

    @abstractmethod
    def see(self, views: Batch, points: Tensor) -> Tensor:
        """Return (V, C, H, W) pixels for the frames `views` and their (V, 2) x and y in [0, 1]."""

    def apply(self, images: Batch, fixations: Fixations, framing: Framing) -> Batch:
        origin, extent = compute_frame(images, framing)
        points = ((fixations.centres - origin) / extent).flatten(0, 1).to(images.pixels.dtype)
        views = repeat_center_crop(images, fixations, framing)
        return views.with_pixels(self.see(views, points))


def offsets_from(points: Tensor, size: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return each pixel's (V, 1, W) x and (V, H, 1) y offset from `points`, in frame fractions."""
    y, x = ((torch.arange(side, device=points.device).to(points) + 0.5) / side for side in size)
    return x - points[:, 0, None, None], y[:, None] - points[:, 1, None, None]


def compute_frame(images: Batch, framing: Framing) -> tuple[Tensor, Tensor]:
    """Return the top-left corner and the extent of the centre crop, each (N, 1, 2) in pixels."""
    box = compute_center_crop(images, framing)[:, None]
    return box[..., :2], box[..., 2:] - box[..., :2]

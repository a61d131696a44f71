"""The `Foveation` base class, the `Fixations` that it samples and the `Framing` of its views."""

import os
import re
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from enum import Enum
from typing import ClassVar, get_args

import torch
from torch import Tensor, nn

from foveate.core import rng
from foveate.core.constants import create_constant
from foveate.core.errors import require, require_choice
from foveate.core.tracing import is_traced
from foveate.data.batch import Batch
from foveate.data.per_image import PerImageRecord
from foveate.foveations.box_limits import BoxLimits, get_box_limits
from foveate.foveations.resample import Interpolation, MaxSize, compute_inside_mask, resample_boxes

MAX_VIEWS = 256  # all views of an image are in memory at once
FOVEATION_REGISTRY: dict[str, type["Foveation"]] = {}


@dataclass(frozen=True)
class Framing:
    """A network's input size, and the resize and centre crop that it was trained with.

    Args:
        size: Input height and width, in pixels.
        crop: Fraction of each resized side that the centre crop keeps. Above 1, it pads.
        squash: Whether the resize ignores the aspect ratio.
        interpolation: `bilinear`, `bicubic`, `lanczos` or `nearest`.
        border: If set, the resize fits the longer side and pads with this colour, in [0, 1].
        rounds_down: Whether the crop's offset is rounded down. torchvision rounds half to even.
    """

    size: tuple[int, int]
    crop: float = 1.0
    squash: bool = False
    interpolation: Interpolation = "bilinear"
    border: tuple[float, ...] | None = None
    rounds_down: bool = False

    def __post_init__(self) -> None:
        require_choice("The model's interpolation", self.interpolation, get_args(Interpolation))

    @property
    def pads(self) -> bool:
        """Whether the centre crop can extend beyond the image."""
        return self.border is not None or self.crop > 1

    def get_max_crop_size(self, images: Batch) -> MaxSize:
        """Return a bound on the height and width of the centre crops, if their shape gives one."""
        return None if self.pads else images.pixels.shape[2:]

    def views(
        self, images: Batch, boxes: Tensor, sources: Tensor | None = None, max_size: MaxSize = None
    ) -> Tensor:
        """Resample (V, 4) `boxes` to (V, C, *size). Box `v` is in image `sources[v]`, or `v`.

        `max_size` bounds the height and width of `boxes`. By default they are measured.
        """
        pixels = resample_boxes(images, boxes, self.size, self.interpolation, sources, max_size)
        if not self.pads:
            return pixels
        image_sizes = images.sizes if sources is None else images.sizes[sources]
        color = create_constant(pixels, self.border or (0.0,)).view(-1, 1, 1)
        return pixels.where(compute_inside_mask(boxes, image_sizes, self.size), color)


@dataclass
class Fixations(PerImageRecord):
    """One sample of a foveation, from which its views can be reproduced or plotted.

    Args:
        boxes: (N, F, 4) left, top, right and bottom edges in pixels. NaN pads the images that have
            fewer than F fixations.
        keys: (N,) random keys for the randomness within each view, such as noise.
    """

    boxes: Tensor
    keys: Tensor

    def __post_init__(self) -> None:
        self._limits: BoxLimits | None = None  # if known without reading `boxes`

    def present(self) -> tuple[Tensor, Tensor]:
        """Return the (V,) image indices and fixation indices of the boxes that are not NaN."""
        image_count, fixation_count, _ = self.boxes.shape
        # Only object boxes are ever padded, and a traced graph receives none.
        if is_traced() or self._get_limits().count == image_count * fixation_count:
            indices = torch.arange(image_count * fixation_count, device=self.boxes.device)
        else:
            indices = self.boxes[..., 0].isnan().flatten().byte().argsort(stable=True)
            indices = indices[: self._get_limits().count]
        return indices // fixation_count, indices % fixation_count

    def _get_limits(self) -> BoxLimits:
        return self._limits or get_box_limits(self.boxes)

    def view_keys(self) -> Tensor:
        """Return (N, F) independent random keys, one for each view."""
        fixation_indices = torch.arange(self.boxes.shape[1], device=self.keys.device)
        return rng.get_nth_key(self.keys[:, None], fixation_indices)

    @property
    def centres(self) -> Tensor:
        """(N, F, 2) x and y of each box's centre, in pixels."""
        return (self.boxes[..., :2] + self.boxes[..., 2:]) / 2


@dataclass(frozen=True)
class Foveation(ABC):
    """Base class of foveations: `draw` samples fixations, and `apply` renders their views.

    A subclass is a frozen dataclass, whose fields are also its command-line settings. It is
    registered under its class name in kebab case.

    Raises:
        FoveateError: If a setting is out of range, or a class in another file has the same name.
    """

    needs_boxes: ClassVar[bool] = False
    needs_saliency: ClassVar[bool] = False
    is_control: ClassVar[bool] = False  # true if it treats every part of the image alike
    tiles: ClassVar[int] = 1  # per side, if a view is a mosaic

    def __init_subclass__(cls) -> None:
        # Runs and checkpoints store the name, so only the same file may redefine it.
        if not cls.__name__.startswith("_"):
            registered = FOVEATION_REGISTRY.get(cls.get_name(), cls)
            require(
                _get_defining_file(registered) == _get_defining_file(cls),
                f"The foveation {cls.__qualname__} would be named {cls.get_name()!r}, which "
                f"clashes with {registered.__module__}.{registered.__qualname__}. Rename it.",
            )
            FOVEATION_REGISTRY[cls.get_name()] = cls

    def __post_init__(self) -> None:
        require(
            1 <= self.views <= MAX_VIEWS,
            f"{self.get_name()} takes at least 1 and at most {MAX_VIEWS} fixations, "
            f"got {self.views}.",
        )

    @abstractmethod
    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        """Sample fixations for `images`. All randomness must derive from `images.draw_keys()`."""

    def apply(self, images: Batch, fixations: Fixations, framing: Framing) -> Batch:
        """Return one view of `framing.size` per fixation, differentiable in the image pixels."""
        image_indices, fixation_indices = fixations.present()
        boxes = fixations.boxes[image_indices, fixation_indices]
        max_size = None if is_traced() else fixations._get_limits().max_size
        views = framing.views(images, boxes, image_indices, max_size)
        return Batch.wrap(views).with_keys(fixations.view_keys()[image_indices, fixation_indices])

    def _sample(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        """Call `draw`, and attach the limits of its boxes, which `apply` would otherwise read."""
        fixations = self.draw(images, framing, model)
        if is_traced() or not self._has_bounded_boxes or framing.pads:
            return fixations
        image_count, fixation_count, _ = fixations.boxes.shape
        limits = BoxLimits(image_count * fixation_count, images.pixels.shape[2:])
        if self.needs_boxes:
            limits = get_box_limits(images.boxes)
            limits = replace(limits, count=limits.count * fixation_count // images.boxes.shape[1])
        fixations._limits = limits
        return fixations

    @property
    def _has_bounded_boxes(self) -> bool:
        """Whether no box exceeds the image or, with `needs_boxes`, the object box it comes from."""
        return type(self).__module__.startswith("foveate.")

    @property
    def views(self) -> int:
        """The number of views, and so of forward passes, for an image with one object box."""
        return getattr(self, "fixations", 1)

    def single(self) -> "Foveation":
        """Return this foveation with one fixation, as training uses it."""
        has_count = any(field.name == "fixations" for field in fields(self))
        return replace(self, fixations=1) if has_count else self  # type: ignore[call-arg]

    @classmethod
    def get_name(cls) -> str:
        return re.sub(r"(?<!^)(?=[A-Z])", "-", cls.__name__).lower()

    def __str__(self) -> str:
        """Return the command-line form, with the settings that differ from their defaults."""
        settings = [
            f"{field.name.replace('_', '-')}={_format_setting(getattr(self, field.name))}"
            for field in fields(self)
            if getattr(self, field.name) != field.default
        ]
        return self.get_name() + (":" + ",".join(settings) if settings else "")


def _get_defining_file(cls: type) -> str:
    """Return the path, since one file can have two module names; in a notebook, the module name."""
    module = sys.modules.get(cls.__module__)
    return os.path.realpath(getattr(module, "__file__", None) or cls.__module__)


def _format_setting(value: object) -> str:
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__)
    if isinstance(value, Enum):
        return value.name
    return value if isinstance(value, str) else str(value).lower()


def make_boxes(corners: Tensor, extents: Tensor) -> Tensor:
    """Return (..., 4) boxes from (..., 2) top-left corners and (..., 2) widths and heights."""
    return torch.cat(torch.broadcast_tensors(corners, corners + extents), -1)

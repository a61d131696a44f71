"""Crops that depend only on the image size, and the model's default centre crop."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from foveate.core import rng
from foveate.core.constants import create_constant
from foveate.core.errors import require
from foveate.data.batch import Batch
from foveate.foveations.base import Fixations, Foveation, Framing, make_boxes

CAFFE_CROP_RATIO = 227 / 256


@dataclass(frozen=True)
class CenterCrop(Foveation):
    """The model's default resize and centre crop, which is no defence. It is named `none`."""

    is_control: ClassVar[bool] = True

    @classmethod
    def get_name(cls) -> str:
        return "none" if cls.__name__ == "CenterCrop" else super().get_name()

    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        boxes = compute_center_crop(images, framing)[:, None].expand(-1, self.views, -1)
        return Fixations(boxes, images.draw_keys())

    def apply(self, images: Batch, fixations: Fixations, framing: Framing) -> Batch:
        if fixations._limits:  # they are this class's own boxes, so resampling may be unnecessary
            return repeat_center_crop(images, fixations, framing)
        return super().apply(images, fixations, framing)


@dataclass(frozen=True)
class WholeImage(Foveation):
    """The whole image, resized to the network's input ignoring aspect ratio, as in Luo et al."""

    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        return Fixations(images.frames()[:, None], images.draw_keys())


@dataclass(frozen=True)
class RandomCrop(Foveation):
    """Crops of uniformly random size and position within the image.

    Args:
        fixations: Number of crops.
        smallest: Minimum crop side as a fraction of the image side, in (0, 1].
    """

    fixations: int = 3
    smallest: float = 0.6

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.smallest <= 1, f"smallest must be in (0, 1], got {self.smallest}.")

    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        keys = images.draw_keys()
        uniform = rng.sample_uniform(rng.derive_keys(keys, "size"), self.fixations, 1)
        extents = images.frames()[:, None, 2:] * (self.smallest + (1 - self.smallest) * uniform)
        corners = self.choose_corners(images.with_keys(keys), extents, framing, model)
        return Fixations(make_boxes(corners, extents), keys)

    def choose_corners(
        self, images: Batch, extents: Tensor, framing: Framing, model: nn.Module
    ) -> Tensor:
        max_corners = images.frames()[:, None, 2:] - extents
        keys = rng.derive_keys(images.draw_keys(), "place")
        return max_corners * rng.sample_uniform(keys, self.fixations, 2)


@dataclass(frozen=True)
class TenCrop(Foveation):
    """Caffe's oversampling: crops at the four corners and the centre, each also mirrored."""

    fixations = 10  # not a dataclass field, so not a setting

    def draw(self, images: Batch, framing: Framing, model: nn.Module) -> Fixations:
        keys, extents = images.draw_keys(), images.frames()[:, None, 2:]
        center_boxes = make_boxes(extents * (1 - CAFFE_CROP_RATIO) / 2, extents * CAFFE_CROP_RATIO)
        return Fixations(oversample_boxes(center_boxes, self.views, keys), keys)


@dataclass(frozen=True)
class ThreeCrop(TenCrop):
    """A random subset of `TenCrop`'s crops, of size `fixations` (1 to 10)."""

    fixations: int = 3


def oversample_boxes(boxes: Tensor, count: int, keys: Tensor) -> Tensor:
    """Return (N, K * count, 4): `count` of Caffe's ten variants of each box, random if not all."""
    require(count <= 10, f"fixations must be at most 10, the number of crops, got {count}.")
    directions = create_constant(boxes, [[0, 0], [-1, -1], [1, -1], [-1, 1], [1, 1]])
    stride = (boxes[..., 2:] - boxes[..., :2]) * (1 / CAFFE_CROP_RATIO - 1) / 2
    shifted = boxes[:, None] + (directions[:, None] * stride[:, None]).repeat(1, 1, 1, 2)
    variants = torch.cat([shifted, mirror_boxes(shifted)], 1)
    if count < 10:
        indices = rng.sample_uniform(rng.derive_keys(keys, "choice"), 10).argsort(1)[:, :count]
        variants = variants.gather(1, indices[:, :, None, None].expand(-1, -1, *variants.shape[2:]))
    return variants.transpose(1, 2).flatten(1, 2)


def mirror_boxes(boxes: Tensor) -> Tensor:
    """Swap the left and right edges of (..., 4) `boxes`, which flips their views."""
    left, top, right, bottom = boxes.unbind(-1)
    return torch.stack([right, top, left, bottom], -1)


def compute_center_crop(images: Batch, framing: Framing) -> Tensor:
    """Return the (N, 4) boxes that `framing`'s resize and centre crop keep, in source pixels.

    An image that already has the network's input size counts as preprocessed and is not cropped.
    """
    source_size = images.sizes.flip(1)  # all sizes here are (width, height)
    crop_size = create_constant(source_size, framing.size[::-1])
    sides = [math.floor(side / framing.crop + 1e-9) for side in framing.size[::-1]]
    resized = create_constant(source_size, sides).expand_as(source_size)
    if not framing.squash:
        # Each side's length if the other side is fitted. Integers are exact on every device.
        numerator, denominator = resized.flip(1) * source_size, source_size.flip(1)
        rounded = (numerator / denominator).round().long().clamp_min(1)  # as timm rounds
        if framing.border is not None:
            resized = resized.minimum(rounded)
        elif sides[0] != sides[1]:
            resized = resized.maximum(rounded)
        else:
            resized = resized.maximum(numerator // denominator)  # as torchvision rounds
    margin = (resized - crop_size) / 2
    corner = (
        margin.trunc() if framing.rounds_down else margin.round().where(margin > 0, margin.ceil())
    )
    boxes = make_boxes(corner * source_size / resized, crop_size * source_size / resized)
    return torch.where((source_size == crop_size).all(1, keepdim=True), images.frames(), boxes)


def repeat_center_crop(images: Batch, fixations: Fixations, framing: Framing) -> Batch:
    """Return a writable copy of each image's centre crop per fixation, with that view's key."""
    pixels = images.pixels
    if not (images.uniform and pixels.shape[2:] == framing.size):
        boxes = compute_center_crop(images, framing)
        pixels = framing.views(images, boxes, max_size=framing.get_max_crop_size(images))
    copies = pixels[:, None].repeat(1, fixations.boxes.shape[1], 1, 1, 1).flatten(0, 1)
    return Batch.wrap(copies).with_keys(fixations.view_keys().flatten())


def preprocess_images(images: Batch, framing: Framing) -> Batch:
    """Resize, centre-crop and round `images` to 8-bit levels. Object boxes follow the pixels."""
    crop = compute_center_crop(images, framing)
    pixels = framing.views(images, crop).clamp_(0, 1).mul_(255).round_().div_(255)
    origin, extent = crop[:, None, :2].repeat(1, 1, 2), (crop[:, 2:] - crop[:, :2]).repeat(1, 2)
    boxes = (images.boxes - origin) / extent[:, None]
    # A box entirely outside the crop is not clipped to zero area: it shows repeated edge pixels.
    clipped = boxes.clamp(0, 1)
    boxes = torch.where((clipped[..., 2:] > clipped[..., :2]).all(2, keepdim=True), clipped, boxes)
    boxes = boxes * create_constant(crop, framing.size[::-1] * 2)
    return replace(Batch.wrap(pixels), boxes=boxes, ids=images.ids)

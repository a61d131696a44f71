"""Detect the layout of image tensors and arrays, and convert them to float32 channels-first."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveate.core.errors import FoveateError, require
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.data.values import drop_index, is_pandas, is_scalar


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def is_single_example(image: Any, label: Any) -> bool:
    """Return whether `image` is one image without a batch axis, and `label` is its label."""
    if not is_array(image):
        return isinstance(image, Image.Image | str | Path) and is_scalar(label)
    has_one_label = is_scalar(label) or (hasattr(label, "__len__") and len(label) == 1)
    if image.ndim == 3 and has_one_label and getattr(label, "ndim", 1) < 3:  # not a second image
        return image.shape[0] in (1, 3) or image.shape[2] in (1, 3)
    return image.ndim == 2 and is_scalar(label)


def add_batch_axis(images: Any, labels: Any) -> tuple[Any, Any]:
    """Wrap a single example, or a scalar label, in lists. Return batched inputs unchanged."""
    if is_single_example(images, labels):
        return [images], [labels]
    return images, [labels] if is_scalar(labels) else labels


def is_image_label_pair(data: Data) -> bool:
    """Return whether `data` is `(images, labels[, boxes])`, and not a list of 2 or 3 items."""
    if not (isinstance(data, tuple | list) and len(data) in (2, 3)):
        return False
    images, labels = data[:2]
    if is_pandas(images, "Series", "DataFrame") or isinstance(images, Batch):
        return True
    are_paths = isinstance(images, str | Path) and isinstance(labels, str)
    if not are_paths and is_single_example(images, labels):
        return True
    if is_array(images):
        return getattr(labels, "ndim", 1) < images.ndim
    is_column = hasattr(images, "__getitem__") and not isinstance(images, str | tuple | Mapping)
    return isinstance(data, tuple) and is_column


def convert_to_batch(images: Data, first: int | None = None) -> Batch | None:
    """Copy the `first` images of an array, a list of arrays or a `Batch` into a float32 batch.

    Return None for any other type of data.
    """
    images = drop_index(images) if is_pandas(images, "Series") else images
    if isinstance(images, Batch):
        batch = images[torch.arange(len(images))[:first]]  # a tensor index copies, for autograd
        return batch.with_pixels(convert_to_float(batch.pixels))
    if is_array(images):
        check_batch_shape(images)
        return Batch.of(convert_to_float(move_channels_first(images[:first], batch_ndim=1)))
    is_array_list = isinstance(images, list | tuple) and all(map(is_array, images))
    if not is_array_list or is_image_label_pair(images):
        return None
    require(images, "There are no images.")
    pixels = [convert_to_float(move_channels_first(image)) for image in images[:first]]
    return Batch.of(match_channels(pixels))


def match_channels(images: Sequence[Tensor]) -> Sequence[Tensor]:
    """Expand the greyscale (1, H, W) `images` to RGB if any of the others is RGB."""
    if len(counts := set(map(len, images))) == 1:
        return images
    require(counts == {1, 3}, f"The images differ in their number of channels: {sorted(counts)}.")
    return [image.expand(3, -1, -1) for image in images]


def check_batch_shape(images: Tensor | np.ndarray) -> None:
    require(
        images.ndim in (3, 4),
        f"Images must be (N, C, H, W), (N, H, W, C) or (N, H, W), got {tuple(images.shape)}.",
    )


def move_channels_first(images: Tensor | np.ndarray, batch_ndim: int = 0) -> Tensor:
    """Return (..., C, H, W). The input is channels-last if only its last axis has size 1 or 3."""
    tensor = images.detach() if isinstance(images, Tensor) else torch.from_numpy(np.array(images))
    shape = tuple(tensor.shape[batch_ndim:])
    require(len(shape) in (2, 3), f"An image must be (C, H, W), (H, W, C) or (H, W), got {shape}.")
    if len(shape) == 2:
        return tensor.unsqueeze(batch_ndim)
    is_channels_last = shape[2] in (1, 3) and shape[0] not in (1, 3)
    return tensor.movedim(-1, batch_ndim) if is_channels_last else tensor


def convert_to_float(pixels: Tensor) -> Tensor:
    """Return a float32 copy in [0, 1] of uint8 `pixels`, or of float `pixels` in that range."""
    require(pixels.numel(), "There are no images.")
    floats = pixels.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if pixels.dtype == torch.uint8:
        return floats.div_(255)
    require(pixels.is_floating_point(), f"Images must be uint8 or floats, got {pixels.dtype}.")
    minimum, maximum = map(float, floats.aminmax())
    if minimum > -1e-5 and maximum < 1 + 1e-5:  # resizing can overshoot by a rounding error
        return floats.clamp_(0, 1)
    require(floats.isfinite().all(), "The images contain NaN or infinity.")
    is_normalized = minimum < 0 or maximum < 5
    cause = "normalised: move that into the model" if is_normalized else "in 0-255: divide by 255"
    raise FoveateError(
        f"Images must be uint8, or floats in [0, 1], but the values range from {minimum:.3g} to "
        f"{maximum:.3g}. They are probably {cause}."
    )

"""Loading a Hugging Face image classifier by name or from a directory.

Its preprocessing is measured from the image processor's output on test images. The configuration
is not read, because the same setting has different meanings between processors.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, get_args

import torch
from PIL.Image import Image
from torch import Tensor

from foveate.core import rng
from foveate.core.errors import FoveateError, require, spell_option
from foveate.data.batch import Batch
from foveate.data.images import to_pillow
from foveate.data.labels.classes import Classes
from foveate.foveations import Framing
from foveate.foveations.crops import compute_center_crop
from foveate.foveations.resample import Interpolation
from foveate.models.classifier import Classifier
from foveate.models.loaders.request import LoadRequest
from foveate.models.weights import DEFAULT_CLASS_COUNT, WeightsFile

try:
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification
except ImportError as error:
    raise FoveateError("Hugging Face models require: pip install '.[huggingface]'.") from error

ImageTransform = Callable[[Tensor], Tensor]  # (C, H, W) in [0, 1] to the same


class Preprocessing(NamedTuple):
    """The preprocessing arguments of `Classifier`."""

    framing: Framing
    mean: tuple[float, ...] = (0.0,)  # in RGB order, even if `bgr`
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False


def load_classifier(request: LoadRequest) -> Classifier:
    notes: dict[str, str] = {}
    try:
        config = AutoConfig.from_pretrained(request.name, trust_remote_code=False)
        if request.weights:
            network, notes = _load_with_weights(config, request.weights)
        else:
            network, info = AutoModelForImageClassification.from_pretrained(
                request.name, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
            require(not info["missing_keys"], f"{request.name} has no trained classifier head.")
    except FoveateError:
        raise
    except (OSError, ValueError) as error:
        raise request.create_load_error(error) from error
    channels = getattr(config, "num_channels", 3)
    preprocessing = _load_preprocessing(request, channels)._asdict()
    classes = _read_classes(network.config.id2label)
    return Classifier(network, **preprocessing, classes=classes, channels=channels, notes=notes)


def _load_with_weights(config: Any, weights: WeightsFile) -> tuple[Any, dict[str, str]]:
    """Load with `from_pretrained`, which alone can convert saved keys to the module's keys."""
    id2label, config.num_labels = config.id2label, DEFAULT_CLASS_COUNT
    untrained = AutoModelForImageClassification.from_config(config, trust_remote_code=False)
    match = weights.match_network(untrained)
    config.num_labels = match.resize_heads(untrained)  # which also resets `id2label`
    if config.num_labels == len(id2label):
        config.id2label = id2label
    network, info = type(untrained).from_pretrained(
        None,
        config=config,
        state_dict=match.state_dict,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # `check_keys` reports them
    )
    mismatched = [name for name, *_ in info["mismatched_keys"]]
    match.check_keys(info["missing_keys"], info["unexpected_keys"], mismatched)
    return network, match.notes


def _read_classes(id2label: dict[int, str]) -> Classes | None:
    names = [label for _, label in sorted(id2label.items())]
    if len(names) in (1000, 1001) and names[-1000].startswith("tench"):
        return Classes.from_imagenet(background=len(names) == 1001)
    is_unnamed = len(names) == 1 or names == [f"LABEL_{index}" for index in range(len(names))]
    return None if is_unnamed else Classes(tuple(names))


def _load_preprocessing(request: LoadRequest, channels: int) -> Preprocessing:
    try:
        processor = AutoImageProcessor.from_pretrained(request.name, trust_remote_code=False)
        return measure_preprocessing(
            lambda image: processor(image, return_tensors="pt")["pixel_values"][0], channels
        )
    except (OSError, ValueError, RuntimeError) as error:
        if request.input_size and request.has_preprocessing:
            return Preprocessing(Framing(request.input_size))
        reason = str(error).strip().partition("\n")[0]
        raise FoveateError(
            f"Cannot match the preprocessing of {request.name}: {reason.rstrip('.')}. Pass "
            f"{spell_option('--input-size PX')} and {spell_option('--normalize')}, or implement "
            "it in a module:factory."
        ) from error


def measure_preprocessing(processor: Callable[[Image], Tensor], channels: int) -> Preprocessing:
    """Return the settings that reproduce `processor`. Raise FoveateError if none do."""
    # Black and the primary colours give the output size, channel order, mean and std.
    colors = torch.cat([torch.zeros(1, channels), torch.eye(channels)])
    outputs = [processor(to_pillow(color.view(-1, 1, 1).expand(-1, 64, 64))) for color in colors]
    require(outputs[0].ndim == 3 and len(outputs[0]) == channels, "its output is not an image")
    _, height, width = outputs[0].shape
    levels = torch.stack(outputs)[:, :, height // 2, width // 2].double()
    bgr = bool((levels[1] - levels[0]).abs().argmax() > 0)
    black, *primaries = levels.flip(1) if bgr else levels
    std = 1 / (torch.stack(primaries) - black).diagonal()
    require(std.isfinite().all(), "it does more than scale each channel")
    mean = -black * std

    def resize_and_crop(pixels: Tensor) -> Tensor:
        output = processor(to_pillow(pixels)).float()
        output = output.flip(0) if bgr else output
        return output * std.float().view(-1, 1, 1) + mean.float().view(-1, 1, 1)

    framing = _measure_framing(resize_and_crop, channels, height, width)
    framing = _measure_interpolation(resize_and_crop, channels, framing)
    return Preprocessing(framing, tuple(mean.tolist()), tuple(std.tolist()), bgr)


def _measure_framing(transform: ImageTransform, channels: int, height: int, width: int) -> Framing:
    """Return the crop ratio, squashing and rounding that best reproduce `transform`."""
    output_shape = transform(_create_waves(channels, height, 2 * width)).shape
    require(output_shape == (channels, height, width), "its output size depends on the image")
    crop = _measure_crop_ratio(transform, channels, height)
    # After resizing, these shapes leave an odd number of pixels to crop, which exposes rounding.
    short_side = round(max(height, width) / crop)
    excess = 4 * (short_side // 4) + 3
    shapes = (height + excess, short_side), (short_side, width + excess)
    images = [_create_waves(channels, 2 * rows, 2 * columns) for rows, columns in shapes]
    pairs = [(image, transform(image)) for image in images]

    def compute_error(framing: Framing) -> float:
        errors = (_apply_framing(image, framing) - expected for image, expected in pairs)
        return sum(float(error.abs().mean()) for error in errors) / len(pairs)

    candidates = (
        Framing((height, width), crop, squash, rounds_down=rounds_down)
        for squash, rounds_down in product((False, True), repeat=2)
    )
    best = min(candidates, key=compute_error)
    require(
        compute_error(best) < 1 / 255 + 0.5 / min(height, width),
        "it does more than resize, crop the centre and scale each channel",
    )
    return best


def _measure_crop_ratio(transform: ImageTransform, channels: int, height: int) -> float:
    """Return the fraction of a square image's side that is retained, from the slope of a ramp."""
    ramp = (torch.arange(3 * height) + 0.5) / (3 * height)
    image = 0.9 * ramp[:, None] + 0.1 * ramp  # tilted, so 8-bit rounding averages out in each row
    row_means = transform(image.expand(channels, -1, -1)).mean((0, 2))[1:-1] / 0.9
    positions = torch.arange(len(row_means)) - (len(row_means) - 1) / 2
    slope = float((positions * row_means).sum() / positions.square().sum())
    require(slope > 0.1 / height, "it does more than resize and crop the centre")
    return height / round(1 / slope)


def _measure_interpolation(transform: ImageTransform, channels: int, framing: Framing) -> Framing:
    """Select the filter by the contrast of resized noise, which is insensitive to small shifts."""
    size = (round(1.7 * side / framing.crop) for side in framing.size)
    noise = 0.25 + rng.sample_uniform(torch.tensor([0]), channels, *size)[0] / 2
    contrast = transform(noise).std()
    options = (replace(framing, interpolation=name) for name in get_args(Interpolation))
    errors = {option: float(_apply_framing(noise, option).std() - contrast) for option in options}
    return min(errors, key=lambda option: abs(errors[option]))


def _apply_framing(pixels: Tensor, framing: Framing) -> Tensor:
    images = Batch.wrap(pixels[None])
    return framing.views(images, compute_center_crop(images, framing))[0]


def _create_waves(channels: int, height: int, width: int) -> Tensor:
    """Return a smooth test image that changes under any shift, rotation or channel swap."""
    y, x = torch.meshgrid(torch.linspace(0, 1, height), torch.linspace(0, 1, width), indexing="ij")
    return 0.5 + 0.35 * torch.stack([3 * x + 2 * y, 4 * y + 1, 4 * x + 2]).sin()[:channels]

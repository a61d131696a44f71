"""`load_model`: select the loader for a model name, and apply the user's overrides."""

import importlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from foveate.core.devices import resolve_device
from foveate.core.errors import require, require_choice, require_range, spell_option
from foveate.data.base import Data
from foveate.data.dataset import Dataset
from foveate.data.images import MAX_INPUT_SIDE
from foveate.data.labels.classes import Classes, read_class_file
from foveate.foveations import CenterCrop, Foveated, Foveation, Framing, parse_foveation
from foveate.models.checkpoint import Checkpoint
from foveate.models.classifier import IMAGENET_MEAN, IMAGENET_STD, Classifier
from foveate.models.loaders.factories import load_from_factory
from foveate.models.loaders.request import LoadRequest
from foveate.models.serialization.torch_formats import is_zip_format
from foveate.models.weights import WeightsFile
from foveate.modules.adapters import Model, convert_to_module

DEFAULT_MODEL = "resnet18.a1_in1k"
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl")
_NAMED_NORMALIZATIONS = {"imagenet": (IMAGENET_MEAN, IMAGENET_STD), "none": ((0.0,), (1.0,))}
Normalization = str | tuple[Sequence[float], Sequence[float]]


def load_model(
    model: str | Path | Model = DEFAULT_MODEL,
    *,
    weights: str | Path | None = None,
    input_size: int | tuple[int, int] | None = None,
    normalize: Normalization | None = None,
    classes: str | Path | Sequence[str] | None = None,
    channels: int | None = None,
    device: str | torch.device | None = None,
    data: Data | None = None,
) -> Any:
    """Load or wrap a classifier. Keyword arguments override the model's configuration.

    Args:
        model: A timm or Hugging Face name or directory, `torchvision:NAME`, a checkpoint of
            `train`, `module:factory`, or a module or function to wrap.
        weights: A safetensors or `torch.save` file; `FILE:KEY` selects one state dict in it.
        input_size: The network's input side, or `(height, width)`, in pixels. A module, function
            or factory requires it, unless `data` determines it.
        normalize: `"imagenet"`, `"none"`, `"MEAN,STD"` or `(mean, std)`, for pixels in [0, 1].
            A factory requires it, unless `data` determines the input size.
        classes: Class names in output order, or a text or JSON file of them.
        channels: The number of input channels, 1 or 3.
        device: A device or `"auto"` to move the model to. By default it is not moved.
        data: Arrays or dataset items of one size, from which to take the input shape.

    Returns:
        A module from `(N, C, H, W)` floats in [0, 1] to `(N, classes)` logits. It is a `Foveated`
            if `model` is a checkpoint that was trained with a foveation.

    Raises:
        FoveateError: If the model cannot be loaded, `weights` do not match it, or its
            preprocessing is unknown.
    """
    size = (input_size, input_size) if isinstance(input_size, int) else input_size
    for side in size or ():
        require_range("--input-size", side, 1, MAX_INPUT_SIDE)
    require_choice("--channels", channels, (None, 1, 3))
    if isinstance(classes, str | Path):
        classes = read_class_file(Path(classes))
    has_preprocessing = bool(size and normalize)
    foveation: Foveation = CenterCrop()
    if not isinstance(model, str | Path):
        require(weights is None, "Load the weights into the module before passing it as `model`.")
        loaded, name = convert_to_module(model), ""
    elif _is_checkpoint(path := Path(model)):
        require(weights is None, f"{model} is a checkpoint, so omit {spell_option('--weights')}.")
        checkpoint = Checkpoint.from_path(path)
        loaded, name = checkpoint.create_classifier(), path.resolve().name
        foveation = parse_foveation(checkpoint.architecture.foveation)
    else:
        weights_file = None if weights is None else WeightsFile.from_path(weights)
        request = LoadRequest(str(model), weights_file, size, bool(classes), has_preprocessing)
        loaded, name = _load_by_name(request), request.name
    if not isinstance(loaded, Classifier):
        data_shape = None if data is None else Dataset.open(data, first=16).ready_shape()
        size_option = spell_option("--input-size PX")
        require(
            data_shape or not name or has_preprocessing,
            f"The preprocessing of {name} is unknown. Pass {size_option}, and "
            f"{spell_option('--normalize')} as imagenet, none or MEAN,STD.",
        )
        require(data_shape or size, f"The model's input size is unknown. Pass {size_option}.")
        data_channels, height, width = data_shape or (3, 0, 0)
        loaded = Classifier(loaded, Framing((height, width)), channels=data_channels)
    if normalize is None:
        normalize = loaded.mean.flatten().tolist(), loaded.std.flatten().tolist()
    classifier = Classifier(
        loaded.network,
        replace(loaded.framing, size=size or loaded.framing.size),
        *(_parse_normalization(normalize) if isinstance(normalize, str) else normalize),
        bgr=loaded.bgr,
        classes=Classes(tuple(classes)) if classes else loaded.classes,
        channels=channels or loaded.channels,
        name=name or loaded.name,
        class_subset=loaded.class_subset,
        is_library_model=loaded.is_library_model,
        notes=loaded.notes,
    )
    if device is not None:
        classifier.to(resolve_device(device))
    return classifier if foveation == CenterCrop() else Foveated(classifier, foveation)


def _is_checkpoint(path: Path) -> bool:
    return path.suffix == ".safetensors" or (path.is_dir() and not (path / "config.json").exists())


def _parse_normalization(text: str) -> tuple[Sequence[float], Sequence[float]]:
    if text.lower() in _NAMED_NORMALIZATIONS:
        return _NAMED_NORMALIZATIONS[text.lower()]
    numbers = [float(number) for number in re.findall(r"-?\d*\.?\d+", text)]
    mean, std = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
    require(
        len(numbers) in (2, 6) and min(std) > 0 and max(mean) <= 1,
        f"{spell_option('--normalize')} must be imagenet, none or MEAN,STD (one number each or "
        f"three each, for pixels in [0, 1]), got {text!r}.",
    )
    return mean, std


def _load_by_name(request: LoadRequest) -> nn.Module:
    require(
        not request.name.endswith(_WEIGHTS_SUFFIXES),
        f"{request.name} is a weights file. Pass it as {spell_option('--weights')}, with its "
        f"network as {spell_option('--model')}.",
    )
    if (library := _detect_library(request.name)) is None:
        return load_from_factory(request)
    if not request.weights and _is_legacy_weights(path := Path(request.name, "pytorch_model.bin")):
        request = replace(request, weights=WeightsFile.from_path(path))
    # Each library takes seconds to import, so only the selected loader is imported.
    loader = importlib.import_module(f"foveate.models.loaders.{library}")
    classifier = loader.load_classifier(request)
    classifier.is_library_model = True
    return classifier.eval()


def _is_legacy_weights(path: Path) -> bool:
    """Return whether `path` is needed and predates torch 1.6, so its library cannot read it."""
    return path.is_file() and not any(path.parent.glob("*.safetensors")) and not is_zip_format(path)


def _detect_library(name: str) -> str | None:
    """Return the name of the module in `loaders` for model `name`, or None for a factory."""
    if name.startswith("torchvision:"):
        return "torchvision"
    if Path(name).is_dir():
        config = Path(name, "config.json").read_bytes()
        is_timm = b'"pretrained_cfg"' in config and b'"model_type"' not in config
        return "timm" if is_timm else "hugging_face"
    if name.startswith(("timm/", "hf-hub:", "local-dir:")):
        return "timm"
    if re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        return "hugging_face"
    return None if ":" in name else "timm"

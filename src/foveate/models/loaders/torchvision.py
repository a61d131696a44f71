"""Loading a model named `torchvision:NAME[.WEIGHTS][:transform_input=BOOL]`."""

import hashlib
import logging
import re
from pathlib import Path
from typing import Any

from torch import nn
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from foveate.core.errors import require, require_choice, spell_option
from foveate.data.labels.classes import Classes
from foveate.foveations import Framing
from foveate.models.classifier import Classifier
from foveate.models.loaders.request import LoadRequest
from foveate.models.weights import DEFAULT_CLASS_COUNT, WeightsFile

_INCEPTION_MODELS = ("googlenet", "inception_v3")  # `transform_input` renormalises their input
_log = logging.getLogger("foveate")


def load_classifier(request: LoadRequest) -> Classifier:
    versioned_name, _, option_text = request.name.removeprefix("torchvision:").partition(":")
    name, _, version = versioned_name.partition(".")
    require(name in models.list_models(models), f"torchvision has no classifier {name!r}.")
    pretrained = _resolve_weights_enum(name, version, request.weights)
    options, preset = _parse_options(name, option_text, request), pretrained.transforms()
    notes = {"transforms": pretrained.name} | {key: str(value) for key, value in options.items()}
    side, class_count = preset.crop_size[0], DEFAULT_CLASS_COUNT
    size = request.input_size or (side, side)
    size_options = _get_size_options(name, size)
    if request.weights:
        network = _create_untrained_model(name, request.weights, options | size_options)
        match = request.weights.match_network(network)
        class_count = match.resize_heads(network)
        match.load_into(network)
        notes |= match.notes
    else:
        try:
            if size_options and size != (side, side):
                network = _create_resized_model(name, pretrained, size_options)
            else:
                network = models.get_model(name, weights=pretrained, **options)
        except OSError as error:
            raise request.create_load_error(error) from error
    crop = side / preset.resize_size[0]
    framing = Framing((side, side), crop, interpolation=preset.interpolation.value)
    classes = Classes.from_imagenet() if class_count == DEFAULT_CLASS_COUNT else None
    return Classifier(network, framing, preset.mean, preset.std, classes=classes, notes=notes)


def _resolve_weights_enum(name: str, version: str, weights: WeightsFile | None) -> Any:
    """Return `version`, else the version whose URL has the hash of `weights`, else the default."""
    versions, key = models.get_model_weights(name).__members__, version.upper() or "DEFAULT"
    require_choice(f"The weights of torchvision's {name}", key, versions)
    if weights and not version:
        with weights.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        for candidate in versions.values():
            if digest.startswith(Path(candidate.url).stem.rpartition("-")[2]):
                return candidate
    return versions[key]


def _parse_options(name: str, text: str, request: LoadRequest) -> dict[str, bool]:
    match = re.fullmatch(r"transform[_-]input=(true|false)", text.lower())
    require(
        not text or (match and name in _INCEPTION_MODELS),
        f"{request.name}: the only option is transform_input=true or false, for "
        f"{' and '.join(_INCEPTION_MODELS)}. For other options, write a module:factory.",
    )
    if name not in _INCEPTION_MODELS:
        return {}
    if request.weights and not match:
        _log.warning(
            "Using transform_input=true, which suits weights fine-tuned from torchvision's. For "
            "weights trained from scratch, use the model %s:transform_input=false.",
            request.name,
        )
    return {"transform_input": not match or match[1] == "true"}


def _get_size_options(name: str, size: tuple[int, int]) -> dict[str, Any]:
    """Return the constructor arguments that set the input size of a fixed-size network."""
    if not name.startswith(("vit_", "maxvit_")):
        return {}
    is_vit = name.startswith("vit_")
    multiple = _get_patch_size(name) if is_vit else 224  # MaxViT: a stride of 32, partitions of 7
    require(
        size[0] == size[1] and size[0] % multiple == 0,
        f"For torchvision's {name}, {spell_option('--input-size')} must be square and a multiple "
        f"of {multiple}, got {size[0]} x {size[1]}.",
    )
    return {"image_size": size[0]} if is_vit else {"input_size": size}


def _get_patch_size(name: str) -> int:
    return int(name.rpartition("_")[2])


def _create_resized_model(name: str, pretrained: Any, size_options: dict[str, Any]) -> nn.Module:
    """Load pretrained weights at another input size, which `get_model` does not support."""
    state_dict = pretrained.get_state_dict(check_hash=True)
    if side := size_options.get("image_size"):
        state_dict = interpolate_embeddings(side, _get_patch_size(name), state_dict)
    network = models.get_model(name, **size_options)
    network.load_state_dict(state_dict)
    return network


def _create_untrained_model(name: str, weights: WeightsFile, options: dict[str, Any]) -> nn.Module:
    """Create the network, with auxiliary heads only if `weights` has them."""
    if name not in _INCEPTION_MODELS:
        return models.get_model(name, **options)
    network = models.get_model(name, init_weights=False, **options)
    if any(key.lower().startswith("aux") for key in weights.match_network(network).state_dict):
        return network
    return models.get_model(name, init_weights=False, aux_logits=False, **options)

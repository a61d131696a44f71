"""Loading a timm model by name, from the Hugging Face Hub, or from a directory."""

import statistics
from pathlib import Path
from typing import Any

import timm

from foveate.core.errors import FoveateError, require, spell_option
from foveate.data.labels.classes import WORDNET_ID, Classes
from foveate.foveations import Framing
from foveate.models.classifier import Classifier
from foveate.models.loaders.request import LoadRequest
from foveate.models.weights import DEFAULT_CLASS_COUNT

_MAX_EMBEDDING_SIZE = 4096  # a pretrained head with more outputs is a classifier


def load_classifier(request: LoadRequest) -> Classifier:
    name = request.name.removeprefix("timm/")
    name = timm.models.get_deprecated_models().get(name) or name  # an alias has no configuration
    name = f"local-dir:{name}" if Path(name, "config.json").is_file() else name
    require(
        name.startswith(("hf-hub:", "local-dir:")) or timm.is_model(name),
        f"Unknown model {name!r}. Use a timm name, torchvision:NAME, a Hugging Face OWNER/NAME, "
        "a checkpoint directory or module:factory.",
    )
    try:
        network, channels, notes = _create_network(name, request)
    except (OSError, RuntimeError) as error:
        raise request.create_load_error(error) from error
    except AssertionError as error:  # a constructor's check of `img_size`
        raise FoveateError(
            f"Cannot create {name} ({error}). Check {spell_option('--input-size')}."
        ) from error
    config, class_count = network.pretrained_cfg, network.num_classes
    classes = _read_classes(config, class_count) if class_count else None
    hint = f" If its outputs are classes, pass {spell_option('--classes FILE')}."
    require(
        class_count
        and (request.has_class_names or classes or not _is_embedding(config, class_count)),
        f"{request.name} has no classifier: it outputs features. Use a fine-tuned model, or pass "
        f"{spell_option('--weights FILE')}.{hint if class_count else ''}",
    )
    # timm's data loader also averages these if the channel count differs.
    mean, std = (
        values if len(values) == channels else (statistics.fmean(values),)
        for values in (config["mean"], config["std"])
    )
    crop_mode = config.get("crop_mode")
    framing = Framing(
        tuple(config["input_size"][1:]),
        crop=config.get("crop_pct") or 0.875,
        squash=crop_mode == "squash",
        interpolation=config["interpolation"],
        border=tuple(round(255 * level) / 255 for level in mean) if crop_mode == "border" else None,
    )
    return Classifier(network, framing, mean, std, classes=classes, channels=channels, notes=notes)


def _create_network(name: str, request: LoadRequest) -> tuple[Any, int, dict[str, str]]:
    """Return the network with its weights, its input channel count, and `Classifier.notes`."""
    options: dict[str, Any] = {"num_classes": DEFAULT_CLASS_COUNT} if request.weights else {}
    config = _load_config(name)
    if request.input_size and config.get("fixed_input_size"):
        options["img_size"] = request.input_size
    network: Any = timm.create_model(name, pretrained=not request.weights, **options)
    channels = default_channels = network.pretrained_cfg["input_size"][0]
    if not request.weights:
        return network, channels, {}
    match = request.weights.match_network(network)
    stems = config.get("first_conv") or ()
    for stem in [stems] if isinstance(stems, str) else stems:
        if (weight := match.state_dict.get(f"{stem}.weight")) is not None and weight.ndim == 4:
            channels = channels * weight.shape[1] // network.get_submodule(stem).weight.shape[1]
            break
    if channels != default_channels:
        network = timm.create_model(name, in_chans=channels, **options)
    network.num_classes = match.resize_heads(network)
    match.load_into(network)
    return network, channels, match.notes


def _load_config(name: str) -> dict[str, Any]:
    scheme, _, location = name.partition(":")
    if scheme == "hf-hub":
        return timm.models.load_model_config_from_hf(location)[0]
    if scheme == "local-dir":
        return timm.models._hub.load_model_config_from_path(location)[0]
    return (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()


def _is_embedding(config: dict[str, Any], output_count: int) -> bool:
    """Return whether the head is a pretrained projection, as in CLIP, and not a classifier."""
    name = f"{config.get('architecture')}.{config.get('tag')}"
    pretrained = name in timm.list_pretrained() and timm.get_pretrained_cfg(name)
    return bool(pretrained and pretrained.num_classes == output_count <= _MAX_EMBEDDING_SIZE)


def _read_classes(config: dict[str, Any], class_count: int) -> Classes | None:
    names, descriptions = config.get("label_names") or (), config.get("label_descriptions")
    if len(names) == class_count:
        names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
        descriptions = descriptions if isinstance(descriptions, dict) else {}
        return Classes(tuple(_format_class(str(name), descriptions.get(name)) for name in names))
    subset = timm.data.infer_imagenet_subset({"num_classes": class_count})
    return Classes.from_imagenet(subset) if subset else None


def _format_class(name: str, description: str | None) -> str:
    separator = " " if WORDNET_ID.fullmatch(name) else ", "
    return f"{name}{separator}{description}" if description else name

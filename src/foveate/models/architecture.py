"""The serialisable description of a trainable model, and insertion of the texture transform."""

import copy
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from foveate.core import rng
from foveate.core.errors import require, require_choice, require_range, spell_option
from foveate.data.images import MAX_INPUT_SIDE
from foveate.data.labels.classes import Classes
from foveate.foveations import Framing, parse_foveation
from foveate.foveations.texture.model import TexturedModel
from foveate.foveations.texture.transform import Control, TextureTransform
from foveate.models import networks
from foveate.models.classifier import IMAGENET_MEAN, IMAGENET_STD, Classifier

TEXTURE_VARIANTS = ("none", "ftt", "random", "fixed")
_BUILT_IN_NAMES = (networks.GANT_VGG11, networks.SMALL_RESNET)


def with_texture(
    model: nn.Module,
    after: str,
    *,
    scale: float = 0.4,
    fixation: tuple[float, float] = (0.5, 0.5),
    strength: float = 1.0,
    control: Control | None = None,
    seed: int = 0,
) -> nn.Module:
    """Insert a `TextureTransform` after one layer of `model`.

    `scale`, `fixation`, `strength`, `control` and `seed` are passed to `TextureTransform`.

    Args:
        model: The network or classifier. It is not modified.
        after: A name from `model.named_modules()`, of a layer with an `(N, C, H, W)` output.

    Returns:
        A model that shares its weights with `model`.

    Raises:
        FoveateError: If `after` is not a layer of `model`, or a value is out of range.
    """
    transform = TextureTransform(
        scale, fixation=fixation, strength=strength, control=control, seed=seed
    )
    if not isinstance(model, Classifier):
        return TexturedModel(model, after, transform)
    classifier = copy.copy(model)
    network = TexturedModel(model.network, after.removeprefix("network."), transform)
    classifier._modules = {"network": network}  # the shallow copy shares `model._modules`
    return classifier


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The `foveate train` options that define a network. Checkpoints store these fields."""

    model: str = networks.GANT_VGG11  # a built-in network or a timm name
    width: float = 1.0
    input_size: int | None = None
    texture: str = "none"
    texture_layer: str | None = None
    texture_scale: float = 0.4
    texture_strength: float = 1.0
    foveation: str = "none"

    def __post_init__(self) -> None:
        require_choice("--texture", self.texture, TEXTURE_VARIANTS)
        require_range("--input-size", self.input_size, 1, MAX_INPUT_SIDE)
        if self.model not in _BUILT_IN_NAMES:
            option = spell_option("--width")
            require(self.width == 1, f"{option} must be 1 for {self.model}, got {self.width}.")
            require(
                self.texture == "none" or self.texture_layer,
                f"{self.model} requires {spell_option('--texture-layer')}: the layer that the "
                "texture transform follows, such as layer2.",
            )

    def create_classifier(
        self, classes: tuple[str, ...], seed: int = 0, pretrained: bool = False
    ) -> Classifier:
        """Create the classifier without its foveation. Like Gant et al., it squashes its input."""
        tiles = parse_foveation(self.foveation).tiles  # per side of the foveation's mosaic
        require(
            tiles == 1 or self.texture == "none",
            f"{self.foveation} has a branch for each scale, and does not support "
            f"{spell_option('--texture')}.",
        )
        with rng.use_seed(seed, torch.device("cpu")):
            branches = [self._create_branch(classes, pretrained, tiles) for _ in range(tiles**2)]
        classifier = branches[0]
        size, option = classifier.framing.size[0], spell_option("--input-size")
        require(
            size % tiles == 0,
            f"For {self.foveation}, {option} must be a multiple of {tiles}, got {size}.",
        )
        if tiles > 1:
            classifier.network = networks.Branches([branch.network for branch in branches])
        if self.texture != "none":
            classifier.network = with_texture(
                classifier.network,
                self.texture_layer or networks.DEFAULT_TEXTURE_LAYERS[self.model],
                scale=self.texture_scale,
                strength=self.texture_strength,
                control=None if self.texture == "ftt" else cast(Control, self.texture),
                seed=seed,
            )
        return classifier

    def _create_branch(self, classes: tuple[str, ...], pretrained: bool, tiles: int) -> Classifier:
        """Create the network for one tile, with the preprocessing of the full input."""
        network: nn.Module
        if self.model in _BUILT_IN_NAMES:
            require(not pretrained, f"{self.model} has no pretrained weights to fine-tune.")
            size = self.input_size or networks.DEFAULT_INPUT_SIZES[self.model]
            if self.model == networks.GANT_VGG11:
                network = networks.gant_vgg11(len(classes), self.width, size // tiles)
            else:
                network = networks.create_small_resnet(len(classes), self.width)
            mean, std = IMAGENET_MEAN, IMAGENET_STD
        else:
            import timm

            require(
                timm.is_model(self.model),
                f"Unknown model {self.model!r}. Use {', '.join(_BUILT_IN_NAMES)} or a timm name.",
            )
            config: Any = timm.get_pretrained_cfg(self.model) or timm.models.PretrainedCfg()
            size, mean, std = self.input_size or config.input_size[1], config.mean, config.std
            options: dict[str, Any] = {"img_size": size // tiles} if config.fixed_input_size else {}
            network = timm.create_model(self.model, pretrained, num_classes=len(classes), **options)
        framing = Framing((size, size), squash=True)
        return Classifier(network, framing, mean, std, classes=Classes(classes), name=self.model)

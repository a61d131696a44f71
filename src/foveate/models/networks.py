"""The built-in networks: a VGG-11, the leaderboard's ResNet, and a multi-branch wrapper."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from foveate.core.errors import require_range
from foveate.data.batch import Batch
from foveate.modules.logits import compute_logits
from foveate.modules.outputs import OutputCache

GANT_VGG11, SMALL_RESNET = "gant-vgg11", "small-resnet"
DEFAULT_INPUT_SIZES = {GANT_VGG11: 256, SMALL_RESNET: 96}
DEFAULT_TEXTURE_LAYERS = {GANT_VGG11: "encoder", SMALL_RESNET: "stage1"}
# The output channels of a 3 x 3 convolution with ReLU, "P" for padding, or "M" for max pooling.
_VGG_ENCODER = (64, "M", "P", 128, "M", "P", 256, "P", 256, "M", "P", 512, "P")
_VGG_HEAD = (512, "M", "P", 512, "P", 512, "M", "P")


def gant_vgg11(classes: int = 20, width: float = 1.0, input_size: int = 256) -> nn.Sequential:
    """Create the untrained VGG-11 of Gant et al. With the defaults it has 235.8 M parameters.

    Args:
        classes: The number of logits.
        width: Multiplier of the channel counts and hidden units, at least 1/64.
        input_size: The side of the square input in pixels, at least 35.

    Returns:
        The submodules `encoder` (output `(N, 512, 34, 34)` with the defaults) and `head`. The
            paper's texture transform goes between them.

    Raises:
        FoveateError: If `width` or `input_size` is too small.
    """
    require_range(f"The input size of {GANT_VGG11}", input_size, 35)
    require_range("--width", width, 1 / 64)
    channels, hidden_size = round(512 * width), round(4096 * width)
    feature_count = channels * (math.ceil((input_size - 2) / 32) + 2) ** 2
    encoder = nn.Sequential(*_create_vgg_layers(_VGG_ENCODER, 3, width))
    head = nn.Sequential(
        *_create_vgg_layers(_VGG_HEAD, channels, width),
        *(nn.Flatten(), nn.Linear(feature_count, hidden_size), nn.ReLU(inplace=True)),
        *(nn.Linear(hidden_size, hidden_size), nn.ReLU(inplace=True)),
        output_layer := nn.Linear(hidden_size, classes),
    )
    network = nn.Sequential(OrderedDict(encoder=encoder, head=head))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    nn.init.normal_(output_layer.weight, std=0.01)
    return network


def _create_vgg_layers(config: Sequence[int | str], channels: int, width: float) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for entry in config:
        if isinstance(entry, int):
            layers += [nn.Conv2d(channels, round(entry * width), 3), nn.ReLU(inplace=True)]
            channels = round(entry * width)
        elif entry == "M":
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        else:
            layers.append(nn.ReflectionPad2d(1))
    return layers


def create_small_resnet(classes: int, width: float = 1.0) -> nn.Sequential:
    """Create a ResNet that trains in minutes on a CPU. Each stage halves the resolution."""
    require_range("--width", width, 1 / 16)
    channels = [round(count * width) for count in (16, 32, 64, 128)]
    layers = OrderedDict(
        stem=nn.Sequential(
            *(*_create_conv_bn(3, channels[0], stride=2), nn.ReLU(inplace=True)),
            *(*_create_conv_bn(channels[0], channels[0], stride=2), nn.ReLU(inplace=True)),
        ),
        stage1=_ResidualBlock(channels[0], channels[1]),
        stage2=_ResidualBlock(channels[1], channels[2]),
        stage3=_ResidualBlock(channels[2], channels[3]),
        head=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[3], classes)),
    )
    return nn.Sequential(layers)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_create_conv_bn(in_channels, out_channels, stride=2),
            nn.ReLU(inplace=True),
            *_create_conv_bn(out_channels, out_channels, stride=1),
        )
        self.shortcut = nn.Sequential(*_create_conv_bn(in_channels, out_channels, 2, kernel_size=1))

    def forward(self, features: Tensor) -> Tensor:
        return (self.residual(features) + self.shortcut(features)).relu_()


def _create_conv_bn(
    in_channels: int, out_channels: int, stride: int, kernel_size: int = 3
) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return [conv, nn.BatchNorm2d(out_channels)]


class Branches(nn.Module):
    """Runs one branch on each tile (scale) of a cortical mosaic, and averages their logits.

    That equals one linear layer on all their features.
    """

    def __init__(self, branches: Sequence[nn.Module]) -> None:
        super().__init__()
        self.branches, self.output_cache = nn.ModuleList(branches), OutputCache()

    def forward(self, mosaic: Tensor) -> Tensor:
        grid_size = math.isqrt(len(self.branches))
        tiles = (tile for row in mosaic.chunk(grid_size, 2) for tile in row.chunk(grid_size, 3))
        logits = [
            compute_logits(branch, Batch.wrap(tile), self.output_cache)
            for branch, tile in zip(self.branches, tiles, strict=True)
        ]
        return torch.stack(logits).mean(0)

"""Load five published robust networks and their test sets.

A directory holds each as `NAME.safetensors`, with the keys of the layers below. It also holds
`mnist-test.npz` and `cifar10-test.npz`: 8-bit NCHW `images` and `labels` in the standard order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torchvision.transforms import Normalize


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, stride):
        super().__init__()
        self.first = nn.Conv2d(in_channels, 32, 3, stride, 1)
        self.second = nn.Conv2d(32, 32, 3, 1, 1)
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(in_channels, 32, 1, stride)

    def forward(self, features):
        return torch.relu(self.skip(features) + self.second(torch.relu(self.first(features))))


def create_relu_layers(layer, widths, *settings):
    return [module for pair in pairwise(widths) for module in (layer(*pair, *settings), nn.ReLU())]


def create_head(*widths):
    return [nn.Flatten(), *create_relu_layers(nn.Linear, widths), nn.Linear(widths[-1], 10)]


def create_small_cnn():
    first, second = (
        create_relu_layers(nn.Conv2d, widths, 3) for widths in ((1, 32, 32), (32, 64, 64))
    )
    return [*first, nn.MaxPool2d(2), *second, nn.MaxPool2d(2), *create_head(1024, 200, 200)]


def create_strided_cnn(channels=1, side=28):
    convolutions = create_relu_layers(nn.Conv2d, (channels, 16, 32), 4, 2, 1)
    return [*convolutions, *create_head(2 * side**2, 100)]


def create_cnn_a():
    mean, std = np.array([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]) / 255
    return [Normalize(mean.tolist(), std.tolist()), *create_strided_cnn(3, 32)]


def create_resnet4b():
    normalize = Normalize([0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616])
    stem = create_relu_layers(nn.Conv2d, (3, 16), 3, 2, 1)
    blocks = [ResidualBlock(*block) for block in ((16, 2), (32, 1), (32, 2), (32, 1))]
    return [normalize, *stem, *blocks, *create_head(512, 100)]


@dataclass(frozen=True)
class Checkpoint:
    create_layers: Callable
    origin: str  # GitHub repository, commit and file
    budgets: dict[str, float]  # by norm; the L-infinity budget is the authors'
    published: str = ""  # robust accuracy (%) on all 10,000 test images


CHECKPOINTS = {
    "mnist_fast_fgsm": Checkpoint(
        create_strided_cnn,
        "locuslab/fast_adversarial 54f7287 MNIST/models/fgsm.pth",
        {"linf": 0.3, "l2": 2.0},
        "AutoAttack 82.93",
    ),
    "mnist_wk17a": Checkpoint(
        create_strided_cnn,
        "vtjeng/MIPVerify_data 35578a1 weights/mnist/WK17a/linf0.1/",
        {"linf": 0.1, "l2": 1.5},
        "exactly 95.62, by integer programming",
    ),
    "cifar_cnn_a_mix": Checkpoint(
        create_cnn_a,
        "Verified-Intelligence/alpha-beta-CROWN 8250d5f "
        "complete_verifier/models/sdp/cifar_cnn_a_mix.model",
        {"linf": 2 / 255, "l2": 0.5},
    ),
    "cifar_resnet4b": Checkpoint(
        create_resnet4b,
        "Verified-Intelligence/alpha-beta-CROWN 8250d5f "
        "complete_verifier/models/cifar10_resnet/resnet4b.pth",
        {"linf": 2 / 255, "l2": 0.5},
    ),
    "mnist_trades": Checkpoint(
        create_small_cnn,
        "liuye6666/adaptive_auto_attack c3650cd model_weights/TRADES/model_mnist_smallcnn.pt",
        {"linf": 0.3, "l2": 2.0},
        "AutoAttack 92.81, best known 92.46",
    ),
}


def load_checkpoint(directory, name, count=None, device="cpu"):
    """Return the network, and its first `count` test images and labels, on `device`."""
    network = nn.Sequential(*CHECKPOINTS[name].create_layers())
    network.load_state_dict(load_file(directory / f"{name}.safetensors"))
    data = np.load(directory / f"{'mnist' if name.startswith('mnist') else 'cifar10'}-test.npz")
    images, labels = (torch.from_numpy(data[key][:count]) for key in ("images", "labels"))
    network.eval().requires_grad_(False)
    return network.to(device), (images / 255).to(device), labels.long().to(device)

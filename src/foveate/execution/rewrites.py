"""In-place rewrites of a network's private copy that preserve its function and speed it up."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from foveate.execution.winograd import IndexCache, WinogradConv2d, is_winograd_applicable
from foveate.modules.references import get_package

_MAX_COLUMN_LENGTH = 48  # input values under a kernel; with more, `PackedStem` is faster


def fold_batch_norms(network: nn.Module, run: Callable[[], object]) -> None:
    """Fold each batch norm into the convolution before it.

    Hooks find the pairs during one call of `run`, which works on models that cannot be traced.
    """
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        return
    conv_outputs: dict[int, tuple[nn.Conv2d, Tensor, int]] = {}
    pair_counts: Counter[tuple[nn.Conv2d, nn.BatchNorm2d]] = Counter()
    call_counts: Counter[nn.Module] = Counter()

    def record_output(conv: nn.Conv2d, inputs: object, output: Tensor) -> None:
        call_counts[conv] += 1
        conv_outputs[id(output)] = conv, output, output._version

    def record_pair(norm: nn.BatchNorm2d, inputs: tuple[Tensor, ...]) -> None:
        call_counts[norm] += 1
        conv, _, version = conv_outputs.pop(id(inputs[0]), (None, None, None))
        if conv and version == inputs[0]._version and norm.running_var is not None:
            pair_counts[conv, norm] += 1

    hooks = [conv.register_forward_hook(record_output) for conv in _list_layers(network, nn.Conv2d)]
    for layer in network.modules():
        if type(layer).__name__ in ("BatchNorm2d", "BatchNormAct2d"):  # importing timm is slow
            hooks.append(layer.register_forward_pre_hook(record_pair))
    run()
    for hook in hooks:
        hook.remove()

    activations = {}
    for (conv, norm), count in pair_counts.items():
        if call_counts[conv] == call_counts[norm] == count:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)  # type: ignore[arg-type]
            activations[norm] = getattr(norm, "act", nn.Identity())
    _replace_layers(network, activations)


def replace_slow_layers(network: nn.Module, device: torch.device, bfloat16: bool) -> None:
    """Replace layers with the equivalents below that are faster on `device`."""
    is_cpu_float32 = device.type == "cpu" and not bfloat16
    use_winograd = is_cpu_float32 and torch.cpu.get_capabilities().get("avx2")
    pools, cache = _list_layers(network, nn.AdaptiveAvgPool2d), IndexCache()
    replacements: dict[nn.Module, nn.Module] = {
        pool: GlobalAvgPool() for pool in pools if pool.output_size in (1, (1, 1))
    }
    for layer in network.modules():
        if type(layer).__name__ == "Normalize" and get_package(layer) == "torchvision":
            replacements[layer] = Affine(layer.mean, layer.std, device)
    for conv in _list_layers(network, nn.Conv2d):
        if conv.groups > 1 or conv.dilation != (1, 1):
            continue
        is_zero_padded = conv.padding_mode == "zeros"
        is_stem = is_zero_padded and conv.in_channels <= 3 and not isinstance(conv.padding, str)
        if is_stem and is_cpu_float32 and conv.weight[0].numel() <= _MAX_COLUMN_LENGTH:
            replacements[conv] = ColumnStem(conv)
        elif is_stem and conv.stride[0] == conv.stride[1] > 1:
            replacements[conv] = PackedStem(conv)
        elif conv.padding == (0, 0) and conv.weight.numel() > 2**22:
            replacements[conv] = DenseHead(conv)
        elif is_zero_padded and use_winograd and is_winograd_applicable(conv):
            replacements[conv] = WinogradConv2d(conv, cache)
    _replace_layers(network, replacements)


class Affine(nn.Module):
    """torchvision's `Normalize`, which reads from the device on every call, as one operation."""

    scale: Tensor
    offset: Tensor

    def __init__(self, mean: Any, std: Any, device: torch.device) -> None:
        super().__init__()
        mean, std = (torch.as_tensor(x, device=device).float().view(-1, 1, 1) for x in (mean, std))
        self.register_buffer("scale", 1 / std)
        self.register_buffer("offset", -mean / std)

    def forward(self, images: Tensor) -> Tensor:
        return torch.addcmul(self.offset, images, self.scale)


class ColumnStem(nn.Module):
    """A convolution of an image, whose backward pass is a matrix product and `fold` (col2im).

    oneDNN pads the few channels to a full vector, which makes its own up to 7 times slower.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, images: Tensor) -> Tensor:
        return _ConvolveImage.apply(images, self.conv)


class _ConvolveImage(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, conv: nn.Conv2d) -> Tensor:
        context.conv, context.size = conv, images.shape[2:]
        return conv(images)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        conv = context.conv
        columns = conv.weight.flatten(1).T @ gradient.flatten(2)
        return F.fold(columns, context.size, conv.kernel_size, 1, conv.padding, conv.stride), None


class PackedStem(nn.Module):
    """A convolution of stride s, computed with stride 1 on s x s blocks (space-to-depth).

    The backward kernels for a strided convolution of an image are slow.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.stride, self.kernel_size = conv.stride[0], conv.kernel_size
        self.padding = [int(side) for side in conv.padding]
        self.channel_padding = -conv.in_channels % 4  # vector units need multiples of 4
        bottom, right = (-side % self.stride for side in self.kernel_size)
        weight = self._pack(F.pad(conv.weight, (0, right, 0, bottom, 0, self.channel_padding)))
        self.conv = nn.Conv2d(1, 1, 1, device="meta")
        self.conv.weight, self.conv.bias = nn.Parameter(weight, requires_grad=False), conv.bias

    def forward(self, images: Tensor) -> Tensor:
        padding = [0, self.channel_padding]
        for side, pad, kernel in zip(images.shape[2:], self.padding, self.kernel_size, strict=True):
            block_count = (side + 2 * pad - kernel) // self.stride + math.ceil(kernel / self.stride)
            padding = [pad, block_count * self.stride - side - pad, *padding]
        return self.conv(self._pack(F.pad(images.to(self.conv.weight.dtype), padding)))

    def _pack(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 2, 3, 1).contiguous()  # two copies are faster than a scatter
        blocks = pixels.unflatten(2, (-1, self.stride)).unflatten(1, (-1, self.stride))
        return blocks.transpose(2, 3).flatten(3).permute(0, 3, 1, 2)


class DenseHead(nn.Module):
    """An unpadded convolution, computed as a linear layer if its kernel covers the whole input.

    A CPU convolution reorders its weights on every call, which dominates a small batch through the
    head of timm's VGG.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[2:] != self.conv.kernel_size:
            return self.conv(features)
        flat, weight = (t.permute(0, 2, 3, 1).flatten(1) for t in (features, self.conv.weight))
        return F.linear(flat, weight, self.conv.bias)[..., None, None]


class GlobalAvgPool(nn.Module):
    """Keeps the gradient channels-last; torch's is channels-first, which slows earlier layers."""

    def forward(self, features: Tensor) -> Tensor:
        return features.permute(0, 2, 3, 1).mean((1, 2))[..., None, None]


def _list_layers[Layer](network: nn.Module, layer_type: type[Layer]) -> list[Layer]:
    """Return the layers of exactly `layer_type`; a subclass may compute something else."""
    return [layer for layer in network.modules() if type(layer) is layer_type]


def _replace_layers(network: nn.Module, replacements: Mapping[Any, nn.Module]) -> None:
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if child in replacements:
                setattr(parent, name, replacements[child])

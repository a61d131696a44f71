"""Differentiable float32 equivalents of torch's int8 operators."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from foveate.core.dispatch import get_operator_name


class DequantizedMode(TorchFunctionMode):
    """Runs quantised operators in float32, with fake quantisation of their activations."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = get_operator_name(func), kwargs or {}
        if name == "quantize_per_tensor" and torch.is_tensor(args[0]):
            return _fake_quantize(*args, *kwargs.values())
        if name in ("dequantize", "dequantize_per_tensor") and _is_float_tensor(args[0]):
            return args[0]
        if name in ("linear", "conv2d") and len(args) > 1:
            args = (args[0], dequantize_weight(args[1]), *args[2:])
        if not str(getattr(func, "overloadpacket", func)).startswith("quantized."):
            return func(*args, **kwargs)
        # A static operator ends with its output's scale and zero point; a dynamic one has neither.
        *inputs, scale, zero_point = [*args, *kwargs.values()] + [None, None] * ("dynamic" in name)
        base_name = name.replace("_relu", "").removesuffix("_fp16").removesuffix("_dynamic")
        base_name = name if name == "leaky_relu" else base_name
        if base_name not in _FLOAT_OPERATORS:
            return func(*args, **kwargs)
        output = _FLOAT_OPERATORS[base_name](*inputs)
        output = F.relu(output) if "_relu" in name.removeprefix(base_name) else output
        return output if scale is None else _fake_quantize(output, scale, zero_point)


def has_dynamic_quantization(model: nn.Module) -> bool:
    """Return whether `model` uses dynamic int8, whose scale depends on the whole batch."""
    return any(
        "quantized.dynamic" in type(layer).__module__
        or (isinstance(layer, torch.fx.GraphModule) and "choose_qparams.tensor" in layer.code)
        for layer in model.modules()
    )


def dequantize_weight(weight: Any) -> Any:
    """Return the float values of a torchao-quantised `weight`, and any other value unchanged."""
    is_quantized = type(weight).__module__.startswith("torchao.") and isinstance(weight, Tensor)
    return weight.dequantize() if is_quantized else weight


def _is_float_tensor(value: Any) -> bool:
    return type(value) is Tensor and value.is_floating_point()


def _fake_quantize(inputs: Tensor, scale: Any, zero_point: Any, *levels: Any) -> Tensor:
    """Round and clip `inputs`. `levels` is (dtype,), or (min, max, dtype) in an exported graph."""
    low, high = levels[:2] if levels[1:] else (-128, 127) if torch.qint8 in levels else (0, 255)
    return torch.fake_quantize_per_tensor_affine(inputs, float(scale), int(zero_point), low, high)


def _run_conv2d(inputs: Tensor, packed: Any, *_: object) -> Tensor:
    weight, bias = packed.unpack()
    settings = packed.stride(), packed.padding(), packed.dilation(), packed.groups()
    return F.conv2d(inputs, weight.dequantize(), bias, *settings)


def _run_linear(inputs: Tensor, packed: Any, *_: object) -> Tensor:
    weight, bias = packed.__getstate__()[0][:2]
    return F.linear(inputs, weight.dequantize(), bias)


def _run_batch_norm(
    inputs: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)


_FLOAT_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "conv2d": _run_conv2d,
    "linear": _run_linear,
    "batch_norm2d": _run_batch_norm,
    "add": torch.add,
    "mul": torch.mul,
    "cat": torch.cat,
    "matmul": torch.matmul,
    "softmax": torch.softmax,
    "sigmoid": torch.sigmoid,
    "hardswish": F.hardswish,
    "leaky_relu": F.leaky_relu,
    "layer_norm": F.layer_norm,
}

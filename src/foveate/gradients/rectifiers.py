"""A backward pass that gives rectifiers a softplus's derivative. The forward pass stays exact.

Adversarial training leaves many units just below zero, where the true gradient vanishes.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveate.core.dispatch import OperatorMode, get_operator_name

# Maps each rectifier's arguments to its (negative slope, lower threshold, upper threshold).
_RECTIFIERS: dict[str, Callable[..., tuple[float, Any, Any]]] = {
    "relu": lambda: (0, 0, None),
    "relu6": lambda: (0, 0, 6),
    "leaky_relu": lambda negative_slope=0.01: (negative_slope, 0, None),
    "hardtanh": lambda min_val=-1, max_val=1: (0, min_val, max_val),
    "clamp_min": lambda min: (0, min, None),
    "clamp": lambda min=None, max=None: (0, min, max),
}
_AUTOGRAD_NODES = ("Relu", "LeakyRelu", "Hardtanh", "Clamp")


@contextmanager
def soften_rectifiers(softness: float | Tensor) -> Iterator[None]:
    """Smooth each enclosed rectifier's derivative over `softness` times the RMS of its input."""
    # TorchScript's optimiser would fuse the nodes that receive the hooks.
    with _RectifierRecorder(softness) as recorder, torch.jit.optimized_execution(False):
        yield
    for output, derivative in recorder.records:
        if (node := output.grad_fn) is not None and node.name().startswith(_AUTOGRAD_NODES):
            node.register_hook(partial(_scale_gradient, derivative))


class _RectifierRecorder(OperatorMode):
    """Records each rectifier's output and smoothed derivative."""

    def __init__(self, softness: float | Tensor) -> None:
        super().__init__()
        self.softness = softness
        self.records: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        get_parameters, kwargs = _RECTIFIERS.get(get_operator_name(func)), kwargs or {}
        if get_parameters and args[0].requires_grad and args[0].ndim > 1:
            slope, low, high = get_parameters(*args[1:], **kwargs)
            # Any other clamp keeps pixels in range, or a logarithm finite.
            if not any(map(torch.is_tensor, (low, high))) and low == 0 and (high or math.inf) > 1:
                derivative = self._compute_derivative(args[0], slope, high)  # before an in-place op
                self.records.append((output := func(*args, **kwargs), derivative))
                return output
        return func(*args, **kwargs)

    def _compute_derivative(self, inputs: Tensor, slope: float, high: float | None) -> Tensor:
        # A token sequence may have the batch as its second axis, so each token has its own RMS.
        axes = [-1] if inputs.ndim == 3 else list(range(1, inputs.ndim))
        norm = torch.linalg.vector_norm(inputs, dim=axes, keepdim=True)
        scale = math.prod(inputs.shape[axis] for axis in axes) ** -0.5
        width = norm.mul_(self.softness * scale).add_(1e-12)
        derivative = (inputs / width).sigmoid_()
        if high is not None:
            derivative -= ((inputs - high) / width).sigmoid_()
        return derivative.mul_(1 - slope).add_(slope) if slope else derivative


def _scale_gradient(scale: Tensor, _: object, grad_outputs: tuple[Any]) -> tuple[Tensor | None]:
    return (None if grad_outputs[0] is None else scale.mul_(grad_outputs[0]),)

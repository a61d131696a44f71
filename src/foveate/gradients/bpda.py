"""Backward pass differentiable approximation (BPDA; Athalye et al. 2018)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveate.core.dispatch import get_operator_name

_FIRST_LAYER_OPERATORS = {"conv2d", "linear", "matmul", "mm"}


class BPDA(TorchFunctionMode):
    """Treats everything between `image` and the first layer as the identity in the backward pass.

    This bypasses preprocessing whose gradient misleads, or which computes gradients itself. If the
    model's input `is_detached` from `image`, a layer whose input requires a gradient anyway, or
    which runs under `no_grad`, is still part of the preprocessing. Forward values do not change.
    """

    def __init__(self, image: Tensor, is_detached: bool) -> None:
        super().__init__()
        self.image: Tensor | None = image  # None once the first layer has run
        self.is_detached = is_detached

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = get_operator_name(func).partition("_")[0]  # int8 has `conv2d_relu` and the like
        is_layer = name in _FIRST_LAYER_OPERATORS and (name != "conv2d" or _is_dense(*args[:2]))
        if is_layer and (surrogate := self._resize_image_like(args[0])) is not None:
            args, self.image = (redirect_gradient(surrogate, args[0]), *args[1:]), None
        return func(*args, **kwargs or {})

    def _resize_image_like(self, inputs: Tensor) -> Tensor | None:
        """Return the image in the shape of `inputs`, or None unless they are the first layer's."""
        has_own_grad_mode = inputs.requires_grad or not torch.is_grad_enabled()
        if self.image is None or (self.is_detached and has_own_grad_mode):
            return None
        if inputs.ndim == 4 and inputs.shape[:2] == self.image.shape[:2]:
            return F.interpolate(self.image, inputs.shape[2:], mode="bilinear")
        return self.image.flatten(1) if inputs.shape == self.image.flatten(1).shape else None


def redirect_gradient(surrogate: Tensor, value: Tensor) -> Tensor:
    """Return a copy of `value` whose gradient flows to `surrogate` (straight-through estimator)."""
    with torch.enable_grad():
        return _StraightThrough.apply(surrogate, [value])  # autograd ignores a tensor in a list


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, surrogate: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _is_dense(image: Tensor, weight: object) -> bool:
    """Return False for a convolution that keeps the channel count or is grouped, such as a blur."""
    if not isinstance(weight, Tensor):  # packed int8 weights
        return True
    return len(weight) != image.shape[1] and weight.shape[1] == image.shape[1]

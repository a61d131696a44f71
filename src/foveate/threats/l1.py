"""The L1 threat."""

import torch
from torch import Tensor

from foveate.data.per_image import unsqueeze_chw
from foveate.threats.base import Ball, compute_linf_norm


class L1(Ball):
    """The L1 ball. Steps follow the gradient, since steepest ascent would change only one value."""

    title = "L1"

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().sum((1, 2, 3))

    def slope(self, gradient: Tensor) -> Tensor:
        return compute_linf_norm(gradient)

    def shrink(self, delta: Tensor, radius: Tensor) -> Tensor:
        magnitudes, threshold = delta.abs(), torch.zeros_like(radius)
        for _ in range(11):  # Newton's method on the soft threshold, which needs no sort
            shrunk = (magnitudes - unsqueeze_chw(threshold)).relu_()
            excess = (shrunk.sum((1, 2, 3)) - radius).clamp_min(0)
            threshold = threshold + excess / shrunk.sign_().sum((1, 2, 3)).clamp_min(1)
        # Newton's method converges from outside the ball, so rescale to remove the last excess.
        delta = magnitudes.sub_(unsqueeze_chw(threshold)).relu_().copysign_(delta)
        return super().shrink(delta, radius)

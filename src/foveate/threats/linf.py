"""The L-infinity threat."""

from torch import Tensor

from foveate.core.errors import require
from foveate.data.per_image import unsqueeze_chw
from foveate.threats.base import Ball, compute_linf_norm


class Linf(Ball):
    """The L-infinity ball: no pixel value changes by more than `eps`, which is from 0 to 1."""

    title = "L-infinity"
    default_budgets = (1 / 255, 2 / 255, 4 / 255)

    def __post_init__(self) -> None:
        super().__post_init__()
        eps = self.eps or 0
        require(
            eps <= 1,
            f"eps is in [0, 1] pixel units, so {eps:g} allows any image. Did you mean {eps:g}/255?",
        )

    def size(self, delta: Tensor) -> Tensor:
        return compute_linf_norm(delta)

    def step(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def shrink(self, delta: Tensor, radius: Tensor) -> Tensor:
        return delta.clamp(unsqueeze_chw(-radius), unsqueeze_chw(radius))

    def project(self, pixels: Tensor, source: Tensor) -> Tensor:
        if self.eps is not None:  # no rounding allowance: errors do not accumulate in this norm
            pixels.sub_(source).clamp_(-self.eps, self.eps).add_(source)
        return pixels.clamp_(0, 1)

"""The threat interface, and its base classes for norm balls and for subsets of another threat."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from foveate.core import rng
from foveate.core.errors import FoveateError, require, require_range
from foveate.data.batch import Batch
from foveate.data.per_image import PerImageRecord, unsqueeze_chw


class Threat(PerImageRecord, ABC):
    """The set of allowed adversarial examples for each image.

    `pixels` (examples), `source` (clean images in [0, 1]), `delta` (perturbations) and `gradient`
    are NCHW tensors. A tensor field has a row for each image, and is indexed with the images.
    """

    @property
    @abstractmethod
    def ball(self) -> "Ball":
        """The norm and the budget."""

    @abstractmethod
    def at(self, eps: float | None) -> Self:
        """Return this threat with the budget `eps`. None is unbounded."""

    @abstractmethod
    def project(self, pixels: Tensor, source: Tensor) -> Tensor:
        """Return allowed examples near `pixels`, which may be overwritten."""

    @abstractmethod
    def contains(self, pixels: Tensor, source: Tensor) -> Tensor:
        """Return an (N,) mask of the examples that are allowed."""

    def restrict(self, delta: Tensor) -> Tensor:
        """Return a perturbation or gradient `delta` with zeros where pixels may not change."""
        return delta

    def rounded(self, pixels: Tensor, source: Tensor) -> Tensor:
        """Return `pixels` rounded to allowed values, if the set is discrete. The judge calls it."""
        return pixels

    def fitted(self, source: Batch) -> Self:
        """Return this threat with its tensors in the shape and on the device of `source`."""
        return self

    @property
    def budget(self) -> float:
        """The ball's eps, or infinity if it is unbounded."""
        return math.inf if self.ball.eps is None else self.ball.eps

    @property
    def radius(self) -> float:
        """The distance to the boundary in multiples of `step`; for a norm, the budget."""
        return self.budget

    def size(self, delta: Tensor) -> Tensor:
        """Return the (N,) norms of `delta`."""
        return self.ball.size(delta)

    def step(self, gradient: Tensor) -> Tensor:
        """Return the direction of steepest ascent along `gradient` that has norm one."""
        return self.ball.step(self.restrict(gradient))

    def __bool__(self) -> bool:
        return True  # truth must not depend on `__len__`, which needs a per-image field

    def __str__(self) -> str:
        """Return the name and the settings except `eps`. Runs store this string."""
        settings = []
        for value in (getattr(self, field.name) for field in fields(self) if field.name != "eps"):
            if torch.is_tensor(value):
                value = f"{rng.hash_to_key(value.tolist()) % 16**8:08x}"
            settings.append(str(value))
        return type(self).__name__.lower() + (f"({', '.join(settings)})" if settings else "")


@dataclass
class Ball(Threat):
    """All images in [0, 1] within `eps` of the clean image in a norm.

    Subclasses define `size`, and may set `default_budgets` for audits and accuracy curves.

    Args:
        eps: The budget in [0, 1] pixel units, as a number or text like `4/255`. None is unbounded.
    """

    title: ClassVar[str] = ""
    default_budgets: ClassVar[tuple[float, ...]] = ()

    eps: float | None = None

    def __post_init__(self) -> None:
        self.eps = None if self.eps is None else parse_eps(self.eps)
        require_range("eps", self.eps, 0)

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor:
        """Return the (N,) norms of `delta`."""

    def step(self, gradient: Tensor) -> Tensor:
        return self.unit(gradient)

    def slope(self, gradient: Tensor) -> Tensor:
        """Return the (N,) dual norms of `gradient`: the linear gain from a budget of one."""
        return (gradient * self.step(gradient)).sum((1, 2, 3))

    def shrink(self, delta: Tensor, radius: Tensor) -> Tensor:
        """Return a perturbation near `delta` whose norms are at most the (N,) `radius`."""
        return delta * unsqueeze_chw((radius / self.size(delta).clamp_min(1e-30)).clamp_max(1))

    def unit(self, delta: Tensor) -> Tensor:
        """Return `delta` scaled to norm one. A zero perturbation stays zero."""
        scale = compute_linf_norm(delta)  # without it, squaring a tiny gradient underflows
        delta = delta / unsqueeze_chw(scale.where(scale > 0, 1))
        return delta.div_(unsqueeze_chw(self.size(delta).clamp_min(1e-30)))

    @property
    def ball(self) -> "Ball":
        return self

    def at(self, eps: float | None) -> Self:
        return replace(self, eps=eps)

    def project(self, pixels: Tensor, source: Tensor) -> Tensor:
        pixels = pixels.clamp_(0, 1)  # first, so that no budget is spent outside [0, 1]
        if self.eps is None:
            return pixels
        rounding_error = 2e-8 * self.size(torch.ones_like(source[:1]))  # of adding `source` back
        delta = self.shrink(pixels.sub_(source), (self.eps - rounding_error).clamp_min(0))
        return delta.add_(source).clamp_(0, 1)

    def contains(self, pixels: Tensor, source: Tensor) -> Tensor:
        limit = self.budget * (1 + 1e-5) + 2e-7  # a tolerance for float32 rounding
        is_in_range = (pixels.amin((1, 2, 3)) >= 0) & (pixels.amax((1, 2, 3)) <= 1)
        return is_in_range & (self.size(pixels - source) <= limit)


@dataclass
class Narrowed(Threat):
    """A subset of the threat `within`. Subclasses extend `project` and `contains`."""

    within: Threat

    @property
    def ball(self) -> Ball:
        return self.within.ball

    @property
    def radius(self) -> float:
        return self.within.radius

    def at(self, eps: float | None) -> Self:
        return replace(self, within=self.within.at(eps))

    def fitted(self, source: Batch) -> Self:
        return replace(self, within=self.within.fitted(source))

    def project(self, pixels: Tensor, source: Tensor) -> Tensor:
        return self.within.project(pixels, source)

    def contains(self, pixels: Tensor, source: Tensor) -> Tensor:
        return self.within.contains(pixels, source)

    def restrict(self, delta: Tensor) -> Tensor:
        return self.within.restrict(delta)

    def rounded(self, pixels: Tensor, source: Tensor) -> Tensor:
        return self.within.rounded(pixels, source)


def parse_eps(eps: object) -> float:
    """Parse one budget from a number, an array of one value, or text such as `4/255`."""
    values = np.asarray(eps.detach().cpu() if isinstance(eps, Tensor) else eps, dtype=object)
    require(
        values.size == 1,
        f"eps must be one number for all images, got {values.size} numbers. Use accuracy_curve "
        "for several budgets, or MinimumNorm for each image's smallest perturbation.",
    )
    if isinstance(value := values.item(), int | float):
        return value
    numerator, _, denominator = str(value).partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        raise FoveateError(f"eps must be a number such as 4/255 or 0.01, got {value!r}.") from None


def compute_linf_norm(delta: Tensor) -> Tensor:
    """Return the (N,) L-infinity norms of `delta`. On a CPU this is faster than `vector_norm`."""
    return torch.maximum(delta.amax((1, 2, 3)), -delta.amin((1, 2, 3)))

"""Selection of the backward pass that gives a model's most useful input gradient."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Flag, auto
from itertools import islice

import torch
from torch import Tensor

from foveate.core import rng
from foveate.core.errors import FoveateError, summarize_error
from foveate.core.precision import use_default_autograd_mode
from foveate.data.batch import Batch

Loss = Callable[[Tensor, Tensor], Tensor]  # (logits, their indices in the batch) -> (N,) losses
MIN_ASCENT_RATIO = 0.8  # a gradient is adequate if it achieves this fraction of the best ascent
_STEP_SIZES = (4 / 255, 32 / 255)  # the larger crosses even coarse quantisation levels


class BackwardMode(Flag):
    """How input gradients are computed."""

    AUTOGRAD = 0
    UNBLOCKED = auto()  # through `detach`, rounding and the like; see `run_unblocked`
    BPDA = auto()  # with all preprocessing as the identity


# In order of preference.
_MODES = BackwardMode.AUTOGRAD, *BackwardMode, BackwardMode.UNBLOCKED | BackwardMode.BPDA


def compute_gradient(loss: Tensor, pixels: Tensor) -> Tensor:
    """Return the gradient of the scalar `loss` in `pixels`, or zeros if no graph connects them."""
    if not loss.requires_grad:
        return torch.zeros_like(pixels)
    return torch.autograd.grad(loss, pixels, materialize_grads=True)[0]


def project_logits(logits: Tensor, keys: Tensor) -> Tensor:
    """Return (N,) random projections of `logits`, invariant to adding a constant to a row."""
    weights = rng.sample_normal(keys, logits.shape[1])
    return (logits * (weights - weights.mean(1, keepdim=True))).sum(1)


def measure_ascent(
    forward: Callable[[Batch], Tensor], images: Batch, gradient: Tensor, step_sizes: Sequence[float]
) -> float:
    """Return the central differences of `project_logits` along the gradient's sign, summed."""

    def evaluate_step(step_size: float) -> float:
        pixels = images.pixels.add(gradient.sign(), alpha=step_size).clamp_(0, 1)
        return float(project_logits(forward(images.with_pixels(pixels)), images.ids).sum())

    return sum(evaluate_step(size) - evaluate_step(-size) for size in step_sizes)


@dataclass(frozen=True)
class BackwardSelector:
    """Compares backward modes by the gradient of `project_logits` on one or two `images`."""

    images: Batch
    compute_gradient: Callable[[BackwardMode, Batch, Loss], Tensor]
    compute_logits: Callable[[Batch], Tensor] | None  # None if the logits are not repeatable

    def select_mode(self) -> BackwardMode:
        """Return the simplest mode whose ascent is at least `MIN_ASCENT_RATIO` of the best."""
        if replace(self, images=self.images[:1])._is_unchanged_by_unblocking():
            return BackwardMode.AUTOGRAD
        gradients = dict(self._try_modes(_MODES))
        modes = [mode for mode, gradient in gradients.items() if gradient.any()]
        if len(modes) < 2 or self.compute_logits is None:
            return next(iter(modes or gradients))
        ascents = {
            mode: measure_ascent(self.compute_logits, self.images, gradients[mode], _STEP_SIZES)
            for mode in modes
        }
        threshold = MIN_ASCENT_RATIO * max(ascents.values())
        return next((mode for mode in modes if ascents[mode] >= threshold), modes[0])

    def select_bpda_mode(self, mode: BackwardMode) -> BackwardMode:
        """Return `mode` with BPDA; if that fails to run, BPDA alone; and failing that, `mode`."""
        return next(self._try_modes((mode | BackwardMode.BPDA, BackwardMode.BPDA, mode)))[0]

    def _is_unchanged_by_unblocking(self) -> bool:
        gradients = dict(islice(self._try_modes(_MODES), 2))
        if gradients.keys() != {BackwardMode.AUTOGRAD, BackwardMode.UNBLOCKED}:
            return False
        plain, unblocked = gradients.values()
        return bool((plain - unblocked).norm() < 1e-3 * plain.norm())

    def _try_modes(self, modes: Sequence[BackwardMode]) -> Iterator[tuple[BackwardMode, Tensor]]:
        """Yield each mode that runs, with its gradient. Raise FoveateError if none does."""

        def compute_loss(logits: Tensor, indices: Tensor) -> Tensor:
            return project_logits(logits, self.images.ids[indices])

        errors: list[Exception] = []
        for mode in modes:
            try:
                # A mode that is not selected may warn, for example of a missing derivative.
                with use_default_autograd_mode(), warnings.catch_warnings(action="ignore"):
                    gradient = self.compute_gradient(mode, self.images, compute_loss)
            except (FoveateError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                errors.append(error)
            else:
                yield mode, gradient
        if len(errors) == len(modes):
            message = f"The model runs, but its backward pass fails ({summarize_error(errors[0])})."
            raise FoveateError(message) from errors[0]

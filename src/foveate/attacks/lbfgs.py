"""Szegedy et al.'s box-constrained L-BFGS attack, as in Luo et al.'s supplement, section 1.1."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.linalg import vecdot

from foveate.attacks.descent import Descent
from foveate.attacks.line_search import run_line_search
from foveate.attacks.sign import Sign
from foveate.attacks.state import State
from foveate.data.per_image import PerImageRecord
from foveate.evaluation.goal import Goal
from foveate.threats import Linf, Norm

_HISTORY_SIZE = 4
_SLOT_COUNT = _HISTORY_SIZE + 1


@dataclass
class QuasiNewton(PerImageRecord):
    """Minimises f(x) + penalty * |x|_1 over lower <= x <= upper from x = 0, for (N, D) points.

    This is batched L-BFGS, with the penalty handled as in OWL-QN (Andrew and Gao 2007). Each step
    evaluates every problem once, so a problem that is backtracking does not delay the others.
    """

    point: Tensor  # the last accepted one
    value: Tensor  # of the penalised objective at `point`
    gradient: Tensor  # of f at `point`
    pseudo_gradient: Tensor  # of the penalised objective; zero where a bound or the penalty fixes x
    direction: Tensor
    step_size: Tensor  # the multiple of `direction` being tried
    scale: Tensor  # the initial inverse Hessian, as a multiple of the identity
    point_changes: Tensor  # (N, history, D), a ring buffer
    gradient_changes: Tensor  # (N, history, D)
    inverse_curvatures: Tensor  # (N, history): 1 / (their dot product), or zero in an empty slot
    update_count: Tensor
    penalty: Tensor

    @classmethod
    def from_origin(cls, template: Tensor, penalty: Tensor, first_step: Tensor) -> Self:
        """Start at zeros like `template`. `first_step` is the first unpenalised step's L2 norm."""
        count, size = template.shape
        return cls(
            point=torch.zeros_like(template),
            value=template.new_full((count,), torch.inf),
            gradient=torch.zeros_like(template),
            pseudo_gradient=torch.zeros_like(template),
            direction=torch.zeros_like(template),
            step_size=template.new_ones(count),
            scale=first_step.clone(),
            point_changes=template.new_zeros(count, _SLOT_COUNT, size),
            gradient_changes=template.new_zeros(count, _SLOT_COUNT, size),
            inverse_curvatures=template.new_zeros(count, _SLOT_COUNT),
            update_count=template.new_zeros(count, dtype=torch.int64),
            penalty=penalty,
        )

    @property
    def is_stalled(self) -> Tensor:
        return (self.step_size < 1 / 64) | ~self.direction.any(1)

    def reduce_penalty(self, mask: Tensor) -> None:
        """Divide the penalty by 4 for the problems in the (N,) `mask`."""
        reduction = 0.75 * self.penalty * mask
        self.value = self.value - reduction * self.point.abs().sum(1)
        self.penalty = self.penalty - reduction
        self.step_size = torch.where(mask & self.is_stalled, 1, self.step_size)

    def take_step(
        self, trial: Tensor, value: Tensor, gradient: Tensor, lower: Tensor, upper: Tensor
    ) -> Tensor:
        """Return the next trial point, given the `value` and `gradient` of f at `trial`."""
        value = value + self.penalty * trial.abs().sum(1)
        point_change = trial - self.point
        is_accepted = value <= self.value + 1e-4 * vecdot(self.pseudo_gradient, point_change)
        self.step_size = torch.where(is_accepted, 1, self.step_size / 2)
        self._update_history(point_change, gradient - self.gradient, is_accepted)
        is_first, self.value = self.value.isinf(), torch.where(is_accepted, value, self.value)
        self.point = torch.where(is_accepted[:, None], trial, self.point)
        self.gradient = torch.where(is_accepted[:, None], gradient, self.gradient)

        penalty = self.penalty[:, None]
        at_zero = self.gradient.clamp(-penalty, penalty).neg_()
        slope = self.gradient + torch.where(self.point == 0, at_zero, penalty * self.point.sign())
        is_free = torch.where(slope > 0, self.point > lower, self.point < upper)
        self.pseudo_gradient = slope * is_free
        gradient_norm = self.gradient.norm(dim=1).add(1e-30)
        self.scale = torch.where(is_first, self.scale / gradient_norm, self.scale)
        self.direction = self._apply_inverse_hessian(self.pseudo_gradient).neg_()
        self.direction *= self.direction * self.pseudo_gradient < 0
        trial = torch.addcmul(self.point, self.direction, self.step_size[:, None])
        return trial.mul_(trial * self.point >= 0).clamp_(lower, upper)  # stay in the orthant

    def _update_history(
        self, point_change: Tensor, gradient_change: Tensor, is_accepted: Tensor
    ) -> None:
        gradient_change *= point_change != 0
        curvature = vecdot(point_change, gradient_change)
        is_convex = is_accepted & (curvature > 0)
        # The ring buffer has a spare slot, so this write replaces no entry that is in use.
        slots = self._get_slots(self.update_count)
        self.point_changes[slots], self.gradient_changes[slots] = point_change, gradient_change
        self.inverse_curvatures[slots] = 1 / curvature
        self.update_count = self.update_count + is_convex
        # Where f is concave the quadratic model is invalid, and a longer step can only help.
        doubled = torch.where(is_accepted & self.value.isfinite(), 2 * self.scale, self.scale)
        estimate = curvature / vecdot(gradient_change, gradient_change)
        self.scale = torch.where(is_convex, estimate, doubled)

    def _get_slots(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return torch.arange(len(self), device=positions.device), positions % _SLOT_COUNT

    def _apply_inverse_hessian(self, vector: Tensor) -> Tensor:
        """Run the two-loop recursion, in the usual notation."""
        vector, terms = vector.clone(), []
        for age in range(_HISTORY_SIZE):
            slots = self._get_slots(self.update_count - 1 - age)
            s, y = self.point_changes[slots], self.gradient_changes[slots]
            rho = self.inverse_curvatures[slots]
            alpha = rho * vecdot(s, vector)
            vector.addcmul_(y, alpha[:, None], value=-1)
            terms.append((s, y, rho, alpha))
        vector *= self.scale[:, None]
        for s, y, rho, alpha in reversed(terms):
            vector.addcmul_(s, (alpha - rho * vecdot(y, vector))[:, None])
        return vector


@dataclass
class _Memory(PerImageRecord):
    optimizer: QuasiNewton
    first_gradient: Tensor
    is_adversarial: Tensor  # the hinge loss is zero


@dataclass(frozen=True, kw_only=True)
class LBFGS(Descent[_Memory]):
    """Minimises the label's probability plus an L1 penalty until the label leaves the top k.

    A line search then finds the smallest adversarial multiple of that perturbation. The penalty is
    reduced where L-BFGS stalls; if that fails too, the line search follows the first gradient.
    It takes `Descent`'s arguments, except `eps`.

    Args:
        penalty: The paper's eta: the weight of the L1 norm at the network's input, in 0-255 units.
    """

    takes_eps = "never"
    is_capturable = True

    norm: Norm = "l1"
    steps: int = 30
    penalty: float = 1e-6
    each_vote: bool = False

    def objective(self, goal: Goal, logits: Tensor) -> Tensor:
        # The hinge is in `step`, which stops an image once its loss would be zero.
        log_probability = goal.get_label_logits(logits.log_softmax(1))
        return -log_probability if goal.targeted else log_probability.exp()

    def init(self, state: State[_Memory]) -> _Memory:
        source = state.source
        area = source.sizes.prod(1)
        first_step = 0.1 / 255 * (area * source.pixels.shape[1]).sqrt()
        penalty = 255 * self.penalty * state.judge.runner.input_pixels / area
        optimizer = QuasiNewton.from_origin(source.pixels.flatten(1), penalty, first_step)
        is_adversarial = torch.zeros_like(state.rows, dtype=torch.bool)
        return _Memory(optimizer, torch.zeros_like(source.pixels), is_adversarial)

    def step(self, state: State[_Memory], logits: Tensor, gradient: Tensor) -> Tensor:
        memory, source = state.memory, state.source.pixels.flatten(1)
        is_first = torch.as_tensor(state.iteration, device=gradient.device) == 0
        memory.first_gradient = gradient.where(is_first, memory.first_gradient)
        memory.is_adversarial |= (state.goal.margin(logits) <= 0) & ~is_first
        optimizer, loss = memory.optimizer, self.objective(state.goal, logits)
        delta = state.pixels.flatten(1) - source
        next_delta = optimizer.take_step(delta, loss, gradient.flatten(1), -source, 1 - source)
        next_delta = torch.where(memory.is_adversarial[:, None], delta, next_delta)
        state.pixels = next_delta.add_(source).clamp_(0, 1).view_as(state.pixels)
        optimizer.reduce_penalty(optimizer.is_stalled | (state.iteration >= self.steps // 2))
        return memory.is_adversarial

    def finish(self, state: State[_Memory]) -> None:
        judge, rows, memory = state.judge, state.rows, state.memory
        start = state.pixels.new_tensor(0.3)
        run_line_search(judge, rows, state.pixels - state.source.pixels, start)
        has_failed = ~memory.is_adversarial | ~judge.ruling().is_confirmed[rows]
        direction = -Linf().unit(memory.first_gradient[has_failed])
        run_line_search(judge, rows[has_failed], direction, start / 255)
        # A saturated probability's gradient underflows to zero. Sign's log-odds gradient does not.
        is_saturated = ~memory.first_gradient.flatten(1).any(1)
        Sign(seed=self.seed).search(judge, rows[is_saturated])

"""Projected gradient descent (Madry et al. 2018) with momentum and a step-size schedule."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from foveate.attacks.best_example import BestExample
from foveate.attacks.descent import Descent
from foveate.attacks.state import State
from foveate.core import rng
from foveate.core.errors import require, require_choice, require_positive, require_range
from foveate.data.per_image import PerImageRecord, unsqueeze_chw
from foveate.evaluation.judge import Judge
from foveate.evaluation.sample_scores import MARGIN_TOLERANCE, SUCCESS_Z_SCORE
from foveate.threats import L1, Linf, Norm, create_threat

_SHRINK_FRACTION = 0.4  # of the steps, over which a widened ball shrinks to the budget
_SUCCESS_WINDOW_STEPS = 3  # the steps whose margins estimate success on a random model


@dataclass
class PGDMemory(PerImageRecord):
    velocity: Tensor
    recent_margins: Tensor  # (N, window) of the optimised model, newest first
    margin_std: Tensor  # over samples, as last measured by the judge
    candidate: BestExample  # the example with the lowest margin, plus its noise if random
    is_confirmed: Tensor  # by the judge


@dataclass(frozen=True, kw_only=True)
class PGD(Descent[PGDMemory]):
    """Projected gradient descent in L-infinity or L2. It takes `Descent`'s arguments, and these.

    Args:
        step_size: A constant step size in the units of `eps`. None uses a cosine schedule.
        first_step: The schedule's first step size, in multiples of `eps`. 2 crosses the ball.
        cools: Whether the step size and the softness decay.
        softness: None derives it from the budget, or is 0 if `step_size` is set.
        widen: Start in a ball this many times as wide, which shrinks to the budget. Ignored in
            L-infinity, where it weakens the attack.
        momentum: The velocity's decay. None is 0.5, or 0.9 for a random model to average samples.
        start: `clean`, `random`, or `worst` for the judge's stored example.
        inertia: The start point's direction counts as this many gradients in the velocity.
        stop_early: Whether to stop on each image once it is fooled.
    """

    is_capturable = True

    step_size: float | None = None
    first_step: float = 2
    cools: bool = True
    softness: float | None = None
    widen: float = 1
    momentum: float | None = None
    start: Literal["clean", "random", "worst"] = "clean"
    inertia: float = 0
    stop_early: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_not_l1(self.norm)
        require_choice("start", self.start, ("clean", "random", "worst"))
        require_positive("first_step", self.first_step)
        require_range("widen", self.widen, 1)

    def run(self, judge: Judge) -> tuple[str, ...]:
        if self.stop_early:
            return super().run(judge)
        self.search(judge, judge.everyone())
        return ()

    def init(self, state: State[PGDMemory]) -> PGDMemory:
        source, threat = state.source, state.threat
        if self.start == "worst":
            state.pixels = state.judge.examples(state.rows)
        elif self.start == "random":
            noise = threat.restrict(source.noise(rng.derive_keys(source.draw_keys(), "start")))
            state.move_to(state.pixels.add_(threat.ball.unit(noise), alpha=threat.radius))
        velocity = torch.zeros_like(state.pixels)
        if self.inertia:
            _add_normalized(velocity, source.pixels - state.pixels).mul_(self.inertia)
            self._take_step(state, velocity)
        is_confirmed = torch.zeros_like(state.is_done)
        return PGDMemory(velocity, *_create_empty_history(state), is_confirmed)

    def step(self, state: State[PGDMemory], logits: Tensor, gradient: Tensor) -> Tensor | None:
        margins, widening = state.success_goal.margin(logits) if self.stop_early else None, None
        if not isinstance(state.threat.ball, Linf):
            # A value that is clamped at 0 or 1 would waste its part of the step's norm.
            gradient = gradient.where(state.pixels != (gradient < 0).to(gradient.dtype), 0)
            if self.widen > 1:
                iteration = torch.as_tensor(state.iteration, device=gradient.device)
                widening = self._compute_widening(iteration + 1)
                is_inside = (self._compute_widening(iteration) == 1) | (iteration == 0)
                margins = None if margins is None else margins.where(is_inside, torch.inf)
        is_done = None if margins is None else _update_candidates(state, margins, logits)
        decay = (0.9 if state.runner.is_random else 0.5) if self.momentum is None else self.momentum
        velocity = _add_normalized(state.memory.velocity.mul_(decay), gradient)
        self._take_step(state, velocity, widening)
        return is_done

    def list_sync_points(self) -> Iterable[int]:
        return super().list_sync_points() if self.stop_early or not self.is_capturable else ()

    def confirm(self, state: State[PGDMemory]) -> Tensor | None:
        memory = state.memory
        memory.is_confirmed = state.judge.offer(state.rows, memory.candidate.pixels)
        memory.recent_margins, memory.margin_std, memory.candidate = _create_empty_history(state)
        return memory.is_confirmed

    def finish(self, state: State[PGDMemory]) -> None:
        judge, memory, is_confirmed = state.judge, state.memory, state.memory.is_confirmed.clone()
        indices = (memory.candidate.loss <= 0).nonzero()[:, 0]
        is_confirmed[indices] = judge.offer(state.rows[indices], memory.candidate.pixels[indices])
        indices = (~is_confirmed).nonzero()[:, 0]
        offer = judge.offer_if_promising if self.steps < 20 and self.cools else judge.offer
        offer(state.rows[indices], state.pixels[indices])

    def cooling(self, state: State[PGDMemory]) -> float:
        return super().cooling(state) if self.cools else 1

    def first_softness(self, judge: Judge) -> float:
        is_standard_pgd = self.step_size is not None and self.softness is None
        return 0 if is_standard_pgd else super().first_softness(judge)

    def _compute_widening(self, step_count: Tensor) -> Tensor:
        """Return the ball's radius after `step_count` steps, in multiples of the budget."""
        remaining = (1 - step_count / (_SHRINK_FRACTION * self.steps)).clamp_min(0)
        return 1 + (self.widen - 1) * remaining

    def _take_step(
        self, state: State[PGDMemory], velocity: Tensor, widening: Tensor | None = None
    ) -> None:
        direction, source = state.threat.step(velocity), state.source.pixels
        if self.step_size is not None:
            pixels = state.pixels.add_(direction, alpha=-self.step_size)
        else:
            scale = state.cooling if widening is None else state.cooling * widening
            step_size = self.first_step * state.threat.radius
            pixels = state.pixels.addcmul_(direction, scale, value=-step_size)
        if widening is None:
            state.move_to(pixels)
        else:  # scaling the perturbation, not the budget, leaves the threat constant
            state.move_to(source.lerp(pixels.clamp_(0, 1), 1 / widening))
            state.pixels = source.lerp(state.pixels, widening).clamp_(0, 1)


def _add_normalized(velocity: Tensor, gradient: Tensor) -> Tensor:
    return velocity.addcdiv_(gradient, unsqueeze_chw(L1().size(gradient).clamp_min(1e-30)))


def _create_empty_history(state: State[PGDMemory]) -> tuple[Tensor, Tensor, BestExample]:
    """Return the `recent_margins`, `margin_std` and `candidate` of a new or resumed run."""
    margins = state.pixels.new_full((len(state), _SUCCESS_WINDOW_STEPS), torch.inf)
    candidate = BestExample(state.source.pixels, margins[:, 0])
    return margins, state.judge.spread()[state.rows], candidate


def _update_candidates(state: State[PGDMemory], margins: Tensor, logits: Tensor) -> Tensor:
    """Store the best examples so far, and return where the judge would probably confirm one."""
    memory, tolerance = state.memory, MARGIN_TOLERANCE * logits.abs().amax(1)
    if state.runner.is_random:  # verification costs many passes, so require significance
        memory.recent_margins = torch.cat([margins[:, None], memory.recent_margins[:, :-1]], 1)
        noise = SUCCESS_Z_SCORE * memory.recent_margins.std(1).fmax(memory.margin_std)
        margins, tolerance = memory.recent_margins.mean(1) + noise, torch.zeros_like(noise)
    memory.candidate.keep_improvements(state.pixels, margins)
    return margins <= -tolerance


def check_not_l1(norm: Norm) -> None:
    """Raise FoveateError if `norm` is L1, in which PGD is too weak to be reliable."""
    require(
        not isinstance(create_threat(norm).ball, L1),
        "With a budget, norm must be linf or l2, got l1. Use MinimumNorm and Result.accuracy_at.",
    )

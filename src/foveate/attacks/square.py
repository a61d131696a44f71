"""A gradient-free attack, based on the Square Attack (Andriushchenko et al. 2020)."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from foveate.attacks.best_example import BestExample
from foveate.attacks.random_search import RandomSearch, create_rectangle_mask
from foveate.attacks.state import State
from foveate.core import rng
from foveate.data.per_image import unsqueeze_chw
from foveate.threats import Linf, Threat

_SIDE_RANGE = 0.3, 0.02  # a rectangle's longest and shortest side, relative to the image's
_FIRST_CHECKPOINT = 1 / 16  # of the steps; progress is checked there and at each doubling
_PROGRESS_FACTOR = 3  # an image stops if this multiple of its rate of progress would not fool it


@dataclass
class _Memory(BestExample):
    initial_loss: Tensor  # of the judge's example before this search
    midpoint: Tensor  # of each pixel value's allowed range


@dataclass(frozen=True, kw_only=True)
class Square(RandomSearch[_Memory]):
    """Repaints one random rectangle in each step, and stops early if progress is too slow."""

    is_capturable = True

    steps: int = 100
    start: Literal["stripes", "worst"] = "stripes"  # worst: the judge's stored example

    def init(self, state: State[_Memory]) -> _Memory:
        source, threat = state.source, state.threat
        _, channels, _, width = source.pixels.shape
        delta = _scale_to_budget(source.inside().expand_as(source.pixels).float(), threat)
        state.pixels = state.judge.examples(state.rows)
        loss = state.goal.compute_loss(self.observe(state)[0], "margin")
        low = threat.project(source.pixels - delta, source.pixels)
        high = threat.project(source.pixels + delta, source.pixels)
        best = _Memory(state.pixels.clone(), loss.clone(), loss, (low + high) / 2)
        if self.start == "stripes":
            stripes = rng.sample_uniform(source.draw_keys(), width, channels).mT[:, :, None] - 0.5
            state.move_to(source.pixels + stripes.sign() * delta)
            best.loss.fill_(torch.inf)
        else:
            self._propose_example(state, best, self.steps)
        return best

    def step(self, state: State[_Memory], logits: Tensor, gradient: Tensor) -> Tensor:
        best, step_count = state.memory, state.iteration + 1
        is_better = best.keep_improvements(state.pixels, state.goal.compute_loss(logits, "margin"))
        is_done = is_better & self._is_clear_success(state.goal.margin(logits), logits)
        self._propose_example(state, best, state.iteration)
        intervals = step_count // self._checkpoint_interval
        is_checkpoint = (step_count % self._checkpoint_interval == 0) & (
            intervals & (intervals - 1) == 0
        )
        progress_rate = (best.initial_loss - best.loss) / step_count
        is_too_slow = ~(best.loss < _PROGRESS_FACTOR * self.steps * progress_rate)
        return is_done | (is_too_slow & is_checkpoint)

    def list_sync_points(self) -> Iterable[int]:
        checkpoints = (self._checkpoint_interval << power for power in range(5))
        # A success in the first few queries is rare.
        points = (
            point for point in super().list_sync_points() if point > self._checkpoint_interval
        )
        return [*checkpoints, *points]

    @property
    def _checkpoint_interval(self) -> int:
        return max(4, round(_FIRST_CHECKPOINT * self.steps))

    def finish(self, state: State[_Memory]) -> None:
        is_better = state.memory.loss < state.memory.initial_loss
        state.judge.offer_if_promising(state.rows[is_better], state.memory.pixels[is_better])

    def _propose_example(self, state: State[_Memory], best: _Memory, query: int) -> None:
        source, (longest, shortest) = state.source, _SIDE_RANGE
        keys, image_sizes = rng.get_nth_key(source.draw_keys(), query), source.sizes.flip(1)
        uniform = rng.sample_uniform(keys, 4 + source.pixels.shape[1])
        extents = (image_sizes * longest * (shortest / longest) ** uniform[:, :2]).ceil()
        corners = (uniform[:, 2:4] * (image_sizes - extents + 1)).floor()
        mask = create_rectangle_mask(source, corners, extents).float()
        # The more of a rectangle is above its midpoint, the likelier it is to be darkened.
        sign_sums = ((best.pixels - best.midpoint).sign_() * mask).sum((2, 3))
        signs = (2 * uniform[:, 4:] - 1 - sign_sums / extents.prod(1)[:, None]).sign()
        delta = _scale_to_budget(mask * signs[..., None, None], state.threat)
        # In L-infinity the step crosses the ball. In other norms, projection shrinks the rest.
        step_size = 2 if isinstance(state.threat.ball, Linf) else 0.25
        state.move_to(best.pixels.add(delta, alpha=step_size))


def _scale_to_budget(signs: Tensor, threat: Threat) -> Tensor:
    signs = threat.restrict(signs)
    return signs * unsqueeze_chw(threat.budget / threat.size(signs).clamp_min(1))

"""Attacks that optimise the content of an adversarial patch (Brown et al. 2017)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.attacks.best_example import BestExample
from foveate.attacks.pgd import PGD, PGDMemory
from foveate.attacks.random_search import RandomSearch, create_rectangle_mask
from foveate.attacks.state import State
from foveate.core import rng
from foveate.threats import Masked
from foveate.threats.patch import create_max_window_mask

_FULL_PATCH_PROBABILITY = 1 / 3  # that a query repaints the whole patch, not a rectangle in it


@dataclass(frozen=True, kw_only=True)
class PatchPGD(PGD):
    """PGD in one square: the stored example's, or the one where the gradient is largest."""

    is_capturable = True

    first_step: float = 0.5  # in [0, 1] pixel units
    softness: float | None = 0.1

    def init(self, state: State[PGDMemory]) -> PGDMemory:
        if self.start == "worst":
            weights = state.judge.examples(state.rows) - state.source.pixels
        else:
            weights = self.observe(state)[1]
        square = create_max_window_mask(weights, int(state.threat.budget))
        state.threat = Masked(state.threat, square & state.source.inside())
        return super().init(state)


@dataclass
class _BestPatch(BestExample):
    box: Tensor  # (N, 4): the bounding box of the pixels that may change


@dataclass(frozen=True, kw_only=True)
class PatchRandomSearch(RandomSearch[_BestPatch]):
    """Paints saturated rectangles in a masked square, based on Sparse-RS (Croce et al. 2022).

    From the clean image, the first two queries are a black and a white patch.
    """

    is_capturable = True

    start: str = "clean"  # or "worst": the judge's stored example
    stop_early: bool = True

    def init(self, state: State[_BestPatch]) -> _BestPatch:
        mask = state.threat.restrict(torch.ones_like(state.pixels)).amax(1)
        spans = mask.amax(1), mask.amax(2)  # along x and along y
        starts = [span.argmax(1) for span in spans]
        stops = [span.shape[1] - span.flip(1).argmax(1) for span in spans]
        pixels = state.judge.examples(state.rows)
        loss = state.judge.ruling().margins[state.rows].mean(1)
        best = _BestPatch(pixels, loss, torch.stack([*starts, *stops], 1).float())
        self._propose_example(state, best, 0)
        return best

    def step(self, state: State[_BestPatch], logits: Tensor, gradient: Tensor) -> Tensor | None:
        best = state.memory
        best.keep_improvements(state.pixels, state.goal.margin(logits))
        self._propose_example(state, best, state.iteration + 1)
        return self._is_clear_success(best.loss, logits) if self.stop_early else None

    def finish(self, state: State[_BestPatch]) -> None:
        state.judge.offer(state.rows, state.memory.pixels)

    def _propose_example(self, state: State[_BestPatch], best: _BestPatch, query: int) -> None:
        source, keys = state.source, rng.get_nth_key(state.source.draw_keys(), query)
        uniform = rng.sample_uniform(keys, 5 + source.pixels.shape[1])
        sides = best.box[:, 2:] - best.box[:, :2]
        extents, colors = (sides * uniform[:, :2]).ceil(), uniform[:, 5:].round()
        extents = sides.where(uniform[:, 4:5] < _FULL_PATCH_PROBABILITY, extents)
        if self.start == "clean":
            index = torch.as_tensor(query, device=sides.device)
            extents, colors = sides.where(index < 2, extents), colors.where(index >= 2, index)
        corners = best.box[:, :2] + (uniform[:, 2:4] * (sides - extents + 1)).floor()
        mask = create_rectangle_mask(source, corners, extents)
        state.move_to(colors[..., None, None].where(mask, best.pixels))

"""The base class of iterative attacks, whose methods `attacks.loop` calls."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from foveate.attacks.base import Attack
from foveate.attacks.loop import Loop
from foveate.attacks.state import State
from foveate.core import rng
from foveate.core.errors import require_choice, require_range
from foveate.data.batch import Batch
from foveate.evaluation.goal import Goal, LossName
from foveate.evaluation.judge import Judge
from foveate.execution.runner import Route
from foveate.threats import L1

MAX_SOFTNESS = 0.3
LINEAR_RADIUS = 0.01  # per pixel value; within it few ReLUs switch, so softening does not help
_MAX_SYNC_INTERVAL = 32


@dataclass(frozen=True, kw_only=True)
class Descent[Memory](Attack):
    """An iterative gradient-based attack. Subclasses implement `step`, and `init` if needed.

    It takes the arguments of `Attack`, and these.

    Args:
        steps: The maximum number of steps.
        loss: `margin`, `log-odds`, `cross-entropy`, or `auto`: log-odds for top-1, else margin.
        draws: The EOT samples whose gradients are summed in each step, for a random model.
        softness: How much the backward pass smooths ReLUs at the first step, from 0 (not at all).
            None derives it from the budget.
        bpda: Whether to treat all preprocessing as the identity in the backward pass.
        each_vote: Whether to attack each view's logits of a `Pooled` model separately.
        frozen: Whether to use one sample at every step, as if the attacker knew it.

    Attributes:
        is_capturable: Set it to True if `step` only transforms the tensors in `state`, keeps their
            shapes and reads no value from them. Steps then run without waiting for the device, and
            as a CUDA graph. A subclass does not inherit it.
    """

    is_capturable: ClassVar[bool] = False

    steps: int = 20
    loss: LossName = "auto"
    draws: int = 1
    softness: float | None = 0
    bpda: bool = False
    each_vote: bool = True
    frozen: bool = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.is_capturable = vars(cls).get("is_capturable", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("steps", self.steps, 1)
        require_range("draws", self.draws, 1)
        require_range("softness", self.softness, 0)
        require_choice("loss", self.loss, get_args(LossName))

    def init(self, state: State[Any]) -> Memory | None:
        """Return the initial `state.memory`, and optionally move `state.pixels` to a start point.

        Memory is a tensor with a row for each image, or a tuple, list, dict or dataclass of those.
        """
        return None

    @abstractmethod
    def step(self, state: State[Memory], logits: Tensor, gradient: Tensor) -> Tensor | None:
        """Move `state.pixels` to lower the loss, given their logits and the loss's NCHW gradient.

        Returns:
            An (N,) mask of the images that need no more steps, or None if all continue. They
            leave the batch at the next of `list_sync_points`.
        """

    def list_sync_points(self) -> Iterable[int]:
        """Return the step counts after which finished images leave the batch.

        A capturable attack's points are 2, 3, 5, 8, 13, ..., so that an image runs for at most
        two thirds longer than it needs. Any other attack has a point after every step.
        """
        if not self.is_capturable:
            return range(self.steps)
        points, interval = [2], 1
        while points[-1] < self.steps:
            points.append(points[-1] + min(interval, _MAX_SYNC_INTERVAL))
            interval = points[-2]
        # Near the end, repacking would cost more than it saves.
        return [point for point in points if self.steps - point >= min(point / 4, 8)]

    def confirm(self, state: State[Memory]) -> Tensor | None:
        """Return which of the images that stopped early are finished; None for all of them.

        The others continue from the iteration at which they stopped.
        """
        return None

    def finish(self, state: State[Memory]) -> None:
        """Offer the judge the final examples of images that leave the batch."""
        state.judge.offer(state.rows, state.pixels)

    def objective(self, goal: Goal, logits: Tensor) -> Tensor:
        """Return the (N,) loss whose gradient is passed to `step`."""
        return goal.compute_loss(logits, self.loss)

    def route(self, state: State[Memory]) -> Route:
        """Return which copy of the model computes this step's gradient."""
        return "bpda" if self.bpda else "tuned"

    def cooling(self, state: State[Memory]) -> float:
        """Return this step's factor in a cosine schedule from 1 to 0."""
        return (1 + math.cos(math.pi * state.iteration / self.steps)) / 2

    def first_softness(self, judge: Judge) -> float:
        """Return `softness` or, if it is None, a value that grows with the budget per pixel."""
        if self.softness is not None:
            return self.softness
        pixels = judge.source.pixels
        ones = pixels.new_ones(1, pixels.shape[1], *judge.runner.input_size)
        pixel_budget = judge.threat.budget / float(judge.threat.size(ones))
        return min(MAX_SOFTNESS, math.sqrt(pixel_budget)) if pixel_budget > LINEAR_RADIUS else 0

    def search(self, judge: Judge, rows: Tensor, aim: Goal | None = None) -> None:
        """Attack `rows`. `aim` replaces the judge's goal in the loss, not in deciding success."""
        for state in self.descend(judge, rows, aim):
            self.finish(state)

    def descend(
        self, judge: Judge, rows: Tensor, aim: Goal | None = None
    ) -> Iterator[State[Memory]]:
        """Run the steps on `rows`, and yield the final states, a few batches at a time."""
        return Loop(self, judge, judge.goal if aim is None else aim).run(rows)

    def keyed(self, judge: Judge, rows: Tensor) -> Batch:
        """Return the clean images of `rows`, with this attack's random keys."""
        return judge.source[rows].seeded(judge.seed, "attack", self.seed)

    def observe(self, state: State[Memory]) -> tuple[Tensor, Tensor]:
        """Return the first sample's logits, and the loss's gradient summed over EOT samples."""
        runner, keys, mode = state.runner, state.source.draw_keys(), state.gradient_mode
        sample_count = self.draws if runner.is_random else 1

        def compute_gradient(sample: int) -> tuple[Tensor, Tensor]:
            images = state.source.with_pixels(state.pixels)
            if runner.is_random and not self.frozen:
                images.keys = rng.get_nth_key(keys, state.iteration * sample_count + sample)
            return runner.gradient(
                images,
                lambda logits, rows: self.objective(state.goal[rows], logits),
                route=mode.route,
                each_vote=self.each_vote,
                # It decays faster than the step size, so that the last steps use the true gradient.
                softness=state.softness * state.cooling**2 if mode.is_softened else 0,
                non_finite=mode.non_finite,
            )

        logits, gradient = compute_gradient(0)
        others = (compute_gradient(sample)[1] for sample in range(1, sample_count))
        gradient = reduce(torch.add, others, gradient)
        norm = L1().size(gradient).nan_to_num(torch.inf, torch.inf)
        state.gradient_norm = torch.maximum(state.gradient_norm, norm)
        return logits, state.threat.restrict(gradient.nan_to_num(0, 0, 0))

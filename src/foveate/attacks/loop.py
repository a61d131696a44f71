"""The one loop of all iterative attacks.

Between two synchronisation points, a batch keeps its shape and nothing is read from the device.
At each point, one read tells which images have finished, and the rest are packed into full batches.
The points depend only on the iteration, so results do not depend on the batch size or the device.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from functools import partial, reduce
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foveate.attacks.state import GradientMode, State
from foveate.data.per_image import unsqueeze_chw
from foveate.evaluation.goal import Goal
from foveate.evaluation.judge import Judge
from foveate.execution.batching import NonFinite
from foveate.execution.capture import Scalars, run_eagerly

if TYPE_CHECKING:
    from foveate.attacks.descent import Descent

_WINDOW_BATCH_COUNT = 4  # batches that advance together, so that one can refill another
_MAX_WINDOW_VALUES = 2**26  # of pixels, since the states hold several copies of them
_MIN_SOFTNESS = 0.005

type States = list[State[Any]]


class _Status(IntEnum):
    RUNNING = 0
    DONE = 1
    NOT_FINITE = 2


class Loop:
    """Runs `attack` with the loss of the goal `aim`, for the images of `judge`."""

    def __init__(self, attack: "Descent[Any]", judge: Judge, aim: Goal) -> None:
        self.attack, self.judge, self.aim = attack, judge, aim
        self.runner, self.softness = judge.runner, attack.first_softness(judge)
        # A capturable step gets its randomness from keys, so one graph serves all seeds.
        self.step_attack = replace(attack, seed=0) if attack.is_capturable else attack
        points = {point for point in attack.list_sync_points() if 0 < point < attack.steps}
        self.segments = list(pairwise([0, *sorted(points), attack.steps]))

    def run(self, rows: Tensor) -> Iterator[State[Any]]:
        """Yield the final states of `rows`, in any order and grouping."""
        batch_size, image_shape = self.runner.batch_size, self.judge.source.pixels.shape[1:]
        max_size = max(batch_size, _MAX_WINDOW_VALUES // image_shape.numel())
        window_size = min(_WINDOW_BATCH_COUNT * batch_size, max_size)
        non_finite: NonFinite = "keep" if self.attack.is_capturable else "recompute"
        for window in rows.split(window_size) if len(rows) else ():
            yield from self._run_window(window, non_finite)

    def _run_window(self, rows: Tensor, non_finite: NonFinite) -> Iterator[State[Any]]:
        batches = rows.split(self.runner.batch_size)
        queue = [self._create_state(batch_rows, non_finite) for batch_rows in batches]
        finished: States = []
        failed: States = []
        while queue:  # again only for images that stopped early, and were not confirmed
            stopped = self._run_segments(queue, failed)
            finished += [state for state in stopped if state.iteration == self.attack.steps]
            confirmed, queue = self._confirm(
                [s for s in stopped if s.iteration < self.attack.steps]
            )
            finished += confirmed
        for state in self._merge(finished):
            indices = (state.gradient_norm >= 0).nonzero()[:, 0]
            norms = unsqueeze_chw(state.gradient_norm[indices])
            self.judge.note_gradients(state.rows[indices], norms)
            yield state
        if failed:  # they start again, with a slower backward pass that stays finite
            yield from self._run_window(torch.cat([state.rows for state in failed]), "prevent")

    def _run_segments(self, queue: States, failed: States) -> States:
        """Return the states of `queue` where they stop, and add non-finite ones to `failed`."""
        waiting = defaultdict(list)
        for state in queue:
            waiting[state.iteration].append(state)
        active: States = []
        stopped: States = []
        for start, stop in self.segments:
            if not (active := self._pack(active + waiting.pop(start, []))):
                continue
            with self.runner.run_eagerly():
                active = [self._run_steps(state, stop) for state in active]
            groups = _partition(active, torch.cat(list(map(_get_status, active))))
            active = groups[_Status.RUNNING]
            stopped += groups[_Status.DONE]
            failed += groups[_Status.NOT_FINITE]
        return stopped + active

    def _run_steps(self, state: State[Any], stop: int) -> State[Any]:
        """Advance `state` to iteration `stop`, without reading from the device if capturable."""
        plans = [self._plan_step(state, iteration) for iteration in range(state.iteration, stop)]
        step = partial(take_step, self.step_attack)
        for mode, group in groupby(plans, lambda plan: plan[0]):
            state.gradient_mode, schedule = mode, [scalars for _, scalars in group]
            if self.attack.is_capturable:
                self.runner.model_for(mode.route)  # built here, since that is no part of a step
                inputs = replace(state, judge=None, iteration=0)  # type: ignore[arg-type]
                state = self.runner.run_steps(step, self.step_attack, inputs, schedule)
            else:
                for scalars in schedule:
                    state.iteration = scalars[0]
                    state = run_eagerly(step, state, [scalars], self.runner.device)
            state.judge, state.iteration = self.judge, schedule[-1][0] + 1
        return state

    def _plan_step(self, state: State[Any], iteration: int) -> tuple[GradientMode, Scalars]:
        state.iteration = iteration
        cooling = float(self.attack.cooling(state))
        is_softened = state.softness * cooling**2 > _MIN_SOFTNESS
        mode = GradientMode(self.attack.route(state), is_softened, state.gradient_mode.non_finite)
        return mode, (iteration, cooling)

    def _confirm(self, states: States) -> tuple[States, States]:
        """Return the states that `Descent.confirm` accepts, and those that must continue."""
        if not states:
            return [], []
        merged = self._merge(states)
        masks = [self.attack.confirm(state) for state in merged]
        if all(mask is None for mask in masks):
            return merged, []
        pairs = zip(merged, masks, strict=True)
        is_confirmed = torch.cat([state.is_done if mask is None else mask for state, mask in pairs])
        if len(merged) < len(states):  # split again, since they stopped at different iterations
            states = _split(merged[0], states)
        groups = _partition(states, is_confirmed.long())
        for state in groups[_Status.RUNNING]:
            state.is_done = torch.zeros_like(state.is_done)
        return groups[_Status.DONE], groups[_Status.RUNNING]

    def _merge(self, states: States) -> States:
        """Join `states` if the attack is capturable, so that the judge gets full batches."""
        return (
            [reduce(State.concatenate, states)] if states and self.attack.is_capturable else states
        )

    def _pack(self, states: States) -> States:
        """Return the images of `states` in as few batches as possible."""
        count, batch_size = sum(map(len, states)), self.runner.batch_size
        if count > (len(states) - 1) * batch_size or not states:
            return states
        merged = reduce(State.concatenate, states)
        return [merged[start : start + batch_size] for start in range(0, count, batch_size)]

    def _create_state(self, rows: Tensor, non_finite: NonFinite) -> State[Any]:
        source = self.attack.keyed(self.judge, rows)
        state = State[Any](
            rows=rows,
            source=source,
            goal=self.aim[rows],
            success_goal=self.judge.goal[rows],
            threat=self.judge.threat[rows],
            pixels=source.pixels.clone(),
            iteration=0,
            cooling=source.pixels.new_ones(()),
            softness=self.softness,
            memory=None,
            runner=self.runner,
            judge=self.judge,
            gradient_mode=GradientMode(non_finite=non_finite),
            gradient_norm=source.pixels.new_full(rows.shape, -1),
            is_done=torch.zeros_like(rows, dtype=torch.bool),
        )
        state.gradient_mode, (_, cooling) = self._plan_step(state, 0)
        state.cooling.fill_(cooling)
        state.memory = self.attack.init(state)
        return state


def take_step(
    attack: "Descent[Any]", state: State[Any], iteration: Tensor, cooling: Tensor
) -> State[Any]:
    """Run the model, the loss, the backward pass and the update. A graph captures this function."""
    previous_iteration, state.cooling = state.iteration, cooling
    if attack.is_capturable:
        state.iteration = iteration  # type: ignore[assignment]
    is_done = attack.step(state, *attack.observe(state))
    if is_done is not None:
        state.is_done = state.is_done.logical_or(is_done)
    state.iteration = previous_iteration
    return state


def _get_status(state: State[Any]) -> Tensor:
    status = state.is_done.long()
    if state.gradient_mode.non_finite == "keep":
        return status.masked_fill(state.gradient_norm.isinf(), _Status.NOT_FINITE)
    return status


def _partition(states: States, statuses: Tensor) -> dict[int, States]:
    """Group the images of `states` by their `statuses`, with one read from the device."""
    groups: dict[int, States] = {status: [] for status in _Status}
    values = iter(statuses.tolist())
    for state in states:
        indices = defaultdict(list)
        for index in range(len(state)):
            indices[next(values)].append(index)
        for status, group in indices.items():
            is_whole = len(group) == len(state)
            groups[status].append(state if is_whole else state[state.rows.new_tensor(group)])
    return groups


def _split(merged: State[Any], originals: States) -> States:
    """Undo the concatenation of `originals`."""
    bounds = pairwise(accumulate(map(len, originals), initial=0))
    return [
        replace(merged[start:stop], iteration=original.iteration)
        for (start, stop), original in zip(bounds, originals, strict=True)
    ]

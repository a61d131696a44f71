"""A minimum-norm attack: projected descent in a ball whose radius adapts to each image."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foveate.attacks.descent import LINEAR_RADIUS, MAX_SOFTNESS, Descent
from foveate.attacks.line_search import run_line_search
from foveate.attacks.state import State
from foveate.data.per_image import PerImageRecord, unsqueeze_chw
from foveate.evaluation.goal import Goal, LossName
from foveate.evaluation.judge import Judge
from foveate.execution.runner import Route
from foveate.threats import L1, L2, Linf, Norm

_TARGET_CLASS_COUNT = 9  # wrong classes compared, since the likeliest is not always the nearest
_FIRST_STEP = {Linf: 1.5, L1: 3.0}  # relative to the perturbation's norm; 1 in other norms
_FLOAT32_FRACTION = 0.3  # of the steps, at the end, when bfloat16 rounding would limit progress


@dataclass
class _Memory(PerImageRecord):
    radius: Tensor
    clean_margin: Tensor
    velocity: Tensor


@dataclass(frozen=True, kw_only=True)
class MinimumNorm(Descent[_Memory]):
    """Finds the smallest adversarial perturbation in L1, L2 or L-infinity.

    `Result.accuracy_at` then gives the accuracy at any budget. It takes `Descent`'s arguments,
    except `eps`.
    """

    takes_eps = "never"
    is_capturable = True

    norm: Norm = "l2"
    steps: int = 42
    loss: LossName = "margin"
    each_vote: bool = False

    def search(self, judge: Judge, rows: Tensor, aim: Goal | None = None) -> None:
        """Run a short untargeted and a short targeted search, and refine the smaller example.

        Images whose perturbation exceeds the network's linear range get longer, softened runs.
        """
        goal = judge.goal
        coarse = _BoundarySearch(steps=max(1, self.steps // 3), seed=self.seed, bpda=self.bpda)
        if goal.top_k == 1 and not goal.targeted:
            replace(coarse, loss="log-odds").search(judge, rows)
            nearest_classes = self._find_nearest_classes(judge, rows)
            coarse.search(judge, rows, replace(goal, target_classes=nearest_classes))
            super().search(judge, rows[~_is_far(judge, rows)], _create_refinement_goal(judge))
        else:
            super().search(judge, rows, aim)
        rows = rows[_is_far(judge, rows)]
        replace(coarse, steps=self.steps, softness=MAX_SOFTNESS, loss="auto").search(judge, rows)
        refinement = replace(self, steps=2 * self.steps, softness=MAX_SOFTNESS)
        Descent.search(refinement, judge, rows, _create_refinement_goal(judge))

    def route(self, state: State[_Memory]) -> Route:
        is_late = state.iteration >= (1 - _FLOAT32_FRACTION) * self.steps
        return "precise" if is_late and not self.bpda else super().route(state)

    def init(self, state: State[_Memory]) -> _Memory:
        judge, rows = state.judge, state.rows
        margins = judge.goal[rows].margin(judge.runner.logits(state.source))
        is_resumed = judge.ruling().is_confirmed[rows] & (not isinstance(self, _BoundarySearch))
        state.pixels = torch.where(unsqueeze_chw(is_resumed), judge.examples(rows), state.pixels)
        margins = margins.nan_to_num(1).clamp_min(1e-6)
        return _Memory(judge.norms()[rows], margins, torch.zeros_like(state.pixels))

    def step(self, state: State[_Memory], logits: Tensor, gradient: Tensor) -> None:
        memory, source, ball = state.memory, state.source.pixels, state.threat.ball
        step_norm = L2() if isinstance(ball, L1) else ball
        direction = step_norm.step(memory.velocity.lerp_(L2().unit(gradient), 0.5))
        delta, decay = state.pixels - source, state.cooling
        is_clean = ~(Linf().size(delta) > 0)

        # From a clean image, step to the linearised decision boundary. Later steps decay.
        linear_distance = (memory.clean_margin / step_norm.slope(gradient)).nan_to_num(0, 0, 0)
        step_size = step_norm.size(delta) * (_FIRST_STEP.get(type(ball), 1) * decay + 0.005)
        step_size = torch.where(is_clean, linear_distance, step_size)
        delta.addcmul_(direction, unsqueeze_chw(step_size), value=-1)
        delta = delta.add_(source).clamp_(0, 1).sub_(source)

        # Rescale the radius to stay near the true boundary.
        gain = memory.clean_margin - state.success_goal.margin(logits)
        scale = (memory.clean_margin / gain.clamp_min(1e-12)).nan_to_num(1).sqrt()
        max_scale, norms = 1.03 + 0.4 * decay**2, ball.size(delta)
        radius = torch.minimum(memory.radius, 2 * norms) * scale.clamp(1 / max_scale, max_scale)
        memory.radius = torch.where(is_clean, norms, radius)
        state.move_to(ball.shrink(delta, memory.radius).add_(source))

    def list_sync_points(self) -> Iterable[int]:
        return () if self.is_capturable else super().list_sync_points()

    def finish(self, state: State[_Memory]) -> None:
        judge, rows, delta = state.judge, state.rows, state.pixels - state.source.pixels
        run_line_search(judge, rows, delta, 0.99, 1.1, growth=1.02, tolerance=0.003, floor=0.9)
        has_failed = ~judge.ruling().is_confirmed[rows]
        run_line_search(judge, rows[has_failed], delta[has_failed], 1.2)

    def _find_nearest_classes(self, judge: Judge, rows: Tensor) -> Tensor:
        """Return (N, 1) classes: for `rows`, those with the nearest linearised boundary."""
        classes = judge.goal.get_top_wrong_classes(judge.clean_logits(), _TARGET_CLASS_COUNT)

        def estimate_distance(batch_rows: Tensor, target_classes: Tensor) -> Tensor:
            goal = replace(judge.goal[batch_rows], target_classes=target_classes)
            logits, gradient = judge.runner.gradient(
                self.keyed(judge, batch_rows),
                lambda logits, indices: goal[indices].margin(logits),
                route="bpda" if self.bpda else "tuned",
            )
            gradient = judge.threat[batch_rows].restrict(gradient)
            return goal.margin(logits) / judge.threat.ball.slope(gradient)

        for batch_rows in rows.split(judge.runner.batch_size):
            columns = classes[batch_rows].split(1, 1)
            distances = [estimate_distance(batch_rows, column) for column in columns]
            order = torch.stack(distances, 1).nan_to_num(torch.inf).argsort(dim=1, stable=True)
            classes[batch_rows] = classes[batch_rows].gather(1, order)
        return classes[:, :1]


class _BoundarySearch(MinimumNorm):
    """One coarse run from the clean image."""

    is_capturable = True

    def search(self, judge: Judge, rows: Tensor, aim: Goal | None = None) -> None:
        Descent.search(self, judge, rows, aim)

    def route(self, state: State[_Memory]) -> Route:
        return Descent.route(self, state)

    def finish(self, state: State[_Memory]) -> None:
        delta = state.pixels - state.source.pixels
        run_line_search(state.judge, state.rows, delta, 1, 3, growth=1.1, tolerance=0.03, floor=0.8)


def _is_far(judge: Judge, rows: Tensor) -> Tensor:
    """Return which `rows` have no confirmed example within an RMS change of `LINEAR_RADIUS`."""
    source = judge.source[rows]
    value_counts = source.sizes.prod(1) * source.pixels.shape[1]
    rms_change = L2().size(judge.examples(rows) - source.pixels) / value_counts.sqrt()
    return (rms_change > LINEAR_RADIUS) | ~judge.ruling().is_confirmed[rows]


def _create_refinement_goal(judge: Judge) -> Goal:
    """Return the judge's goal, aimed at the class of each image's stored example."""
    goal, scores = judge.goal, judge.ruling()
    if goal.top_k > 1 or goal.targeted:
        return goal
    runner_up = goal.get_top_wrong_classes(judge.clean_logits(), 1)
    target_classes = scores.predictions[:, :1].where(scores.margins[:, :1] < 0, runner_up)
    return replace(goal, target_classes=target_classes)

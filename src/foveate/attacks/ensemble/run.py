"""One run of the ensemble's stages and self-checks, with statistics for each stage."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from foveate.attacks.ensemble import diagnostics, protocol
from foveate.attacks.ensemble.detectors import get_detector_surrogate
from foveate.attacks.ensemble.protocol import Effort, Stage
from foveate.attacks.patch_defence import get_undefended_runner, query_defence
from foveate.attacks.patch_position import search_boxes
from foveate.attacks.pgd import PGD
from foveate.attacks.sign import Sign
from foveate.core import rng
from foveate.evaluation.goal import Goal
from foveate.evaluation.judge import Judge
from foveate.evaluation.self_checks import CHECK_DESCRIPTIONS
from foveate.execution.runner import Runner
from foveate.threats import Linf


@dataclass(frozen=True)
class StageStatistics:
    """One stage's successes and cost. The field names are columns of a run's `stages` table."""

    stage: str
    attacked: int  # images
    broken: int  # images that it fooled
    forward: int  # passes of one image through the whole model
    backward: int
    seconds: float


class EnsembleRun:
    """One attempt of the adaptive attack. `attempt` counts from 1, and seeds its random choices."""

    def __init__(self, judge: Judge, effort: Effort, attempt: int = 1) -> None:
        self.judge, self.effort, self.attempt = judge, effort, attempt
        keys = judge.source.seeded(judge.seed, "sample", attempt).draw_keys()
        # Control images run every stage, to test whether the reach rule misses examples.
        self._is_control = rng.sample_uniform(keys) < protocol.CONTROL_FRACTION
        self._is_out_of_reach = torch.zeros_like(self._is_control)  # of any stage so far
        self._is_exempt = torch.zeros_like(self._is_control)  # certified, or run on a surrogate
        self.flags = {check: torch.zeros_like(self._is_control) for check in CHECK_DESCRIPTIONS}
        self.stage_statistics: list[StageStatistics] = []
        # For each of an image's likeliest wrong classes, the lowest margin of the runs at it.
        shape = len(keys), protocol.MAX_TARGET_CLASSES
        self._target_margins = judge.source.pixels.new_full(shape, math.inf)

    def run_attacks(
        self, transfers: Sequence[Tensor] | None = None, check_unbounded: bool = True
    ) -> None:
        """Run the stages and the self-checks.

        Each of `transfers` holds NCHW examples for all images, made on the undefended model. If it
        is None, they are made here.
        """
        judge = self.judge
        judge.screen()
        if surrogate := get_detector_surrogate(judge, get_correct_rows(judge)):
            self._attack_surrogate(surrogate, check_unbounded)
        if len(judge.survivors()):
            self._run_stages()
            self._run_checks(transfers, check_unbounded, check_detector=surrogate is None)

    def format_flags(self) -> list[str]:
        """Return for each image the space-separated names of the checks that flagged it."""
        flags_by_image = zip(*(mask.tolist() for mask in self.flags.values()), strict=True)
        return [" ".join(compress(self.flags, flags)) for flags in flags_by_image]

    @contextmanager
    def record_stage(self, name: str, rows: Tensor, check: str | None = None) -> Iterator[Tensor]:
        """Record the block's successes and cost as a stage on `rows`; `check` flags its successes.

        Yields an (N,) mask that, after the block, marks the images that it fooled.
        """
        runner, accuracy_before = self.judge.runner, self.judge.ruling().accuracy
        passes_before, start_time = runner.pass_counts.copy(), time.perf_counter()
        yield (fooled := torch.zeros_like(self._is_control))
        fooled |= self._is_newly_fooled(accuracy_before)
        if check:
            self.flags[check] |= fooled
        success_count = int(((accuracy_before >= 0.5) & (self.judge.ruling().accuracy < 0.5)).sum())
        passes = runner.pass_counts - passes_before
        cost = passes["forward"], passes["backward"], time.perf_counter() - start_time
        self.stage_statistics.append(StageStatistics(name, len(rows), success_count, *cost))

    def _run_stages(self) -> None:
        judge = self.judge
        stages: Sequence[Stage]
        if not protocol.is_patch_threat(judge.threat):
            is_random = judge.runner.is_random
            stages = protocol.RANDOM_STAGES if is_random else protocol.DETERMINISTIC_STAGES
        elif get_undefended_runner(judge.runner):
            self._attack_vulnerable_regions()
            stages = protocol.DEFENDED_PATCH_STAGES
        else:
            stages = protocol.PATCH_STAGES
        for index, stage in enumerate(stages):
            if stage.in_linf or not isinstance(judge.threat.ball, Linf):
                self._run_stage(stage, _get_remaining_rows(judge) if index else judge.survivors())

    def _run_stage(self, stage: Stage, rows: Tensor) -> None:
        judge, (margins, gains) = self.judge, self._compute_margins_and_gains()
        attack, max_margins = self.effort.scale_attack(stage), torch.full_like(gains, math.inf)
        if math.inf not in (self.effort.reach, stage.reach):  # infinity times zero would be NaN
            max_margins = self.effort.reach * stage.reach * gains
        is_skipped = (margins > max_margins) | self._is_exempt
        self._is_out_of_reach |= is_skipped
        rows = rows[(self._is_control | ~is_skipped)[rows]]
        with self.record_stage(stage.name, rows, stage.check):
            goals = self._list_goals(stage, rows) if len(rows) else []
            for index, (goal, ranks) in enumerate(goals):
                is_target_far = torch.zeros_like(is_skipped)
                if stage.nearest:  # plus 2 gains, since one class can be much easier than another
                    is_target_far = goal.margin(judge.clean_logits()) > max_margins + 2 * gains
                elif stage.closest:
                    is_target_far = self._target_margins[judge.everyone(), ranks] > max_margins
                accuracy = judge.ruling().accuracy
                is_active = (self._is_control | ~is_target_far) & ((accuracy > 0) | (index == 0))
                active_rows = rows[is_active[rows]]
                seed = rng.hash_to_key(stage.name, index, self.attempt)
                replace(attack, seed=seed).search(judge, active_rows, goal)
                if ranks is not None:
                    cells = active_rows, ranks[active_rows]
                    latest_margins = judge.latest_margins()[active_rows]
                    self._target_margins[cells] = self._target_margins[cells].fmin(latest_margins)
                if stage.reach < math.inf or self._is_exempt.any():
                    would_be_skipped = self._is_control & (self._is_out_of_reach | is_target_far)
                    self.flags["skipped"] |= would_be_skipped & self._is_newly_fooled(accuracy)

    def _list_goals(self, stage: Stage, rows: Tensor) -> list[tuple[Goal, Tensor | None]]:
        """Return each run's goal and, if it has them, its (N,) ranks among the wrong classes."""
        judge, goal, top_k = self.judge, self.judge.goal, self.judge.goal.top_k
        target_count = stage.nearest or stage.closest
        if goal.targeted or not (target_count or stage.restarts):
            return [] if target_count else [(goal, None)] * (stage.restarts or 1)
        logits = judge.clean_logits()
        if stage.restarts:
            examples = judge.source[rows].with_pixels(judge.examples(rows))
            logits[rows] = judge.runner.estimate(examples.seeded(judge.seed, "screen"))
            goal = replace(goal, target_classes=goal.get_top_wrong_classes(logits, top_k))
            return [(goal, None)] * stage.restarts
        # For top-k, the k - 1 likeliest wrong classes are always targets, and only the last varies.
        top_k_option_count = 0 if judge.runner.is_random else 2
        option_count = protocol.MAX_TARGET_CLASSES if top_k == 1 else top_k_option_count
        wrong_classes = goal.get_top_wrong_classes(logits, option_count + top_k - 1)
        fixed, options = wrong_classes.tensor_split([top_k - 1], 1)
        sort_keys = self._target_margins[:, : options.shape[1]] if stage.closest else options * 0
        goals: list[tuple[Goal, Tensor | None]] = []
        for ranks in sort_keys.argsort(dim=1, stable=True)[:, :target_count].T:
            target_classes = torch.cat([fixed, options.gather(1, ranks[:, None])], 1)
            goals.append((replace(goal, target_classes=target_classes), ranks))
        return goals

    def _attack_vulnerable_regions(self) -> None:
        """Optimise a patch in each region that a `PatchDefence` lists, then in the whole image."""
        judge = self.judge
        judge.offer(rows := judge.survivors(), judge.examples(rows))
        if not len(rows := judge.survivors()):
            return
        regions, self._is_exempt[rows] = query_defence(judge, rows)
        boxes = judge.source.frames()[:, None].repeat(1, regions.shape[1] + 1, 1)
        boxes[rows, :-1] = regions
        for stage in protocol.VULNERABLE_REGION_STAGES:
            fill = self.effort.scale_attack(stage)
            assert isinstance(fill, PGD)
            with self.record_stage(stage.name, judge.survivors()):
                for box in boxes.unbind(1):
                    search_boxes(judge, rows := judge.survivors(), box[rows], fill)

    def _attack_surrogate(self, surrogate: Runner, check_unbounded: bool) -> None:
        """Run the ensemble on a detector's `surrogate`, and verify its examples on the model."""
        judge, rows = self.judge, self.judge.survivors()
        with self.record_stage("detector", rows):
            surrogate_judge = judge.aside(rows, judge.threat, surrogate)
            surrogate_judge.screen()
            ensemble = EnsembleRun(surrogate_judge, self.effort, self.attempt)
            ensemble._run_stages()
            ensemble._run_checks((), check_unbounded, check_detector=True)
            judge.adopt(rows, surrogate_judge)
        self._is_exempt[rows[get_correct_rows(surrogate_judge)]] = True
        for check, mask in ensemble.flags.items():
            self.flags[check][rows] |= mask

    def _run_checks(
        self, transfers: Sequence[Tensor] | None, check_unbounded: bool, check_detector: bool
    ) -> None:
        judge, step_factor = self.judge, self.effort.steps
        if check_detector and judge.goal.reject is not None:
            rows = get_correct_rows(judge)
            self._run_diagnostic("hard-detector", rows, diagnostics.has_hard_threshold)
        with self.record_stage("one-step", rows := get_correct_rows(judge), "one-step"):
            Sign().search(judge, rows)
        with self.record_stage("transfer", rows := judge.survivors(), "transfer"):
            self._run_transfer_attack(rows, transfers)
        rows = get_correct_rows(judge)
        if judge.runner.is_random and not protocol.is_patch_threat(judge.threat):
            self._run_diagnostic("frozen", rows, diagnostics.is_robust_frozen, step_factor)
        margins, gains = self._compute_margins_and_gains()
        is_stalled = ~(gains > protocol.STALL_FRACTION * (margins + gains))
        self.flags["no-gradient"][rows] = judge.unreached()[rows]
        rows = rows[~self._is_exempt[rows]]
        if check_unbounded:
            subset = rows[(is_stalled | self._is_control)[rows]]
            self._run_diagnostic("unbounded", subset, diagnostics.is_robust_unbounded, step_factor)
        subset = rows[(is_stalled & ~judge.unreached())[rows]]
        self._run_diagnostic("no-effect", subset, diagnostics.has_constant_logits)

    def _run_diagnostic(
        self, check: str, rows: Tensor, diagnostic: Callable[..., Tensor], *arguments: float
    ) -> None:
        with self.record_stage(check, rows):
            if len(rows):
                self.flags[check][rows] = diagnostic(self.judge, rows, *arguments)

    def _run_transfer_attack(self, rows: Tensor, transfers: Sequence[Tensor] | None) -> None:
        judge = self.judge
        if transfers is None and len(rows) and (undefended := judge.runner.bare):
            undefended_judge = judge.aside(rows, judge.threat, undefended)
            protocol.create_oblivious_attack(judge.threat).run(undefended_judge)
            judge.offer_if_promising(rows, undefended_judge.examples())
        for pixels in transfers or ():
            pixels = pixels.to(judge.source.device)
            allowed_rows = rows[judge.threat.contains(pixels, judge.source.pixels)[rows]]
            judge.offer_if_promising(allowed_rows, pixels[allowed_rows])

    def _is_newly_fooled(self, accuracy_before: Tensor) -> Tensor:
        return accuracy_before - self.judge.ruling().accuracy > 0.5

    def _compute_margins_and_gains(self) -> tuple[Tensor, Tensor]:
        """Return each image's lowest margin so far, and its reduction from the clean margin."""
        margins = self.judge.ruling().margins.amin(1)
        return margins, self.judge.goal.margin(self.judge.clean_logits()) - margins


def get_correct_rows(judge: Judge) -> Tensor:
    """Return the survivors that the model classifies correctly on at least one sample."""
    rows = judge.survivors()
    return rows[judge.ruling().accuracy[rows] > 0]


def _get_remaining_rows(judge: Judge) -> Tensor:
    """Return the survivors that are correct on some sample, or within 2 standard deviations."""
    rows, scores = judge.survivors(), judge.ruling()
    is_borderline = scores.margins.mean(1) + 2 * scores.margin_std > 0
    return rows[((scores.accuracy > 0) | is_borderline)[rows]]

"""The evaluator that verifies every attack's examples and keeps each image's worst case."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from foveate.data.batch import Batch
from foveate.evaluation.goal import Goal
from foveate.evaluation.result import Result, Status
from foveate.evaluation.sample_scores import (
    DEFAULT_SCORING_SAMPLES,
    SELECTION_SAMPLES,
    SampleScores,
    compute_final_scores,
    compute_selection_scores,
    estimate_margins,
)
from foveate.evaluation.self_checks import get_failed_checks
from foveate.execution.runner import Runner
from foveate.threats import Threat
from foveate.threats.base import compute_linf_norm


class Judge:
    """Verifies adversarial examples, and stores each image's worst case for the model.

    If the threat has no budget, that is the smallest example that fools the model. `rows` are
    always 1-D indices into `source`. Attributes are read-only, and methods return copies.

    Args:
        runner: The model.
        source: The N clean images.
        goal: The labels, and what counts as success.
        threat: The set of allowed examples.
        seed: Seeds the samples of a random model.
        scoring_draws: The number of samples on which a random model is finally scored.
    """

    def __init__(
        self,
        runner: Runner,
        source: Batch,
        goal: Goal,
        threat: Threat,
        seed: int = 0,
        scoring_draws: int = DEFAULT_SCORING_SAMPLES,
    ) -> None:
        self.runner, self.seed = runner, seed
        self.source, self.goal = source.to(runner.device), goal.to(runner.device)
        self.threat = threat.fitted(self.source)
        self.scoring_draws = scoring_draws if runner.is_random else 1
        ids, selection_samples = self.source.ids, SELECTION_SAMPLES if runner.is_random else 1
        self._examples = self.source.pixels.clone()
        self._norms = self._examples.new_zeros(len(ids))
        self._selection_scores = SampleScores.create_unscored(ids, selection_samples)
        self._final_scores = SampleScores.create_unscored(ids, self.scoring_draws)
        self._latest_margins = torch.full_like(self._norms, torch.inf)
        self._clean_logits: Tensor | None = None
        self._has_selection_scores = torch.zeros_like(ids, dtype=torch.bool)
        self._has_final_scores = torch.zeros_like(ids, dtype=torch.bool)
        self._has_gradient = torch.zeros_like(ids, dtype=torch.bool)
        self._has_nonzero_gradient = torch.zeros_like(ids, dtype=torch.bool)
        self._is_dismissed = torch.zeros_like(ids, dtype=torch.bool)

    def everyone(self) -> Tensor:
        """Return all rows."""
        return torch.arange(len(self.source), device=self.source.device)

    def survivors(self) -> Tensor:
        """Return the rows that have no confirmed adversarial example and are not dismissed."""
        return self.everyone()[~self._selection_scores.is_confirmed & ~self._is_dismissed]

    def spread(self) -> Tensor:
        """Return the (N,) standard deviations over samples of the stored examples' margins."""
        return self._selection_scores.margin_std

    def examples(self, rows: Tensor | None = None) -> Tensor:
        """Return the stored NCHW examples of `rows`, by default of all."""
        return self._examples[self.everyone() if rows is None else rows]

    def norms(self) -> Tensor:
        """Return the (N,) perturbation norms of the stored examples."""
        return self._norms.clone()

    def ruling(self) -> SampleScores:
        """Return the stored examples' margins and predictions on the samples that selected them."""
        return self._selection_scores[self.everyone()]

    def latest_margins(self) -> Tensor:
        """Return the (N,) mean margins of the examples last offered, stored or not."""
        return self._latest_margins.clone()

    def clean_logits(self) -> Tensor:
        """Return the optimised model's (N, classes) logits for the clean images, on one sample."""
        if self._clean_logits is None:
            self._clean_logits = self.runner.estimate(self.source.seeded(self.seed, "screen"))
        return self._clean_logits.clone()

    def aside(self, rows: Tensor, threat: Threat, runner: Runner | None = None) -> "Judge":
        """Return a new judge of `rows` under `threat`, for `runner` or else for this model."""
        subset = self.source[rows], self.goal[rows], threat[rows]
        return Judge(runner or self.runner, *subset, self.seed, self.scoring_draws)

    def sweep(self, budgets: Iterable[float]) -> Iterator[float]:
        """Set and yield each of `budgets` in ascending order. Fooled images stay fooled."""
        for eps in sorted(budgets):
            self.threat = self.threat.at(eps)
            yield eps

    def screen(self) -> None:
        """Offer the clean images that may be misclassified already, so that attacks skip them."""
        logits = self.clean_logits()
        is_clearly_correct = self.goal.margin(logits) > 0.02 * (logits.amax(1) - logits.mean(1))
        is_skipped = is_clearly_correct | self._has_selection_scores | self._is_dismissed
        rows = self.everyone()[~is_skipped]
        self.offer(rows, self.source.pixels[rows])

    def dismiss(self, rows: Tensor) -> None:
        """Exclude `rows`, whose adversarial examples are already known, from `survivors`."""
        self._is_dismissed[rows] = True

    def note_gradients(self, rows: Tensor, gradients: Tensor) -> None:
        """Record whether the NCHW `gradients` of `rows` are zero, for `Status.NO_GRADIENT`."""
        self._has_gradient[rows] = True
        self._has_nonzero_gradient[rows] |= compute_linf_norm(gradients) > 0

    def unreached(self) -> Tensor:
        """Return an (N,) mask of the images for which gradients were recorded, all of them zero."""
        return self._has_gradient & ~self._has_nonzero_gradient

    def adopt(self, rows: Tensor, side: "Judge", side_rows: Tensor | None = None) -> None:
        """Offer for `rows` the examples at `side_rows` (by default all) of the judge `side`.

        They are first projected onto this judge's threat.
        """
        side_rows = side.everyone() if side_rows is None else side_rows
        self._has_gradient[rows] |= side._has_gradient[side_rows]
        self._has_nonzero_gradient[rows] |= side._has_nonzero_gradient[side_rows]
        if len(rows):
            examples = side.examples(side_rows)
            self.offer(rows, self.threat[rows].project(examples, self.source.pixels[rows]))

    def offer(self, rows: Tensor, pixels: Tensor) -> Tensor:
        """Evaluate the NCHW examples `pixels` of `rows`, and store those that are a worse case.

        Returns:
            For each row, whether its example is confirmed to meet the goal.

        Raises:
            RuntimeError: If an example has the wrong shape or is outside the threat.
        """
        if not len(rows):
            return rows.bool()
        size = self.runner.batch_size
        batches = zip(rows.split(size), pixels.split(size), strict=True)
        return torch.cat([self._offer_batch(*batch) for batch in batches])

    def offer_if_promising(self, rows: Tensor, pixels: Tensor) -> None:
        """Call `offer`, but for a random model skip examples that one sample shows to be weaker."""
        if self.runner.is_random and len(rows):
            examples = self.source[rows].with_pixels(pixels)
            margins = estimate_margins(self.runner, examples, self.goal[rows], self.seed, range(1))
            is_weaker = margins[:, 0] > self._selection_scores.margins[rows, 0].clamp_min(0) * 1.05
            rows, pixels = rows[~is_weaker], pixels[~is_weaker]
        self.offer(rows, pixels)

    def verdict(self) -> Result:
        """Return the result for the stored examples, scoring a random model on new samples."""
        examples = self.source.with_pixels(self._examples)
        self.runner.check_stateless(examples.seeded(self.seed, "state"))
        if not self.runner.is_random:
            rows = self.everyone()[~self._has_selection_scores]
            self.offer(rows, self._examples[rows])
            return self._create_result(self.examples(), self.norms(), self._selection_scores)
        rows = self.everyone()[~self._has_final_scores]
        self._final_scores[rows] = self._compute_final_scores(rows, self._examples[rows])
        self._has_final_scores[rows] = True
        return self._create_result(self.examples(), self.norms(), self._final_scores)

    def score(self, examples: Tensor) -> Result:
        """Return the result for NCHW `examples`, one for each image, without storing them."""
        rows, pixels = self.everyone(), examples.detach().to(self.source.pixels)
        norms = self._compute_checked_norms(rows, pixels)
        return self._create_result(pixels, norms, self._compute_final_scores(rows, pixels))

    def _offer_batch(self, rows: Tensor, pixels: Tensor) -> Tensor:
        source, is_minimum_norm = self.source[rows], self.threat.ball.eps is None
        pixels = self.threat[rows].rounded(pixels.detach(), source.pixels)
        norms = self._compute_checked_norms(rows, pixels)
        examples, goal = source.with_pixels(pixels), self.goal[rows]
        scores = compute_selection_scores(self.runner, examples, goal, self.seed, is_minimum_norm)
        self._latest_margins[rows] = scores.margins.mean(1)

        previous = self._selection_scores[rows]
        is_worse = scores.is_worse_than(previous)
        if is_minimum_norm:
            is_worse = torch.where(previous.is_confirmed, norms < self._norms[rows], is_worse)
        # A confirmed example takes precedence over an unconfirmed one.
        is_worse = is_worse.where(scores.is_confirmed == previous.is_confirmed, scores.is_confirmed)
        indices = (is_worse | ~self._has_selection_scores[rows]).nonzero()[:, 0]
        updated = rows[indices]
        self._examples[updated], self._norms[updated] = pixels[indices], norms[indices]
        self._selection_scores[updated] = scores[indices]
        self._has_selection_scores[updated], self._has_final_scores[updated] = True, False
        return scores.is_confirmed

    def _compute_checked_norms(self, rows: Tensor, pixels: Tensor) -> Tensor:
        source, threat = self.source.pixels[rows], self.threat[rows]
        if pixels.shape != source.shape or not threat.contains(pixels, source).all():
            raise RuntimeError(
                f"An attack's examples must have shape {tuple(source.shape)}, and lie in [0, 1] "
                f"and within the budget ({self.threat} at {self.threat.budget:g})."
            )
        return threat.size(pixels - source)

    def _compute_final_scores(self, rows: Tensor, pixels: Tensor) -> SampleScores:
        examples, goal = self.source[rows].with_pixels(pixels), self.goal[rows]
        return compute_final_scores(self.runner, examples, goal, self.seed, self.scoring_draws)

    def _create_result(self, pixels: Tensor, norms: Tensor, scores: SampleScores) -> Result:
        fooled = (scores.margins <= 0).float().mean(1) > 0.5
        is_correct = (scores.margins > 0) & ~self._is_rejected_when_clean
        conditions = {  # the first that holds is the status
            Status.ALREADY_WRONG: fooled & (norms == 0),
            Status.FOOLED: fooled,
            Status.NOT_FINITE: scores.margins.isnan().any(1),
            Status.REJECTED: (scores.margins > 0).any(1) & ~is_correct.any(1),
            Status.NO_GRADIENT: self.unreached(),
            Status.SURVIVED: torch.ones_like(fooled),
        }
        status_indices = torch.stack(list(conditions.values())).int().argmax(0)
        status = [list(conditions)[index] for index in status_indices.tolist()]
        flag_counts = {"no-gradient": status.count(Status.NO_GRADIENT)}
        return Result(
            images=self.source.with_pixels(pixels),
            fooled=fooled,
            norms=norms,
            accuracy=is_correct.float().mean(1) * (fooled | ~conditions[Status.NOT_FINITE]),
            predictions=scores.predictions.cpu().mode(1).values.to(norms.device),  # no mode on MPS
            status=status,
            margins=scores.margins.mean(1),
            failed_checks=get_failed_checks(flag_counts, len(status)),
        )

    @cached_property
    def _is_rejected_when_clean(self) -> Tensor:
        """(N, samples). These count as errors, or rejecting every input would be fully robust."""
        if self.goal.reject is None:
            return torch.zeros_like(self._final_scores.predictions, dtype=torch.bool)
        clean_scores = self._compute_final_scores(self.everyone(), self.source.pixels)
        return clean_scores.predictions == self.goal.reject

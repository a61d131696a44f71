"""A model's margins and predictions on adversarial examples, for each sample of its randomness."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from foveate.data.batch import Batch
from foveate.data.per_image import PerImageRecord
from foveate.evaluation.goal import Goal
from foveate.execution.runner import Runner

SELECTION_SAMPLES = 4
DEFAULT_SCORING_SAMPLES = 4
# How far below zero a confirmed margin is, relative to the largest logit. Float32 rounding varies
# with the batch; an example with a budget must also withstand TensorFloat-32 rounding.
MARGIN_TOLERANCE, _MINIMUM_NORM_TOLERANCE = 1e-3, 1e-5
SUCCESS_Z_SCORE = 3  # standard deviations below zero of a confirmed mean margin
# A sequential test. It is stricter at first, because few samples can agree by chance.
_Z_SCORE_BY_SAMPLE_COUNT = {SELECTION_SAMPLES: 10, 8: 4, 12: SUCCESS_Z_SCORE}


@dataclass
class SampleScores(PerImageRecord):
    margins: Tensor  # (N, samples); positive where the attack's goal is not met
    predictions: Tensor  # (N, samples)
    is_confirmed: Tensor  # (N,): the goal is met by more than rounding or sampling error

    @classmethod
    def create_unscored(cls, ids: Tensor, sample_count: int) -> Self:
        """Return placeholders with infinite margins for the images `ids`."""
        predictions = ids.new_zeros(len(ids), sample_count)
        margins = torch.full_like(predictions, torch.inf, dtype=torch.float32)
        return cls(margins, predictions, torch.zeros_like(ids, dtype=torch.bool))

    @property
    def accuracy(self) -> Tensor:
        return (self.margins > 0).float().mean(1)

    @property
    def margin_std(self) -> Tensor:
        """The margin's standard deviation over samples; zero for one sample, or if unscored."""
        return self.margins.std(1, correction=min(1, self.margins.shape[1] - 1)).nan_to_num(0, 0)

    @property
    def sort_key(self) -> Tensor:
        """The order of `is_worse_than` as one float64 for each image, on the CPU."""
        tie_breaker = self._mean_margin.cpu().double().atan() / (4 * self.margins.shape[1])
        return self.accuracy.cpu() + tie_breaker

    def is_worse_than(self, other: Self) -> Tensor:
        """Return where the accuracy is lower than `other`'s or, if equal, the mean margin is."""
        is_tied, is_lower = self.accuracy == other.accuracy, self.accuracy < other.accuracy
        return torch.where(is_tied, self._mean_margin < other._mean_margin, is_lower)

    @property
    def _mean_margin(self) -> Tensor:
        return self.margins.mean(1).nan_to_num(torch.inf, torch.inf)


def compute_selection_scores(
    runner: Runner, examples: Batch, goal: Goal, seed: int, is_minimum_norm: bool
) -> SampleScores:
    """Score `examples` on the selection samples. All but the first use the optimised model."""
    tolerance = _MINIMUM_NORM_TOLERANCE if is_minimum_norm else MARGIN_TOLERANCE
    logits = runner.on_draws(runner.logits, examples, seed, "select", range(1))
    if not runner.is_random:
        return _score_logits(logits, goal, tolerance)
    others = runner.on_draws(runner.estimate, examples, seed, "select", range(1, SELECTION_SAMPLES))
    scores = _score_logits(torch.cat([logits, others]), goal, tolerance)
    # Confirming an example that fools the model on only most samples would overstate robustness.
    rows = scores.is_confirmed.nonzero()[:, 0]
    margins = scores.margins[rows]
    for sample_count, min_z_score in _Z_SCORE_BY_SAMPLE_COUNT.items():
        if not len(rows):
            break
        if samples := range(margins.shape[1], sample_count):
            new_margins = estimate_margins(runner, examples[rows], goal[rows], seed, samples)
            margins = torch.cat([margins, new_margins], 1)
        z_scores = (-margins.mean(1) / margins.std(1)).where(margins.amax(1) <= 0, 0)
        scores.is_confirmed[rows] = ~(z_scores < min_z_score)
        is_undecided = (z_scores < min_z_score) & (z_scores > SUCCESS_Z_SCORE - 0.5)
        rows, margins = rows[is_undecided], margins[is_undecided]
    return scores


def compute_final_scores(
    runner: Runner, examples: Batch, goal: Goal, seed: int, draws: int
) -> SampleScores:
    """Score `examples` in float32, on `draws` samples independent of the selection samples."""
    samples = range(draws if runner.is_random else 1)
    return _score_logits(runner.on_draws(runner.logits, examples, seed, "judge", samples), goal)


def estimate_margins(
    runner: Runner, examples: Batch, goal: Goal, seed: int, samples: range
) -> Tensor:
    """Return the optimised model's (N, samples) margins on the selection samples `samples`."""
    logits = runner.on_draws(runner.estimate, examples, seed, "select", samples)
    return _score_logits(logits, goal).margins


def _score_logits(logits: Tensor, goal: Goal, tolerance: float = 0) -> SampleScores:
    """Score (samples, N, classes) `logits`."""
    margins = torch.stack([goal.margin(sample_logits) for sample_logits in logits], 1)
    rounding_error = tolerance * logits[0].nan_to_num(0, 0, 0).abs().amax(1)
    return SampleScores(margins, logits.argmax(2).T, (margins <= -rounding_error[:, None]).all(1))

"""Randomised smoothing (Cohen et al. 2019), with sequential sampling in place of a fixed count."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveate.certificates.inputs import load_inputs, wrap_with_center_crop
from foveate.core import rng
from foveate.core.errors import require, require_positive, require_range, spell_option
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.evaluation.inputs import Labels
from foveate.execution.runner import Runner
from foveate.modules.adapters import Model
from foveate.modules.logits import BatchModule, compute_logits
from foveate.modules.modes import is_training
from foveate.modules.pooled import Pooled

ABSTAIN = -1
DEFAULT_ALPHA = 0.001
MAX_SAMPLES = 100_000
_SELECTION_SAMPLES = 64  # Cohen et al.'s n0: they select the class, and are not part of its bound
_FIRST_ROUND_SAMPLES, _GROWTH_FACTOR = 16, 1.5
# These two only decide when to stop, so they affect certified accuracy and never soundness.
_FUTILITY_ALPHA = 0.02  # probability, per round, of abandoning a certifiable radius
_RADIUS_RESOLUTION = 0.05  # in sigmas: sampling stops when the confidence interval is narrower


@dataclass(frozen=True)
class RadiusBound:
    label: int
    radius: float  # certified L2 radius; 0 if the label's probability may not exceed 1/2
    sample_count: int


@dataclass(frozen=True)
class SequentialTest:
    """Samples in growing rounds until each of `radii` is certified or out of reach.

    `alpha` is divided equally among the rounds, so the bound holds whichever round is the last.
    """

    sigma: float
    radii: tuple[float, ...]
    alpha: float
    max_samples: int = MAX_SAMPLES

    def __post_init__(self) -> None:
        require(
            self.radii and all(0 <= radius < math.inf for radius in self.radii),
            f"Expected at least one radius, each finite and non-negative, got {self.radii}.",
        )
        require_range("The maximum number of samples", self.max_samples, _FIRST_ROUND_SAMPLES)

    @property
    def cumulative_sample_counts(self) -> list[int]:
        rounds = range(math.ceil(math.log(self.max_samples / _FIRST_ROUND_SAMPLES, _GROWTH_FACTOR)))
        return [*(int(_FIRST_ROUND_SAMPLES * _GROWTH_FACTOR**i) for i in rounds), self.max_samples]

    @property
    def max_radius(self) -> float:
        """The certified radius of an image that is classified correctly on every sample."""
        round_alpha = self.alpha / len(self.cumulative_sample_counts)
        return self._compute_radius(self.max_samples, self.max_samples, round_alpha)

    def compute_bound(self, label: int, is_label: Callable[[range], Tensor]) -> RadiusBound:
        """Bound `label`'s radius. `is_label` maps sample indices to whether each predicts it."""
        totals, successes, sample_count, radius = self.cumulative_sample_counts, 0, 0, 0.0
        max_radius = self.max_radius
        for total in totals:
            successes += int(is_label(range(sample_count, total)).sum())
            sample_count = total
            lower = self._compute_radius(successes, total, self.alpha / len(totals))
            upper = -self._compute_radius(total - successes, total, _FUTILITY_ALPHA)
            radius = max(radius, lower)
            is_undecided = any(radius <= target < min(upper, max_radius) for target in self.radii)
            if not is_undecided or upper - lower < _RADIUS_RESOLUTION * self.sigma:
                break
        return RadiusBound(label, radius, sample_count)

    def _compute_radius(self, successes: int, trials: int, alpha: float) -> float:
        """Return sigma * Phi^-1(p) for the Clopper-Pearson lower bound p; negative if p < 1/2."""
        from scipy.special import betaincinv, ndtri  # slow to import

        probability = betaincinv(successes, trials - successes + 1, alpha) if successes else 0
        return self.sigma * float(ndtri(probability))


class Smoothed(Pooled):
    """The smoothed classifier: a base classifier's most probable class under Gaussian noise.

    Calling it returns (N, classes) log vote fractions, which carry no guarantee. `predict` and
    `certify` take as many samples as they need.

    Args:
        model: The base classifier. Noise is added to the source image, before any foveation.
        sigma: Standard deviation of the noise, in [0, 1] pixel units.
        alpha: Maximum probability that a result of `predict` or `certify` is wrong, in (0, 0.5).
        samples: Number of noise samples per image when the module is called.

    Raises:
        FoveateError: If a setting is out of range.
    """

    def __init__(
        self, model: Model, sigma: float, *, alpha: float = DEFAULT_ALPHA, samples: int = 32
    ) -> None:
        super().__init__()
        require_positive("--sigma", sigma)
        require(0 < alpha < 0.5, f"{spell_option('--alpha')} must be in (0, 0.5), got {alpha}.")
        require_range("samples", samples, 1)
        self.model, self.sigma, self.alpha = wrap_with_center_crop(model), sigma, alpha
        self.view_count, self.training = samples, is_training(self.model)

    def forward(self, images: Batch | Tensor) -> Tensor:
        return self.pool(self.votes(Batch.wrap(images)))

    def views(self, images: Batch) -> Batch:
        return sample_noisy_copies(images, self.sigma, range(self.view_count))

    def votes(self, images: Batch) -> Tensor:
        logits = compute_logits(self.model, self.views(images), self.output_cache)
        return logits.unflatten(0, (-1, self.view_count))

    def pool(self, votes: Tensor) -> Tensor:
        """Return log vote fractions. The mean softmax is one more vote, for ties and gradients."""
        counts = F.one_hot(votes.argmax(2), votes.shape[2]).sum(1)
        fractions = (counts + votes.softmax(2).mean(1)) / (votes.shape[1] + 1)
        return fractions.clamp_min(1e-37).log()

    def bare(self) -> nn.Module:
        return self.model

    def predict(self, images: Data, *, most: int = MAX_SAMPLES, seed: int | None = None) -> Tensor:
        """Return the (N,) majority classes, with -1 to abstain. Arguments are as in `certify`."""
        bounds = self._compute_bounds(images, None, [0], most, seed)
        return torch.tensor([bound.label if bound.radius else ABSTAIN for bound in bounds])

    def certify(
        self,
        images: Data,
        labels: Labels = None,
        *,
        radii: Sequence[float] | None = None,
        most: int = MAX_SAMPLES,
        seed: int | None = None,
    ) -> Tensor:
        """Certify an L2 radius within which the smoothed classifier predicts each label.

        Args:
            images: Images in [0, 1], in any form that an attack accepts.
            labels: (N,) class indices. Without any, the smoothed prediction is certified.
            radii: Sampling stops once each of these is decided, so a result can fall short by the
                gap between two. Defaults to 0 to 2 * sigma in steps of sigma / 20.
            most: Maximum number of noise samples per image, at least 16.
            seed: Makes the noise reproducible. By default it comes from system entropy.

        Returns:
            (N,) radii in [0, 1] pixel units; 0 where the model abstains or is wrong.

        Raises:
            FoveateError: If the model is stateful, or `radii` or `most` is out of range.
        """
        radii = [self.sigma * step / 20 for step in range(41)] if radii is None else radii
        bounds = self._compute_bounds(images, labels, radii, most, seed)
        return torch.tensor([bound.radius for bound in bounds])

    def bound(
        self, runner: Runner, image: Batch, label: int | None, rounds: SequentialTest
    ) -> RadiusBound:
        """Return one `image`'s radius under the test `rounds`. `runner` holds the base model."""
        if label is None:
            predictions = self.answers(runner, image, range(-_SELECTION_SAMPLES, 0))
            label = max(0, int(predictions.cpu().mode().values))
        return rounds.compute_bound(label, lambda ids: self.answers(runner, image, ids) == label)

    def answers(self, runner: Runner, image: Batch, numbers: range) -> Tensor:
        """Return the base classifier's class on each noise sample in `numbers`, or -1 for NaN."""
        predictions = []
        for start in range(0, len(numbers), runner.batch_size):
            indices = numbers[start : start + runner.batch_size]
            logits = runner.logits(sample_noisy_copies(image, self.sigma, indices))
            predictions.append(logits.argmax(1).masked_fill(logits.isnan().any(1), ABSTAIN))
        return torch.cat(predictions)

    def extra_repr(self) -> str:
        return f"sigma={self.sigma}"

    def _compute_bounds(
        self, data: Data, labels: Labels, radii: Sequence[float], max_samples: int, seed: int | None
    ) -> list[RadiusBound]:
        test = SequentialTest(self.sigma, tuple(radii), self.alpha, max_samples)
        runner, images, labels = load_inputs(self.model, data, labels)
        images = images if seed is None else images.seeded(seed, "smoothing")
        targets = [None] * len(images) if labels is None else labels.tolist()
        return [self.bound(runner, images.alone(i), label, test) for i, label in enumerate(targets)]


class NoisyModel(BatchModule):
    """`model` on one noise sample: Gaussian data augmentation for training a base classifier."""

    def __init__(self, model: nn.Module, sigma: float) -> None:
        super().__init__()
        self.model, self.sigma, self.training = model, sigma, is_training(model)

    def forward(self, images: Batch | Tensor) -> Tensor:
        noisy_images = sample_noisy_copies(Batch.wrap(images), self.sigma, range(1))
        return compute_logits(self.model, noisy_images, self.output_cache)


def sample_noisy_copies(images: Batch, sigma: float, sample_indices: range) -> Batch:
    """Return unclipped noisy copies, grouped by image, with independent keys for a random model."""
    counter = torch.arange(sample_indices.start, sample_indices.stop, device=images.device)
    keys = rng.get_nth_key(images.draw_keys()[:, None], counter).flatten()
    image_indices = torch.arange(keys.shape[0], device=images.device) // len(sample_indices)
    copies = images[image_indices].with_keys(rng.derive_keys(keys, "model"))
    noise = copies.noise(rng.derive_keys(keys, "smoothing")).erfinv_()
    return copies.with_pixels(copies.pixels.add(noise, alpha=math.sqrt(2) * sigma))

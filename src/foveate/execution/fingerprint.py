"""Model fingerprints: random projections of logits and gradients, comparable across devices."""

import statistics
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foveate.core import rng
from foveate.core.precision import use_full_float32
from foveate.data.batch import Batch
from foveate.execution.randomness import Randomness
from foveate.execution.runner import Runner
from foveate.gradients.backward import project_logits
from foveate.models.classifier import hash_weights

_NOISE_IMAGE_COUNT = 2
_SKETCH_SIZE = 12
_UNSEEDED_SAMPLE_COUNT = 16
# The median and maximum relative distances allowed for another device's rounding. A quantiser or a
# ReLU can amplify that on one image, and more so in its gradient. "answers" are the logits.
_TOLERANCES = {"answers": (2e-4, 0.02), "gradients": (0.01, 0.2)}


@dataclass(frozen=True)
class ModelFingerprint:
    """Identifies a model by its weights and behaviour. The fields are stored as JSON."""

    weights: str  # their hash
    sketches: dict[str, list[list[float]]]  # one count sketch per image, keyed as `_TOLERANCES`
    errors: dict[str, list[float]]  # standard errors, nonzero if the model cannot be seeded

    @classmethod
    def from_runner(cls, runner: Runner, images: Batch) -> "ModelFingerprint":
        """Fingerprint the runner's model on `images`, and on noise of the same sizes."""
        noise = images[:_NOISE_IMAGE_COUNT]
        noise = replace(noise, ids=rng.derive_keys(noise.ids, "noise"))
        noise = noise.with_pixels(noise.noise(noise.ids).abs())
        images = images.concatenate(noise).to(runner.device)
        count = _UNSEEDED_SAMPLE_COUNT if runner.randomness is Randomness.PRIVATE else 1
        samples = [_sketch_model(runner, images.seeded(0, "behaviour", i)) for i in range(count)]
        sketches, errors = {}, {}
        for name in _TOLERANCES:
            stack = torch.stack([sample[name] for sample in samples]).double()
            sketches[name] = stack.mean(0).tolist()
            errors[name] = (stack.var(0, correction=0).sum(1) / count).sqrt().tolist()
        return cls(hash_weights(runner.model), sketches, errors)

    def find_difference(self, stored: dict[str, Any]) -> str | None:
        """Return "weights", "answers" or "gradients": the first that differs from `stored`."""
        pair = self, ModelFingerprint(**stored)
        if self.weights != pair[1].weights:
            return "weights"
        for name, (max_median, max_distance) in _TOLERANCES.items():
            actual, expected = (torch.tensor(side.sketches[name]) for side in pair)
            sampling_error = 3 * torch.hypot(*(torch.tensor(side.errors[name]) for side in pair))
            norms = torch.maximum(actual.norm(dim=1), expected.norm(dim=1)).clamp_min(1e-30)
            distances = ((actual - expected).norm(dim=1) - sampling_error) / norms
            if statistics.median(distances.tolist()) > max_median or distances.max() > max_distance:
                return name
        return None


def _sketch_model(runner: Runner, images: Batch) -> dict[str, Tensor]:
    logits = runner.logits(images)
    with use_full_float32():
        _, gradient = runner.gradient(
            images, lambda logits, rows: project_logits(logits, images.ids[rows]), route="exact"
        )
    return {
        "answers": _compute_count_sketch(logits - logits.mean(1, keepdim=True), images.ids),
        "gradients": _compute_count_sketch(gradient, images.ids),
    }


def _compute_count_sketch(values: Tensor, keys: Tensor) -> Tensor:
    """Return (N, `_SKETCH_SIZE`) sums of `values` with random signs, which preserve distances."""
    flat = values.flatten(1).nan_to_num(0, 0, 0)
    signed = flat * (rng.sample_uniform(keys, flat.shape[1]) - 0.5).sign()
    padded = F.pad(signed, (0, -flat.shape[1] % _SKETCH_SIZE))
    return padded.view(len(flat), -1, _SKETCH_SIZE).sum(1).cpu()

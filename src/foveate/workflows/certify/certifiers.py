"""For each kind of certificate, the code that certifies and then attacks a chunk of images."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from foveate.attacks.ensemble.protocol import Effort
from foveate.attacks.ensemble.run import EnsembleRun
from foveate.certificates.patch.patch_proof import PatchProof
from foveate.certificates.smoothing import DEFAULT_ALPHA, MAX_SAMPLES, SequentialTest, Smoothed
from foveate.core.errors import require, spell_option
from foveate.data.batch import Batch
from foveate.data.chunks import Chunk
from foveate.evaluation.goal import Goal
from foveate.evaluation.judge import Judge
from foveate.execution.runner import Runner
from foveate.runs.directory import RunDirectory
from foveate.runs.stages import ChunkResults, ProgressCallback, run_stage
from foveate.threats import L2, AnyPatch
from foveate.threats.budgets import parse_budgets
from foveate.workflows.preparation import RunContext

_DEFAULT_RADII_IN_SIGMAS = (0.5, 1, 1.5, 2)
_ATTACK_SAMPLES = 8  # of noise, in the smoothed model that the attack optimises against
# The test that confirms an attack's success. A false positive would fail the whole run.
_CONFIRMATION_ALPHA, _CONFIRMATION_SAMPLES = 1e-9, 4000


class ImageCertificate(NamedTuple):
    is_correct: bool  # on the clean image
    is_certified: list[bool]  # at each budget
    details: dict[str, float]  # further columns of the `results` table


class Certifier(ABC):
    name: ClassVar[str]  # of the certified model, in the `results` table
    norm: ClassVar[str]

    context: RunContext
    runner: Runner  # of the base classifier
    effort: Effort
    model: nn.Module  # the certified model
    budgets: list[float]  # ascending
    settings: dict[str, Any]  # of the certificate, for `run.json`
    top_k: int = 1

    @abstractmethod
    def certify_image(self, image: Batch, label: int) -> ImageCertificate: ...

    @abstractmethod
    def attack_images(self, images: Batch, labels: Tensor) -> Iterator[tuple[Tensor, list[str]]]:
        """Yield, for each budget, a mask of the images still correct and their self-check flags."""

    def run_stages(
        self,
        run_directory: RunDirectory,
        attack_count: int,
        progress: ProgressCallback,
        on_stored: Callable[[], None],
    ) -> None:
        """Certify every image, and then attack the first `attack_count`."""
        dataset, batch_size = self.context.dataset, self.context.model.runner.batch_size
        run = partial(run_stage, run_directory, first_chunk_size=1, on_stored=on_stored)
        run("certify", dataset, self._certify_chunk, batch_size, progress)
        if attack_count:
            run("attack", dataset.first(attack_count), self._attack_chunk, batch_size, progress)

    def _certify_chunk(self, chunk: Chunk) -> ChunkResults:
        """Yield each image's clean and certified rows."""
        images, labels = self.context.unpack_chunk(chunk)
        logits = self.context.model.runner.logits(images.seeded(self.context.options.seed, "label"))
        is_correct = (Goal(labels, self.top_k).margin(logits) > 0).tolist()
        for index, (name, label) in enumerate(zip(chunk.names, labels.tolist(), strict=True)):
            certificate = self.certify_image(images.alone(index), label)
            rows = [
                _create_row("none", "clean", math.nan, is_correct[index]),
                _create_row(self.name, "clean", math.nan, certificate.is_correct),
            ] + [
                _create_row(self.name, "certified", eps, is_certified) | certificate.details
                for eps, is_certified in zip(self.budgets, certificate.is_certified, strict=True)
            ]
            table = pd.DataFrame(rows).assign(file=name, label=label)
            yield (index + 1) / len(labels), {"results": table}

    def _attack_chunk(self, chunk: Chunk) -> ChunkResults:
        """Yield each budget's adaptive rows."""
        images, labels = self.context.unpack_chunk(chunk)
        outcomes = zip(self.budgets, self.attack_images(images, labels), strict=True)
        for count, (eps, (is_correct, flags)) in enumerate(outcomes, 1):
            rows = [_create_row(self.name, "adaptive", eps, value) for value in is_correct.tolist()]
            table = pd.DataFrame(rows).assign(file=chunk.names, label=labels.tolist(), signs=flags)
            yield count / len(self.budgets), {"results": table}


class PatchCertifier(Certifier):
    name, norm = "patch-proof", "patch"
    model: PatchProof

    def __init__(
        self, context: RunContext, runner: Runner, effort: Effort, parameters: Mapping[str, Any]
    ) -> None:
        self.context, self.runner, self.effort = context, runner, effort
        self.model = PatchProof(runner.model, **parameters)
        self.model.check(runner, context.model.probe_images)
        self.budgets, self.top_k = [self.model.patch], self.model.top_k
        self.settings = self.model.view_set.get_settings()

    def certify_image(self, image: Batch, label: int) -> ImageCertificate:
        (proof,) = self.model.proofs(self.runner, image, torch.tensor([label]))
        with torch.no_grad():
            is_correct = proof.is_certified or label in self.model(image)[0].topk(self.top_k)[1]
        return ImageCertificate(is_correct, [proof.is_certified], {"passes": proof.pass_count})

    def attack_images(self, images: Batch, labels: Tensor) -> Iterator[tuple[Tensor, list[str]]]:
        goal, threat = Goal(labels, self.top_k), AnyPatch(self.model.patch)
        judge = Judge(self._attack_runner, images, goal, threat, self.context.options.seed)
        (ensemble := EnsembleRun(judge, self.effort)).run_attacks()
        yield judge.verdict().accuracy > 0, ensemble.format_flags()

    @cached_property
    def _attack_runner(self) -> Runner:
        return Runner(self.model, self.context.model.probe_images)


class SmoothingCertifier(Certifier):
    name, norm = "smoothed", "l2"
    model: Smoothed

    def __init__(
        self, context: RunContext, runner: Runner, effort: Effort, parameters: Mapping[str, Any]
    ) -> None:
        self.context, self.runner, self.effort = context, runner, effort
        alpha = parameters.get("alpha", DEFAULT_ALPHA)
        max_samples = parameters.get("most", MAX_SAMPLES)
        self.model = Smoothed(runner.model, parameters["sigma"], alpha=alpha)
        sigma = self.model.sigma
        default_radii = [round(sigma * factor, 10) for factor in _DEFAULT_RADII_IN_SIGMAS]
        radii = parse_budgets(parameters.get("radii", default_radii), L2())
        self.budgets = [radius for radius in radii if radius]
        self.test = SequentialTest(sigma, (0.0, *self.budgets), self.model.alpha, max_samples)
        require(self.budgets, "Give a radius above 0. Radius 0 is the clean accuracy.")
        require(
            self.budgets[-1] < self.test.max_radius,
            f"With {spell_option(f'--sigma {sigma:g}')} and {max_samples:,} samples, no radius "
            f"above {self.test.max_radius:.3g} can be certified.",
        )
        self.settings = {"sigma": sigma, "alpha": self.test.alpha, "most": self.test.max_samples}

    def certify_image(self, image: Batch, label: int) -> ImageCertificate:
        image = image.seeded(self.context.options.seed, "smoothing")
        bound = self.model.bound(self.runner, image, label, self.test)
        is_certified = [bound.radius > radius for radius in self.budgets]
        details = {"passes": bound.sample_count, "radius": bound.radius}
        return ImageCertificate(bound.radius > 0, is_certified, details)

    def attack_images(self, images: Batch, labels: Tensor) -> Iterator[tuple[Tensor, list[str]]]:
        """Optimise against a few noise samples, and confirm each success with many."""
        judge = Judge(self._attack_runner, images, Goal(labels), L2(), self.context.options.seed)
        is_correct = torch.ones_like(labels, dtype=torch.bool)
        for _ in judge.sweep(self.budgets):
            (ensemble := EnsembleRun(judge, self.effort)).run_attacks(check_unbounded=False)
            examples = images.with_pixels(judge.examples()).seeded(judge.seed, "refute")
            for index in is_correct.nonzero()[:, 0].tolist():
                is_correct[index] = not self._is_fooled(examples.alone(index), int(labels[index]))
            judge.dismiss((~is_correct).nonzero()[:, 0])
            yield is_correct.clone(), ensemble.format_flags()

    def _is_fooled(self, image: Batch, label: int) -> bool:
        """Return whether a sequential test shows that `label` has no majority under noise."""

        def is_misclassified(sample_indices: range) -> Tensor:
            return self.model.answers(self.runner, image, sample_indices) != label

        test = SequentialTest(self.model.sigma, (0,), _CONFIRMATION_ALPHA, _CONFIRMATION_SAMPLES)
        return test.compute_bound(label, is_misclassified).radius > 0

    @cached_property
    def _attack_runner(self) -> Runner:
        model = Smoothed(self.runner.model, self.model.sigma, samples=_ATTACK_SAMPLES)
        return Runner(model, self.context.model.probe_images)


def _create_row(defence: str, attacker: str, eps: float, is_correct: bool) -> dict[str, Any]:
    accuracy = float(is_correct)
    return {"foveation": defence, "attacker": attacker, "eps": float(eps), "accuracy": accuracy}

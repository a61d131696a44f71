"""The interface through which the patch attack adapts to a masking defence."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from foveate.data.batch import Batch
from foveate.evaluation.judge import Judge
from foveate.execution.runner import Runner
from foveate.modules.logits import BatchModule, compute_logits

_bypassed_inputs: ContextVar[list[Batch] | None] = ContextVar("bypassed_inputs", default=None)


class PatchDefence(BatchModule, ABC):
    """A model that neutralises a patch at most positions, and can list where it may not.

    Gradients do not reveal those positions, so the adaptive attack queries them.
    """

    model: nn.Module  # the undefended network
    patch: int  # the side in pixels
    top_k: int

    def forward(self, images: Batch | Tensor) -> Tensor:
        images = Batch.wrap(images)
        if (inputs := _bypassed_inputs.get()) is None:
            return self.compute_defended_logits(images)
        inputs.append(images)
        return compute_logits(self.model, images, self.output_cache)

    @abstractmethod
    def compute_defended_logits(self, images: Batch) -> Tensor:
        """Return the defended model's (N, classes) scores."""

    @abstractmethod
    def find_vulnerable_regions(self, images: Batch, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, K, 4) boxes where a patch does most harm, and an (N,) certified mask."""


def get_undefended_runner(runner: Runner) -> Runner | None:
    """Return `runner`'s model with every `PatchDefence` bypassed; None if it contains none."""
    return None if _find_defence(runner) is None else runner.get_surrogate(_BypassedModel)


def query_defence(judge: Judge, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the vulnerable boxes of `rows`, and which are certified against the judge's threat.

    A defence behind preprocessing sees other pixels than the attacker's, so it provides neither.
    """
    runner, images, goal = judge.runner, judge.source[rows], judge.goal[rows]
    defence = _find_defence(runner)
    assert defence is not None
    with _bypass_defences() as inputs, runner.run_eagerly(), torch.no_grad():
        compute_logits(runner.model, images.copied(), runner.output_cache)
    pixels = inputs[0].pixels if len(inputs) == 1 else images.pixels[:0]
    if pixels.shape != images.pixels.shape or not pixels.allclose(images.pixels, atol=1e-5):
        return images.pixels.new_empty(len(rows), 0, 4), torch.zeros_like(rows, dtype=torch.bool)
    boxes, is_certified = defence.find_vulnerable_regions(images, goal.labels)
    is_covered = judge.threat.budget <= defence.patch and goal.top_k >= defence.top_k
    return boxes, is_certified & (is_covered and not goal.targeted)


def _find_defence(runner: Runner) -> PatchDefence | None:
    defences = (module for module in runner.model.modules() if isinstance(module, PatchDefence))
    return next(defences, None)


class _BypassedModel(BatchModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, images: Batch | Tensor) -> Tensor:
        with _bypass_defences():
            return compute_logits(self.model, Batch.wrap(images), self.output_cache)


@contextmanager
def _bypass_defences() -> Iterator[list[Batch]]:
    """Make each `PatchDefence` return its network's logits, and yield a list of their inputs."""
    inputs: list[Batch] = []
    token = _bypassed_inputs.set(inputs)
    try:
        yield inputs
    finally:
        _bypassed_inputs.reset(token)

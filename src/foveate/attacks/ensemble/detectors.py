"""A differentiable surrogate for a model that rejects inputs by a hard threshold on a score.

The surrogate's margin follows whichever of misclassification and acceptance is not yet met
(Bryniarski et al. 2022).
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from foveate.core.dispatch import OperatorMode, get_operator_name
from foveate.data.batch import Batch
from foveate.evaluation.goal import mask_reject_class
from foveate.evaluation.judge import Judge
from foveate.execution.runner import Runner
from foveate.gradients.unblocking import run_unblocked
from foveate.modules.logits import BatchModule, compute_logits

ComparisonKey = tuple[str, object, int]  # the operator, its constant, and the occurrence index
Gates = tuple[tuple[ComparisonKey, bool], ...]  # each threshold, with the result that accepts
_SIGNS = {"gt": 1, "ge": 1, "greater": 1, "greater_equal": 1}
_SIGNS |= {"lt": -1, "le": -1, "less": -1, "less_equal": -1}
_PROBE_IMAGE_COUNT = 8


def get_detector_surrogate(judge: Judge, rows: Tensor) -> Runner | None:
    """Return the model with a differentiable reject logit; None if `rows` reveal no threshold."""
    if (reject := judge.goal.reject) is None or not len(rows):
        return None
    images = judge.source[rows[:_PROBE_IMAGE_COUNT]].seeded(judge.seed, "detector")
    for is_per_image in (False, True):
        if gates := _find_gates(judge.runner, images, reject, is_per_image):
            return judge.runner.get_surrogate(_SoftDetector, gates, reject, is_per_image)
    return None


class _ComparisonMode(OperatorMode):
    """Records the comparisons that have one result for each image, and overrides some results."""

    def __init__(self, image_count: int, overrides: Mapping[ComparisonKey, bool]) -> None:
        super().__init__()
        self.image_count, self.overrides = image_count, overrides
        self.operands: dict[ComparisonKey, tuple[Tensor, Tensor | float]] = {}
        self._counts: Counter[tuple[str, object]] = Counter()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), get_operator_name(func)
        if name not in _SIGNS or result.dtype != torch.bool or result.numel() != self.image_count:
            return result
        kind = name, None if torch.is_tensor(args[1]) else args[1]
        self.operands[key := (*kind, self._counts[kind])] = args[0], args[1]
        self._counts[kind] += 1
        return result.fill_(self.overrides[key]) if key in self.overrides else result


class _SoftDetector(BatchModule):
    """The model with `gates` forced to accept, and a reject logit that leads if one would not."""

    def __init__(self, model: nn.Module, gates: Gates, reject: int, is_per_image: bool) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.gates, self.reject, self.is_per_image = dict(gates), reject, is_per_image

    def forward(self, images: Batch | Tensor) -> Tensor:
        batches = _split_batch(Batch.wrap(images), self.is_per_image)
        if not batches[0].pixels.requires_grad:
            return torch.cat([self._compute_logits(batch) for batch in batches])
        # A detector's score is often detached, which the runner's gradient probe cannot detect.
        return torch.cat([run_unblocked(self._compute_logits, batch) for batch in batches])

    def _compute_logits(self, images: Batch) -> Tensor:
        with _ComparisonMode(len(images), self.gates) as comparisons:
            logits = compute_logits(self.model, images, self.output_cache)
        best, reject_logits = mask_reject_class(logits, self.reject).amax(1), logits[:, self.reject]
        for key in self.gates.keys() & comparisons.operands.keys():
            value, threshold = comparisons.operands[key]
            scale = torch.as_tensor(threshold).detach().abs().to(best)
            excess = (value - threshold) / scale.where(scale > 0, 1)
            excess = excess.flatten() * _SIGNS[key[0]] * (-1 if self.gates[key] else 1)
            reject_logits = reject_logits.maximum(best + excess)
        return logits.index_copy(1, images.ids.new_tensor([self.reject]), reject_logits[:, None])


def _find_gates(runner: Runner, images: Batch, reject: int, is_per_image: bool) -> Gates:
    """Return the comparisons that reject all `images` if forced to one result but not the other."""
    operands: dict[ComparisonKey, object] = {}

    def is_always_rejected(overrides: Mapping[ComparisonKey, bool]) -> bool:
        for batch in _split_batch(images.copied(), is_per_image):
            runner.pass_counts.update(forward=len(batch))
            comparisons = _ComparisonMode(len(batch), overrides)
            with runner.randomness.use_image_keys(batch), comparisons:
                logits = compute_logits(runner.model, batch, runner.output_cache)
            operands.update(comparisons.operands)
            if (logits.argmax(1) != reject).any():
                return False
        return True

    gates = []
    with runner.run_eagerly(), torch.no_grad():
        is_always_rejected({})
        for key in list(operands):
            rejects_if_false = is_always_rejected({key: False})
            if rejects_if_false != is_always_rejected({key: True}):
                gates.append((key, rejects_if_false))
    return tuple(gates)


def _split_batch(images: Batch, is_per_image: bool) -> list[Batch]:
    """Return single images if `is_per_image`, for a model that compares scores in a Python loop."""
    return [images[row] for row in range(len(images))] if is_per_image else [images]

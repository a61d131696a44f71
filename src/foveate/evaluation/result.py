"""The result of an attack."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor


class Status(StrEnum):
    """The outcome of an attack on one image.

    Attributes:
        ALREADY_WRONG: The goal was met without a perturbation.
        FOOLED: The attack succeeded.
        SURVIVED: The attack failed.
        NO_GRADIENT: Every gradient was zero, so the failure is no evidence of robustness.
        NO_EXAMPLE: In an audit, the minimum-norm attack found no example to transfer.
        REJECTED: Not fooled, but the model rejects the clean image. It counts as an error.
        NOT_FINITE: Not fooled, but the logits contain NaN. It counts as an error.
    """

    ALREADY_WRONG = "already wrong"
    FOOLED = "fooled"
    SURVIVED = "survived"
    NO_GRADIENT = "no gradient"
    NO_EXAMPLE = "no example"
    REJECTED = "rejected"
    NOT_FINITE = "not finite"


@dataclass(frozen=True, repr=False)
class Result:
    """Per-image results of an attack. A random model is scored on samples that no attack saw.

    Attributes:
        images: The adversarial examples as float32 NCHW in [0, 1]; a `Batch` if the input was one
            or if sizes differ.
        fooled: (N,) whether the goal is met; for a random model, on most samples.
        norms: (N,) perturbation norms in [0, 1] pixel units.
        accuracy: (N,) the fraction of samples that were correct. Its mean is the robust accuracy.
        predictions: (N,) the top class, or the most frequent one over samples.
        status: Each image's outcome.
        margins: (N,) mean logit margins over samples; positive where the goal is not met.
        failed_checks: The self-checks that failed. If there are any, `accuracy` may be too high.
    """

    images: Any
    fooled: Tensor
    norms: Tensor
    accuracy: Tensor
    predictions: Tensor
    status: list[Status]
    margins: Tensor
    failed_checks: tuple[str, ...] = ()

    def accuracy_at(self, eps: float) -> float:
        """Return the robust accuracy at the budget `eps`, given a minimum-norm attack's result."""
        errors = Status.NOT_FINITE, Status.REJECTED
        is_valid = self.fooled.new_tensor([status not in errors for status in self.status])
        return float((is_valid & ~(self.fooled & (self.norms <= eps))).float().mean())

    def failing(self, checks: Iterable[str]) -> "Result":
        """Return a copy with `checks` added to `failed_checks`."""
        return replace(self, failed_checks=tuple(dict.fromkeys([*checks, *self.failed_checks])))

    def to(self, device: torch.device) -> "Result":
        """Return a copy with its tensors on `device`."""
        moved = {
            name: value.to(device) for name, value in vars(self).items() if hasattr(value, "to")
        }
        return replace(self, **moved)

    def __repr__(self) -> str:
        outcomes = ", ".join(f"{count} {status}" for status, count in Counter(self.status).items())
        warning = f"; unreliable: {', '.join(self.failed_checks)}" if self.failed_checks else ""
        return f"Result(accuracy {float(self.accuracy.mean()):.1%}: {outcomes}{warning})"

    def _repr_html_(self) -> str:
        import pandas as pd  # slow to import, and attacks do not need it

        names = "predictions", "accuracy", "margins", "norms"
        columns = {name.removesuffix("s"): getattr(self, name).tolist() for name in names}
        table = pd.DataFrame({"status": list(map(str, self.status)), **columns})
        return f"<p><b>{self!r}</b></p>{table.to_html(max_rows=20)}"

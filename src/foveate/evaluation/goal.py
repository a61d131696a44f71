"""Attack goals. A goal defines its own margin and losses, so every attack supports every goal."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from foveate.core.errors import require
from foveate.data.per_image import PerImageRecord

LossName = Literal["auto", "margin", "log-odds", "cross-entropy"]


@dataclass
class Goal(PerImageRecord):
    """Move `labels` out of the top k or, if `targeted`, into it, without being rejected."""

    labels: Tensor  # (N,)
    top_k: int = 1
    targeted: bool = False
    target_classes: Tensor | None = None  # (N, k) to raise; by default the highest wrong classes
    reject: int | None = None  # the class with which the model rejects an input

    def check_classes(self, class_count: int) -> Self:
        """Return `self`; raise FoveateError if `reject` or `top_k` does not fit `class_count`."""
        if (reject := self.reject) is not None:
            require(
                isinstance(reject, int) and 0 <= reject < class_count,
                f"reject must be a class index from 0 to {class_count - 1}, got {reject!r}.",
            )
            require(reject not in self.labels, f"Class {reject} is both a label and reject.")
            class_count -= 1
        require(
            self.top_k < class_count,
            f"top_k must be below the model's {class_count} classes, got {self.top_k}.",
        )
        return self

    def margin(self, logits: Tensor) -> Tensor:
        """Return the (N,) logit margins, which are positive until the goal is met."""
        return self._penalize_rejection(self._compute_gaps(logits)[:, -1], logits)

    def compute_loss(self, logits: Tensor, name: LossName) -> Tensor:
        """Return the (N,) loss to minimise. `auto` is log-odds for top-1, else the margin."""
        if name == "margin" or (name == "auto" and self.top_k > 1):
            # All k target classes must overtake the label. The lowest gets the largest weight.
            gaps = self._compute_gaps(logits)
            loss = gaps[:, -1] if self.targeted else (gaps[:, -1] + gaps.mean(1)) / 2
        else:
            # The log-odds gradient has the direction of cross-entropy's, and does not underflow.
            terms = logits if name == "cross-entropy" else self._mask_label(logits)
            loss = self._sign * (self.get_label_logits(logits) - terms.logsumexp(1))
        return self._penalize_rejection(loss, logits)

    def get_label_logits(self, logits: Tensor) -> Tensor:
        return logits.gather(1, self.labels[:, None])[:, 0]

    def get_top_wrong_classes(self, logits: Tensor, count: int) -> Tensor:
        """Return each image's `count` likeliest wrong classes, or all if there are fewer."""
        wrong_class_count = logits.shape[1] - 1 - (self.reject is not None)
        return self._mask_label(logits).topk(min(count, wrong_class_count)).indices

    @property
    def _sign(self) -> int:
        return -1 if self.targeted else 1

    def _mask_label(self, logits: Tensor) -> Tensor:
        """Return `logits` with the label and the reject class at -inf."""
        return mask_reject_class(logits.scatter(1, self.labels[:, None], -torch.inf), self.reject)

    def _get_target_logits(self, logits: Tensor) -> Tensor:
        if self.target_classes is None:
            return self._mask_label(logits)
        return logits.gather(1, self.target_classes)

    def _compute_gaps(self, logits: Tensor) -> Tensor:
        """Return (N, k): the label's signed lead over each of the top k target classes."""
        target_logits = self._get_target_logits(logits).topk(self.top_k).values
        return self._sign * (self.get_label_logits(logits)[:, None] - target_logits)

    def _penalize_rejection(self, loss: Tensor, logits: Tensor) -> Tensor:
        """Return the larger of `loss` and the reject class's lead over the attacker's class."""
        if self.reject is None:
            return loss
        best_logits = self._get_target_logits(logits).amax(1)
        if self.targeted:
            best_logits = torch.maximum(best_logits, self.get_label_logits(logits))
        return torch.maximum(loss, logits[:, self.reject] - best_logits)


def mask_reject_class(logits: Tensor, reject: int | None) -> Tensor:
    """Return (N, classes) `logits` with column `reject` at -inf, if there is such a column."""
    if reject is None or reject >= logits.shape[1]:
        return logits
    masked = logits.clone()
    masked[:, reject] = -torch.inf
    return masked

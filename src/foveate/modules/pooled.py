"""The interface of models that pool one network's logits over several views of an image."""

import copy
from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor, nn

from foveate.data.batch import Batch
from foveate.modules.logits import BatchModule, compute_logits


class Pooled(BatchModule, ABC):
    """Base class of models that run one network on several views of an image and pool the logits.

    Subclassing it lets attacks optimise the network separately, and attack each view's logits.

    Attributes:
        model: The network.
        view_count: The usual number of views per image.
    """

    model: nn.Module
    view_count: int = 1

    @abstractmethod
    def views(self, images: Batch) -> Batch:
        """Return the network's input: one row for each view of each image."""

    @abstractmethod
    def votes(self, images: Batch) -> Tensor:
        """Return (N, views, classes) per-view logits, NaN where an image has fewer views."""

    @abstractmethod
    def pool(self, votes: Tensor) -> Tensor:
        """Reduce (N, views, classes) per-view logits to the model's (N, classes) logits."""

    def only_pools(self) -> bool:
        """Return whether `forward` is just `pool(votes(images))`, with no hook or override."""
        pool_class = next(base for base in type(self).__mro__ if "pool" in vars(base))
        is_inherited = getattr(self.forward, "__func__", None) is pool_class.forward  # type: ignore[attr-defined]
        return is_inherited and not (self._forward_hooks or self._forward_pre_hooks)

    def bare(self) -> nn.Module | None:
        """Return the undefended model that an oblivious attacker targets, if there is one."""
        return None

    def around(self, network: nn.Module) -> Self:
        """Return a shallow copy of this model with `network` in place of its own."""
        clone = copy.copy(self)
        clone._modules = self._modules | {"model": network}
        return clone


class _SingleView(Pooled):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, images: Batch | Tensor) -> Tensor:
        return compute_logits(self.model, Batch.wrap(images), self.output_cache)

    def views(self, images: Batch) -> Batch:
        return images

    def votes(self, images: Batch) -> Tensor:
        return self(images)[:, None]

    def pool(self, votes: Tensor) -> Tensor:
        return votes[:, 0]


def ensure_pooled(model: nn.Module) -> Pooled:
    """Return `model` if it only pools; otherwise wrap it, with the image as its only view."""
    return model if isinstance(model, Pooled) and model.only_pools() else _SingleView(model)

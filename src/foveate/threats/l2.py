"""The L2 threat."""

from torch import Tensor

from foveate.threats.base import Ball


class L2(Ball):
    """The L2 ball: the perturbation's Euclidean norm is at most `eps`."""

    title = "L2"
    default_budgets = (0.25, 0.5, 1.0)

    def size(self, delta: Tensor) -> Tensor:
        # On a CPU this is faster than `vector_norm`, and more accurate.
        return delta.square().sum((1, 2, 3)).sqrt()

"""The base of attacks that repaint random rectangles and keep each change that lowers the loss."""

import torch
from torch import Tensor

from foveate.attacks.descent import Descent
from foveate.attacks.state import State
from foveate.data.batch import Batch


class RandomSearch[Memory](Descent[Memory]):
    """A gradient-free `Descent`. It fixes a random model's sample, so as not to select noise."""

    def observe(self, state: State[Memory]) -> tuple[Tensor, Tensor]:
        logits = state.runner.estimate(state.source.with_pixels(state.pixels))
        return logits, logits.new_empty(0)

    @staticmethod
    def _is_clear_success(margins: Tensor, logits: Tensor) -> Tensor:
        """Return where `margins` are below zero by more than the optimised model's rounding."""
        return margins < -0.01 * logits.std(1)


def create_rectangle_mask(images: Batch, corners: Tensor, extents: Tensor) -> Tensor:
    """Return an (N, 1, H, W) mask from (N, 2) top left `corners` and `extents`, as x and y."""
    return images.covered_by(torch.cat([corners, corners + extents], 1)[:, None])

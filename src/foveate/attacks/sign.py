"""The fast gradient sign method (FGSM; Goodfellow et al. 2015), with Luo et al.'s line search."""

from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.attacks.descent import Descent
from foveate.attacks.line_search import run_line_search
from foveate.attacks.state import State
from foveate.evaluation.goal import LossName


@dataclass(frozen=True, kw_only=True)
class Sign(Descent[Tensor]):
    """FGSM: one step of size `eps` or, if that is None, the smallest step that fools the model.

    It takes `Descent`'s arguments.
    """

    takes_eps = "optionally"

    steps: int = 1
    loss: LossName = "log-odds"  # its gradient has the sign of the paper's loss, the probability
    each_vote: bool = False

    def step(self, state: State[Tensor], logits: Tensor, gradient: Tensor) -> Tensor:
        state.memory = -state.threat.step(gradient)
        return torch.ones_like(state.rows, dtype=torch.bool)

    def finish(self, state: State[Tensor]) -> None:
        direction, eps = state.memory, state.threat.ball.eps
        if eps is None:
            run_line_search(state.judge, state.rows, direction, 0.1 / 255)
        else:
            state.move_to(state.pixels.add_(direction, alpha=eps))
            state.judge.offer_if_promising(state.rows, state.pixels)

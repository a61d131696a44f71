"""The state of one batch of images in an iterative attack."""

from dataclasses import dataclass

from torch import Tensor

from foveate.data.batch import Batch
from foveate.data.per_image import PerImageRecord
from foveate.evaluation.goal import Goal
from foveate.evaluation.judge import Judge
from foveate.execution.batching import NonFinite
from foveate.execution.runner import Route, Runner
from foveate.threats import Threat


@dataclass(frozen=True)
class GradientMode:
    """The settings of a step that select its kernels, and so cannot be tensors."""

    route: Route = "tuned"
    is_softened: bool = False
    non_finite: NonFinite = "recompute"


@dataclass
class State[Memory](PerImageRecord):
    """The N images in one batch of a `Descent`. Finished ones are removed from all fields.

    Attributes:
        rows: (N,) their indices in `judge.source`.
        source: The clean images, with this attack's random keys.
        goal: The goal whose loss is minimised.
        success_goal: The judge's goal, which decides success. `goal` may aim at fewer classes.
        threat: The set that `move_to` projects onto.
        pixels: The current NCHW examples.
        iteration: The number of steps taken. In a capturable step, it is a 0-D tensor.
        cooling: This step's value of `Descent.cooling`, as a 0-D tensor.
        softness: The softness of the first step.
        memory: The return value of `Descent.init`.
        runner: The model.
        judge: The judge of the whole attack. In a capturable step, it is None.
    """

    rows: Tensor
    source: Batch
    goal: Goal
    success_goal: Goal
    threat: Threat
    pixels: Tensor
    iteration: int
    cooling: Tensor
    softness: float
    memory: Memory
    runner: Runner
    judge: Judge
    gradient_mode: GradientMode
    gradient_norm: Tensor  # (N,): the largest L1 norm so far; -1 if none, infinite if not finite
    is_done: Tensor  # (N,): whether any step has reported the image as finished

    def move_to(self, pixels: Tensor) -> None:
        """Project `pixels`, which may be overwritten, and make them the current examples."""
        self.pixels = self.threat.project(pixels, self.source.pixels)

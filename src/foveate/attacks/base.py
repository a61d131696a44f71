"""The base class of all attacks."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

from torch import Tensor

from foveate.core.errors import require
from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import Data
from foveate.evaluation.inputs import Labels, check_scoring_settings, convert_result, create_judge
from foveate.evaluation.judge import Judge
from foveate.evaluation.result import Result
from foveate.evaluation.sample_scores import DEFAULT_SCORING_SAMPLES
from foveate.execution.runner import Runner
from foveate.modules.adapters import Model
from foveate.threats import Norm, create_threat


@dataclass(frozen=True)
class Attack(ABC):
    """An attack's settings, without a model or state. Subclasses implement `search`.

    These fields configure the judge when the attack is called. Audits and curves pass their own
    judge, so `search` must take the threat and the goal from the judge.

    Args:
        eps: The budget in [0, 1] pixel units, as a number or text like `4/255`. None asks for the
            smallest perturbation, which only `Sign`, `MinimumNorm` and `LBFGS` find.
        norm: `linf`, `l2`, `l1`, `patch`, or a `Threat`, whose own budget is ignored.
        top_k: An image is correct if its label is among this many highest classes.
        reject: The class that means "rejected". A rejected example is no success.
        seed: Seeds the attack and the samples of a random model.
        scoring_draws: The number of new samples on which a random model is scored, 1 to 10,000.
    """

    takes_eps: ClassVar[Literal["always", "optionally", "never"]] = "always"

    eps: float | None = None
    _: KW_ONLY
    norm: Norm = "linf"
    top_k: int = 1
    reject: int | None = None
    seed: int = 0
    scoring_draws: int = DEFAULT_SCORING_SAMPLES

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", create_threat(self.norm, self.eps).ball.eps)
        check_scoring_settings(self.top_k, self.scoring_draws)
        require(
            self.eps is None or self.takes_eps != "never",
            f"{type(self).__name__} finds the smallest perturbation, and takes no eps.",
        )

    def __call__(
        self,
        model: Model | Runner,
        images: Data,
        labels: Labels = None,
        *,
        targeted: bool = False,
        mask: Tensor | None = None,
    ) -> Result:
        """Attack `images` and return the per-image result.

        Args:
            model: Maps NCHW images in [0, 1] to logits.
            images: N images, in any form that `Dataset.open` accepts.
            labels: N class indices or names; by default those that come with `images`.
            targeted: Whether `labels` are the classes to reach.
            mask: True where pixels may change, as for `Masked`.

        Raises:
            FoveateError: If an argument is invalid, or the attack needs an `eps` and has none.
        """
        name, threat = type(self).__name__, create_threat(self.norm, self.eps)
        require(
            self.eps is not None or self.takes_eps != "always",
            f"{name} needs a budget, such as {name}(eps=4 / 255).",
        )
        with use_default_autograd_mode():
            settings = self.top_k, targeted, self.reject, mask, self.seed, self.scoring_draws
            judge = create_judge(model, images, labels, threat, *settings)
            failed_checks = self.run(judge)
            return convert_result(judge.verdict().failing(failed_checks), images)

    def run(self, judge: Judge) -> tuple[str, ...]:
        """Attack the images that are not yet fooled, and return the self-checks that failed."""
        judge.screen()
        if not len(rows := judge.survivors()):
            return ()
        if self.takes_eps == "never" and judge.threat.ball.eps is not None:
            self.run(unbounded_judge := judge.aside(rows, judge.threat.at(None)))
            judge.adopt(rows, unbounded_judge)
        else:
            self.search(judge, rows)
        return ()

    @abstractmethod
    def search(self, judge: Judge, rows: Tensor) -> None:
        """Offer `judge` adversarial examples for the indices `rows` of `judge.source`."""

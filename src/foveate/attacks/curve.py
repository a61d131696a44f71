"""Robust accuracy as a function of the budget."""

from torch import Tensor

from foveate.attacks.ensemble.adaptive import Adaptive
from foveate.attacks.function import Attacks, resolve_attacks
from foveate.attacks.pgd import check_not_l1
from foveate.core.precision import use_default_autograd_mode
from foveate.data.base import Data
from foveate.evaluation.inputs import Labels, convert_result, create_judge
from foveate.evaluation.result import Result
from foveate.evaluation.sample_scores import DEFAULT_SCORING_SAMPLES
from foveate.execution.runner import Runner
from foveate.modules.adapters import Model
from foveate.threats import Norm, create_threat
from foveate.threats.budgets import Budgets, check_not_per_image, parse_budgets


def accuracy_curve(
    model: Model | Runner,
    images: Data,
    labels: Labels = None,
    *,
    eps: Budgets | None = None,
    attacks: Attacks | None = None,
    norm: Norm = "linf",
    top_k: int = 1,
    targeted: bool = False,
    reject: int | None = None,
    mask: Tensor | None = None,
    seed: int = 0,
    scoring_draws: int = DEFAULT_SCORING_SAMPLES,
) -> dict[float, Result]:
    """Attack at several budgets, skipping the images that a smaller budget has already fooled.

    The arguments not listed here are those of `Attack` and of calling it. They override the
    budget, norm and goal of each of `attacks`.

    Args:
        eps: Budgets in [0, 1] pixel units, as numbers or text like `4/255`. The default is 1, 2
            and 4/255 in L-infinity, and 0.25, 0.5 and 1 in L2.
        attacks: One or several `Attack`s or functions `(model, images, labels, eps) -> examples`.
            The default is `Adaptive()`.

    Returns:
        For each budget in ascending order, the per-image worst case over `attacks`.

    Raises:
        FoveateError: If an argument is invalid.
    """
    check_not_l1(norm)
    threat, attacks = create_threat(norm), resolve_attacks(attacks or Adaptive())
    budgets, curve = parse_budgets(eps, threat), {}
    with use_default_autograd_mode():
        judge = create_judge(
            model, images, labels, threat, top_k, targeted, reject, mask, seed, scoring_draws
        )
        check_not_per_image(eps, len(judge.source))
        for budget in judge.sweep(budgets):
            failed = [check for attack in attacks.values() for check in attack.run(judge)]
            curve[budget] = convert_result(judge.verdict().failing(failed), images)
    return curve

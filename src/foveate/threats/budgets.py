"""Parsing and validation of the `eps` and `patch` options."""

from collections.abc import Iterable

from foveate.core.errors import require, spell_option
from foveate.data.values import to_python
from foveate.threats import Linf, Norm, Threat
from foveate.threats.base import parse_eps

Budget = float | str
Budgets = Budget | Iterable[Budget]


def resolve_patch_option(
    norm: Norm, eps: Budgets | None, patch: Budgets | None
) -> tuple[Norm, Budgets | None]:
    """Return the norm and the budgets. `patch`, a side in pixels, replaces both."""
    if patch is None:
        return norm, eps
    require(
        eps is None and norm in ("linf", "patch"),
        f"{spell_option('--patch')} sets both threat and budget, so omit "
        f"{spell_option('--eps')} and {spell_option('--norm')}.",
    )
    return "patch", patch


def check_not_per_image(eps: Budgets | None, image_count: int) -> None:
    """Raise FoveateError if `eps` is an array of `image_count` values, which is ambiguous."""
    shape = getattr(eps, "shape", ())
    require(
        not (shape and shape[0] == image_count > 1),
        f"eps has a value for each of the {image_count} images, and per-image budgets are not "
        "supported. To attack every image at each of these budgets, pass them as a list.",
    )


def parse_budgets(eps: Budgets | None, threat: Threat) -> list[float]:
    """Return sorted, distinct budgets from numbers or text like `4/255`; by default `threat`'s."""
    values = to_python(threat.ball.default_budgets if eps is None else eps)
    budgets = set()
    for value in [values] if isinstance(values, str | int | float) else values:
        budget = float(parse_eps(value))
        require(
            not isinstance(threat.ball, Linf) or str(value) != "1",
            "An eps of 1 allows any image. Did you mean 1/255?",
        )
        budgets.add(threat.at(budget).budget)
    require(budgets, "eps must have at least one value. Without eps, norm needs default_budgets.")
    return sorted(budgets)

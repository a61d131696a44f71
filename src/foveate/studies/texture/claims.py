"""Test the claims of Gant et al. The unit of every interval is the trained network."""

from collections.abc import Iterator
from itertools import product

import pandas as pd

from foveate.results.formatting import format_comparison
from foveate.results.statistics import GroupComparison, compare_groups
from foveate.studies.claims import Claim, decide_above

CLEAN_TOLERANCE = 3  # "no cost" is held if the interval excludes a loss of this many points
_ATTACKS = ("adaptive", "paper")


def format_warning(rows: pd.DataFrame) -> str:
    """Return a suffix for a cell if a self-check failed in any of `rows`."""
    return " unreliable" if (rows.failed > "").any() else ""


def compare_with_control(
    rows: pd.DataFrame, variant: str, control_factor: float = 1
) -> tuple[GroupComparison, str]:
    """Return the t-test of `variant` against `control_factor` times the control, and a warning."""
    variant_rows, control_rows = rows[rows.variant == variant], rows[rows.variant == "control"]
    test = compare_groups(variant_rows.value, control_factor * control_rows.value)
    return test, format_warning(pd.concat([variant_rows, control_rows]))


def check_claims(accuracy: pd.DataFrame, areas: pd.DataFrame) -> Iterator[Claim]:
    """Yield the claims that the trained variants can test. Both tables have a row per network."""
    epochs, variants = sorted(set(areas["epoch"])), set(areas.variant)
    if "control" not in variants:
        return

    def check_area(claim: str, variant: str, factor: float, epoch: int, attack: str) -> Claim:
        rows = areas[(areas["epoch"] == epoch) & (areas.attack == attack)]
        test, warning = compare_with_control(rows, variant, factor)
        outcome = "inconclusive" if warning else decide_above(test.low, test.high, 0)
        reference = "the control's" if factor == 1 else f"{factor} times the control's"
        evidence = f"area minus {reference}: {format_comparison(test, 3)}{warning}"
        return Claim(claim, f"epoch {epoch}, {attack}", outcome, evidence)

    if "FTT" in variants:
        for epoch, attack in product(epochs, _ATTACKS):
            yield check_area("FTT raises the area under the curve", "FTT", 1, epoch, attack)
        for epoch, rows in accuracy.query("eps == 0 and attack == 'paper'").groupby("epoch"):
            test, _ = compare_with_control(rows, "FTT")
            outcome = decide_above(test.low, test.high, -CLEAN_TOLERANCE)
            if test.high < 0:  # a significant loss, even if it is within the tolerance
                outcome = "contradicted"
            evidence = (
                f"accuracy minus the control's: {format_comparison(test, 1)}; "
                f"held requires a lower bound above -{CLEAN_TOLERANCE} points"
            )
            yield Claim("FTT costs no clean accuracy", f"epoch {epoch}", outcome, evidence)
    for variant, attack in product(sorted(variants - {"control", "FTT"}), _ATTACKS):
        yield check_area(f"{variant} at least doubles the area", variant, 2, epochs[-1], attack)

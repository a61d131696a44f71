"""Decide a paper's claim from a 95% interval: held, contradicted or inconclusive."""

from collections.abc import Collection
from typing import Literal, NamedTuple

Outcome = Literal["held", "contradicted", "inconclusive"]

DECISION_RULE = (
    "A claim is held if its whole 95% interval is on the claimed side of the threshold, "
    "contradicted if the whole interval is on the other side, and otherwise inconclusive. "
    "The thresholds are foveate's, and no correction is made for multiple tests."
)


class Claim(NamedTuple):
    """One row of a report's Claims table."""

    claim: str
    on: str  # the model, or the epoch and attack, that it was tested on
    outcome: Outcome
    evidence: str


def decide_above(low: float, high: float, threshold: float) -> Outcome:
    """Decide whether a value in [`low`, `high`] exceeds `threshold`. NaN bounds decide nothing."""
    if low > threshold:
        return "held"
    return "contradicted" if high < threshold else "inconclusive"


def combine_outcomes(outcomes: Collection[Outcome]) -> Outcome:
    """Return the outcome of a claim that requires all of `outcomes` to be held."""
    if "contradicted" in outcomes:
        return "contradicted"
    return "inconclusive" if "inconclusive" in outcomes else "held"

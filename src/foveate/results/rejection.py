"""The table and explanation of a detector's rejection rates."""

from collections.abc import Iterator

import pandas as pd

from foveate.results.base import RunResults
from foveate.results.formatting import build_table, format_accuracy, format_condition

REJECTION_TITLE = "Rejection rates (%), with 95% intervals"


def build_rejection_table(run: RunResults) -> pd.DataFrame:
    cells = []
    for rate in run.rejection_rates:
        counts = f", {rate['rejected']} of {rate['total']}" if rate["total"] else ""
        text = format_accuracy(rate | {"accuracy": rate["rate"]}) + counts
        cells.append((f"{rate['measure']}, {format_condition(rate)}", rate["foveation"], text))
    return build_table(cells, "rate")


def explain_rejection_rates(run: RunResults) -> Iterator[str]:
    yield "The false rejection rate is the fraction of all clean images that are rejected."
    yield (
        "The true rejection rate is the fraction of adversarial examples that are rejected. It "
        "counts the images that are correct when clean, and whose example is either rejected or "
        "misclassified. An example that is still classified correctly is not counted."
    )
    if any(row["draws"] > 1 for row in run.rows):
        yield "A randomised defence rejects an image if that is its most frequent prediction."

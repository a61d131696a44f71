"""Build the crops study's tables from stored rows, which all have a `model` column."""

import math
from collections.abc import Callable, Mapping

import pandas as pd

from foveate.results.formatting import build_table, format_accuracy
from foveate.results.statistics import estimate_accuracy, estimate_median
from foveate.studies.crops import published

CellFormatter = Callable[[pd.DataFrame], str]


def format_correct(rows: pd.DataFrame) -> str:
    return format_accuracy(estimate_accuracy(rows.correct))


def format_median(values: pd.Series) -> str:
    median, low, high = estimate_median(values.dropna())
    return f"{median:.3g} ({low:.3g}-{high:.3g})"


def format_growth(rows: pd.DataFrame) -> str:
    ratios = rows.ratio.dropna()
    finite_mean = ratios[ratios < math.inf].mean()
    return f"median {format_median(ratios)}, mean {finite_mean:.1f}, n = {len(ratios)}"


def build_model_table(
    rows: pd.DataFrame, keys: list[str], format_cell: CellFormatter
) -> pd.DataFrame:
    """Return a table with a row for each combination of `keys` and a column for each model."""
    cells = (
        (", ".join(map(str, names)), str(model), format_cell(group))
        for (*names, model), group in rows.groupby([*keys, "model"], sort=False)
    )
    return build_table(cells, ", ".join(keys)).fillna("")


def build_paper_comparison(
    rows: pd.DataFrame, format_cell: CellFormatter, paper_table: Mapping[str, tuple[str, ...]]
) -> pd.DataFrame:
    """Return a table by attack and condition, with the values of `paper_table` as a last column."""
    table = build_model_table(rows, ["attack", "condition"], format_cell)
    paper_cells = {
        f"{attack}, {condition}": cell
        for condition, cells in paper_table.items()
        for attack, cell in zip(published.ATTACK_COLUMNS, cells, strict=False)
    }
    table[f"paper: {published.NETWORKS}"] = [paper_cells.get(label, "") for label in table.index]
    return table


def is_imperceptible(rows: pd.DataFrame, attack: str) -> pd.Series:
    """Return which rows have both norms within the paper's visibility thresholds for `attack`."""
    thresholds = published.VISIBILITY_THRESHOLDS[attack]
    return (rows.l1 <= thresholds["l1"]) & (rows.linf <= thresholds["linf"])


def find_fooling_norms(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the smallest perturbation that fools most held-out foveations, by image and attack.

    Norms are infinite if none does. An image is omitted if most foveations misclassify it clean.
    """
    groups = rows.groupby(["model", "file", "attack", "size"], as_index=False)
    means = groups[["correct", "l1", "linf"]].mean()
    eligible = means.query("attack == 'none' and correct > 0.5")[["model", "file"]]
    attacked = means.query("attack != 'none'").merge(eligible)
    attacked.loc[attacked.correct > 0.5, ["size", "l1", "linf"]] = math.inf
    smallest = attacked.sort_values("size").drop_duplicates(["model", "file", "attack"])
    return smallest.sort_values(["model", "attack"])


def build_fooling_norm_table(rows: pd.DataFrame) -> pd.DataFrame:
    def format_imperceptible(group: pd.DataFrame, attack: str) -> str:
        return format_accuracy(estimate_accuracy(is_imperceptible(group, attack)))

    formatters: dict[str, CellFormatter] = {
        "median L1": lambda group: format_median(group.l1),
        "median L-infinity": lambda group: format_median(group.linf),
        "% within L1 15 and L-infinity 100": lambda group: format_imperceptible(group, "BFGS"),
        "% within L1 15 and L-infinity 15": lambda group: format_imperceptible(group, "Sign"),
    }
    norms = find_fooling_norms(rows)
    return pd.concat(
        build_model_table(norms.assign(measure=name), ["measure", "attack"], format_cell)
        for name, format_cell in formatters.items()
    )

"""Figures and names as text, shared by the terminal, the HTML page and `paper/`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

import pandas as pd

from foveate.results.statistics import Estimate, GroupComparison

_NO_EXAMPLE = "no example"


def format_defence(name: str) -> str:
    """Return a defence's name for use in a sentence, where `none` would be misread."""
    return "the undefended model" if name == "none" else name


def get_defence_labels(names: Sequence[str]) -> dict[str, str]:
    """Map defence names to headings: `none` is "undefended", unless a defence has that name."""
    aliases = {} if "undefended" in names else {"none": "undefended"}
    return {name: aliases.get(name, name) for name in names}


def shorten_model_names(names: Iterable[str]) -> dict[str, str]:
    """Map each absolute path in `names` to its shortest unique suffix, for publication."""

    def shorten_name(name: str, depth: int) -> str:
        path = PureWindowsPath(name.removeprefix("local-dir:"))  # accepts either separator
        if not (path.root or path.parts[:1] == ("~",)):
            return name
        return "/".join(path.parts[1:][-depth:])

    names = list(dict.fromkeys(names))
    for depth in range(1, max(map(len, names), default=0)):
        shortened = {name: shorten_name(name, depth) for name in names}
        if len(set(shortened.values())) == len(names):
            return shortened
    return {name: name for name in names}


def format_list(items: Iterable[str]) -> str:
    """Return `a, b and c`, or an empty string for no items."""
    *others, last = [*items] or [""]
    return f"{', '.join(others)} and {last}" if others else last


def format_count(count: int, noun: str = "image") -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_budget(eps: float, norm: str = "") -> str:
    """Return `32 px` for a patch, `4/255` if that is exact and no short decimal is, or `0.5`."""
    if norm == "patch":
        return f"{eps:g} px"
    levels = round(eps * 255, 6)
    is_fraction = eps and levels == round(levels, 2) and eps != round(eps, 5)
    return f"{levels:g}/255" if is_fraction else f"{eps:g}"


def format_condition(row: Mapping[Any, Any]) -> str:
    """Return a row's attacker and budget: `adaptive 4/255`, or `clean`."""
    if row["eps"] is None:
        return str(row["attacker"])
    return f"{row['attacker']} {format_budget(row['eps'], row.get('norm', ''))}"


def format_accuracy(row: Mapping[Any, Any]) -> str:
    """Return `12.0 (7.0-19.8)`, marked if a self-check failed or if some images had no example."""
    if math.isnan(row["accuracy"]):
        return _NO_EXAMPLE
    mark = " unreliable" if row.get("failed_checks") else ""
    mark += f", {_NO_EXAMPLE} for {row['no_example']}" if row.get("no_example") else ""
    return f"{100 * row['accuracy']:.1f} ({100 * row['low']:.1f}-{100 * row['high']:.1f}){mark}"


def format_accuracies(rows: Iterable[Mapping[Any, Any]]) -> str:
    """Return `60.0% at 2/255 and 21.0% at 4/255`."""
    return format_list(
        f"{row['accuracy']:.1%} at {format_budget(row['eps'], row['norm'])}" for row in rows
    )


def format_difference(difference: Estimate) -> str:
    """Return a difference of accuracies in percentage points: `+4.7 (+0.4 to +8.8)`."""
    mean, low, high = (100 * value for value in difference)
    return _NO_EXAMPLE if math.isnan(mean) else f"{mean:+.1f} ({low:+.1f} to {high:+.1f})"


def format_comparison(test: GroupComparison, digits: int) -> str:
    text = f"{test.difference:+.{digits}f}"
    if math.isnan(test.p_value):
        return text
    return (
        f"{text} ({test.low:+.{digits}f} to {test.high:+.{digits}f}), p = {test.p_value:.2g}, "
        f"d = {test.effect_size:.1f} ± {test.effect_size_margin:.1f}"
    )


def build_table(cells: Iterable[tuple[str, str, str]], index_name: str) -> pd.DataFrame:
    """Return a table from (row label, column label, text) triples, in order of appearance."""
    rows: dict[str, dict[str, str]] = {}
    for row_label, column_label, text in cells:
        rows.setdefault(row_label, {})[column_label] = text
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(index_name)

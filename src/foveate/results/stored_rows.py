"""Merge an audit's stored parts into one row for each image, defence, attacker and budget."""

import math
from typing import Any

import pandas as pd

from foveate.attacks.ensemble.protocol import FIRST_PROTOCOL, get_stored_protocol
from foveate.core.errors import require
from foveate.runs.directory import RunDirectory

ROW_KEYS = ["file", "foveation", "attacker", "eps"]
_ADAPTIVE_KEYS = ["file", "foveation", "eps"]
_FIRST_ATTEMPT_PARTS, _RETRY_PARTS = "audit*", "harder-*"


def read_first_attempts(run_directory: RunDirectory) -> pd.DataFrame:
    return _read_rows(run_directory, _FIRST_ATTEMPT_PARTS)


def read_retry_attempts(run_directory: RunDirectory) -> pd.DataFrame:
    """Return the rows of the adaptive attacks that were repeated after a failed self-check."""
    return _read_rows(run_directory, _RETRY_PARTS)


def read_stage_statistics(run_directory: RunDirectory) -> pd.DataFrame:
    """Return each stage's successes and cost, by defence, budget and attempt, in protocol order."""
    tables = [
        table
        for parts in (_FIRST_ATTEMPT_PARTS, _RETRY_PARTS)
        if len(table := run_directory.read_table(parts, "stages"))
    ]
    if not tables:
        return pd.DataFrame()
    keys = ["foveation", "eps", "effort", "stage"]
    counts = ["attacked", "broken", "forward", "backward"]
    groups = pd.concat(tables).astype(dict.fromkeys(counts, int)).groupby(keys, as_index=False)
    totals = groups[[*counts, "seconds"]].sum().assign(position=groups["place"].max()["place"])
    return totals.sort_values([*keys[:3], "position"], ignore_index=True).drop(columns="position")


def read_problems(run_directory: RunDirectory, parts: str = "audit*") -> list[dict[str, Any]]:
    """Return one problem for each file, preferring one for which the file was skipped."""
    problems = run_directory.read_table(parts, "problems").to_dict("records")
    problems.sort(key=lambda problem: problem["skipped"])
    return sorted({problem["file"]: problem for problem in problems}.values(), key=str)


def read_results(run_directory: RunDirectory, max_attempts: float = math.inf) -> pd.DataFrame:
    """Return the rows of the images that have every row, so that all figures share one sample."""
    results, settings = read_first_attempts(run_directory), run_directory.settings
    require(len(results), f"{run_directory.path} holds no results yet.")
    adaptive = results[results.attacker == "adaptive"]
    counts = adaptive.file.value_counts()
    complete_files = counts.index[counts == len(settings["foveations"]) * len(settings["eps"])]
    require(
        len(complete_files),
        f"{run_directory.path} was extended with a defence or budget that has no results yet. "
        "Run that command again to finish it.",
    )
    retries = read_retry_attempts(run_directory)
    if len(retries) and len(retries := retries[retries.effort <= max_attempts]):
        adaptive = _merge_attempts(adaptive, retries)
        if get_stored_protocol(settings) == FIRST_PROTOCOL:  # it did not retry flagged images
            is_stale = adaptive.foveation.isin(retries.foveation) & (adaptive.effort == 1)
            adaptive = adaptive.assign(signs=adaptive.signs.mask(is_stale, ""))
    if run_directory.record["format"] > 1:
        adaptive = _propagate_to_larger_budgets(adaptive)
    results = pd.concat([results[results.attacker != "adaptive"], adaptive])
    return results[results.file.isin(complete_files)].sort_values(ROW_KEYS, ignore_index=True)


def _read_rows(run_directory: RunDirectory, parts: str) -> pd.DataFrame:
    rows = run_directory.read_table(parts, "results")
    if not len(rows):
        return rows
    # Format 1 has no column `settled`. One misclassification settles a deterministic model.
    settled = rows.reindex(columns=["settled"]).settled.astype("boolean")
    is_fooled = (rows.attacker == "adaptive") & (rows.status != "survived") & (rows.strength < 0)
    is_deterministic = (rows.draws == 1) & (run_directory.settings["scoring_draws"] > 1)
    rows["settled"] = settled.fillna(is_fooled & is_deterministic).astype(bool)
    return rows.drop_duplicates([*ROW_KEYS, "effort"])


def _merge_attempts(first: pd.DataFrame, retries: pd.DataFrame) -> pd.DataFrame:
    """Keep the last attempt's self-checks, and the strongest example on the selection samples."""
    rows = pd.concat([first, retries], ignore_index=True).sort_values("effort", kind="stable")
    rows[["signs", "effort"]] = rows.groupby(_ADAPTIVE_KEYS)[["signs", "effort"]].transform("last")
    return rows.sort_values("strength", kind="stable").drop_duplicates(_ADAPTIVE_KEYS)


def _propagate_to_larger_budgets(adaptive: pd.DataFrame) -> pd.DataFrame:
    """Give each budget the strongest example within it, in whichever order budgets were added."""
    rows = adaptive.sort_values(_ADAPTIVE_KEYS, ignore_index=True)
    rank = rows.strength - 2 * rows.settled  # the order that `Judge` uses; lower is stronger
    is_strongest = rank <= rank.groupby([rows.file, rows.foveation]).cummin()
    source_indices = rows.index.to_series().where(is_strongest).ffill().astype(int)
    strongest = rows.loc[source_indices].reset_index(drop=True)
    return strongest.assign(eps=rows.eps, signs=rows.signs, effort=rows.effort)

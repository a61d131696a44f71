"""The CI gate: whether an audit or a certification meets its limits, and if not, why."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foveate.core.errors import FoveateError, require, spell_option
from foveate.results.base import AuditRequest, Row, RunResults
from foveate.results.formatting import (
    format_accuracy,
    format_condition,
    format_count,
    format_defence,
    format_difference,
    format_list,
)
from foveate.results.statistics import estimate_paired_difference
from foveate.runs.directory import RunDirectory
from foveate.runs.image_records import pair_images

Percent = float | str  # 40, "40" or "40%"
_DEFAULT_MAX_SKIPPED = 10.0  # percent of the files
# Settings that define what a figure measures. The model and its defences are free to change.
_COMPARED_SETTINGS = ("norm", "top_k", "reject", "size", "longest_side")


class Gate:
    """Validated limits in percent or percentage points. `Audit.shortfalls` describes each."""

    def __init__(
        self,
        percent: Percent | None,
        clean: Percent | None,
        baseline: RunResults | str | Path | None,
        max_drop: Percent | None,
        max_skipped: Percent | None,
    ) -> None:
        require(
            baseline is not None or max_drop is None,
            f"{spell_option('--max-drop')} needs {spell_option('--baseline')}, the directory of "
            "the earlier run.",
        )
        require(
            any(limit is not None for limit in (percent, clean, baseline)),
            "A gate needs a limit on robust accuracy or on clean accuracy, or a "
            f"{spell_option('--baseline')}.",
        )
        self.min_robust = None if percent is None else _parse_minimum(percent, "robust accuracy")
        self.min_clean = None if clean is None else _parse_minimum(clean, "clean accuracy")
        self.baseline = RunDirectory(baseline) if isinstance(baseline, str | Path) else baseline
        self.max_drop = 0.0 if max_drop is None else _parse_percent(max_drop, "the drop")
        max_skipped = _DEFAULT_MAX_SKIPPED if max_skipped is None else max_skipped
        self.max_skipped = _parse_percent(max_skipped, "skipped files")

    def __str__(self) -> str:
        minimums = {"robust": self.min_robust, "clean": self.min_clean}
        limits = [
            f"{name} at least {value:g}%" for name, value in minimums.items() if value is not None
        ]
        if self.baseline is not None:
            limits.append(f"a drop of at most {self.max_drop:g} points")
        return ", ".join(limits)

    def find_failures(self, run: RunResults) -> list[str]:
        """Return one message for each reason why `run` fails the gate."""
        failures = list(self._check_run(run))
        for row in _select_rows(run):
            failures += self._check_row(run, row)
        if isinstance(baseline := self.baseline, RunDirectory):
            baseline = run.from_run_directory(baseline)
        if baseline is not None:
            failures += self._check_drops(run, baseline)
        return failures

    def _check_run(self, run: RunResults) -> Iterator[str]:
        """Yield the failures that invalidate every figure of `run`."""
        if not run.settings["labelled"]:
            yield (
                "The images have no labels, so the figures are agreement with the model's own "
                "predictions, not accuracy."
            )
        if run.pending_count:
            yield f"The run is unfinished. Images still to do: {run.pending_count}."
        skipped = run.skipped_files
        total = run.image_count + run.pending_count + len(skipped)
        if 100 * len(skipped) > self.max_skipped * total:
            yield (
                f"{len(skipped)} of {total} files were skipped, which is over the limit of "
                f"{self.max_skipped:g}%. For example, {skipped[0]['file']}: {skipped[0]['reason']}."
            )
        if run.request and run.request.protocol not in (None, run.protocol):
            yield (
                f"The stored figures are from protocol {run.protocol}, not {run.request.protocol}. "
                "Repeat the run in a new directory."
            )

    def _check_row(self, run: RunResults, row: Row) -> Iterator[str]:
        is_clean = row["attacker"] == "clean"
        minimum = self.min_clean if is_clean else self.min_robust
        if minimum is None and (is_clean or self.baseline is None):
            return
        figure = f"{_describe_row(row)}: {format_accuracy(row)}"
        if row["failed_checks"]:
            yield f"{figure}; failed self-checks: {', '.join(row['failed_checks'])}"
        elif minimum is not None and _is_below(row["accuracy"], minimum):
            yield f"{figure} is below {minimum:g}"
        elif minimum is not None:
            # Otherwise, skipping the hardest images would raise the figure.
            skipped_count = len(run.skipped_files) + row["no_example"]
            overall = row["accuracy"] * row["images"] / (row["images"] + skipped_count)
            if _is_below(overall, minimum):
                yield (
                    f"{figure}, but {100 * overall:.1f} with the skipped files ({skipped_count}) "
                    "counted as errors"
                )

    def _check_drops(self, run: RunResults, baseline: RunResults) -> Iterator[str]:
        prefix = f"The baseline {baseline.folder}"
        if failures := list(self._check_run(baseline)):
            yield from (f"{prefix} cannot be used. {failure}" for failure in failures)
            return
        before, after = _get_compared_settings(baseline), _get_compared_settings(run)
        if changed := [name for name in after if before[name] != after[name]]:
            values = (f"{name} ({before[name]}, and now {after[name]})" for name in changed)
            yield f"{prefix} cannot be compared: it differs in {format_list(values)}."
            return
        try:
            baseline_files, files = pair_images(
                [RunDirectory(baseline.folder), RunDirectory(run.folder)],
                [list(baseline.results.file), list(run.results.file)],
            )
        except FoveateError as error:
            yield f"{prefix} cannot be compared. {error}"
            return
        image_count = min(baseline.image_count, run.image_count)
        if 100 * (image_count - len(files)) > self.max_skipped * image_count:
            yield (
                f"{prefix} cannot be compared: only {len(files)} of {image_count} images have the "
                "same content and label in both runs."
            )
            return
        for row in _select_rows(run):
            key = row["foveation"], row["attacker"], row["eps"]
            if (baseline_accuracies := baseline.get_image_accuracies(*key)).empty:
                yield f"{prefix} has no figure for {_describe_row(row)}."
                continue
            old, new = baseline_accuracies[baseline_files], run.get_image_accuracies(*key)[files]
            if _is_below((change := estimate_paired_difference(new, old))[0], -self.max_drop):
                yield (
                    f"{_describe_row(row)}: dropped from {100 * old.mean():.1f} to "
                    f"{100 * new.mean():.1f} on the {format_count(len(files))} shared with the "
                    f"baseline, a change of {format_difference(change)} points"
                )


def _select_rows(run: RunResults) -> list[Row]:
    """Return the robust and clean rows in `run.request`, or all of them if it has none."""
    request = run.request or AuditRequest(run.settings["foveations"], run.settings["eps"])
    # Beside a defence that the user named, the undefended model is only the control.
    names = [name for name in request.defences if name != "none" or request.is_default] or ["none"]
    conditions = [*((run.robust_attacker, eps) for eps in request.budgets), ("clean", None)]
    rows = {(row["foveation"], row["attacker"], row["eps"]): row for row in run.rows}
    return [rows[name, *condition] for condition in conditions for name in names]


def _describe_row(row: Row) -> str:
    return f"{format_defence(row['foveation'])}, {format_condition(row)}"


def _get_compared_settings(run: RunResults) -> dict[str, Any]:
    classes = run.settings["model"]["restricted_to_classes"]
    return {name: run.settings.get(name) for name in _COMPARED_SETTINGS} | {
        "command": run.record["kind"],
        # A weaker attack would hide a drop. Certified figures depend on no attack.
        "attack protocol": run.protocol if run.robust_attacker == "adaptive" else None,
        "restricted classes": classes and len(classes),
    }


def _is_below(fraction: float, percent: float) -> bool:
    return not round(100 * fraction, 4) >= percent  # true for NaN too


def _parse_percent(value: Percent, name: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%?\s*", str(value))
    if not match or float(match[1]) > 100:
        raise FoveateError(f"The limit on {name} must be a percentage (0 to 100), got {value!r}.")
    return float(match[1])


def _parse_minimum(value: Percent, name: str) -> float:
    """Reject a plain number between 0 and 1: a fraction would let nearly any model pass."""
    percent = _parse_percent(value, name)
    require(
        "%" in str(value) or not 0 < percent < 1,
        f"The limit on {name} is a percentage. Write {100 * percent:g}, or '{percent:g}%' if "
        "you mean that.",
    )
    return percent

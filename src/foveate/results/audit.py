"""`Audit`: a run's figures as tables, a verdict, notes and a JSON summary."""

import html
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from foveate.core.errors import require, spell_option
from foveate.evaluation.result import Status
from foveate.evaluation.self_checks import CHECK_DESCRIPTIONS
from foveate.results.base import RunResults
from foveate.results.formatting import (
    build_table,
    format_accuracies,
    format_accuracy,
    format_condition,
    format_count,
    format_defence,
    format_difference,
    format_list,
)
from foveate.results.gate import Gate, Percent
from foveate.results.saved_examples import load_example
from foveate.runs.directory import FORMAT_VERSION, RunDirectory
from foveate.threats import BALLS, L2
from foveate.threats.budgets import Budget, parse_budgets


@dataclass(frozen=True, repr=False)
class Audit(RunResults):
    """The result of `audit`. Its adaptive figures are upper bounds on robust accuracy.

    Attributes:
        folder: The run directory.
        record: The content of `run.json`.
        results: One row for each image, defence, attacker and budget.
        problems: The `file`, the `reason` and whether it was `skipped`, for each faulty input.
        stages: The successes and cost of each stage of the adaptive attack.
        baseline: The defence that the others are compared with.
        request: The defences and budgets of the call that returned this object, if any.
    """

    @property
    def title(self) -> str:
        images = format_count(self.image_count)
        return f"{self.metric.capitalize()} (%) on {images}, with 95% intervals"

    def table(self) -> pd.DataFrame:
        """Return accuracy as text: a row for each attacker and budget, a column per defence."""
        cells = [
            (format_condition(row), row["foveation"], format_accuracy(row)) for row in self.rows
        ]
        if any(row["draws"] > 1 for row in self.rows):
            for row in (row for row in self.rows if row["attacker"] == "adaptive"):
                label = f"{format_condition(row)}, {self.settings['scoring_draws']} tries"
                cells.append((label, row["foveation"], format_accuracy(row | row["with_retries"])))
        return build_table(cells, "attacker")

    def differences(self) -> pd.DataFrame:
        """Return each defence's `gain` in percentage points, as text. Empty without `baseline`."""
        rows = {(row["foveation"], format_condition(row)): row for row in self.rows}
        cells = []
        for (defence, condition), row in rows.items():
            for reference, heading in self._get_references(defence).items():
                if reference != defence and (other := rows.get((reference, condition))):
                    mark = " unreliable" if row["failed_checks"] or other["failed_checks"] else ""
                    difference = format_difference(self._estimate_difference(row, reference))
                    cells.append((condition, heading, difference + mark))
        return build_table(cells, "attacker")

    def _get_references(self, defence: str) -> dict[str, str]:
        """Map each defence that `differences` subtracts from `defence` to a column heading."""
        return {self.baseline: defence}

    def falls(self) -> pd.DataFrame:
        """Return the smallest budget at which each defence misclassifies each image, as text.

        A randomised defence misclassifies an image if it does so on more than half of its samples.
        """

        def format_cell(eps: float) -> str:
            if pd.isna(eps):
                return f"still correct at {self.budget(self.settings['eps'][-1])}"
            return "already wrong" if eps < 0 else self.budget(eps)

        rows = self.results[self.results.attacker.isin(["clean", "adaptive"])].fillna({"eps": -1})
        min_budgets = rows.eps.where(rows.accuracy < 0.5).groupby([rows.file, rows.foveation]).min()
        table = min_budgets.map(format_cell).unstack()[self.settings["foveations"]]
        return table.rename_axis(index="image", columns=None)

    @cached_property
    def verdict(self) -> str:
        """The best defence's (or certified) accuracy, its gain and cost, and any failed check."""
        sentences = list(self._describe_findings())
        for defence in self.settings["foveations"]:
            if failed_checks := self.checks(defence)[1]:
                sentences.append(
                    f"The adaptive figures for {format_defence(defence)} are unreliable, and may "
                    f"be too high: {'; '.join(CHECK_DESCRIPTIONS[name] for name in failed_checks)}."
                )
        return " ".join(sentences)

    def _describe_findings(self) -> Iterator[str]:
        """Describe the defence with the highest mean adaptive accuracy over the budgets."""
        names, budgets = self.settings["foveations"], self.settings["eps"]
        candidates = [name for name in names if name != self.baseline] or names
        adaptive_rows = {
            name: [row for row in self.get_rows(name, "adaptive") if row["eps"] in budgets]
            for name in candidates
        }
        best = max(candidates, key=lambda name: sum(row["accuracy"] for row in adaptive_rows[name]))
        rows, (clean,) = adaptive_rows[best], self.get_rows(best, "clean")
        subject = format_defence(best)
        if len(candidates) > 1:
            is_tied_at_zero = not any(row["accuracy"] for row in rows)
            subject = "the best defence" if is_tied_at_zero else f"the best defence, {best},"
        yield (
            f"Under adaptive attack, {subject} has a {self.metric} of at most "
            f"{format_accuracies(rows)} (clean: {clean['accuracy']:.1%})."
        )
        if best == self.baseline or self.baseline not in names:
            return
        gains = {f"at {self.budget(row['eps'])}": self.gain(row) for row in rows}
        gains["on clean images"] = self.gain(clean)
        changes = format_list(f"{100 * gain[0]:+.1f} {label}" for label, gain in gains.items())
        yield f"In percentage points over {format_defence(self.baseline)}, {best} gives {changes}."
        improved = format_list(label for label, (_, low, _) in gains.items() if low > 0)
        degraded = format_list(label for label, (_, _, high) in gains.items() if high < 0)
        loss = f"; the loss is significant {degraded}" if degraded else ""
        gain = f"the gain is significant {improved}"
        no_gain = f"no gain is significant on {format_count(self.image_count)}"
        yield f"At the 5% level, {gain if improved else no_gain}{loss}."
        if {best, self.baseline} <= (seconds := self.prediction_seconds).keys():
            yield f"A prediction takes {seconds[best] / seconds[self.baseline]:.1f} times as long."

    def in_doubt(self) -> dict[str, set[str]]:
        """Return the still correct or flagged images of each defence that failed a self-check."""
        defences = {row["foveation"] for row in self.rows if row["failed_checks"]}
        rows = self.results.query("attacker == 'adaptive' and (accuracy > 0 or signs > '')")
        return {defence: set(rows.file[rows.foveation == defence]) for defence in defences}

    def shortfalls(
        self,
        percent: Percent | None = None,
        *,
        clean: Percent | None = None,
        baseline: RunResults | str | Path | None = None,
        max_drop: Percent | None = None,
        max_skipped: Percent | None = None,
    ) -> list[str]:
        """Return the reasons why these figures fail a CI gate; an empty list if they pass.

        Only the defences and budgets in `request` are tested. An unfinished or unlabelled run
        always fails, and skipped files count as errors.

        Args:
            percent: The minimum of each adaptive figure, whose self-checks must also pass. For a
                `Certification`, the minimum of each certified figure.
            clean: The minimum of each clean figure, in percent.
            baseline: An earlier `Audit` or its run directory. Images are paired by content.
            max_drop: The largest drop from `baseline`, in percentage points; by default 0.
            max_skipped: The percentage of files that may be skipped; by default 10.

        Raises:
            FoveateError: If no limit is set, or one is not a percentage.
        """
        return Gate(percent, clean, baseline, max_drop, max_skipped).find_failures(self)

    def examples(
        self, foveation: str, eps: Budget | None = None, attacker: str = "adaptive"
    ) -> dict[str, Tensor]:
        """Load the examples behind one figure: (C, H, W) tensors in [0, 1], by image name.

        Args:
            foveation: The defence's name.
            eps: The budget; by default the largest.
            attacker: As in `rows`. `clean` gives the images as they were read.

        Raises:
            FoveateError: If there is no such figure, or its examples are not saved or are damaged.
        """
        require(
            "example" in self.results,
            f"The audit saved no examples. Run it with {spell_option('--save-examples')}.",
        )
        rows = self.results.query("foveation == @foveation and attacker == @attacker")
        if rows.eps.notna().any():
            (budget,) = parse_budgets(self.settings["eps"][-1] if eps is None else eps, L2())
            rows = rows[rows.eps == budget]
        require(len(rows), f"The audit has no row for {foveation!r}, {attacker} and eps {eps}.")
        pairs = zip(rows.file, rows.example, strict=True)
        return {file: load_example(self.folder, path) for file, path in pairs}

    def locate_report(self) -> Path:
        """Return the path of the HTML report: `report.html`, unless the user has edited that."""
        return RunDirectory(self.folder).locate_report()

    @property
    def threat(self) -> str:
        """A sentence that states the threat model, and the pixels to which the budget applies."""
        size, side, norm = (self.settings[key] for key in ("size", "longest_side", "norm"))
        target = (
            f"each image after preprocessing to {size} x {size} px"
            if size
            else f"each source image (reduced to at most {side} px a side), before any foveation"
        )
        if norm == "patch":
            threat = "one square patch of any content and position, whose side is the budget"
        else:
            threat = f"{BALLS[norm].title if norm in BALLS else norm}, with pixels from 0 to 1"
        return f"The threat model is {threat}. The budget applies to {target}."

    @property
    def notes(self) -> list[str]:
        """Sentences that qualify the figures, from the threat model to the attack protocol."""
        results, notes = self.results, [self.threat]
        if not self.settings["labelled"]:
            notes.append(
                "There are no labels: agreement is with the undefended model's clean prediction."
            )
        if classes := self.settings["model"]["restricted_to_classes"]:
            notes.append(f"Predictions are restricted to the {len(classes)} classes in the data.")
        for name in self.settings.get("attacks") or ():
            count = results.file[results.broken_by == name].nunique()
            notes.append(f"The worst case includes {name}. Images that only it fooled: {count}.")
        if self.problems:
            skipped_count = len(self.skipped_files)
            notes.append(f"Files with a problem: {len(self.problems)} ({skipped_count} skipped).")
        if (reject := self.settings.get("reject")) is not None:
            notes.append(
                f"Class {reject} means rejected. A rejected example is not an attack success, and "
                "an image that is rejected when clean counts as an error."
            )
        if count := results.file[results.status == Status.NO_GRADIENT].nunique():
            notes.append(f"Images with zero gradient, on which the attacks are weak: {count}.")
        if count := results.file[results.status == Status.NOT_FINITE].nunique():
            notes.append(f"Images that gave NaN, and are not counted as robust: {count}.")
        if self.pending_count:
            notes.append(f"The run is unfinished. Images still to do: {self.pending_count}.")
        return [*notes, f"The adaptive attack follows protocol {self.protocol}."]

    def summary(self) -> dict[str, Any]:
        """Return the content of `summary.json`, with None for a figure that is missing."""
        summary = {
            "format": FORMAT_VERSION,
            "images": self.image_count,
            "measure": self.metric,
            "verdict": self.verdict,
            "notes": self.notes,
            "protocol": self.protocol,
            "rows": self.rows,
            "rejection_rates": self.rejection_rates,
            "prediction_seconds": self.prediction_seconds,
            "stages": self.stages.to_dict("records"),
            "problems": self.problems,
        } | {key: self.record[key] for key in ("settings", "versions", "device", "fast_path")}
        return dict(json.loads(json.dumps(summary), parse_constant=lambda _: None))

    def __repr__(self) -> str:
        return f"{self.title}\n{self.table().to_string()}\n\n{self.verdict}"

    def _repr_html_(self) -> str:
        title, verdict = html.escape(self.title), html.escape(self.verdict)
        return f"<p><b>{title}</b></p>{self.table().to_html()}<p>{verdict}</p>"

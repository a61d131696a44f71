"""The per-image results of a run, and the figures that are computed from them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd

from foveate.attacks.ensemble.protocol import get_stored_protocol
from foveate.core.errors import require
from foveate.evaluation.result import Status
from foveate.evaluation.self_checks import get_failed_checks
from foveate.results.formatting import format_budget
from foveate.results.statistics import Estimate, estimate_accuracy, estimate_paired_difference
from foveate.results.stored_rows import read_problems, read_results, read_stage_statistics
from foveate.runs.directory import RunDirectory

Row = dict[str, Any]  # one figure; see `RunResults.rows`
_ATTACKER_ORDER = ("certified", "adaptive", "clean", "minimal", "oblivious")


@dataclass(frozen=True)
class AuditRequest:
    """The defences and budgets of one call. Its run directory may hold those of earlier calls."""

    defences: Sequence[str]
    budgets: Sequence[float]
    protocol: str | None = None
    is_default: bool = False  # the call named no defence, so the undefended model is gated too


@dataclass(frozen=True, repr=False)
class RunResults:
    """The numeric base of `Audit`, which the gate can import without a cycle."""

    folder: Path
    record: dict[str, Any]
    results: pd.DataFrame
    problems: list[dict[str, Any]]
    stages: pd.DataFrame
    baseline: str = "none"
    request: AuditRequest | None = field(default=None, kw_only=True)
    robust_attacker: ClassVar[str] = "adaptive"  # the rows that a gate takes as robust accuracy

    @classmethod
    def from_run_directory(
        cls, run_directory: RunDirectory, max_attempts: float = math.inf
    ) -> Self:
        require(run_directory.kind == "audit", f"{run_directory.path} holds no audit.")
        results, problems = read_results(run_directory, max_attempts), read_problems(run_directory)
        stages = read_stage_statistics(run_directory)
        return cls(run_directory.path, run_directory.record, results, problems, stages)

    @property
    def settings(self) -> dict[str, Any]:
        return self.record["settings"]

    @property
    def protocol(self) -> str:
        """The adaptive attack's version and effort, such as `foveate-4-standard`."""
        return get_stored_protocol(self.settings)

    @property
    def metric(self) -> str:
        kind = "accuracy" if self.settings["labelled"] else "agreement"
        return f"top-{self.settings['top_k']} {kind}"

    @cached_property
    def image_count(self) -> int:
        return int(self.results.file.nunique())

    @property
    def skipped_files(self) -> list[dict[str, Any]]:
        """The entries of `problems` whose files are excluded from every figure."""
        return [problem for problem in self.problems if problem["skipped"]]

    @property
    def pending_count(self) -> int:
        """The number of images that an unfinished run has not evaluated yet."""
        processed_count = self.image_count + len(self.skipped_files)
        return int(self.record.get("entries", processed_count) - processed_count)

    @property
    def prediction_seconds(self) -> dict[str, float]:
        """The latency for one image, by defence. `none` is the undefended model."""
        return self.record.get("prediction_seconds", {})

    def budget(self, eps: float) -> str:
        """Format `eps` for this run's threat model: `4/255`, `0.5` or `32 px`."""
        return format_budget(eps, self.settings["norm"])

    @cached_property
    def rows(self) -> list[Row]:
        """One dictionary for each defence (`foveation`), `attacker` and `eps`, adaptive first.

        `accuracy` and its 95% interval, `low` to `high`, are fractions in [0, 1].
        """
        rows = []
        groups = self.results.groupby(["foveation", "attacker", "eps"], dropna=False)
        for (defence, attacker, eps), group in groups:
            accuracies = group.accuracy.dropna()
            if attacker == "adaptive":
                failed_checks = self.checks(defence)[1]
            else:
                flagged = {"no-gradient": int((group.status == Status.NO_GRADIENT).sum())}
                failed_checks = get_failed_checks(flagged, len(group))
            rows.append(
                {
                    "foveation": defence,
                    "attacker": attacker,
                    "eps": None if pd.isna(eps) else float(eps),
                    "norm": self.settings["norm"],
                    "top_k": self.settings["top_k"],
                    **estimate_accuracy(accuracies),
                    "images": len(accuracies),
                    "no_example": len(group) - len(accuracies),
                    "draws": int(group.draws.max()),
                    "with_retries": estimate_accuracy(accuracies == 1),
                    "not_finite": int((group.status == Status.NOT_FINITE).sum()),
                    "failed_checks": list(failed_checks),
                }
            )
        rows.sort(key=lambda row: self.settings["foveations"].index(row["foveation"]))
        rows.sort(key=lambda row: (_ATTACKER_ORDER.index(row["attacker"]), row["eps"] or 0))
        return rows

    def get_rows(self, defence: str, attacker: str) -> list[Row]:  # by ascending budget
        key = defence, attacker
        return [row for row in self.rows if (row["foveation"], row["attacker"]) == key]

    def select_results(self, defence: str, attacker: str, eps: float | None = None) -> pd.DataFrame:
        results = self.results
        results = results[(results.foveation == defence) & (results.attacker == attacker)]
        return results if eps is None else results[results.eps == eps]

    def get_image_accuracies(self, defence: str, attacker: str, eps: float | None) -> pd.Series:
        return self.select_results(defence, attacker, eps).set_index("file").accuracy

    def is_random(self, defence: str) -> bool:
        if recorded := self.record.get("defences", {}).get(defence):
            return bool(recorded["is_random"])
        # An older run shows it by its sample count or, with scoring_draws=1, by the stage `frozen`.
        stages = self.stages.stage[self.stages.foveation == defence] if len(self.stages) else ()
        return "frozen" in set(stages) or self.get_rows(defence, "adaptive")[0]["draws"] > 1

    def checks(self, foveation: str) -> tuple[Counter[str], tuple[str, ...]]:
        """Return the outcome of the adaptive attack's self-checks on the defence `foveation`.

        Returns:
            How many images each check flagged at its worst budget, and the checks that failed.
        """
        attacked = self.select_results(foveation, "adaptive")
        flagged: Counter[str] = Counter()
        for _, check_names in attacked[attacked.signs > ""].groupby("eps").signs:
            flagged |= Counter(" ".join(check_names).split())
        return flagged, get_failed_checks(flagged, max(1, attacked.file.nunique()))

    def gain(self, row: Row) -> Estimate:
        """Return the accuracy of one of `rows` minus that of `baseline`, paired by image.

        Returns:
            The mean difference and the two ends of its 95% interval, in [-1, 1].
        """
        return self._estimate_difference(row, self.baseline)

    def _estimate_difference(self, row: Row, reference: str) -> Estimate:
        return estimate_paired_difference(
            self.get_image_accuracies(row["foveation"], row["attacker"], row["eps"]),
            self.get_image_accuracies(reference, row["attacker"], row["eps"]),
        )

    @cached_property
    def rejection_rates(self) -> list[dict[str, Any]]:
        """The false rejection rate on clean images, and each attacker's true rejection rate.

        Empty without a `reject` class. A true rate's `total` counts the images that are correct
        when clean, and whose adversarial example is either rejected or misclassified.
        """
        if (reject := self.settings.get("reject")) is None:
            return []
        results = self.results
        is_clean = results.attacker == "clean"
        is_fooled = results.status.isin([Status.FOOLED, Status.ALREADY_WRONG])
        is_rejected = (results.prediction == reject) & ~is_fooled
        keys = pd.MultiIndex.from_frame(results[["file", "foveation"]])
        was_correct = keys.isin(keys[is_clean & (results.accuracy > 0.5) & ~is_rejected])
        is_adversarial = was_correct & (is_fooled | is_rejected)
        is_counted = is_clean | (is_adversarial & (results.status != Status.NO_EXAMPLE))
        rates = []
        for row in sorted(self.rows, key=lambda row: row["attacker"] != "clean"):
            selected = self.select_results(row["foveation"], row["attacker"], row["eps"])
            outcomes = is_rejected[is_counted & results.index.isin(selected.index)]
            estimate = estimate_accuracy(outcomes)
            rates.append(
                {key: row[key] for key in ("foveation", "attacker", "eps", "norm", "failed_checks")}
                | {"measure": "false rejection" if row["attacker"] == "clean" else "true rejection"}
                | {"rate": estimate["accuracy"], "low": estimate["low"], "high": estimate["high"]}
                | {"rejected": int(outcomes.sum()), "total": len(outcomes)}
            )
        return rates

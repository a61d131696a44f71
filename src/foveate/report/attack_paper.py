"""The `paper/` directory of an `attack` run."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from foveate.core.errors import require
from foveate.evaluation.sample_scores import DEFAULT_SCORING_SAMPLES
from foveate.report.methods import describe_methods
from foveate.report.paper import write_paper
from foveate.report.run_report import build_numeric_table, relabel_defences
from foveate.results.audit import Audit
from foveate.results.stored_rows import read_problems
from foveate.runs.directory import RunDirectory


@dataclass(frozen=True, repr=False)
class _AttackResults(Audit):
    """An attack's manifest as an audit with one row, whose self-checks were judged by chunk."""

    def checks(self, foveation: str) -> tuple[Counter[str], tuple[str, ...]]:
        return Counter(), tuple(sorted(set(" ".join(self.results.failed_checks).split())))

    @cached_property
    def rejection_rates(self) -> list[dict[str, Any]]:
        return []  # they need clean predictions, which a manifest lacks


def write_attack_paper(run_directory: RunDirectory) -> Path:
    """Write the accuracy table, the count of each status, and the methods. Return `paper/`."""
    manifest, settings = run_directory.read_table("attack", "manifest"), run_directory.settings
    require(len(manifest), f"{run_directory.path} holds no results yet.")
    defence, eps = settings["foveation"], settings["eps"]
    sample_count = DEFAULT_SCORING_SAMPLES if run_directory.record.get("is_random") else 1
    settings = settings | {"foveations": [defence], "eps": [eps], "scoring_draws": sample_count}
    attack = _AttackResults(
        run_directory.path,
        run_directory.record | {"settings": settings},
        manifest.assign(foveation=defence, attacker="adaptive", eps=eps, draws=sample_count),
        read_problems(run_directory, "attack"),
        pd.DataFrame(),
    )
    tables = {
        "table": relabel_defences(attack, attack.table()),
        "status": manifest.groupby("status").size().to_frame("images"),
    }
    methods = (
        f"{describe_methods(attack)} Images and adversarial examples were quantised to 8 bits, and "
        "each example was scored as decoded from its PNG encoding."
    )
    if settings["norm"] == "linf":
        methods += " The budget was therefore rounded down to a multiple of 1/255."
    return write_paper(run_directory, tables, {}, methods, {"table": build_numeric_table(attack)})

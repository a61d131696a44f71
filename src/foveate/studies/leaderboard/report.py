"""Write the leaderboard's report."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import pandas as pd

from foveate.core.errors import require
from foveate.report.markup import format_citation
from foveate.report.methods import cite_defence, describe_adaptive_attack
from foveate.report.page import Section
from foveate.results.formatting import (
    build_table,
    format_accuracy,
    format_budget,
    format_difference,
    format_list,
)
from foveate.results.statistics import compare_groups, estimate_median
from foveate.runs.directory import RunDirectory
from foveate.studies.leaderboard.results import CONTROL_LABEL, MAX_CLEAN_DROP, LeaderboardResults
from foveate.studies.report import write_study_report


def write_leaderboard_report(run: RunDirectory) -> Path:
    results = LeaderboardResults(
        run.read_table("networks", "clean"), run.read_table("networks", "attacked")
    )
    require(
        len(results.clean) and results.select_training(False).has_control,
        f"{run.path} holds no finished control yet.",
    )
    times = _format_relative_times(run.read_table("costs", "costs"))
    sections: list[Section] = []
    for adversarial, title in ((False, "Standard training"), (True, "Adversarial training")):
        if (subset := results.select_training(adversarial)).has_control:
            sections += _build_sections(subset, title, times)
    training_count, clean_count, attacked_count = run.settings["images"]
    split_name = "held-out training" if run.settings["search"] else "validation"
    setup = (
        f"Each {run.settings['training']['model']} was trained on {training_count} images. Clean "
        f"accuracy is on {clean_count} {split_name} images, and accuracy under attack on "
        f"{attacked_count} of them, at L-infinity budgets of "
        f"{format_list(map(format_budget, results.budgets))}."
    )
    verdict = _describe_best(results.select_training(False))
    headline = f"{verdict} {setup} Figures are percentages with 95% intervals."
    methods = _describe_methods(run, results, setup)
    title = "Leaderboard of foveations under adaptive attack"
    problems = run.read_table("networks", "problems")
    return write_study_report(run, title, headline, sections, methods, problems)


def _describe_best(results: LeaderboardResults) -> str:
    eps, best = results.budgets[0], results.find_best_foveation()
    if best is None:
        return (
            "No foveation both passes the self-checks and stays within "
            f"{100 * MAX_CLEAN_DROP:g} points of the control's clean accuracy."
        )
    best_control = results.rank_entries(eps, is_control=True)[0]
    return (
        "Of the foveations that pass the self-checks and cost at most "
        f"{100 * MAX_CLEAN_DROP:g} points of clean accuracy, {best} is the most robust at eps "
        f"{format_budget(eps)}: {_format_margin(results, best, CONTROL_LABEL, eps)} points over no "
        f"defence, and {_format_margin(results, best, best_control, eps)} over the best control, "
        f"{best_control}."
    )


def _describe_methods(run: RunDirectory, results: LeaderboardResults, setup: str) -> str:
    defences = [
        cite_defence(name) for name in results.clean.entry.unique() if name != CONTROL_LABEL
    ]
    text = f"We trained networks with {format_list(['no defence', *defences])}. {setup} "
    if results.clean.seed.nunique() > 1:
        text += "Where an entry was trained with several seeds, its figures are means over them. "
    if results.clean.adversarial.any():
        settings = run.settings["adversarial"]
        text += (
            f"Adversarial training used {settings['adversarial_steps']}-step examples at "
            f"{format_budget(settings['adversarial_eps'])}. "
        )
    return text + (
        f"{describe_adaptive_attack(run.record, is_random=bool(defences))} Intervals for accuracy "
        f"are 95% Wilson intervals{format_citation('wilson1927probable')}, with the image as the "
        "unit."
    )


def _build_sections(
    results: LeaderboardResults, title: str, times: dict[str, str]
) -> Iterator[Section]:
    budgets = {format_budget(eps): eps for eps in results.budgets}
    controls = {name: results.rank_entries(eps, is_control=True) for name, eps in budgets.items()}
    accuracies, margins = [], []
    for entry in results.rank_entries(results.budgets[0]):
        is_control = any(entry in ranking for ranking in controls.values())
        accuracies.append((entry, "kind", "control" if is_control else "foveation"))
        accuracies.append((entry, "clean", format_accuracy(results.compute_accuracy(entry, None))))
        for attacker, (name, eps) in product(("adaptive", "oblivious"), budgets.items()):
            accuracy = results.compute_accuracy(entry, eps, attacker)
            accuracies.append((entry, f"{attacker} {name}", format_accuracy(accuracy)))
        accuracies.append((entry, "time", times.get(entry, "")))
        for name, optional_eps in {"clean": None, **budgets}.items():
            margin = _format_margin(results, entry, CONTROL_LABEL, optional_eps)
            margins.append((entry, f"{name}, over none", margin))
        for name, eps in budgets.items():
            margin = _format_margin(results, entry, controls[name][0], eps)
            margins.append((entry, f"{name}, over the best control", margin))
    note = (
        "The adaptive figures are the upper bounds on robustness to quote. "
        "Time is inference time relative to the undefended network, none."
    )
    yield Section(title, [note], [build_table(accuracies, "entry")])
    best_controls = "; ".join(f"{ranking[0]} at {name}" for name, ranking in controls.items())
    note = f"Paired differences in percentage points. The best controls are: {best_controls}."
    yield Section(f"{title}: margins", [note], [build_table(margins, "entry")])
    if len(seed_table := build_seed_table(results)):
        note = "Each seed's accuracy, then the mean margin over none with an interval over seeds."
        yield Section(f"{title}: seeds", [note], [seed_table])


def build_seed_table(results: LeaderboardResults) -> pd.DataFrame:
    """Return each seed's accuracy for the entries that have several seeds."""

    def format_cell(entry: str, eps: float | None) -> str:
        accuracies = results.compute_seed_accuracies(entry, eps)
        test = compare_groups(accuracies, results.compute_seed_accuracies(CONTROL_LABEL, eps))
        text = ", ".join(f"{100 * accuracy:.1f}" for accuracy in accuracies)
        if entry != CONTROL_LABEL and pd.notna(test.low):
            text += f"; {format_difference((test.difference, test.low, test.high))}"
        return text + _format_warning(results, eps, entry, CONTROL_LABEL)

    columns = {"clean": None} | {format_budget(eps): eps for eps in results.budgets}
    cells = (
        (entry, name, format_cell(entry, eps))
        for entry in results.rank_entries(results.budgets[0])
        if len(results.compute_seed_accuracies(entry, None)) > 1
        for name, eps in columns.items()
    )
    return build_table(cells, "entry")


def _format_margin(
    results: LeaderboardResults, entry: str, reference: str, eps: float | None
) -> str:
    if entry == reference:
        return ""
    margin = results.compute_margin(entry, reference, eps)
    return format_difference(margin) + _format_warning(results, eps, entry, reference)


def _format_warning(results: LeaderboardResults, eps: float | None, *entries: str) -> str:
    return " unreliable" if any(results.has_failed_checks(entry, eps) for entry in entries) else ""


def _format_relative_times(rows: pd.DataFrame) -> dict[str, str]:
    return {
        str(entry): "{:.1f} ({:.1f}-{:.1f})".format(*estimate_median(ratios))
        for entry, ratios in (rows.groupby("entry").ratio if len(rows) else ())
    }

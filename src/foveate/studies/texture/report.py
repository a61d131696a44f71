"""Write the texture study's report. The unit of every interval and test is the trained network."""

from pathlib import Path

import numpy as np
import pandas as pd

from foveate.report.markup import format_citation
from foveate.report.methods import describe_adaptive_attack
from foveate.report.page import ImageRow, Section
from foveate.results.formatting import build_table, format_budget, format_comparison, format_list
from foveate.results.statistics import estimate_mean
from foveate.runs.directory import RunDirectory
from foveate.studies.report import write_study_report
from foveate.studies.texture import plots
from foveate.studies.texture.claims import check_claims, compare_with_control, format_warning

_VARIANT_LABELS = {"none": "control", "ftt": "FTT", "random": "FTT Random", "fixed": "FTT Fixed"}
_RANDOM_VARIANTS = {"FTT", "FTT Random"}
# Gant et al.'s Tables 2 and 4.
_PUBLISHED_AREAS = pd.DataFrame(
    [
        ["0.96 / 1.42", "1.23 / 1.47", "1.51", "1.42"],
        ["1.08 / 1.64", "1.24 / 1.70", "3.66", "3.55"],
        ["1.05", "1.19", "3.57", "3.48"],
    ],
    index=pd.Index([10, 20, 30], name="the paper (scenes / objects), epoch"),
    columns=list(_VARIANT_LABELS.values()),
)


def write_texture_report(run: RunDirectory) -> Path:
    keys = ["epoch", "attack", "variant", "seed"]
    groups = _read_table(run, "attacked").groupby([*keys, "eps"], observed=True, as_index=False)
    accuracy = groups.agg(value=("accuracy", "mean"), failed=("failed_checks", "max"))
    accuracy["value"] *= 100
    areas = accuracy.groupby(keys, observed=True, as_index=False).apply(
        lambda curve: pd.Series(
            {"value": np.trapezoid(curve.value, curve.eps), "failed": curve.failed.max()}
        )
    )
    examples = _read_table(run, "examples")
    thumbnails = [(examples.clean.iloc[0], "clean")]
    thumbnails += zip(examples.attacked, examples.variant, strict=True)
    sections = [
        Section(
            "Accuracy (%)",
            tables=[_build_mean_table(accuracy, ["epoch", "eps", "attack"], 1)],
            plots={"accuracy": plots.plot_accuracy(accuracy)},
        ),
        Section(
            "Area under the curve (at most 5)",
            ["The integral of accuracy in percent over eps, by the trapezoid rule."],
            [_build_mean_table(areas, ["epoch", "attack"], 2), _PUBLISHED_AREAS],
        ),
        Section(
            "Two-tailed t-tests against the control",
            ["The difference in accuracy in points, the p-value, and Cohen's d."],
            [_build_test_table(accuracy)],
        ),
        Section("Training", plots={"training": plots.plot_training(_read_table(run, "history"))}),
        Section(
            f"Similarity of classes at epoch {run.settings['similarity_epoch']}",
            plots={"similarity": plots.plot_similarity(_read_table(run, "features"))},
        ),
        Section("Examples", image_rows=[ImageRow("The paper's attack at eps 0.5", thumbnails)]),
    ]
    setup = _describe_setup(run, accuracy)
    headline = (
        f"We trained {setup}. Figures are means over seeds, with 95% intervals where there are "
        "several. The adaptive figure is the upper bound on robustness to quote; the paper's "
        "5-step attack is weaker, and does not average over a random network's samples."
    )
    budgets = format_list(map(format_budget, sorted(set(accuracy.eps) - {0})))
    is_random = not _RANDOM_VARIANTS.isdisjoint(accuracy.variant)
    methods = (
        f"Following the study of the foveated texture transform (FTT)"
        f"{format_citation('gant2021evaluating')}, we trained {setup}. The networks were attacked "
        f"after epoch {format_list(map(str, sorted(set(accuracy['epoch']))))}, at L-infinity "
        f"budgets of {budgets}. The paper's attack took five steps of projected gradient descent "
        f"from a random start. {describe_adaptive_attack(run.record, is_random)} The adaptive "
        "figures also take the worst case with the paper's attack. Intervals (95%) and tests use "
        "Student's t distribution, with the trained network as the unit."
    )
    problems, claims = _read_table(run, "problems"), list(check_claims(accuracy, areas))
    title = "Reproduction of Gant et al."
    return write_study_report(run, title, headline, sections, methods, problems, claims)


def _read_table(run: RunDirectory, name: str) -> pd.DataFrame:
    """Return a stored table, with variants labelled and ordered as in the paper."""
    rows = run.read_table("runs", name)
    if not len(rows):
        return rows
    variants = pd.Categorical(rows.variant.map(_VARIANT_LABELS), list(_VARIANT_LABELS.values()))
    rows["variant"] = variants.remove_unused_categories()
    return rows.sort_values("variant", kind="stable")


def _describe_setup(run: RunDirectory, accuracy: pd.DataFrame) -> str:
    seed_counts = accuracy.groupby("variant", observed=True).seed.nunique()
    variants = format_list(
        f"{variant} with {count} seed{'s' * (count > 1)}" for variant, count in seed_counts.items()
    )
    training_count, validation_count = run.settings["images"]
    return (
        f"VGG-11 at width {run.settings['width']:g} and {run.settings['input_size']} px "
        f"({variants}) on {training_count} images, and evaluated it on {validation_count} others"
    )


def _build_mean_table(rows: pd.DataFrame, keys: list[str], digits: int) -> pd.DataFrame:
    cells = []
    for (*names, variant), group in rows.groupby([*keys, "variant"], observed=True):
        mean, low, high = estimate_mean(group.value)
        interval = f" ({max(low, 0):.{digits}f}-{high:.{digits}f})" if len(group) > 1 else ""
        text = f"{mean:.{digits}f}{interval}{format_warning(group)}"
        cells.append((", ".join(map(str, names)), str(variant), text))
    return build_table(cells, ", ".join(keys))


def _build_test_table(accuracy: pd.DataFrame) -> pd.DataFrame:
    cells = []
    for names, group in accuracy.groupby(["epoch", "eps", "attack"]):
        for variant in group.variant[group.variant != "control"].unique():
            test, warning = compare_with_control(group, variant)
            text = format_comparison(test, 1) + warning
            cells.append((", ".join(map(str, names)), variant, text))
    return build_table(cells, "epoch, eps, attack")

"""Write the crops study's report: a section for each experiment, on every model that ran it."""

from collections.abc import Collection, Iterator
from pathlib import Path

import pandas as pd

from foveate.report.markup import format_citation
from foveate.report.page import ImageRow, Section
from foveate.results.formatting import format_list, shorten_model_names
from foveate.runs.directory import RunDirectory
from foveate.studies.claims import Claim
from foveate.studies.crops import plots, published, tables
from foveate.studies.crops.claims import CLAIM_CHECKS
from foveate.studies.report import write_study_report

_NORM_LABEL = "norm (0-255; BFGS: L1 per pixel, Sign: L-infinity)"
_ADAPTIVE_EXPERIMENTS = {"many-foveations", "success-map"}


def write_crops_report(study: RunDirectory) -> Path:
    runs = [RunDirectory(path.parent) for path in sorted(study.path.glob("models/*/run.json"))]
    results = _read_tables(runs, "rows")
    problems = pd.concat(_read_tables(runs, "problems").values() or [pd.DataFrame()])
    files = pd.concat(rows[["model", "file"]] for rows in results.values())
    image_counts = files.groupby("model").file.nunique()
    models = format_list(f"{model} on {count} images" for model, count in image_counts.items())
    headline = (
        f"Top-{study.settings['top_k']} accuracy in percent with 95% intervals, for {models}. "
        "The paper's attacks ignore the foveation, so high accuracy here is not robustness. "
        "For an adaptive attack, run the experiment many-foveations or foveate audit."
    )
    title, sections = "Reproduction of Luo et al.", list(_build_sections(results))
    methods, claims = _describe_methods(study, results, models), _check_claims(results) or None
    return write_study_report(study, title, headline, sections, methods, problems, claims)


def _read_tables(runs: list[RunDirectory], table_name: str) -> dict[str, pd.DataFrame]:
    """Return each experiment's non-empty table over all models, with a `model` column."""
    model_names = shorten_model_names(run.settings["model"]["name"] for run in runs)
    frames: dict[str, list[pd.DataFrame]] = {}
    for run in runs:
        model = model_names[run.settings["model"]["name"]]
        for stage in sorted(run.path.glob("parts/*")):
            if len(frame := run.read_table(stage.name, table_name)):
                frames.setdefault(stage.name, []).append(frame.assign(model=model))
    return {experiment: pd.concat(frames[experiment], ignore_index=True) for experiment in frames}


def _check_claims(results: dict[str, pd.DataFrame]) -> list[Claim]:
    """Return the outcome of each claim on each model, grouped by claim."""
    claims = [
        Claim(claim, str(model), outcome, evidence)
        for experiment, check_claims in CLAIM_CHECKS.items()
        if experiment in results
        for model, rows in results[experiment].groupby("model")
        for claim, outcome, evidence in check_claims(rows)
    ]
    order = [row.claim for row in claims]
    return sorted(claims, key=lambda row: order.index(row.claim))


def _describe_methods(study: RunDirectory, experiments: Collection[str], models: str) -> str:
    attacks = f"L-BFGS{format_citation('szegedy2014intriguing')}"
    if set(experiments) - _ADAPTIVE_EXPERIMENTS:
        attacks += " and with a step along the gradient's sign"
        attacks += format_citation("goodfellow2015explaining")
    text = (
        f"We ran experiments based on Luo et al.{format_citation('luo2015foveation')} "
        f"({format_list(sorted(experiments))}) with foveate {study.record['versions']['foveate']}"
        f"{format_citation('foveate')}, for {models}. An image counted as correct if its label "
        f"was in the top {study.settings['top_k']}. Minimum perturbations of each source image "
        f"were searched for with {attacks}, against one fixed foveation. "
    )
    if set(experiments) & _ADAPTIVE_EXPERIMENTS:
        text += (
            "The summed attack added the minimum perturbations of the whole image and five random "
            "crops. The adaptive attack ran 100 steps of projected gradient descent"
            f"{format_citation('madry2018towards')}, each through a new random crop. "
        )
    return text + (
        "Norms are on a scale of 0 to 255. Intervals are at 95%, with the image as the unit: "
        f"Wilson intervals{format_citation('wilson1927probable')} for proportions, a normal "
        "approximation for paired differences, and order statistics for medians."
    )


def _build_sections(results: dict[str, pd.DataFrame]) -> Iterator[Section]:
    if (rows := results.get("many-foveations")) is not None:
        title = "The open question: the norm that fools most held-out foveations"
        note = (
            "The summed attack adds the minimum perturbations of six foveations. The adaptive "
            "attack runs PGD through a new random crop at each step."
        )
        table, plot = tables.build_fooling_norm_table(rows), plots.plot_held_out_accuracy(rows)
        yield Section(title, [note], [table], {"many-foveations": plot})
    if (rows := results.get("success-map")) is not None:
        note = (
            "The minimal and summed perturbations are not rescaled. The oblivious and adaptive "
            "attacks have an L-infinity budget of 4/255."
        )
        plot = plots.plot_success_maps(rows)
        yield Section("Attack success over shift and scale", [note], plots={"success-map": plot})
    if (rows := results.get("minimum")) is not None:
        attack_tables = [
            tables.build_paper_comparison(group, tables.format_correct, published.MINIMUM_ACCURACY)
            for _, group in rows.groupby("attack", sort=False)
        ]
        yield Section("Tables 1 and 2: under the minimum perturbation", tables=attack_tables)
    if (rows := results.get("fixed-norm")) is not None:
        title = f"Table 3 and Figure 6: at a fixed norm ({published.TABLE_NORM} in the table)"
        table = tables.build_paper_comparison(
            rows[rows.norm == published.TABLE_NORM],
            tables.format_correct,
            published.FIXED_NORM_ACCURACY,
        )
        plot = plots.plot_accuracy(rows, "norm", "condition", _NORM_LABEL)
        yield Section(title, tables=[table], plots={"fixed-norm": plot})
    if (rows := results.get("growth")) is not None:
        table = tables.build_paper_comparison(rows, tables.format_growth, published.GROWTH_FACTORS)
        note = "Multiples of the minimum perturbation. Means omit images that no multiple fools."
        yield Section("Table 4: how much the perturbation must grow", [note], [table])
    if (rows := results.get("shrink")) is not None:
        plot = plots.plot_accuracy(rows, "pixels", "move", "pixels of the network's input")
        yield Section("Figures 3a and 7: shrinking and shifting", plots={"shrink": plot})
    if (rows := results.get("scores")) is not None:
        plot = plots.plot_score_terms(rows)
        yield Section("Figures 3b and 8: the two terms of the class score", plots={"scores": plot})
    if (rows := results.get("masks")) is not None:
        plot = plots.plot_accuracy(rows, "norm", "region", _NORM_LABEL)
        yield Section("Figures 3c and 9: masked perturbations", plots={"masks": plot})
    if (rows := results.get("saliency")) is not None:
        rows = rows.dropna().melt(["model", "attack"], ["correlation", "moved"], "median")
        table = tables.build_model_table(
            rows, ["median", "attack"], lambda group: tables.format_median(group.value)
        )
        note = "moved is the displacement of the three centroids, as a fraction of the image side."
        yield Section("Saliency maps under the perturbation", [note], [table])
    if (rows := results.get("norms")) is not None:
        yield Section("Figure 4: norms", plots={"norms": plots.plot_norm_histograms(rows)})
    if (rows := results.get("gallery")) is not None:
        image_rows = [
            ImageRow(", ".join(map(str, key)), list(zip(group.picture, group.caption, strict=True)))
            for key, group in rows.groupby(["model", "file", "strip"], sort=False)
        ]
        yield Section("Figures 1, 2, 5 and 10 to 15: galleries", image_rows=image_rows)

"""The report of an audit or a certification, and the page that compares several audits."""

import json
from collections.abc import Iterator, Sequence

import pandas as pd

from foveate.attacks.ensemble.protocol import get_omitted_checks
from foveate.evaluation.self_checks import CHECK_DESCRIPTIONS, RANDOM_MODEL_CHECKS
from foveate.report.curves import plot_accuracy_curves
from foveate.report.methods import describe_methods
from foveate.report.page import ImageRow, Section, render_page
from foveate.report.paper import write_paper
from foveate.results import rejection
from foveate.results.audit import Audit
from foveate.results.certification import CertificateViolationError, Certification
from foveate.results.comparison import join_audits
from foveate.results.formatting import format_count, format_defence, format_list, get_defence_labels
from foveate.runs.directory import RunDirectory

# More examples are stored than shown, since some images are misclassified before any attack.
_SHOWN_EXAMPLE_COUNT, STORED_EXAMPLE_COUNT = 3, 8
MAX_LISTED_IMAGES = 12  # up to this many, the report has a row for each image
MIN_BUDGET_TITLE = "Smallest budget at which each image is misclassified"
_CURVES_TITLE = "Accuracy against the budget, with 95% intervals"
_ATTACKER_DESCRIPTIONS = {
    "adaptive": "knows the defence and the distribution of its randomness, but not its samples",
    "clean": "no attack",
    "minimal": "the smallest perturbation that L-BFGS finds for the undefended model, as in Luo et "
    "al.; images for which it finds none are excluded",
    "oblivious": "PGD with the full budget on the undefended model, unaware of the defence",
}
_BUDGET_DESCRIPTIONS = {
    "linf": "at 4/255, each channel of each pixel may change by 4 of its 255 levels",
    "patch": "at 32 px, any one square of 32 x 32 pixels may be replaced",
}


def write_run_report[Result: Audit](
    run_directory: RunDirectory, result_class: type[Result]
) -> Result:
    """Write the page, summary, results and `paper/`. Remove them if a certificate is violated."""
    try:
        audit = result_class.from_run_directory(run_directory)
    except CertificateViolationError:
        for name in ("report.html", "summary.json", "results.parquet", "paper"):
            run_directory.files.remove(name)
        raise
    tables = {"table": relabel_defences(audit, audit.table())}
    if audit.rejection_rates:
        tables["rejection"] = relabel_defences(audit, rejection.build_rejection_table(audit))
    curves = Section(_CURVES_TITLE, plots=plot_accuracy_curves(audit))
    if isinstance(audit, Certification):
        title, sections = "Certificates for", [*_build_certificate_sections(audit), curves]
    else:
        title, sections = "Audit of", [*_build_result_sections(audit, tables), curves]
        sections.append(_build_checks_section(audit))
        if len(examples := run_directory.read_table("audit*", "examples")):
            sections.append(_build_examples_section(audit, examples))
    sections += _build_appendix(audit)
    page = render_page(f"{title} {audit.settings['model']['name']}", audit.verdict, sections)
    run_directory.files.write("results.parquet", audit.results.to_parquet(index=False))
    run_directory.files.write("report.html", page)
    run_directory.files.write("summary.json", json.dumps(audit.summary(), indent=2))
    csv_tables = {"table": build_numeric_table(audit)}
    write_paper(run_directory, tables, curves.plots, describe_methods(audit), csv_tables)
    return audit


def render_comparison(audits: Sequence[Audit]) -> str:
    """Return an HTML page that compares `audits` on the images that they share."""
    joined = join_audits(audits)
    descriptions = [
        f"{name}: {audit.settings['model']['name']}, attacked with protocol {audit.protocol}. "
        f"{audit.threat} On its {format_count(audit.image_count)}: {audit.verdict}"
        for name, audit in joined.runs.items()
    ]
    differences = joined.differences().fillna("")
    sections = [
        Section(joined.title, _explain_table(joined), [joined.table().fillna("")]),
        Section(_CURVES_TITLE, plots=plot_accuracy_curves(joined)),
        Section("Paired differences in percentage points, with 95% intervals", [], [differences]),
        Section("Runs", [*descriptions, "Images are paired by content and label."]),
    ]
    headline = f"On the {format_count(joined.image_count)} that all runs share. {joined.verdict}"
    return render_page(f"Comparison of {format_list(joined.runs)}", headline, sections)


def relabel_defences(audit: Audit, table: pd.DataFrame) -> pd.DataFrame:
    return table.rename(columns=get_defence_labels(audit.settings["foveations"]))


def build_numeric_table(audit: Audit) -> pd.DataFrame:
    """Return `audit.rows` in percent, for `table.csv`."""
    rows = pd.DataFrame(audit.rows).rename(columns={"foveation": "defence"})
    percents = (100 * rows[["accuracy", "low", "high"]]).round(4)
    table = rows[["defence", "attacker", "eps"]].assign(**percents, images=rows["images"])
    return table.assign(unreliable=rows.failed_checks.map(bool))


def _explain_table(audit: Audit) -> list[str]:
    attackers = dict.fromkeys(row["attacker"] for row in audit.rows)
    legend = [f"{attacker}: {_ATTACKER_DESCRIPTIONS[attacker]}." for attacker in attackers]
    if any(row["draws"] > 1 for row in audit.rows):
        legend.append("tries: the example is submitted that many times, and one error suffices.")
    budget = _BUDGET_DESCRIPTIONS.get(audit.settings["norm"], "its norm over the whole image")
    return [
        "Each adaptive row is an upper bound on robust accuracy: a stronger attack could "
        "lower it, and none could raise it.",
        f"A budget is the limit on the perturbation: {budget}.",
        "Each column is a defence, or the undefended model. A foveation is a defence that shows "
        "the network a few views of the image, such as crops, and averages its predictions.",
        *legend,
    ]


def _build_certificate_sections(run: Certification) -> Iterator[Section]:
    explanation = (
        "The certified figure is a lower bound: no attack within the budget can go below it on "
        "these images. The attacked figure is an upper bound, for the images that were attacked."
    )
    scope = [run.threat, *run.proof]
    notes = [note for note in run.notes if note not in scope]
    yield Section(run.title, [explanation, *notes], [run.table()])
    yield Section("What the certificates cover", scope)


def _build_result_sections(audit: Audit, tables: dict[str, pd.DataFrame]) -> Iterator[Section]:
    yield Section(audit.title, [*_explain_table(audit), *audit.notes], [tables["table"]])
    if "rejection" in tables:
        explanation = list(rejection.explain_rejection_rates(audit))
        yield Section(rejection.REJECTION_TITLE, explanation, [tables["rejection"]])
    if audit.image_count <= MAX_LISTED_IMAGES:
        yield Section(MIN_BUDGET_TITLE, tables=[relabel_defences(audit, audit.falls())])
    if len(differences := audit.differences()):
        title = "Paired gain over the undefended model in percentage points, with 95% intervals"
        yield Section(title, tables=[differences])
    if audit.prediction_seconds:
        seconds = pd.Series(audit.prediction_seconds)
        table = (1000 * seconds).map("{:g}".format).to_frame("milliseconds")
        table["relative to undefended"] = (seconds / seconds["none"]).map("{:.1f}".format)
        table = table.rename(get_defence_labels(list(seconds.index))).rename_axis("defence")
        text = f"At batch size 1, in float32, on this run's {audit.record['device'].upper()}."
        yield Section("Prediction latency", [text], [table])


def _build_checks_section(audit: Audit) -> Section:
    omitted, columns = get_omitted_checks(audit.settings), {}
    for defence in audit.settings["foveations"]:
        flagged, failed_checks = audit.checks(defence)
        columns[defence] = outcomes = dict.fromkeys(CHECK_DESCRIPTIONS, "passed")
        for check, count in flagged.items():
            outcome = "failed, so unreliable" if check in failed_checks else "passed"
            outcomes[check] = f"{outcome} (images flagged: {count})"
        for check in {*omitted, *(() if audit.is_random(defence) else RANDOM_MODEL_CHECKS)}:
            del outcomes[check]
    table = pd.DataFrame(columns).reindex(list(CHECK_DESCRIPTIONS)).dropna(how="all")
    table = table.fillna("not applicable").rename_axis("check: what it flags")
    table = table.rename(lambda check: f"{check}: {CHECK_DESCRIPTIONS[check]}")
    text = [
        "Gradient masking can make an attack fail on a model that is not robust. These checks look "
        "for its signs. A few flagged images are normal; with more, the check fails and the "
        "figures are marked unreliable."
    ]
    if retried := sorted(set(audit.results.foveation[audit.results.effort > 1])):
        names = format_list(map(format_defence, retried))
        text.append(f"A check failed for {names}, so the attack was repeated with more effort.")
    return Section("Self-checks of the adaptive attack", text, [relabel_defences(audit, table)])


def _build_examples_section(audit: Audit, examples: pd.DataFrame) -> Section:
    """Show images that every defence classifies correctly when clean, if there are any."""
    clean = audit.results[audit.results.attacker == "clean"]
    accuracies = clean[clean.file.isin(examples.file)].groupby("file").accuracy.min()
    ranked = accuracies.sort_values(ascending=False, kind="stable")
    files = list((ranked[ranked > 0.5] if ranked.max() > 0.5 else ranked).index)
    rows = examples[examples.file.isin(files[:_SHOWN_EXAMPLE_COUNT])].to_dict("records")
    defences = audit.settings["foveations"]
    rows.sort(key=lambda row: (files.index(row["file"]), defences.index(row["foveation"])))
    image_rows = [
        ImageRow(
            f"{row['file']} ({row['label']}), {format_defence(row['foveation'])}",
            [
                (row["clean"], f"clean: {row['clean_answer']}"),
                (row["perturbation"], f"adaptive perturbation of {row['norm']}, amplified"),
                (row["attacked"], f"attacked, with fixations: {row['attacked_answer']}"),
            ],
        )
        for row in rows
    ]
    return Section("Adversarial examples", image_rows=image_rows)


def _build_appendix(audit: Audit) -> Iterator[Section]:
    if audit.problems:
        problems = pd.DataFrame(audit.problems).set_index("file")
        outcomes = problems.pop("skipped").map({True: "skipped", False: "used without boxes"})
        yield Section("Files with a problem", tables=[problems.assign(outcome=outcomes)])
    if len(audit.stages):
        text = (
            f"The stages of {audit.protocol}, summed over budgets and attempts. Passes are forward "
            "and backward through the whole defence, divided by the number of all images."
        )
        tables = list(_build_stage_tables(audit))
        yield Section("Attack stages: successes and cost", [text], tables, is_collapsed=True)
    keys = "settings", "loaded", "versions", "fast_path"
    record = pd.json_normalize({key: audit.record[key] for key in keys if key in audit.record}).T
    yield Section("Settings", [], [record.map(str).set_axis(["value"], axis=1)], is_collapsed=True)


def _build_stage_tables(audit: Audit) -> Iterator[pd.DataFrame]:
    for defence in audit.settings["foveations"]:
        stages = audit.stages[(audit.stages.foveation == defence) & (audit.stages.attacked > 0)]
        totals = stages.groupby("stage", sort=False).sum(numeric_only=True)
        columns = {
            "attacked": totals["attacked"],
            "fooled": totals["broken"],
            "passes per image": (totals.forward + totals.backward) / audit.image_count,
            "seconds": totals["seconds"],
        }
        if len(table := pd.DataFrame(columns).round(1).astype(str)):
            yield table.rename_axis(f"stage, for {format_defence(defence)}")

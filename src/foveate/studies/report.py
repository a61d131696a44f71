"""Write the files of a study's report: the page, `summary.json`, `figures/` and `paper/`."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from foveate.report.page import Section, render_page
from foveate.report.paper import name_tables, write_paper
from foveate.runs.directory import FORMAT_VERSION, RunDirectory
from foveate.studies.claims import DECISION_RULE, Claim


def write_study_report(
    run_directory: RunDirectory,
    title: str,
    headline: str,
    sections: Sequence[Section],
    methods: str,
    problems: pd.DataFrame,
    claims: Sequence[Claim] | None = None,
) -> Path:
    """Write the report and return the page's path. Only the page holds images of the dataset."""
    if len(problems):
        table = problems[["file", "reason"]].drop_duplicates().set_index("file").sort_index()
        skipped = Section(f"Files left out: {len(table)}", tables=[table], is_private=True)
        sections = [*sections, skipped]
    summary_tables = {
        section.title: [table.reset_index().to_dict("records") for table in section.tables]
        for section in sections
        if section.tables
    }
    csv_tables = {}
    if claims is not None:
        table = pd.DataFrame(claims, columns=Claim._fields)
        sections = [Section("Claims", [DECISION_RULE], [table.set_index("claim")]), *sections]
        # The stored formats have a yes/no column `held` beside `outcome`.
        table.insert(2, "held", table.outcome.eq("held").map({True: "yes", False: "no"}))
        summary_tables = {"Claims": [table.to_dict("records")]} | summary_tables
        csv_tables["claims"] = table
    plots = {name: plot for section in sections for name, plot in section.plots.items()}
    for name, plot in plots.items():
        run_directory.files.write(f"figures/{name}.png", plot.png)
    summary = {"format": FORMAT_VERSION, "headline": headline, "tables": summary_tables}
    run_directory.files.write("summary.json", json.dumps(summary, indent=1) + "\n")
    page = run_directory.files.write("report.html", render_page(title, headline, sections))
    write_paper(run_directory, name_tables(sections), plots, methods, csv_tables)
    return page

"""A run's `paper/` directory: tables, plots and a methods paragraph, ready for a manuscript."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import count
from pathlib import Path

import pandas as pd

from foveate.report.markup import encode_csv, escape_latex, escape_markdown, split_citations
from foveate.report.page import Section
from foveate.report.plotting import Plot
from foveate.runs.directory import RunDirectory

_INTERVAL_DASH = re.compile(r"(\d \(\d+\.\d+)-(?=\d+\.\d+\))")  # as in `12.0 (7.0-19.8)`
# File systems allow 255 bytes, which must also hold suffixes and a temporary file's affixes.
_MAX_STEM_LENGTH = 180


def name_tables(sections: Sequence[Section]) -> dict[str, pd.DataFrame]:
    """Return the public tables by file stem: the whole section title, numbered if it repeats."""
    tables: dict[str, pd.DataFrame] = {}
    for section in (section for section in sections if not section.is_private):
        words = " ".join(re.findall(r"[a-z0-9]+", section.title.lower())) or "table"
        stem = textwrap.wrap(words, _MAX_STEM_LENGTH)[0].replace(" ", "-")
        for table in section.tables:
            names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
            tables[next(name for name in names if name not in {*tables, "methods"})] = table
    return tables


def write_paper(
    run_directory: RunDirectory,
    tables: Mapping[str, pd.DataFrame],
    plots: Mapping[str, Plot],
    methods: str,
    csv_tables: Mapping[str, pd.DataFrame] | None = None,
) -> Path:
    """Write `paper/` and return its path. `methods` cites with `format_citation`.

    Tables and plots are keyed by file stem. An entry of `csv_tables` replaces that table's CSV.
    """
    contents: dict[str, str | bytes] = {}
    for name, table in tables.items():
        flat = table.reset_index(allow_duplicates=True).fillna("")
        rows = [list(map(str, row)) for row in (flat.columns, *flat.itertuples(index=False))]
        contents[f"{name}.csv"] = encode_csv((csv_tables or {}).get(name, flat))
        contents[f"{name}.md"] = _render_markdown_table(rows)
        contents[f"{name}.tex"] = _render_latex_table(rows)
    for name, plot in plots.items():
        contents |= {f"{name}.svg": plot.svg, f"{name}.pdf": plot.pdf}
    segments, keys = split_citations(methods)
    formats = ("md", escape_markdown, " [@{}]"), ("tex", escape_latex, r"~\cite{{{}}}")
    for suffix, escape, citation in formats:
        pairs = zip(segments, [*map(citation.format, keys), "\n"], strict=True)
        contents[f"methods.{suffix}"] = "".join(escape(segment) + end for segment, end in pairs)
    version = run_directory.record["versions"]["foveate"]
    contents["references.bib"] = _select_references(keys).replace("VERSION", version)
    for name, content in contents.items():
        run_directory.files.write(f"paper/{name}", content)
    return run_directory.path / "paper"


def _select_references(keys: Sequence[str]) -> str:
    entries = (files("foveate.report") / "references.bib").read_text("utf-8").strip().split("\n\n")
    return "\n\n".join(entry for entry in entries if re.split("[{,]", entry)[1] in keys) + "\n"


def _render_markdown_table(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
    return "\n".join([head, "|:--" + "|--:" * (len(rows[0]) - 1) + "|", *body, ""])


def _render_latex_table(rows: list[list[str]]) -> str:
    head, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in rows)
    body = [_INTERVAL_DASH.sub(r"\1--", line) for line in body]
    start = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = [start, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines)

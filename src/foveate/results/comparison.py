"""Several audits joined into one, on the images that they share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from foveate.core.errors import require
from foveate.results.audit import Audit
from foveate.results.formatting import get_defence_labels
from foveate.runs.directory import RunDirectory
from foveate.runs.image_records import pair_images


@dataclass(frozen=True, repr=False, kw_only=True)
class JoinedAudit(Audit):
    """An audit whose defences, named `RUN: DEFENCE`, come from several runs."""

    runs: Mapping[str, Audit]
    origins: Mapping[str, tuple[str, str]]  # to (run, defence)

    def checks(self, foveation: str) -> tuple[Counter[str], tuple[str, ...]]:
        run_name, defence = self.origins[foveation]
        return self.runs[run_name].checks(defence)

    def _describe_findings(self) -> Iterator[str]:
        if self.settings["eps"]:
            yield from super()._describe_findings()
        else:
            yield "The runs share no budget."

    def _get_references(self, defence: str) -> dict[str, str]:
        """Compare with the same run's undefended model, and the same defence in the first run."""
        columns = {origin: column for column, origin in self.origins.items()}
        (run_name, name), first_run = self.origins[defence], next(iter(self.runs))
        references = columns.get((run_name, "none")), columns.get((first_run, name), self.baseline)
        return {other: f"{defence} minus {other}" for other in references if other}


def join_audits(audits: Sequence[Audit]) -> JoinedAudit:
    """Pair images by content and label. Each takes the name that it has in the first audit."""
    first = audits[0]
    for key in ("norm", "top_k", "labelled"):
        values = [audit.settings[key] for audit in audits]
        require(len(set(values)) == 1, f"Cannot compare audits that differ in {key}, got {values}.")
    runs = dict(zip(_get_run_names(audits), audits, strict=True))
    paired_files = pair_images(
        [RunDirectory(audit.folder) for audit in audits],
        [audit.results.file.unique().tolist() for audit in audits],
    )
    origins: dict[str, tuple[str, str]] = {}
    tables = []
    for (run_name, audit), files in zip(runs.items(), paired_files, strict=True):
        labels = get_defence_labels(audit.settings["foveations"])
        columns = {defence: f"{run_name}: {label}" for defence, label in labels.items()}
        origins |= {column: (run_name, defence) for defence, column in columns.items()}
        rows = audit.results[audit.results.file.isin(files)]
        shared_names = rows.file.map(dict(zip(files, paired_files[0], strict=True)))
        tables.append(rows.assign(file=shared_names, foveation=rows.foveation.map(columns)))
    budgets = set.intersection(*(set(audit.settings["eps"]) for audit in audits))
    settings = first.settings | {"foveations": list(origins), "eps": sorted(budgets)}
    if len({audit.settings["scoring_draws"] for audit in audits}) > 1:
        settings["scoring_draws"] = "all"
    undefended = [name for name, origin in origins.items() if origin == (next(iter(runs)), "none")]
    results, baseline = pd.concat(tables, ignore_index=True), [*undefended, *origins][0]
    record = {"settings": settings}
    return JoinedAudit(
        first.folder, record, results, [], first.stages, baseline, runs=runs, origins=origins
    )


def _get_run_names(audits: Sequence[Audit]) -> list[str]:
    """Return the shortest suffixes of the run directories' paths that are all distinct."""
    paths = [audit.folder.resolve().parts for audit in audits]
    for depth in range(1, max(map(len, paths))):
        if len(set(names := ["/".join(path[-depth:]) for path in paths])) == len(paths):
            return names
    return [f"{path[-1]} ({number})" for number, path in enumerate(paths, 1)]

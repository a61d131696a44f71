"""`foveate report`: rebuild reports from stored results, without the model or the data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from foveate.core.errors import require, spell_option
from foveate.report.attack_paper import write_attack_paper
from foveate.report.run_report import render_comparison, write_run_report
from foveate.report.training_paper import write_training_paper
from foveate.results.audit import Audit
from foveate.results.certification import Certification
from foveate.runs.directory import RunDirectory
from foveate.runs.written_files import write_output_file
from foveate.studies.crops.report import write_crops_report
from foveate.studies.leaderboard.report import write_leaderboard_report
from foveate.studies.texture.report import write_texture_report

# By the kind of run. An attack or a training run has a `paper/` directory but no page.
_PAGE_WRITERS: dict[str, Callable[[RunDirectory], object]] = {
    "audit": partial(write_run_report, result_class=Audit),
    "certify": partial(write_run_report, result_class=Certification),
    "crops": write_crops_report,
    "leaderboard": write_leaderboard_report,
    "texture": write_texture_report,
}
_PAPER_WRITERS = {"attack": write_attack_paper, "training": write_training_paper}


def write_report(*runs: str | Path, out: str | Path | None = None) -> Path:
    """Rebuild the report of one run from its stored results, or compare several audits.

    Args:
        *runs: One run directory of any command, or the run directories of several audits.
        out: The `.html` file for a comparison; by default, `comparison.html`. A single run's
            report is always written in its run directory.

    Returns:
        The path of the HTML page, or of the `paper/` directory for `attack` and `train` runs.

    Raises:
        FoveateError: If a path is not a run directory with results, or `out` is invalid.
    """
    require(runs, "Expected at least one run directory.")
    directories = [RunDirectory(run) for run in runs]
    if len(directories) > 1:
        page = Path(out or "comparison.html")
        require(page.suffix == ".html", f"{spell_option('--out')} must end in .html, got {page}.")
        audits = [Audit.from_run_directory(directory) for directory in directories]
        write_output_file(page, render_comparison(audits))
        return page
    (run,) = directories
    require(
        out is None,
        f"{spell_option('--out')} applies only to a comparison of several runs. "
        "A single run's report is written in its run directory.",
    )
    require(run.kind in _PAGE_WRITERS | _PAPER_WRITERS, f"A run of '{run.kind}' has no report.")
    require(run.has_results(), f"{run.path} holds no results yet.")
    if run.kind in _PAPER_WRITERS:
        return _PAPER_WRITERS[run.kind](run)
    _PAGE_WRITERS[run.kind](run)
    return run.locate_report()

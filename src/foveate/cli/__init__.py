"""The command line. Commands import torch only when they run, so that `--help` is fast."""

import sys

import typer

from foveate.cli import evaluation, inference, studies, train
from foveate.cli.options import expand_option_groups
from foveate.core.errors import FoveateError, use_command_line_mode

app = typer.Typer(
    help="Foveation defences for image classifiers, and audits of any defence under an adaptive "
    "attack.\n\nExit status: 0 on success, 1 for invalid input or a failed run, 2 for an invalid "
    "command line, 3 for a failed gate (--fail-under, --fail-under-clean or --baseline).",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("audit")(expand_option_groups(evaluation.run_audit))
app.command("certify")(expand_option_groups(evaluation.run_certify))
app.command("predict")(expand_option_groups(inference.run_predict))
app.command("attack")(expand_option_groups(evaluation.run_attack))
app.command("show")(expand_option_groups(inference.run_show))
app.command("export")(expand_option_groups(inference.run_export))
app.command("train")(train.run_train)
app.command("leaderboard")(studies.run_leaderboard)
app.command("report")(evaluation.run_report)
reproduce = typer.Typer(help="Run a paper's experiments and test its claims.", no_args_is_help=True)
reproduce.command("crops")(expand_option_groups(studies.run_crops_study))
reproduce.command("texture")(studies.run_texture_study)
app.add_typer(reproduce, name="reproduce")


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        with use_command_line_mode():
            app()
    except FoveateError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        filename = f": {error.filename}" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{filename}.")

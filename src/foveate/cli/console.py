"""Progress, tables and results in the terminal."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import Console

    from foveate.results.audit import Audit


def create_console(stderr: bool = False) -> "Console":
    """Return a console that interprets no markup, and is silent except on rank 0."""
    from rich.console import Console

    quiet = os.environ.get("RANK", "0") != "0"
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, quiet=quiet)
    if not console.is_terminal:
        console.width = 400  # do not wrap lines in a log
    return console


@contextmanager
def show_progress(
    console: "Console | None" = None,
) -> Iterator[Callable[[str, float, float], None]]:
    """Yield a progress callback that draws bars on a terminal, or logs a line every 30 seconds."""
    from rich import progress

    console = console or create_console(stderr=True)
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=1,
        speed_estimate_period=3600,
        disable=not console.is_terminal,
    )
    tasks: dict[tuple[str, float], tuple[progress.TaskID, float, float]] = {}
    last_log_time = time.monotonic()

    def update_progress(task: str, done: float, total: float) -> None:
        nonlocal last_log_time
        now = time.monotonic()
        if (task, total) not in tasks:
            tasks[task, total] = bars.add_task(task, total=total, completed=int(done)), now, done
        bar, start_time, initial_done = tasks[task, total]
        bars.update(bar, completed=done, visible=done < total)
        is_due = now - last_log_time > 30 or done == total
        if not console.is_terminal and done > initial_done and is_due:
            seconds = (now - start_time) * (total - done) / (done - initial_done)
            remaining = timedelta(seconds=round(seconds))
            console.print(f"{task}: {done:.0f} of {total:.0f}, {remaining} remaining")
            last_log_time = now

    with bars:
        yield update_progress


def print_table(title: str, frame: "pd.DataFrame", console: "Console | None" = None) -> None:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in (frame.index.name or "", *frame.columns):
        table.add_column(str(heading), overflow="fold")
    for name, *cells in frame.itertuples():
        is_headline = str(name).startswith("adaptive") and "tries" not in name
        table.add_row(str(name), *map(str, cells), style="bold" if is_headline else None)
    (console or create_console()).print(title, table, "", sep="\n")


def print_result(result: "Audit") -> None:
    """Print the tables, verdict and notes of an `Audit` or a `Certification`."""
    from foveate.report.run_report import MAX_LISTED_IMAGES, MIN_BUDGET_TITLE
    from foveate.results import rejection

    console = create_console()
    print_table(result.title, result.table())
    if result.rejection_rates:
        print_table(rejection.REJECTION_TITLE, rejection.build_rejection_table(result))
        console.print(*rejection.explain_rejection_rates(result), "", sep="\n")
    if result.image_count <= MAX_LISTED_IMAGES and result.record["kind"] == "audit":
        print_table(MIN_BUDGET_TITLE, result.falls())
    problems = [f"  {problem['file']}: {problem['reason']}" for problem in result.problems[:5]]
    report = f"Report: {result.locate_report()}"
    console.print(result.verdict, "", *result.notes, *problems, report, sep="\n")

"""When a run writes its report: periodically, on Ctrl-C, and at the end."""

import time
from collections.abc import Callable

from foveate.core.errors import FoveateError
from foveate.report.run_report import write_run_report
from foveate.results.audit import Audit
from foveate.runs import distributed
from foveate.runs.directory import RunDirectory

InterimCallback = Callable[[Audit], object]
_FIRST_REPORT_SECONDS = 5
_BACKOFF_FACTOR = 1.5  # of the elapsed time, since each report reads the whole run


def run_and_report[Result: Audit](
    run_directory: RunDirectory,
    run_stages: Callable[[Callable[[], None]], None],
    result_class: type[Result],
    interim: InterimCallback | None,
) -> Result:
    """Call `run_stages(on_stored)`, and return the run's results. Only rank 0 writes reports."""
    if distributed.get_rank() != 0:
        run_stages(lambda: None)
        return result_class.from_run_directory(run_directory)
    start, due_seconds = time.monotonic(), float(_FIRST_REPORT_SECONDS)

    def write_interim_report() -> None:
        try:
            result = write_run_report(run_directory, result_class)
        except FoveateError:  # no image has all its rows yet
            return
        if interim:
            interim(result)

    def report_if_due() -> None:
        nonlocal due_seconds
        if time.monotonic() - start >= due_seconds:
            write_interim_report()
            due_seconds = _BACKOFF_FACTOR * (time.monotonic() - start)

    try:
        run_stages(report_if_due)
    except KeyboardInterrupt:
        write_interim_report()
        raise
    return write_run_report(run_directory, result_class)

"""A run directory: one set of settings, one writer at a time, and results in atomic parts."""

import copy
import json
import logging
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from foveate.core.errors import FoveateError, require, spell_option
from foveate.runs import atomic, distributed, parts
from foveate.runs.rendezvous import has_other_ranks
from foveate.runs.written_files import STATE_DIRECTORY, WrittenFiles
from foveate.version import __version__

FORMAT_VERSION = 3  # formats 1 and 2 only lack some keys and tables, so they need no conversion
_LOG_SUFFIXES = (".log", ".out", ".err", ".txt")
_MAX_VALUE_LENGTH = 40  # of a setting that an error message quotes
_log = logging.getLogger("foveate")


class SettingsConflict(FoveateError):
    """The run directory holds a run with other settings, data or models."""


class RunDirectory:
    """`run.json`, which `record` holds, and the results: `parts/STAGE/ID/TABLE.parquet`.

    The constructor opens a run for reading, and `open` for writing. The methods that read accept a
    glob pattern as `stage`.
    """

    def __init__(self, path: str | Path, record: dict[str, Any] | None = None) -> None:
        self.path = Path(path)
        try:
            self.record = record or dict(json.loads((self.path / "run.json").read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError) as error:
            raise FoveateError(f"{path} is not a run directory: no readable run.json.") from error
        require(
            self.record.get("format", 1) in range(1, FORMAT_VERSION + 1),
            f"{path} has format {self.record.get('format')}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade foveate.",
        )
        require(
            self.record.keys() >= {"format", "kind", "settings"},
            f"{self.path / 'run.json'} is damaged. Start the run again in a new directory.",
        )
        self.kind: str = self.record["kind"]
        self.settings: dict[str, Any] = self.record["settings"]
        self.files = WrittenFiles(self.path)
        self.is_default_path = False  # as passed to `open`; set only for its `update`
        self._read_names = cache(parts.read_verified_names)
        self._skips_damaged_parts = False

    @staticmethod
    @contextmanager
    def open(
        path: str | Path,
        kind: str,
        settings: Mapping[str, Any],
        notes: Mapping[str, Any] | None = None,
        *,
        extendable_keys: Collection[str] = (),
        update: Callable[["RunDirectory"], None] = lambda run_directory: None,
        is_default_path: bool = False,
    ) -> Iterator["RunDirectory"]:
        """Lock `path`, and start a run there or resume one with equal `settings`.

        Args:
            notes: Recorded in `run.json` when the run starts, and never compared.
            extendable_keys: The keys of `settings` that `update` compares and extends itself.
            update: Called on rank 0 before `run.json` is written. It may change the record, and
                call `require_settings`.
            is_default_path: The user did not choose `path`. If it holds a different run, try
                `path-2`, `path-3` and so on instead of raising SettingsConflict.
        """
        settings = json.loads(json.dumps(settings))

        def start_or_resume(candidate: Path) -> None:
            if is_resuming := (candidate / "run.json").exists():
                run = RunDirectory(candidate)
                run.require_settings(run.kind == kind, f"another command, '{run.kind}'")
                fixed = {key: settings[key] for key in settings if key not in extendable_keys}
                changes = describe_changes(run.settings, fixed)
                run.require_settings(not changes, f"different {', '.join(changes)}")
            else:
                libraries = {name: version(name) for name in ("torch", "timm", "pillow")}
                record = {"format": FORMAT_VERSION, "kind": kind, "settings": settings}
                record |= {"versions": {"foveate": __version__} | libraries, **(notes or {})}
                run = RunDirectory(candidate, copy.deepcopy(record))
            run.is_default_path = is_default_path
            run._prepare_for_writing(update, is_resuming)

        def claim_directory() -> Path:
            candidate, suffixes = Path(path), count(2)
            while True:
                try:
                    with ExitStack() as candidate_lock:
                        candidate_lock.enter_context(_acquire_lock(candidate))
                        start_or_resume(candidate)
                        lock.enter_context(candidate_lock.pop_all())
                    return candidate
                except SettingsConflict:
                    if not is_default_path:
                        raise
                    candidate = Path(f"{path}-{next(suffixes)}")

        with distributed.init_process_group(Path(path)), ExitStack() as lock:
            _check_ranks_agree(settings)
            yield RunDirectory(distributed.run_on_rank_zero(claim_directory))
            distributed.barrier()  # hold the lock until every rank has finished writing

    def require_settings(self, condition: object, difference: str) -> None:
        """Unless `condition` holds, raise SettingsConflict: "PATH holds a run with DIFFERENCE"."""
        if not condition:
            advice = f"Choose another {spell_option('--out')}."
            raise SettingsConflict(f"{self.path} holds a run with {difference}. {advice}")

    def has_results(self) -> bool:
        done_files = self.path.glob(f"**/{parts.DONE_FILE}")
        return any(atomic.is_generated_id(file.parent.name) for file in done_files)

    def locate_report(self) -> Path:
        """Return the path of the newest report: `report.html`, unless the user has edited that."""
        return self.files.locate("report.html") or self.path / "report.html"

    def add_part(
        self, stage: str, names: Iterable[str], tables: Mapping[str, pd.DataFrame]
    ) -> None:
        """Atomically store `tables`, and mark the items `names` as completed in `stage`."""
        (temporary_path := atomic.create_temporary_path(self.path)).mkdir()
        try:
            parts.write_part(temporary_path, self.path, list(names), tables)
            (self.path / "parts" / stage).mkdir(parents=True, exist_ok=True)
            temporary_path.rename(self.path / "parts" / stage / uuid.uuid4().hex)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)

    def claim_tasks(
        self, stage: str, names: Collection[str], progress: Callable[[str, float, float], None]
    ) -> Iterator[str]:
        """Yield, under a lock, each of `names` that is incomplete and that no other rank holds."""
        for name in names:
            lock = filelock.FileLock(self.path / STATE_DIRECTORY / "turns" / name, blocking=False)
            with suppress(filelock.Timeout), lock:
                if name not in (completed := self.get_completed(stage)):
                    progress("networks", len(completed.intersection(names)), len(names))
                    yield name

    def get_completed(self, stage: str) -> set[str]:
        """Return the names of the items that `stage` has completed."""
        return {name for _, names in self._iterate_parts(stage) for name in names}

    def read_table(self, stage: str, name: str) -> pd.DataFrame:
        """Concatenate the table `name` over the parts of `stage`. With none, it has no columns."""
        files = [part / f"{name}.parquet" for part, _ in self._iterate_parts(stage)]
        tables = [pq.read_table(file, partitioning=None) for file in files if file.exists()]
        if not tables:
            return pd.DataFrame()
        return pa.concat_tables(tables, promote_options="permissive").to_pandas()

    def _prepare_for_writing(
        self, update: Callable[["RunDirectory"], None], is_resuming: bool
    ) -> None:
        """Call `update`. If it does not raise, rename damaged parts and write `run.json`."""
        old_record, self._skips_damaged_parts = copy.deepcopy(self.record), True
        update(self)
        for part in self._list_parts("*"):
            if self._read_names(part) is None:
                _log.warning("%s is damaged, or a file that it lists is. It is recomputed.", part)
                part.rename(part.with_suffix(".damaged"))  # the user may have edited it
        if not is_resuming or self.record != old_record:
            atomic.write_atomically(self.path / "run.json", json.dumps(self.record, indent=2))
        if is_resuming:
            _log.warning("Resuming %s: only the missing results are computed.", self.path)
        atomic.remove_temporary_files(self.path)

    def _iterate_parts(self, stage: str) -> Iterator[tuple[Path, list[str]]]:
        """Yield each intact part with its item names, oldest first.

        A part that repeats an item is skipped. A rank that exits after rank 0 can add one.
        """
        all_parts = self._list_parts(stage)
        damaged = {part for part in all_parts if self._read_names(part) is None}
        require(
            self._skips_damaged_parts or not damaged,
            f"{min(damaged, default='')} is damaged, or a file that it lists is. Repeat the "
            f"command that created {self.path} to recompute that part.",
        )
        seen: set[tuple[str, str]] = set()
        intact = set(all_parts) - damaged
        for part in sorted(intact, key=lambda part: (part / parts.DONE_FILE).stat().st_mtime_ns):
            names = self._read_names(part) or []
            if seen.isdisjoint(items := {(part.parent.name, name) for name in names}):
                seen |= items
                yield part, names

    def _list_parts(self, stage: str) -> list[Path]:
        paths = self.path.glob(f"parts/{stage}/*/")
        return [path for path in paths if atomic.is_generated_id(path.name)]


def _check_ranks_agree(settings: Mapping[str, Any]) -> None:
    changes = describe_changes(distributed.broadcast(settings), settings)
    distributed.all_reduce([change_count := torch.tensor(len(changes))])
    details = f": {', '.join(changes)}" if changes else ""
    require(
        not change_count,
        f"The ranks were given different data or settings{details}. Is a stream shuffled?",
    )


def _acquire_lock(path: Path) -> AbstractContextManager[object]:
    """Create and lock the directory `path`, which must hold a run, or only logs and dotfiles."""
    require(not path.is_file(), f"{path} is a file. Choose another {spell_option('--out')}.")
    path.mkdir(parents=True, exist_ok=True)
    # List before testing for run.json, since another process may be starting this run.
    has_files = any(
        file.name[0] != "." and file.suffix not in _LOG_SUFFIXES for file in path.iterdir()
    )
    require(
        not has_files or (path / "run.json").exists(),
        f"{path} holds other files. Choose a new or empty directory for {spell_option('--out')}.",
    )
    lock = filelock.FileLock(path / STATE_DIRECTORY / "lock")
    with suppress(filelock.Timeout):
        return lock.acquire(blocking=False)
    # Ranks of one job that do not share the run wait for the lock, and then reuse the results.
    is_unshared = has_other_ranks() and distributed.get_world_size() == 1
    require(is_unshared, f"Another run is writing to {path}.")
    _log.warning("Waiting for the run that is writing to %s.", path)
    return lock.acquire()


def describe_changes(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return a phrase such as `top_k (stored 1, now 2)` for each key of `current` that differs."""
    changed = (name for name in current if stored.get(name) != current[name])
    details = {name: "; ".join(_list_details(stored.get(name), current[name])) for name in changed}
    return [f"{name} ({text})" if text else name for name, text in details.items()]


def _list_details(stored: Any, current: Any) -> Iterator[str]:
    """Yield the differing keys of nested mappings, with the values where those are readable."""
    values = stored, current
    if all(value is None or isinstance(value, Mapping) for value in values):
        stored, current = (value or {} for value in values)
        for key in {**stored, **current}:
            if key not in stored or key not in current:
                yield f"{key}: {'added' if key in current else 'removed'}"
            elif stored[key] != current[key]:
                details = _list_details(stored[key], current[key])
                yield from [f"{key}: {detail}" for detail in details] or [key]
    elif all(map(_is_readable, values)):
        yield f"stored {stored!r}, now {current!r}"


def _is_readable(value: Any) -> bool:
    """Return whether `value` is short, and holds no hexadecimal or decimal digest."""
    text = repr(value)
    return len(text) <= _MAX_VALUE_LENGTH and not re.search(r"(?<![\w.])[0-9a-f]{12,}", text)

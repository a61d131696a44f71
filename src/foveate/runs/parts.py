"""A part: a directory with the tables of one completed unit of work, and their checksums."""

import json
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from foveate.runs.atomic import write_atomically
from foveate.runs.written_files import compute_checksum

DONE_FILE, _CHECKSUM_FILE = "done.json", "checksums.json"
# This table is not stored. Its column `path` lists files in the run directory to checksum too.
WRITTEN_TABLE = "written"


def write_part(
    part: Path, run_path: Path, names: list[str], tables: Mapping[str, pd.DataFrame]
) -> None:
    """Write `tables`, and the `names` of the completed items, into the directory `part`."""
    write_atomically(part / DONE_FILE, json.dumps(names))
    for name, table in tables.items():
        if len(table) and name != WRITTEN_TABLE:
            write_atomically(part / f"{name}.parquet", table.to_parquet(index=False))
    written_paths = tables[WRITTEN_TABLE].path if WRITTEN_TABLE in tables else ()
    checksums = {
        "part": {file.name: compute_checksum(file) for file in part.iterdir()},
        "run": {path: compute_checksum(run_path / path) for path in written_paths},
    }
    write_atomically(part / _CHECKSUM_FILE, json.dumps(checksums))


def read_verified_names(part: Path) -> list[str] | None:
    """Return the names of the items in `part`, or None if any of its files is lost or changed."""
    try:
        names = list(json.loads((part / DONE_FILE).read_bytes()))
        if not (part / _CHECKSUM_FILE).exists():  # format 1: only check that the tables parse
            for file in part.glob("[!.]*.parquet"):
                pq.read_table(file, partitioning=None)
            return names
        checksums = json.loads((part / _CHECKSUM_FILE).read_bytes())
        is_intact = all(
            compute_checksum(root / name) == checksum
            for key, root in (("part", part), ("run", part.parents[2]))
            for name, checksum in checksums[key].items()
        )
        return names if is_intact else None
    except (OSError, ValueError, TypeError, KeyError, pa.ArrowException) as error:
        if getattr(error, "errno", None) and not isinstance(error, FileNotFoundError):
            raise  # an I/O error does not show that the part is damaged
        return None

"""Atomic file writes, through a temporary file that is renamed once it is complete."""

import os
import re
import shutil
import uuid
from pathlib import Path

_TEMPORARY_PREFIX = ".foveate-draft-"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` with `content`. After a kill or a full disk it keeps its old content."""
    temporary_path = create_temporary_path(path.parent)
    try:
        with temporary_path.open("wb") as file:
            file.write(encode_content(content))
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def encode_content(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def create_temporary_path(directory: Path) -> Path:
    """Return an unused path in `directory` that `remove_temporary_files` recognises."""
    return directory / f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}"


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files and directories that a killed process left in `directory`."""
    for path in directory.glob(f"{_TEMPORARY_PREFIX}*"):
        if is_generated_id(path.name.removeprefix(_TEMPORARY_PREFIX)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def is_generated_id(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{32}", name))

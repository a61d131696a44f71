"""List directories, and check and read the user's files."""

import os
import stat
import unicodedata
from pathlib import Path

from foveate.core.errors import require

MAX_FILE_BYTES = 256 * 2**20


def list_visible(directory: Path) -> list[os.DirEntry[str]]:
    """Return the sorted children of `directory`, without hidden files and macOS metadata."""
    with os.scandir(directory) as children:
        visible = [c for c in children if not c.name.startswith(".") and c.name != "__MACOSX"]
    return sorted(visible, key=lambda child: child.name)


def list_files(root: Path) -> dict[str, Path]:
    """Return the visible files below `root`, keyed by relative POSIX path."""
    files, pending, visited = {}, [(root, "")], set()
    while pending:
        directory, prefix = pending.pop()
        # Skip run directories, and symbolic link cycles.
        if (prefix and (directory / "run.json").exists()) or directory.resolve() in visited:
            continue
        visited.add(directory.resolve())
        for child in list_visible(directory):
            name = prefix + child.name.encode(errors="backslashreplace").decode()
            if os.path.isdir(child):  # noqa: PTH112
                pending.append((directory / child.name, f"{name}/"))
            else:
                files[unicodedata.normalize("NFC", name)] = directory / child.name
    return files


def get_file_size(path: Path) -> int:
    """Return the size in bytes. Raise OSError for a special file, since reading a pipe blocks."""
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise OSError("not a regular file")
    return status.st_size


def check_file(path: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size <= max_bytes, f"{path} is larger than {max_bytes // 2**20} MiB.")


def read_text(path: Path) -> str:
    """Read `path` in any encoding that editors and spreadsheets write."""
    from bs4 import UnicodeDammit  # slow to import, and most data has no text files

    check_file(path)
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    require("\0" not in text, f"{path} is not a text file. Save it as CSV in UTF-8.")
    return text

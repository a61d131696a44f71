"""Output files, which are replaced or deleted only if foveate wrote them and they are unchanged."""

import hashlib
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from foveate.core.errors import require, spell_option
from foveate.runs.atomic import encode_content, write_atomically

STATE_DIRECTORY = ".foveate"
_RECORD_SUFFIX = ".sha256"
_log = logging.getLogger("foveate")


@dataclass(frozen=True)
class WrittenFiles:
    """The outputs under `root`, each by its path relative to `root`.

    `.foveate/written/NAME.sha256` has a line for each version of NAME that was written: its digest,
    and the index of the path that it was written to. Index 0 is NAME. The fallbacks,
    `STEM.new.SUFFIX` and `STEM.new-N.SUFFIX`, are used while a user's file occupies NAME.
    """

    root: Path

    def write(self, name: str, content: str | bytes) -> Path:
        """Write the output `name`, to a fallback path if that is occupied, and return the path."""
        content, unchanged = encode_content(content), self._find_unchanged(name)
        digest = hashlib.sha256(content).hexdigest()
        for index in count():
            path = self._get_path(name, index)
            is_current = digest == (unchanged.get(index) or _read_digest(path))
            if is_current or index in unchanged or not os.path.lexists(path):
                break
        # Record first: after a kill, an unrecorded output would be mistaken for a user's file.
        self._append_record(name, digest, index)
        if not is_current:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
        for outdated in unchanged.keys() - {index}:
            self._get_path(name, outdated).unlink()
        if index:
            _log.warning("%s may have been edited, so it is kept. See %s.", self.root / name, path)
        return path

    def remove(self, name: str) -> None:
        """Delete the output `name`, or the outputs under that directory, unless edited."""
        records = self._get_record_path(name).with_suffix("")
        for record in sorted(records.glob(f"**/*{_RECORD_SUFFIX}")):
            self.remove(
                f"{name}/{record.relative_to(records).as_posix().removesuffix(_RECORD_SUFFIX)}"
            )
        for index in self._find_unchanged(name):
            self._get_path(name, index).unlink()
        if records.is_dir():
            with suppress(OSError):  # the directory holds a user's file
                (self.root / name).rmdir()
        elif os.path.lexists(path := self.root / name):
            _log.warning("%s is out of date, but is kept, as it may have been edited.", path)

    def locate(self, name: str) -> Path | None:
        """Return the path of an unedited version of the output `name`, or None."""
        return next((self._get_path(name, index) for index in self._find_unchanged(name)), None)

    def is_recorded(self, name: str) -> bool:
        """Return whether `name` was ever written here. Formats 1 and 2 have no such record."""
        return self._get_record_path(name).is_file()

    def is_replaceable(self, name: str) -> bool:
        """Return whether `write` would use the path `name` itself, for any content."""
        return not os.path.lexists(self.root / name) or 0 in self._find_unchanged(name)

    def _find_unchanged(self, name: str) -> dict[int, str]:
        """Return the digest of each unedited version of `name`, by the index of its path."""
        versions = self._read_record(name)
        indices = sorted({index for _, index in versions})
        digests = ((_read_digest(self._get_path(name, index)), index) for index in indices)
        return {index: digest for digest, index in digests if (digest, index) in versions}

    def _get_path(self, name: str, index: int) -> Path:
        path = self.root / name
        infix = "" if index == 0 else ".new" if index == 1 else f".new-{index}"
        return path.with_name(f"{path.stem}{infix}{path.suffix}")

    def _get_record_path(self, name: str) -> Path:
        return self.root / STATE_DIRECTORY / "written" / f"{name}{_RECORD_SUFFIX}"

    def _read_record(self, name: str) -> set[tuple[str, int]]:
        text = self._get_record_path(name).read_bytes() if self.is_recorded(name) else b""
        lines = re.findall(rb"([0-9a-f]{64}) (\d+)\n", text)
        return {(digest.decode(), int(index)) for digest, index in lines}

    def _append_record(self, name: str, digest: str, index: int) -> None:
        if (digest, index) not in self._read_record(name):
            (record := self._get_record_path(name)).parent.mkdir(parents=True, exist_ok=True)
            with record.open("ab") as file:
                file.write(f"{digest} {index}\n".encode())
                file.flush()
                os.fsync(file.fileno())


def write_output_file(path: Path, content: str | bytes) -> None:
    """Write a command's only output, or raise FoveateError if `path` is a user's file.

    An empty file, such as `tempfile` creates, is replaced.
    """
    require(path.parent.is_dir(), f"There is no directory {path.parent}.")
    if path.is_file() and not path.is_symlink() and path.stat().st_size == 0:
        path.unlink()
    files, digest = WrittenFiles(path.parent), hashlib.sha256(encode_content(content)).hexdigest()
    require(
        files.is_replaceable(path.name) or _read_digest(path) == digest,
        f"{path} exists, and was edited or not written by this release of foveate. "
        f"Delete it, or choose another {spell_option('--out')}.",
    )
    files.write(path.name, content)


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_digest(path: Path) -> str:
    """Return the checksum of a regular file, or else "": foveate writes no symbolic links."""
    return compute_checksum(path) if path.is_file() and not path.is_symlink() else ""

"""Join the records of a label file to the image files that they name."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from foveate.data.base import Box, Entry
from foveate.data.images import has_image_suffix

_MAX_LISTED_FILES = 100  # further files that match no image are only counted


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a label file, or one object of an XML annotation."""

    file: str
    label: str
    boxes: tuple[Box, ...] = ()
    is_ilsvrc: bool = False
    fault: str | None = None
    box_fault: str | None = None


def join_records(
    records: Iterable[Record], table: Path, root: Path, images: Mapping[str, Path]
) -> list[Entry]:
    """Return an entry for each of `images`, and for each other file that `records` name.

    `images` is keyed by path relative to `root`, and `table` is the file of the `records`.
    """
    index, paths = _PathIndex(images), dict(images)
    by_image: dict[str, list[Record]] = {name: [] for name in images}
    unmatched = {}
    for record in records:
        names = index.find_matches(unicodedata.normalize("NFC", record.file))
        is_external = record.file.startswith("../") or (not names and os.path.isabs(record.file))  # noqa: PTH117
        if is_external and has_image_suffix(record.file):
            path = table.parent / record.file
            if os.path.isfile(path):  # noqa: PTH113
                names = [Path(os.path.relpath(path, root)).as_posix()]
                paths.setdefault(names[0], path)
        if len(names) == 1:
            by_image.setdefault(names[0], []).append(record)
        elif names or not record.is_ilsvrc:  # ILSVRC's table is also used with subsets
            fault = f"it could be any of {', '.join(names[:3])}" if names else "no such image"
            unmatched[record.file] = record.fault or fault
    entries = [merge_records(name, paths[name], matched) for name, matched in by_image.items()]
    listed = islice(unmatched.items(), _MAX_LISTED_FILES)
    entries += [Entry(file, Path(file), fault=fault) for file, fault in listed]
    if (excess := len(unmatched) - _MAX_LISTED_FILES) > 0:
        entries.append(Entry(table.name, b"", fault=f"{excess:,} more of its files match no image"))
    return entries


def merge_records(name: str, path: Path, records: Sequence[Record]) -> Entry:
    """Merge the `records` of one image, which has one for each box, into an entry."""
    labels = {record.label.casefold(): record.label for record in records if record.label}
    fault = next((record.fault for record in records if record.fault), None)
    if fault or len(labels) != 1:
        cause = f"several labels ({', '.join(sorted(labels))})" if labels else "no label"
        return Entry(name, path, fault=fault or f"it has {cause}")
    entry = Entry(name, path, labels.popitem()[1])
    if box_fault := next((record.box_fault for record in records if record.box_fault), None):
        return replace(entry, box_fault=box_fault)
    boxes = tuple(dict.fromkeys(box for record in records for box in record.boxes))
    return replace(entry, boxes=boxes, box_frame="stored" if records[0].is_ilsvrc else None)


class _PathIndex:
    """Image names by case-folded path and by each tail of it, with and without the extension."""

    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        self.by_path: dict[str, list[str]] = defaultdict(list)
        self.by_tail: dict[str, list[str]] = defaultdict(list)
        for name in names:
            for path in (name.casefold(), name.casefold().rpartition(".")[0]):
                self.by_path[path].append(name)
                for tail in _iterate_tails(path):
                    self.by_tail[tail].append(name)

    def find_matches(self, path: str) -> list[str]:
        """Return the names that equal `path`, or else end with it, or else that it ends with."""
        if (path := posixpath.normpath(path)) in self.names:
            return [path]
        if names := self.by_path.get(path := path.casefold()) or self.by_tail.get(path):
            return names
        return next(filter(None, map(self.by_path.get, _iterate_tails(path))), [])


def _iterate_tails(path: str) -> Iterator[str]:
    """Yield "b/c" and "c" for "a/b/c"."""
    while path := path.partition("/")[2]:
        yield path

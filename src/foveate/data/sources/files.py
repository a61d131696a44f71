"""A source for image files, labelled by a table, metadata, VOC XML or class directories.

`files` and `images` map POSIX paths relative to `root` to full paths. A wrapper is a directory
that is the only one with images at its level.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from foveate.core.errors import FoveateError, require
from foveate.data.base import Entry, Source
from foveate.data.filesystem import list_files, list_visible
from foveate.data.images import has_image_suffix
from foveate.data.labels import voc
from foveate.data.labels.columns import NO_COLUMNS, ColumnNames
from foveate.data.labels.records import Record, join_records
from foveate.data.labels.tables import TABLE_SUFFIXES, MissingHeaderError, read_records
from foveate.data.splits import is_split_word, match_split_directories, parse_split

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # Hugging Face's names
_KAGGLE_TABLE = "LOC_val_solution.csv"
_KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC/val"
_GENERIC_DIRECTORY = re.compile(r"images|imgs?|jpegimages", re.I)
_ANNOTATION_NAME = re.compile(r"label|annot|truth|target|xml|box", re.I)
_SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods")
_DATA_SUFFIXES = (".txt", ".json", ".jsonl", ".yaml", ".yml", ".mat", ".npy", ".pkl", ".parquet")
_MAX_ANCESTORS = 5  # ILSVRC's table is this many levels above its images
_MAX_CANDIDATE_TABLES = 20  # more than this indicates one file for each image

Paths = Mapping[str, Path]


class FileSource(Source):
    """Image files, whose entries are all created in advance."""

    def __init__(
        self,
        entries: Iterable[Entry],
        has_class_directories: bool = False,
        unread_label_files: Sequence[Path] = (),
    ) -> None:
        self.entries = {entry.name: entry for entry in entries}
        self.unusable = {name for name, entry in self.entries.items() if entry.fault}
        self.has_class_directories = has_class_directories
        self.unread_label_files = unread_label_files  # may hold the labels of unlabelled images

    def names(self) -> list[str]:
        return sorted(self.entries)

    def read(self, name: str) -> Entry:
        return self.entries[name]


def open_files(root: Path, columns: ColumnNames) -> FileSource:
    """Open an image file, a label file, or a directory in any supported layout."""
    require(root.is_dir() or root.is_file(), f"There is no file or directory {root}.")
    if (root / _KAGGLE_TABLE).is_file():
        root = root / _KAGGLE_TABLE
    if root.is_file():
        if has_image_suffix(root.name):
            return FileSource([Entry(root.name, root)])
        return FileSource(_read_table(root, columns, root.parent))
    files = list_files(root)
    images, prefixes = _filter_images(files), [""]  # the root, then each nested wrapper
    while len(directories := _list_directories(prefixes[-1], images)) == 1:
        prefixes.append(f"{prefixes[-1]}{directories.pop()}/")
    metadata = {name: path for name, path in files.items() if path.name in METADATA_FILES}
    for prefix in prefixes:
        children = [path for name, path in files.items() if name == prefix + path.name]
        if tables := [path for path in children if path.suffix.lower() in (".csv", ".tsv")]:
            names = ", ".join(path.name for path in tables[:5])
            require(len(tables) < 2, f"{root} has several label files ({names}). Pass one.")
            if len(metadata) > 1 and tables[0].name in METADATA_FILES:
                break
            return FileSource(_read_table(tables[0], columns, root, images))
    require(images, f"There are no images in {root}.")
    if metadata:
        _require_one_split(root, prefixes[-1], directories, images)
        if records := _read_metadata(metadata, columns):
            return FileSource(join_records(records, root / Path(min(metadata)).name, root, images))
    elif records := _read_parent_metadata(root, columns):
        return FileSource(join_records(records, root / "metadata", root, images))
    if not directories or columns:
        candidates = list(_read_candidate_tables(files, images, root, columns))
        if len(candidates) == 1:
            return FileSource(candidates[0])
        require(not columns, f"No single label file in {root} has those columns. Pass the file.")
    return _open_without_table(root, files, images, prefixes[-1], directories)


def find_nearby_annotations(images: Collection[Path]) -> dict[Path, Entry]:
    """Return the entries of those `images` whose directory, or an ancestor, has boxes for them."""
    annotated: dict[Path, Entry] = {}
    for level in range(_MAX_ANCESTORS):
        by_directory: dict[Path, dict[str, Path]] = defaultdict(dict)
        for image in set(images) - annotated.keys():
            for directory in image.absolute().parents[level : level + 1]:
                by_directory[directory][image.absolute().relative_to(directory).as_posix()] = image
        for directory, paths in by_directory.items():
            with suppress(OSError):
                entries = _read_directory_annotations(directory, paths)
                annotated |= {e.image: e for e in entries if e.name in paths and e.boxes}
    return annotated


def _read_directory_annotations(root: Path, images: Paths) -> Iterator[Entry]:
    """Read tables and XML files without recursing, since `root` may be a home directory."""
    files = {child.name: root / child.name for child in list_visible(root)}
    for entries in _read_candidate_tables(files, images, root, NO_COLUMNS):
        yield from entries
    stems = [name.rpartition(".")[0] for name in images]
    directories = [n for n, path in files.items() if _ANNOTATION_NAME.search(n) and path.is_dir()]
    stems += [f"{name}/{stem.split('/', 1)[-1]}" for name in directories for stem in stems]
    xml_files = {f"{stem}.xml": path for stem in stems if (path := root / f"{stem}.xml").is_file()}
    yield from voc.read_annotations(images, xml_files).values()


def _read_metadata(metadata: Paths, columns: ColumnNames) -> list[Record]:
    """Read metadata files, each of which names images relative to its own directory."""
    records: list[Record] = []
    for name, path in metadata.items():
        with suppress(MissingHeaderError):  # it may contain only captions
            records += (
                replace(record, file=posixpath.join(posixpath.dirname(name), record.file))
                for record in read_records(path, columns)
            )
    return records


def _read_parent_metadata(directory: Path, columns: ColumnNames) -> list[Record]:
    """Read the rows for a split's `directory` from a metadata file that covers all splits."""
    paths = (directory.parent / name for name in METADATA_FILES if parse_split(directory.name))
    records = _read_metadata({path.name: path for path in paths if path.is_file()}, columns)
    prefix = f"{directory.name}/"
    return [
        replace(record, file=file.removeprefix(prefix))
        for record in records
        if (file := posixpath.normpath(record.file)).startswith(prefix)
    ]


def _require_one_split(root: Path, prefix: str, directories: set[str], images: Paths) -> None:
    splits = list(match_split_directories(directories).values())
    candidates = sorted(filter(parse_split, directories))
    # `test` and `test_corrupted` are splits if they have subdirectories, and otherwise classes.
    if any(is_split_word(n) and _list_directories(f"{prefix}{n}/", images) for n in candidates):
        splits = candidates
    require(
        len(splits) < 2,
        f"{root} has several splits ({', '.join(splits)}). "
        f"Pass one, such as {Path(root, prefix, *splits[-1:])}.",
    )


def _read_table(
    table: Path, columns: ColumnNames, root: Path, images: Paths | None = None
) -> list[Entry]:
    records = read_records(table, columns)  # rejects an invalid file before `root` is listed
    if images is None:
        if table.name == _KAGGLE_TABLE and (root / _KAGGLE_IMAGES).is_dir():
            root = root / _KAGGLE_IMAGES  # avoids listing 1.3 million training images
        images = _filter_images(list_files(root))
    entries = join_records(records, table, root, images)
    require(
        images or any(entry.fault is None for entry in entries),
        f"There are no images in {root} or at the paths in {table.name}.",
    )
    return entries


def _filter_images(files: Paths) -> dict[str, Path]:
    """Return the images in `files`, without VOC's `Segmentation*` masks next to `JPEGImages`."""
    images = {name: path for name, path in files.items() if has_image_suffix(name)}
    roots = {name.partition("JPEGImages/")[0] for name in images if "JPEGImages/" in name}
    mask_prefixes = tuple(f"{root}Segmentation" for root in roots)
    return {name: path for name, path in images.items() if not name.startswith(mask_prefixes)}


def _list_directories(prefix: str, images: Paths) -> set[str]:
    names = (name.removeprefix(prefix) for name in images if name.startswith(prefix))
    return {name.partition("/")[0] for name in names if "/" in name}


def _read_candidate_tables(
    files: Paths, images: Paths, root: Path, columns: ColumnNames
) -> Iterator[list[Entry]]:
    """Yield the entries of each table among `files` that labels at least one image."""
    tables = [path for path in files.values() if path.suffix.lower() in TABLE_SUFFIXES]
    for table in tables if len(tables) <= _MAX_CANDIDATE_TABLES else ():
        with suppress(FoveateError):
            entries = _read_table(table, columns, root, images)
            if any(entry.fault is None for entry in entries):
                yield entries


def _open_without_table(
    root: Path, files: Paths, images: Paths, prefix: str, directories: set[str]
) -> FileSource:
    """Label `images` from XML files, or by the `directories` in the innermost wrapper `prefix`."""
    annotated = voc.read_annotations(images, files)
    usable = {name: entry for name, entry in annotated.items() if entry.fault is None}
    if 2 * len(annotated) >= len(images) or (usable and not directories):
        fault = "it has no XML annotation"
        return FileSource(annotated.get(n) or Entry(n, p, fault=fault) for n, p in images.items())
    _require_one_split(root, prefix, directories, images)
    if not directories:  # the innermost wrapper is the only class, unless its name is generic
        prefix, slash, directory = prefix.removesuffix("/").rpartition("/")
        if not directory or _GENERIC_DIRECTORY.fullmatch(directory):
            unlabeled = (Entry(name, path) for name, path in images.items())
            return FileSource(unlabeled, unread_label_files=_find_likely_label_files(files, images))
        prefix += slash
    entries = [
        replace(usable.get(name) or Entry(name, path), label=relative.partition("/")[0])
        if name.startswith(prefix) and "/" in (relative := name.removeprefix(prefix))
        else Entry(name, path, fault="it is in no class folder")
        for name, path in images.items()
    ]
    return FileSource(entries, has_class_directories=True)


def _find_likely_label_files(files: Paths, images: Paths) -> list[Path]:
    """Return spreadsheets, and data files that are named like labels or images or list an image."""
    stems, names = {path.stem for path in images.values()}, {path.name for path in images.values()}

    def has_image_name(path: Path) -> bool:
        with path.open("rb") as file:
            head = file.read(2**16).decode(errors="replace")
        return not names.isdisjoint(re.split(r"[\s\"',;:/\\]+", head))

    return [
        path
        for name, path in files.items()
        if path.suffix.lower() in (*_SPREADSHEET_SUFFIXES, *_DATA_SUFFIXES) and path.is_file()
        if path.suffix.lower() in _SPREADSHEET_SUFFIXES
        or _ANNOTATION_NAME.search(name)
        or path.stem in stems
        or has_image_name(path)
    ]

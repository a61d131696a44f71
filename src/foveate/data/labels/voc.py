"""Parse PASCAL VOC XML annotations, and match them to image files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

from foveate.core.errors import FoveateError
from foveate.data.base import Entry
from foveate.data.filesystem import check_file
from foveate.data.images import has_image_suffix
from foveate.data.labels.boxes import parse_box
from foveate.data.labels.records import Record, merge_records

_MAX_XML_BYTES = 4 * 2**20


@dataclass(frozen=True)
class _Annotation:
    records: tuple[Record, ...] = ()
    size: tuple[int, int] | None = None
    filename: str = ""
    database: str = ""
    fault: str | None = None


def read_annotations(images: Mapping[str, Path], files: Mapping[str, Path]) -> dict[str, Entry]:
    """Return, by name, the entries of the `images` that an XML file among `files` describes."""
    # By image name, then by path distance, then by XML file.
    candidates: dict[str, dict[int, dict[str, _Annotation]]] = defaultdict(dict)
    for file, distance, names in _match_xml_files(images, files):
        if annotation := _parse_xml(files[file]):
            names = [n for n in names if n.rpartition("/")[2] == annotation.filename] or names
            if len(names) > 1:
                annotation = _Annotation(fault=f"{file} could describe {' or '.join(names[:3])}")
            for name in names:
                candidates[name].setdefault(distance, {})[file] = annotation
    annotations = {}
    for name, by_distance in candidates.items():
        (file, annotation), *ties = by_distance[min(by_distance)].items()
        fault = f"both {file} and {ties[0][0]} describe it" if ties else None
        annotations[name] = _Annotation(fault=fault) if fault else annotation
    # VOC's coordinates are one-based. ILSVRC's are zero-based, as are any tool's that wrote a 0.
    records = (r for a in annotations.values() if "VOC" not in a.database for r in a.records)
    has_zero = any(0 in box[:2] for record in records for box in record.boxes)
    return {name: _create_entry(name, images[name], a, has_zero) for name, a in annotations.items()}


def _match_xml_files(
    images: Mapping[str, Path], files: Mapping[str, Path]
) -> Iterator[tuple[str, int, list[str]]]:
    """Yield `(XML file, path distance, image names)` for the nearest images with its stem."""
    stems = {file: _get_stem(file) for file in files if file.lower().endswith(".xml")}
    by_key: dict[tuple[int, str], list[str]] = defaultdict(list)
    for name in images if stems else ():
        for distance, keys in enumerate(_list_path_keys(_get_stem(name))):
            for key in keys:
                by_key[distance, key].append(name)
    image_directories = {name.rpartition("/")[0] for name in images} - {""}
    basename_counts = Counter(stem.rpartition("/")[2] for stem in stems.values())
    for file, stem in stems.items():
        directory, _, basename = stem.rpartition("/")
        is_unique = basename_counts[basename] == 1
        max_distance = 0 if directory in image_directories else 2 if is_unique else 1
        for distance, keys in enumerate(_list_path_keys(stem)[: max_distance + 1]):
            if names := sorted({name for key in keys for name in by_key.get((distance, key), ())}):
                yield file, distance, names
                break


def _get_stem(name: str) -> str:
    """Return "a" for "a.jpg", "a.xml" and "a.jpg.xml"."""
    stem = name.rpartition(".")[0]
    return _get_stem(stem) if name.lower().endswith(".xml") and has_image_suffix(stem) else stem


def _list_path_keys(stem: str) -> list[set[str]]:
    """Return keys by distance: 0 is the path, 1 omits up to one directory, and 2 omits all."""
    parts = stem.split("/")
    shortened = {"/".join(parts[:index] + parts[index + 1 :]) for index in range(len(parts) - 1)}
    return [{stem}, {stem, *shortened}, {parts[-1]}]


def _parse_xml(path: Path) -> _Annotation | None:
    """Return None if `path` is XML but not an annotation."""
    try:
        check_file(path, _MAX_XML_BYTES)
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation" and root.find("object/bndbox") is None:
            return None
        sides = (round(float(root.findtext(f"size/{side}") or 0)) for side in ("width", "height"))
        width, height = sides
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        return _Annotation(fault=f"{path.name} cannot be read ({str(error).rstrip('.')})")
    database = root.findtext("source/database", "")
    records = tuple(_parse_object(e, path, "ILSVRC" in database) for e in root.findall("object"))
    filename = re.split(r"[/\\]", root.findtext("filename", "").strip())[-1]
    return _Annotation(records, (width, height) if width and height else None, filename, database)


def _parse_object(element: ElementTree.Element, path: Path, is_ilsvrc: bool) -> Record:
    label = element.findtext("name", "").strip()
    edges = [element.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax")]
    try:
        return Record(path.name, label, (parse_box(edges),), is_ilsvrc)
    except FoveateError as error:
        return Record(path.name, label, box_fault=f"a box in {path.name} cannot be read: {error}")


def _create_entry(name: str, path: Path, annotation: _Annotation, has_zero: bool) -> Entry:
    if annotation.fault:
        return Entry(name, path, fault=annotation.fault)
    entry = replace(merge_records(name, path, annotation.records), annotated_size=annotation.size)
    if "ILSVRC" in annotation.database or (has_zero and "VOC" not in annotation.database):
        return entry
    boxes = ((max(x0 - 1, 0), max(y0 - 1, 0), x1 - 1, y1 - 1) for x0, y0, x1, y1 in entry.boxes)
    return replace(entry, boxes=tuple(boxes))

"""Identify the image, label and box columns of a table, or the fields of a data set's items."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveate.core.errors import require, spell_option
from foveate.data.splits import remove_split_word

# Field names of items and arrays, in order of priority.
_FIELD_NAMES = {
    "image": "pixel_values image images img imgs x data jpg png arr_0",
    "label": "label labels fine_label target targets y cls class category digit arr_1",
    "boxes": "boxes",
}
# Column names of label files, in groups of equal priority. The first group with a match decides.
_COLUMN_NAMES = {
    "file": (
        "file filename filepath fname path image imagename imagepath imagefile img imgname "
        "imgpath photo imagefilename",
        "imageid imgid fileid",
        "id",
        "name",
    ),
    "label": (
        "predictionstring truelabel trueclass groundtruth",
        "label labels class category target",
        "classid labelid categoryid classindex labelindex",
        "classname labelname categoryname wnid synset",
    ),
}
_XYXY_COLUMNS = (
    ("xmin x0 left", "ymin y0 top", "xmax right", "ymax bottom"),
    ("x0", "y0", "x1", "y1"),
    ("x1", "y1", "x2", "y2"),
)
_XYWH_COLUMNS = ("x xmin left", "y ymin top", "width w", "height h")


@dataclass(frozen=True)
class ColumnNames:
    """The user's `file_column` and `label_column`. False if neither is given."""

    file: str | None = None
    label: str | None = None

    def __bool__(self) -> bool:
        return self.file is not None or self.label is not None


NO_COLUMNS = ColumnNames()


@dataclass(frozen=True)
class TableLayout:
    """The format and column indices of a label file. The defaults describe one without a header."""

    header: Sequence[str] = ()
    file: int = 0
    label: int = 1
    box: tuple[int, ...] = ()
    is_xywh: bool = False
    is_ilsvrc: bool = False  # the label cell repeats "label xmin ymin xmax ymax" for each object
    separator: str = ","

    @property
    def column_count(self) -> int:
        return len(self.header) or 2

    @staticmethod
    def from_header(
        cells: Sequence[str], columns: ColumnNames, path: Path | str
    ) -> "TableLayout | None":
        """Return None if `cells` has no file column or no label column."""
        names = list(map(_normalize_column_name, cells))
        candidates = {
            "file": _find_columns(names, columns.file, _COLUMN_NAMES["file"]),
            "label": _find_columns(names, columns.label, _COLUMN_NAMES["label"]),
        }
        if not all(candidates.values()):
            return None
        for role, indices in candidates.items():
            require(
                len(indices) == 1,
                f"{path} has two columns that could be the {role}: "
                f"{' and '.join(cells[index].strip() for index in indices[:2])}. Select one with "
                f"{spell_option(f'--{role}-column NAME')}.",
            )
        (file,), (label,) = candidates.values()
        is_ilsvrc = names[label] == "predictionstring"
        return TableLayout(cells, file, label, *find_box_columns(cells, path), is_ilsvrc)


def find_box_columns(cells: Sequence[str], path: Path | str) -> tuple[tuple[int, ...], bool]:
    """Return the indices of the four box columns, or (), and whether they are x, y, w and h."""
    names = [re.sub(r"^b?box", "", _normalize_column_name(cell)) for cell in cells]
    for box_format in (*_XYXY_COLUMNS, _XYWH_COLUMNS):
        matches = [_find_columns(names, None, [aliases]) for aliases in box_format]
        if all(matches):
            require(sum(map(len, matches)) == 4, f"{path} has two columns for one edge of a box.")
            return tuple(indices[0] for indices in matches), box_format is _XYWH_COLUMNS
    require(
        not {"xmin", "ymin", "xmax", "ymax", "x1", "y1"} & set(names),
        f"{path} needs all four box columns or none: xmin, ymin, xmax and ymax; x1, y1, x2 and y2; "
        "or x, y, width and height.",
    )
    return (), False


def find_fields(
    fields: Iterable[str], data_name: str, columns: ColumnNames = NO_COLUMNS
) -> dict[str, str]:
    """Map "image", and "label" and "boxes" if present, to `fields`. Errors name `data_name`."""
    by_name = {remove_split_word(str(field)).strip("_-"): field for field in fields}
    roles = {
        role: next(by_name[name] for name in names.split() if name in by_name)
        for role, names in _FIELD_NAMES.items()
        if by_name.keys() & names.split()
    }
    hint = f"It has: {', '.join(map(str, by_name.values())) or 'nothing'}."
    for role, name in {"image": columns.file, "label": columns.label}.items():
        if name:
            require(name in by_name.values(), f"{data_name} has no field {name!r}. {hint}")
            roles[role] = name
    require("image" in roles, f"{data_name} has no field 'image'. {hint}")
    require(
        "label" in roles or len(by_name) == len(roles),
        f"{data_name} has no field 'label'. {hint} Rename one, or keep only the images.",
    )
    return roles


def select_fields(item: Mapping[Any, Any], data_name: str = "The data") -> tuple[Any, Any, Any]:
    """Return the image, label and boxes in `item`, with None for a missing field."""
    fields = find_fields(item, data_name)
    return item[fields["image"]], item.get(fields.get("label")), item.get(fields.get("boxes"))


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _find_columns(names: list[str], requested: str | None, groups: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that equal `requested`, or else that are in `groups`."""
    for group in [_normalize_column_name(requested)] if requested else groups:
        if indices := [index for index, name in enumerate(names) if name in group.split()]:
            return indices
    return []

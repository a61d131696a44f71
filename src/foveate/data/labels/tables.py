"""Parse label files into records: delimited text, Excel workbooks, JSON Lines and Parquet."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from foveate.core.errors import FoveateError, require, spell_option
from foveate.data.filesystem import check_file, read_text
from foveate.data.images import IMAGE_SUFFIXES, has_image_suffix
from foveate.data.labels.boxes import parse_box
from foveate.data.labels.columns import ColumnNames, TableLayout
from foveate.data.labels.records import Record

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".jsonl")
_MAX_WORKBOOK_BYTES = 32 * 2**20
_HEADER_SEARCH_ROWS = 50
_MAX_HEADER_LENGTH = 100_000
_FILE_AND_REST = re.compile(rf"(.+?\.(?:{'|'.join(s[1:] for s in IMAGE_SUFFIXES)}))\s+(.*)", re.I)

NumberedRows = Iterable[tuple[int, Sequence[str]]]  # (line number, cells)


class MissingHeaderError(FoveateError):
    """A table has no file column or no label column."""

    @staticmethod
    def from_rows(path: Path, rows: list[Sequence[str]], columns: ColumnNames) -> FoveateError:
        widest_row = max(rows, key=lambda cells: sum(map(bool, cells)), default=[])
        names = ", ".join(cell.strip()[:40] for cell in widest_row[:20]) or "none"
        return MissingHeaderError(
            f"{path} has no header row with the columns {columns.file or 'file'!r} and "
            f"{columns.label or 'label'!r}. Its columns are: {names}. Select them with "
            f"{spell_option('--file-column NAME')} and {spell_option('--label-column NAME')}."
        )


def read_records(path: Path, columns: ColumnNames) -> Iterator[Record]:
    """Return a lazy iterator over the rows of `path`. `MissingHeaderError` is raised eagerly."""
    if path.suffix.lower() == ".xlsx":
        return _read_workbook(path, columns)
    if path.suffix.lower() in (".jsonl", ".parquet"):
        return _read_objects(path, columns)
    lines = io.StringIO(read_text(path), newline="").readlines()
    head = list(enumerate(line[:_MAX_HEADER_LENGTH] for line in lines[:_HEADER_SEARCH_ROWS]))
    searched_rows = []
    # Spaces are tried last, or a title could be mistaken for the header.
    for (index, line), separator in (*product(head, "\t;,|"), *product(head, " ")):
        searched_rows.append(cells := next(iter(_split_lines([line], separator, path)))[1])
        if layout := _detect_layout(cells, columns, path, separator):
            offset = index + bool(layout.header)
            rows = _split_lines(lines[offset:], separator, path, offset, layout)
            return _parse_rows(rows, layout, path)
    raise MissingHeaderError.from_rows(path, searched_rows[: 4 * len(head)], columns)


def _read_workbook(path: Path, columns: ColumnNames) -> Iterator[Record]:
    import pandas as pd

    check_file(path, _MAX_WORKBOOK_BYTES)
    try:
        with warnings.catch_warnings(action="ignore"):  # about unsupported styles and extensions
            sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False)
    except Exception as error:  # the reader raises arbitrary exceptions on corrupt files
        raise FoveateError(f"{path} is not a workbook ({error}). Save it as CSV.") from error
    tables, searched_rows = {}, []
    for name, sheet in sheets.items():
        rows = list(enumerate(sheet.to_numpy().tolist(), 1))
        for index, (_, cells) in enumerate(rows[:_HEADER_SEARCH_ROWS]):
            searched_rows.append(cells)
            if layout := _detect_layout(cells, columns, path):
                tables[name] = _parse_rows(rows[index:], layout, path)
                break
    if not tables:
        raise MissingHeaderError.from_rows(path, searched_rows, columns)
    require(len(tables) == 1, f"{path} has labels on the sheets {', '.join(tables)}. Keep one.")
    return tables.popitem()[1]


def _read_objects(path: Path, columns: ColumnNames) -> Iterator[Record]:
    """Read JSON Lines or Parquet. The header is the union of the rows' keys."""
    objects = dict(_read_parquet(path) if path.suffix.lower() == ".parquet" else _read_jsonl(path))
    header = list(dict.fromkeys(key for row in objects.values() for key in row))
    if not (layout := TableLayout.from_header(header, columns, path)):
        raise MissingHeaderError.from_rows(path, [header], columns)
    rows = ((line, [_format_cell(row.get(key)) for key in header]) for line, row in objects.items())
    return _parse_rows(rows, layout, path)


def _read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise FoveateError(f"{path}, line {number}, is not JSON ({error}).") from error
        require(isinstance(row, dict), f"{path}, line {number}, is not a JSON object.")
        yield number, row


def _read_parquet(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    check_file(path)
    try:
        return enumerate(pq.read_table(path, partitioning=None).to_pylist(), 1)
    except pa.ArrowException as error:
        raise FoveateError(f"{path} is not a readable Parquet file: {error}") from error


def _format_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        return "".join(map(_format_cell, value))
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _detect_layout(
    cells: Sequence[str], columns: ColumnNames, path: Path, separator: str = ","
) -> TableLayout | None:
    """Return None unless `cells` is a header, or a row of a table without one."""
    if layout := TableLayout.from_header(cells, columns, path):
        return replace(layout, separator=separator)
    is_pair = len(cells) == 2 or (len(cells) > 2 and separator == " ")
    is_data_row = is_pair and has_image_suffix(cells[0].strip()) and not columns
    return TableLayout(separator=separator) if is_data_row else None


def _split_lines(
    lines: list[str], separator: str, path: Path, offset: int = 0, layout: TableLayout | None = None
) -> NumberedRows:
    if separator == " ":  # a file name in the first column, and the last column, may contain spaces
        max_splits = layout.column_count - 2 if layout else -1
        starts_with_file = layout is None or layout.file == 0
        for number, line in enumerate(map(str.strip, lines), offset + 1):
            match = _FILE_AND_REST.fullmatch(line[:4096]) if starts_with_file else None
            first_cell, *rest = match.groups() if match else line.split(None, 1) or [""]
            yield number, [first_cell, *"".join(rest).split(None, max_splits)]
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield offset + reader.line_num, row
    except csv.Error as error:
        raise FoveateError(f"{path}, line {offset + reader.line_num}: {error}.") from error


def _parse_rows(rows: NumberedRows, layout: TableLayout, path: Path) -> Iterator[Record]:
    for number, row in rows:
        if row == layout.header:  # concatenated files repeat the header
            continue
        cells = [cell.strip() for cell in row] + [""] * (layout.column_count - len(row))
        file, label = cells[layout.file].replace("\\", "/"), cells[layout.label]
        location = f"line {number} of {path.name}"
        if any(cells[layout.column_count :]):
            yield Record(file or location, "", fault=f"{location} has more cells than the header")
        elif file:
            yield _parse_row(file, cells, layout, location)
        elif label:
            yield Record(location, label, fault="the row names no file")


def _parse_row(file: str, cells: list[str], layout: TableLayout, location: str) -> Record:
    label, box_cells = cells[layout.label], [[cells[index] for index in layout.box]]
    if layout.is_ilsvrc:
        words = label.split()
        label = "".join(words[:1])
        box_cells = [words[i + 1 : i + 5] for i in range(0, len(words), 5)]
    try:
        boxes = [parse_box(box, layout.separator, layout.is_xywh) for box in box_cells if any(box)]
    except FoveateError as error:
        return Record(file, label, box_fault=f"the box on {location} cannot be read: {error}")
    return Record(file, label, tuple(boxes), layout.is_ilsvrc)

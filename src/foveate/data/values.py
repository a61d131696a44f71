"""Convert values from tensors, NumPy, pandas and Hugging Face to the fields of an `Entry`."""

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foveate.core.errors import require
from foveate.data.base import Entry, Label


def create_entry(name: str, image: Any, label: Any, boxes: Any) -> Entry:
    """Create an entry from one row of any source. `boxes` is None, (4,) or (K, 4)."""
    if isinstance(image, Mapping):  # an undecoded Hugging Face image
        image = image["bytes"] or image["path"]
    if isinstance(image, list):  # the result of a Hugging Face `map`
        image = np.array(image, np.float32)
    image = Path(image) if isinstance(image, str) else image
    if boxes is None:
        return Entry(name, image, parse_label(label))
    rows = np.array(to_python(boxes), dtype=float).reshape(-1, 4)
    rows = rows[~np.isnan(rows).any(1)]  # rows of NaN are padding
    return Entry(name, image, parse_label(label), tuple(map(tuple, rows.tolist())))


def is_pandas(value: object, *type_names: str) -> bool:
    """Return whether `value` has one of the named pandas types, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and any(isinstance(value, getattr(pandas, n)) for n in type_names)


def is_scalar(value: object) -> bool:
    return isinstance(value, int | float | str) or getattr(value, "ndim", None) == 0


def drop_index(column: Any) -> Any:
    """Convert a Series or DataFrame to a list of rows, with None for missing values."""
    if not is_pandas(column, "Series", "DataFrame"):
        return column
    if column.ndim == 2 and column.shape[1] == 1:
        column = column.iloc[:, 0]
    return column.astype(object).where(column.notna(), None).to_numpy().tolist()


def to_python(values: Any) -> Any:
    """Convert a tensor, an array or a pandas object to Python lists and scalars."""
    values = drop_index(values)
    return values.tolist() if hasattr(values, "tolist") else values


def get_column_classes(labels: Any) -> list[str] | None:
    """Return the class names of a Hugging Face `ClassLabel` column, or else None."""
    return getattr(getattr(labels, "features", None), "names", None)


def parse_label(value: Any) -> Label:
    """Parse text, an integer of any type or shape, or a one-hot row. Return None if missing."""
    if type(value) is int and value >= 0:  # fast path for millions of labels
        return value
    value = to_python(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        if len(value) == 1:
            return parse_label(value[0])
        if list(value).count(1) == 1 and list(value).count(0) == len(value) - 1:
            return value.index(1)
    is_pandas_missing = "pandas" in sys.modules and value is sys.modules["pandas"].NA
    if value is None or is_pandas_missing or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, str | bytes):
        return value.decode() if isinstance(value, bytes) else value
    require(
        isinstance(value, int | float) and float(value).is_integer(),
        f"A label must be an integer or a class name, got {value!r:.60}.",
    )
    return None if value == -1 else int(value)  # test sets mark unlabelled images with -1

"""A source for columns of images and labels: arrays, lists, DataFrames and .npz archives."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from foveate.core.errors import FoveateError, require
from foveate.data.arrays import add_batch_axis, check_batch_shape, is_array
from foveate.data.base import Entry, NumberedSource
from foveate.data.batch import Batch
from foveate.data.labels.columns import ColumnNames, TableLayout, find_box_columns, find_fields
from foveate.data.values import create_entry, drop_index, get_column_classes, is_pandas, to_python

_DATAFRAME = "The DataFrame"  # its name in error messages


class ArraySource(NumberedSource):
    """Images with optional labels and boxes, paired by position and converted when read."""

    def __init__(self, images: Any, labels: Any = None, boxes: Any = None) -> None:
        self.classes = get_column_classes(labels)
        original_images, boxes = drop_index(images), _convert_boxes(boxes)
        images, labels = add_batch_axis(original_images, drop_index(labels))
        if images is not original_images and boxes is not None:  # a single example
            boxes = [boxes]
        if isinstance(images, Batch):
            boxes = images.boxes - images.boxes.new_tensor([0, 0, 1, 1])
            images = [images.get_image(row) for row in range(len(images))]
        if is_array(images):
            check_batch_shape(images)
            require(
                labels is not None or images.ndim == 4 or 3 not in images.shape[::2],
                f"The shape {tuple(images.shape)} could be one colour image or several greyscale "
                "images. Pass four dimensions, as in image[None].",
            )
        for name, column in {"labels": labels, "lists of boxes": boxes}.items():
            count = len(images if column is None else column)
            require(count == len(images), f"There are {len(images)} images and {count} {name}.")
        self.images, self.labels, self.boxes = images, to_python(labels), boxes
        self.indices = range(len(images))

    @staticmethod
    def from_dataframe(frame: Any, columns: ColumnNames) -> "ArraySource":
        """Detect the columns as in a label file, or else as in a data set's items."""
        names = list(map(str, frame.columns))
        require(len(set(names)) == len(names), f"{_DATAFRAME} has duplicate column names.")
        frame = frame.set_axis(names, axis=1)
        if layout := TableLayout.from_header(names, columns, _DATAFRAME):
            fields = {"image": names[layout.file], "label": names[layout.label]}
        else:
            fields = find_fields(names, _DATAFRAME, columns)
        boxes = frame if find_box_columns(names, _DATAFRAME)[0] else frame.get("boxes")
        return ArraySource(frame[fields["image"]], frame.get(fields.get("label")), boxes)

    def read(self, name: str) -> Entry:
        columns = self.images, self.labels, self.boxes
        return create_entry(name, *(None if c is None else c[int(name)] for c in columns))


def _convert_boxes(boxes: Any) -> Any:
    """Drop a pandas index, and convert a DataFrame's box columns to xmin, ymin, xmax, ymax."""
    if is_pandas(boxes, "DataFrame"):
        indices, is_xywh = find_box_columns(list(map(str, boxes.columns)), _DATAFRAME)
        if indices:
            edges = boxes.iloc[:, list(indices)].to_numpy(float, copy=True, na_value=np.nan)
            if is_xywh:
                edges[:, 2:] += edges[:, :2] - 1
            return edges
    return drop_index(boxes)


def list_npz_arrays(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    """Return a loader for each array, which extracts it to a temporary file and memory-maps it."""

    def load_array(member: str) -> np.ndarray:
        with ZipFile(path) as archive, TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            try:
                return np.load(archive.extract(member, directory), mmap_mode="r")
            except (ValueError, BadZipFile) as error:
                raise FoveateError(f"{member} in {path} is not a plain array ({error}).") from error

    try:
        with ZipFile(path) as archive:
            return {m.removesuffix(".npy"): partial(load_array, m) for m in archive.namelist()}
    except BadZipFile as error:
        raise FoveateError(f"{path} is not an archive from numpy.savez.") from error

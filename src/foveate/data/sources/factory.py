"""Create the `Source` for any supported form of data, and find the data's splits."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from foveate.core.errors import require, spell_option
from foveate.data.arrays import is_array, is_image_label_pair
from foveate.data.base import Data, Source
from foveate.data.batch import Batch
from foveate.data.filesystem import list_files, list_visible
from foveate.data.images import has_image_suffix
from foveate.data.labels.columns import ColumnNames, select_fields
from foveate.data.sources.arrays import ArraySource, list_npz_arrays
from foveate.data.sources.files import METADATA_FILES, open_files
from foveate.data.sources.iterables import open_iterable
from foveate.data.sources.parquet import ParquetSource
from foveate.data.splits import (
    HUB_SHARD,
    assign_split_keys,
    group_shards,
    is_split_word,
    match_split_directories,
    parse_split,
)
from foveate.data.values import drop_index, is_pandas

Splits = Mapping[str | None, Callable[[], Data]]  # each value opens its split when called


def open_source(data: Data, first: int | None, columns: ColumnNames) -> Source:
    """Return the source for `data`. The parameters are those of `Dataset.open`."""
    if isinstance(data, Source):
        return data
    if isinstance(data, str | PathLike):
        return _open_path(str(data), columns)
    if is_pandas(data, "DataFrame"):
        return ArraySource.from_dataframe(data, columns)
    options = f"{spell_option('--file-column')} and {spell_option('--label-column')}"
    require(not columns, f"{options} apply only to tables and Parquet files.")
    if isinstance(data, Mapping):
        return open_source(_select_split(find_splits(data, columns), "", path=None), first, columns)
    if is_image_label_pair(data):
        return ArraySource(*data)
    if is_array(data) or isinstance(data, Batch):
        return ArraySource(data)
    data = drop_index(data)
    require(
        isinstance(data, Iterable) or hasattr(data, "__getitem__"),
        f"Data must be a path, (images, labels), Dataset or DataLoader, got {type(data).__name__}.",
    )
    return open_iterable(data, first)


def find_splits(data: Data, columns: ColumnNames) -> Splits:
    """Return splits by "train", "validation", "test", another name, or None if unnamed."""
    if isinstance(data, str | PathLike):
        return _find_file_splits(Path(data), columns) or _find_directory_splits(Path(data))
    if not isinstance(data, Mapping):
        return {}
    if any(map(is_split_word, data)):
        return {key: partial(data.get, name) for key, name in assign_split_keys(data).items()}
    return _find_array_splits({name: partial(data.get, name) for name in data}, "The data")


def _open_path(location: str, columns: ColumnNames) -> Source:
    """Open `path` or `path:split`."""
    path, _, split = location.rpartition(":")
    if Path(location).exists() or not (path and (parse_split(split) or Path(path).is_dir())):
        path, split = location, ""
    if splits := find_splits(path, columns) if split else _find_file_splits(Path(path), columns):
        return open_source(_select_split(splits, split, path), None, columns)
    require(not split, f"{path} has no splits.")
    return open_files(Path(path), columns)


def _select_split(splits: Splits, name: str, path: str | None) -> Data:
    """Open split `name`, or the only split if `name` is empty. `path` is None for a dict."""
    if len(splits) == 1 and not name:
        return next(iter(splits.values()))()
    require(None not in splits, f"{path or 'The data'} has no splits.")
    key = name if name in splits or not is_split_word(name) else parse_split(name)
    example = "test" if "test" in splits else list(splits)[-1]
    require(
        key in splits,
        f"{path or 'The data'} has the splits {', '.join(map(str, splits))}. "
        f"Select one, such as {f'data[{example!r}]' if path is None else f'{path}:{example}'}.",
    )
    return splits[key]()


def _find_directory_splits(root: Path) -> Splits:
    """Descend through wrapper directories. A single `train` without subdirectories is a class."""

    def list_directories(path: Path) -> list[str]:
        return [c.name for c in list_visible(path) if c.is_dir()] if path.is_dir() else []

    matches = match_split_directories(names := list_directories(root))
    has_classes = (is_split_word(n) and list_directories(root / n) for n in matches.values())
    if len(matches) > 1 or any(has_classes):
        keys = assign_split_keys(list(filter(parse_split, names))) | matches
        return {key: partial(Path, root, name) for key, name in keys.items()}
    return _find_directory_splits(root / names[0]) if len(names) == 1 else {}


def _find_file_splits(path: Path, columns: ColumnNames) -> Splits:
    """Return the splits of .npz or Parquet data, or {} for image files."""
    if path.suffix.lower() == ".npz" and path.is_file():
        require(not columns, f"{path} has no columns to select. Name its arrays images and labels.")
        return _find_array_splits(list_npz_arrays(path), str(path))
    if path.suffix.lower() == ".parquet" and path.is_file() and path.name not in METADATA_FILES:
        return {None: partial(ParquetSource, [path], columns)}
    if not path.is_dir():
        return {}
    top_files = (file for pattern in ("*.parquet", "*/*.parquet") for file in path.glob(pattern))
    # A Hub repository may have an image for its README next to the shards.
    is_hub_repository = any(HUB_SHARD.search(file.stem) for file in top_files)
    if not is_hub_repository and any(has_image_suffix(file.name) for file in path.glob("**/*")):
        return {}
    files = list_files(path)
    groups = group_shards(name for name in files if name.lower().endswith(".parquet"))
    return {
        key: partial(ParquetSource, [files[shard] for shard in groups[name]], columns)
        for key, name in assign_split_keys(groups).items()
    }


def _find_array_splits(loaders: Mapping[str, Callable[[], Any]], data_name: str) -> Splits:
    def open_arrays(names: list[str]) -> Source:
        return ArraySource(*select_fields({name: loaders[name]() for name in names}, data_name))

    groups = defaultdict(list)
    for name in loaders:
        groups[parse_split(name)].append(name)
    if len(groups) > 1:
        groups.pop(None, None)  # arrays that belong to no split, such as class names
    return {split: partial(open_arrays, names) for split, names in (groups or {None: []}).items()}

"""Sources for torch, torchvision and Hugging Face data sets, data loaders and other iterables."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from foveate.core import rng
from foveate.core.errors import require
from foveate.data.arrays import is_array
from foveate.data.base import Entry, NumberedSource, Source
from foveate.data.labels.columns import select_fields
from foveate.data.labels.schemes import read_label_scheme
from foveate.data.values import create_entry

# A loader with one of these samplers is read as its entire data set.
_FULL_DATASET_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)
Fields = tuple[Any, ...]  # image, label and boxes, of one item or of a batch


class IndexedSource(NumberedSource):
    """A map-style data set whose items are images, `(image, label)` tuples or dicts."""

    def __init__(
        self,
        items: Any,
        indices: Sequence[int] | None = None,
        collate: Callable[..., Any] | None = None,
    ) -> None:
        self.items, self.collate, self.scheme = items, collate, read_label_scheme(items)
        self.classes = self.scheme.names
        self.indices = range(len(items)) if indices is None else indices
        rng_state = rng.get_global_state(torch.device("cpu"))
        if self.indices:
            self.read(str(self.indices[0]))
        require(
            rng.get_global_state(torch.device("cpu")) == rng_state,
            "The data set uses random numbers, so an image would differ each time it is read. "
            "Remove its random transforms; to augment in train, pass augment=True.",
        )

    def read(self, name: str) -> Entry:
        item = self.items[int(name)]
        fields = _unpack_item(self.collate([item]) if self.collate else item)
        entry = create_entry(name, *(next(_split_batch(fields)) if self.collate else fields))
        return replace(entry, label=self.scheme.correct_label(int(name), entry.label))


class StreamSource(NumberedSource):
    """An iterable of items or batches, which is read once into a temporary file."""

    def __init__(self, stream: Iterable[Any], first: int | None = None) -> None:
        scheme = read_label_scheme(stream)
        require(
            not scheme.remap,
            "The labels that this DataLoader yields differ from its data set's targets or "
            "classes. Pass the data set itself.",
        )
        self.classes, self.offsets = scheme.names, []
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        elements = map(_unpack_item, stream)
        items = (item for e in elements for item in (_split_batch(e) if _is_batch(e) else [e]))
        for fields in islice(items, first):
            entry = create_entry("", *fields)
            if torch.is_tensor(entry.image):  # pickling a view would write its entire batch
                entry = replace(entry, image=entry.image.detach().cpu().clone())
            self.offsets.append(self.file.tell())
            pickle.dump(entry, self.file)
        self.indices = range(len(self.offsets))

    def read(self, name: str) -> Entry:
        self.file.seek(self.offsets[int(name)])
        return replace(pickle.load(self.file), name=name)


def open_iterable(data: Any, first: int | None) -> Source:
    """Open `data`. For a loader, select the items that it samples, in its data set's order."""
    if isinstance(data, torch_data.DataLoader):
        if (batches := data.batch_sampler) is None or not _is_map_style(data.dataset):
            return StreamSource(data, first)
        is_complete = isinstance(getattr(batches, "sampler", None), _FULL_DATASET_SAMPLERS)
        indices = None if is_complete else sorted({int(i) for batch in batches for i in batch})
        collate = None if data.collate_fn is torch_data.default_collate else data.collate_fn
        return IndexedSource(data.dataset, indices, collate)
    is_batch_list = isinstance(data, list) and data and _is_batch(_unpack_item(data[0]))
    if _is_map_style(data) and not is_batch_list:
        return IndexedSource(data)
    return StreamSource(data, first)


def _is_map_style(data: Any) -> bool:
    is_stream = isinstance(data, torch_data.IterableDataset)
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream


def _unpack_item(item: Any) -> Fields:
    if isinstance(item, Mapping):
        return select_fields(item)
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None, None
    return item, None, None


def _is_batch(fields: Fields) -> bool:
    images, labels, _ = fields
    return is_array(images) and (
        images.ndim == 4 or (images.ndim == 3 and np.shape(labels) == images.shape[:1] != (1,))
    )


def _split_batch(fields: Fields) -> Iterator[Fields]:
    for row in range(len(fields[0])):
        yield tuple(None if column is None else column[row] for column in fields)

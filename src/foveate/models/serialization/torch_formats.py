"""Parsing the three file formats of `torch.save` into records and storages, executing no code.

`torch.load(weights_only=True)` reads only the zip format, with pickle protocol 2, and only if it
trusts every class in the file.
"""

import io
import pickle
import struct
import sys
import tarfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveate.core.errors import require

# These return a class, which a later NEWOBJ opcode needs: a nested class, or one saved by dill.
_CLASS_FACTORIES = ("getattr", "_create_type", "_load_type", "_create_namedtuple")


class Record:
    """A call of the global `module.name`, with the state and items later set on its result."""

    module: ClassVar[str] = ""
    name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Any:
        if cls.name in _CLASS_FACTORIES:
            return _create_record_class("", "")
        record = super().__new__(cls)
        record.arguments, record.state, record.entries, record.elements = arguments, None, {}, []
        return record

    def __call__(self, *arguments: Any) -> "Record":
        return Record(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


class _RecordUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        """Return a `Record` subclass. Nothing is imported, so a pickle cannot reach any code."""
        return _create_record_class(module, name)


class Storage(NamedTuple):
    buffer: Tensor  # uint8, on the CPU, in native byte order
    dtype: torch.dtype
    offset: int = 0  # in elements

    def create_view(
        self, offset: int, size: Sequence[int], stride: Sequence[int], flags: Any = None
    ) -> Tensor:
        """Return a tensor that shares `buffer`. `as_strided` checks that it is in bounds."""
        view = self.buffer.view(self.dtype).as_strided(size, stride, self.offset + offset)
        view = view.conj() if flags and flags.get("conj") else view
        return -view if flags and flags.get("neg") else view


def is_zip_format(path: Path) -> bool:
    """Return whether `path` has the default format of torch 1.6 and later."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def parse_torch_file(path: Path) -> Any:
    """Return the saved object as `Record`s, whose tensors refer to `Storage`s."""
    if is_zip_format(path):
        return _parse_zip(path)
    with path.open("rb") as file:
        # `tarfile.is_tarfile` would also accept a compressed archive.
        is_tar = file.read(tarfile.BLOCKSIZE)[257:262] == b"ustar"
        file.seek(0)
        return _parse_tar(file) if is_tar else _parse_stream(file)


def _parse_zip(path: Path) -> Any:
    archive: Any = torch.PyTorchFileReader(str(path))
    require(
        archive.has_record("data.pkl") and not archive.has_record("constants.pkl"),
        f"{path} is not a torch.save file but another zip archive, such as TorchScript or a "
        ".pt2 program. Load it in a module:factory, or save the model's state_dict().",
    )
    byte_order = archive.get_record("byteorder") if archive.has_record("byteorder") else b"little"
    buffers: dict[Any, Tensor] = {}

    def load_storage(identifier: tuple[Any, ...]) -> Storage:
        _, storage_class, key, _, _ = identifier
        dtype = _get_dtype(storage_class)
        if key not in buffers:
            content = archive.get_record(f"data/{key}")
            buffers[key] = _create_buffer(content, dtype, byte_order.decode())
        return Storage(buffers[key], dtype)

    return _parse_pickle(io.BytesIO(archive.get_record("data.pkl")), load_storage)


def _parse_stream(file: IO[bytes]) -> Any:
    """Parse the format before torch 1.6: 3 header pickles, the object, storage keys, storages."""
    magic_number, _, _ = (_parse_pickle(file) for _ in range(3))
    if magic_number != torch.serialization.MAGIC_NUMBER:
        raise ValueError("The magic number is not that of torch.save.")
    storages: dict[Any, Storage] = {}  # empty until their bytes are read, after the object

    def load_storage(identifier: tuple[Any, ...]) -> Any:
        if identifier[0] == "module":  # the class of a pickled module, followed by its source
            return identifier[1]
        _, storage_class, key, _, _, view = identifier
        dtype = _get_dtype(storage_class)
        storages.setdefault(key, Storage(torch.empty(0, dtype=torch.uint8, device="cpu"), dtype))
        return Storage(storages[key].buffer, dtype, view[1] if view else 0)

    root = _parse_pickle(file, load_storage)
    for key in _parse_pickle(file):
        storages[key].buffer.data = _read_storage(file, storages[key].dtype).buffer
    return root


def _parse_tar(file: IO[bytes]) -> Any:
    """Parse the format of torch 0.1, in which the first ImageNet ResNets were published."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        storages, tensors, root = (
            io.BytesIO(archive.extractfile(name).read())  # type: ignore[union-attr]
            for name in ("storages", "tensors", "pickle")
        )
    objects: dict[int, Any] = {}
    for _ in range(_parse_pickle(storages)):
        key, _, storage_class = _parse_pickle(storages)
        objects[key] = _read_storage(storages, _get_dtype(storage_class))
    for view_key, key, offset, _ in _parse_pickle(storages):
        objects[view_key] = objects[key]._replace(offset=offset)
    for _ in range(_parse_pickle(tensors)):
        key, storage_key, tensor_class = _parse_pickle(tensors)
        (ndim,) = struct.unpack("<i4x", tensors.read(8))
        *layout, offset = struct.unpack(f"<{2 * ndim + 1}q", tensors.read(16 * ndim + 8))
        objects[key] = tensor_class()
        objects[key].state = (objects[storage_key], offset, layout[:ndim], layout[ndim:])

    def load_object(identifier: Any) -> Any:
        return identifier[0] if isinstance(identifier, tuple) else objects[int(identifier)]

    return _parse_pickle(root, load_object)


def _parse_pickle(file: IO[bytes], persistent_load: Callable[[Any], Any] = Record) -> Any:
    """Parse the next pickle in `file`, of any protocol. Globals become `Record` subclasses."""
    # Python 2 pickled binary data, such as a NumPy array's, as strings.
    unpickler = _RecordUnpickler(file, encoding="utf-8", errors="replace")
    unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
    return unpickler.load()


def _create_record_class(module: str, name: str) -> type[Record]:
    return type("Record", (Record,), {"module": module, "name": name})


def _get_dtype(storage_class: type[Record]) -> torch.dtype:
    if storage_class.name == "UntypedStorage":
        return torch.uint8
    return torch.serialization.StorageType(storage_class.name).dtype


def _read_storage(file: IO[bytes], dtype: torch.dtype) -> Storage:
    """Read an int64 element count, then that many little-endian elements."""
    (element_count,) = struct.unpack("<q", file.read(8))
    content = file.read(element_count * dtype.itemsize)
    if len(content) != element_count * dtype.itemsize:
        raise EOFError(f"A storage of {element_count} elements has only {len(content)} bytes.")
    return Storage(_create_buffer(content, dtype, "little"), dtype)


def _create_buffer(content: bytes, dtype: torch.dtype, byte_order: str) -> Tensor:
    buffer = torch.empty(len(content), dtype=torch.uint8, device="cpu")
    buffer.numpy()[:] = np.frombuffer(content, np.uint8)
    if byte_order != sys.byteorder:
        buffer.untyped_storage().byteswap(dtype)
    return buffer

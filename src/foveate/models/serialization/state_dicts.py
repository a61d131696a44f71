"""Reading the state dicts in a weights file, without executing any code in it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from foveate.core.errors import FoveateError, require
from foveate.models.serialization.torch_formats import Record, Storage, parse_torch_file

_MAX_DEPTH = 4  # levels of containers above a state dict
_INTEGER_DTYPES = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def read_state_dicts(path: Path) -> dict[str, Mapping[str, Any]]:
    """Return each dict of tensors by its dotted path in the file; the top level's path is ""."""
    require(path.is_file(), f"The weights file {path} does not exist.")
    message = (
        f"{path} is corrupt or contains no plain state dict, and pickled code is never executed. "
        "Save model.state_dict() with safetensors or torch.save."
    )
    try:
        if path.suffix == ".safetensors":
            return {"": safetensors.torch.load_file(path)}
        root = _Deserializer().rebuild_object(parse_torch_file(path))
        state_dicts = dict(_find_state_dicts(root))
    except FoveateError:
        raise
    except Exception as error:  # a corrupt file can cause any exception in its parser
        raise FoveateError(message) from error
    require(state_dicts, message)
    return state_dicts


def _find_state_dicts(value: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and len(keys) <= _MAX_DEPTH:
        if all(isinstance(key, str) for key in value) and any(map(torch.is_tensor, value.values())):
            yield ".".join(keys), value
        for key, child in value.items():
            yield from _find_state_dicts(child, (*keys, str(key)))


class _Deserializer:
    def __init__(self) -> None:
        self.memo: dict[int, Any] = {}  # by `id`, for shared objects and reference cycles

    def rebuild_object(self, value: Any) -> Any:
        """Rebuild tensors, dicts, lists and plain values. Any other object stays a `Record`."""
        if isinstance(value, type) and issubclass(value, Record):
            constant = vars(torch).get(value.name) if value.module == "torch" else None
            return constant if isinstance(constant, torch.dtype) else value
        if isinstance(value, Storage) or not isinstance(value, Record | dict | list | tuple):
            return value
        if id(value) not in self.memo:
            self.memo[id(value)] = None  # a reference cycle resolves to None
            self.memo[id(value)] = self._rebuild_compound(value)
        return self.memo[id(value)]

    def _rebuild_compound(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.rebuild_object(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.rebuild_object, value))
        if value.module.partition(".")[0] == "torch" and not value.entries:
            result = self._rebuild_torch_object(value.name, value.arguments, value.state)
            return value if result is None else result
        if value.name == "OrderedDict":  # Python 2 passed the items as an argument
            return self._rebuild_compound(dict(*value.arguments) | value.entries)
        if value.entries or value.elements:  # a subclass of dict or list, or a deque
            return self._rebuild_compound(value.entries or value.elements)
        # A module's extra state may have these values, which have no opcode in pickle protocol 2.
        match value.name, value.arguments:
            case "set", [list(elements)]:
                return set(elements)
            case "encode", [str(text), "latin1"]:
                return text.encode("latin1")
            case "complex", [float(real), float(imaginary)]:
                return complex(real, imaginary)
            case "Counter", [dict(counts)]:
                return counts
        return value

    def _rebuild_torch_object(self, name: str, arguments: Sequence[Any], state: Any = None) -> Any:
        """Rebuild a tensor or `Size`. Return None for objects that no state dict needs."""
        match name, arguments or state:
            case "_rebuild_tensor_v3", [storage, offset, size, stride, _, _, dtype, *flags]:
                storage = storage._replace(dtype=self.rebuild_object(dtype))
                return storage.create_view(offset, size, stride, *flags)
            case "_rebuild_tensor_v2", [storage, offset, size, stride, _, _, flags]:
                return storage.create_view(offset, size, stride, flags)
            case "_rebuild_qtensor", [storage, offset, size, stride, quantizer, *_]:
                if dtype := _INTEGER_DTYPES.get(storage.dtype):
                    integers = storage._replace(dtype=dtype).create_view(offset, size, stride)
                    return _create_qtensor(integers, *map(self.rebuild_object, quantizer[1:]))
            case _, [Storage() as storage, offset, size, stride, *_]:
                return storage.create_view(offset, size, stride)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state" | "Parameter", [data, *_]:
                return self.rebuild_object(data)
            case "_rebuild_device_tensor_from_cpu_tensor", [data, dtype, *_]:
                return self.rebuild_object(data).to(self.rebuild_object(dtype))
            case "_rebuild_from_type" | "_rebuild_from_type_v2", [function, _, inner_arguments, _]:
                return self._rebuild_torch_object(function.name, inner_arguments)
            case "_rebuild_sparse_tensor", [layout, data]:
                return _create_sparse_tensor(layout.arguments[0], self.rebuild_object(data))
            case "Size", [sizes]:
                return torch.Size(sizes)
        return None


def _create_qtensor(data: Tensor, scale: Any, zero_point: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(data, scale, zero_point)
    if not len(scale) == len(zero_point) == data.shape[axis]:
        raise ValueError(f"A quantized tensor needs a scale for each index of dimension {axis}.")
    scale, zero_point = torch.as_tensor(scale, dtype=torch.float64), torch.as_tensor(zero_point)
    return torch._make_per_channel_quantized_tensor(data, scale, zero_point, axis)


def _create_sparse_tensor(layout: str, data: Sequence[Any]) -> Tensor:
    with torch.sparse.check_sparse_tensor_invariants():
        if layout == "torch.sparse_coo":
            return torch.sparse_coo_tensor(*data[:3])
        compressed = vars(torch)[layout.removeprefix("torch.")]
        return torch.sparse_compressed_tensor(*data, layout=compressed)

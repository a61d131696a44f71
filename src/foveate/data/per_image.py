"""Dataclasses whose tensors have one row per image, and are indexed together."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_is_leaf, tree_map

RowIndex = int | slice | Sequence[int] | Tensor


@dataclass
class PerImageRecord:
    """Indexing, `to` and `concatenate` apply to every (N, ...) tensor and keep other fields."""

    def _get_values(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def _map_fields(self, function: Callable[..., Any], *others: Self) -> Self:
        columns = zip(self._get_values(), *(other._get_values() for other in others), strict=True)
        return type(self)(*(_map_tensors(function, *values) for values in columns))

    def __len__(self) -> int:
        return len(self._get_values()[0])

    def __getitem__(self, index: RowIndex) -> Self:
        rows = [index] if isinstance(index, int) else index
        return self._map_fields(lambda value: value[rows])

    def __setitem__(self, index: RowIndex, other: Self) -> None:
        for destination, value in zip(self._get_values(), other._get_values(), strict=True):
            destination[index] = value

    def to(self, device: torch.device | str) -> Self:
        return self._map_fields(lambda value: value.to(device))

    def concatenate(self, other: Self) -> Self:
        return self._map_fields(
            lambda a, b: a.concatenate(b) if isinstance(a, PerImageRecord) else torch.cat([a, b]),
            other,
        )


def _map_tensors(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Apply `function` to the non-scalar tensors in `value`, within containers and dataclasses."""
    if isinstance(value, Tensor):
        return function(value, *others) if value.ndim else value
    if isinstance(value, PerImageRecord):
        return function(value, *others)
    if value is None or isinstance(value, int | float):  # fast path
        return value
    if isinstance(value, tuple | list | dict) and not tree_is_leaf(value):
        return tree_map(partial(_map_tensors, function), value, *others)
    if is_dataclass(value) and not isinstance(value, type):
        mapped = copy.copy(value)
        vars(mapped).update(_map_tensors(function, *map(vars, (value, *others))))
        return mapped
    return value


def unsqueeze_chw(values: Tensor) -> Tensor:
    """Reshape (N,) to (N, 1, 1, 1), which broadcasts over a batch of images."""
    return values.view(-1, 1, 1, 1)

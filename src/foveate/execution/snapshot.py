"""Snapshots of everything that a model refers to, for detecting and undoing mutations."""

import copy
from argparse import Namespace
from collections import deque
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from foveate.gradients.int8 import dequantize_weight
from foveate.modules.references import Reference, UserCode, is_wrapper

Location = tuple[int, object]  # the id of a holder, and a name in it or None for all its content
_MUTABLE_TYPES = dict, list, set, deque
_FOLLOWED_TYPES: tuple[type, ...] = *_MUTABLE_TYPES, tuple, type, FunctionType, CellType
_FOLLOWED_TYPES += SimpleNamespace, Namespace, nn.Module, Optimizer
_SCALAR_TYPES = bool, int, float, str, type(None)
_MISSING = object()


class _SavedContainer(NamedTuple):
    owner: Any  # the container itself, or the object whose `__dict__` it is
    container: Any
    saved: Any


class Snapshot:
    """Saves a model's attributes, closures and optimisers, and user code's globals and classes.

    Attributes:
        weights: The saved state dict.
        has_optimizer: Whether the model refers to an optimiser.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tensors: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}  # with value and grad
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._containers: list[_SavedContainer] = []
        self._bindings: list[Reference] = []  # globals, cells, slots and class attributes
        self.has_optimizer = False
        user_code, weights = UserCode(model), _get_weights(model)
        stack: list[Any] = [model, *weights.values()]
        visited: dict[int, object] = {}
        while stack:
            if id(item := stack.pop()) in visited or isinstance(item, _SCALAR_TYPES):
                continue
            visited[id(item)] = item
            if isinstance(item, Tensor):
                gradient = item.grad.clone() if item.is_leaf and item.grad is not None else None
                self._tensors[id(item)] = item, item.detach().clone(), gradient
            elif isinstance(item, np.ndarray):
                if item.flags.writeable:
                    self._arrays.append((item, item.copy()))
            elif isinstance(item, _FOLLOWED_TYPES) or is_wrapper(item) or item in user_code:
                stack += self._save_object(item, user_code)
        self.weights = {name: self._tensors[id(tensor)][1] for name, tensor in weights.items()}

    def list_changed_weights(self) -> list[str]:
        """Return the names of the state dict entries that are new or have changed."""
        weights = _get_weights(self._model)
        return [name for name in weights if _is_changed(weights[name], self.weights.get(name))]

    def find_changes(self) -> dict[Location, object]:
        """Return the current value at each location that has changed."""
        changes: dict[Location, object] = {}
        for tensor, saved_tensor, _ in self._tensors.values():
            if _is_changed(tensor, saved_tensor):
                changes[id(tensor), None] = tensor
        for array, saved_array in self._arrays:
            if array.tobytes() != saved_array.tobytes():
                changes[id(array), None] = array
        for holder, name, saved in self._bindings:
            if (value := _read_binding(holder, name)) is not saved:
                changes[id(holder), name] = value
        for owner, container, saved in self._list_changed_containers():
            is_dict = isinstance(container, dict)
            for key in container | saved if is_dict else ():
                if (value := container.get(key, _MISSING)) is not saved.get(key, _MISSING):
                    changes[id(owner), key] = value
            if not is_dict or (owner is container and container.keys() != saved.keys()):
                changes[id(container), None] = container
        return changes

    def restore(self) -> None:
        """Restore every saved value in place."""
        for holder, name, saved in self._bindings:
            if _read_binding(holder, name) is not saved:
                (dict.__setitem__ if isinstance(holder, dict) else setattr)(holder, name, saved)
        for _, container, saved in self._list_changed_containers():
            container.clear()
            if isinstance(container, dict):
                for key, value in saved.items():  # `Counter.update` would add
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(saved)
        for array, saved in self._arrays:
            array[...] = saved
        for tensor, saved, gradient in self._tensors.values():
            if _is_changed(tensor, saved):
                is_resized = tensor.shape != saved.shape
                tensor.data = saved.clone() if is_resized else tensor.data.copy_(saved)
            if tensor.is_leaf:
                tensor.grad = gradient

    def _save_object(self, item: Any, user_code: UserCode) -> list[object]:
        """Save the content and bindings of `item`, and return the values that it refers to."""
        self.has_optimizer |= isinstance(item, Optimizer)
        for container in (item, getattr(item, "__dict__", None)):
            if isinstance(container, _MUTABLE_TYPES):
                saved = dict(container) if isinstance(container, dict) else copy.copy(container)
                self._containers.append(_SavedContainer(item, container, saved))
        has_slots = hasattr(type(item), "__slots__") and not isinstance(item, tuple | dict)
        has_bindings = has_slots or isinstance(item, type | CellType)
        references = list(user_code.list_references(item))
        for holder, name, value in references:
            is_global = isinstance(item, FunctionType) and holder is not item
            if (is_global or has_bindings) and _read_binding(holder, name) is value:
                self._bindings.append(Reference(holder, name, value))
        return [reference.value for reference in references]

    def _list_changed_containers(self) -> list[_SavedContainer]:
        return [c for c in self._containers if _list_ids(c.container) != _list_ids(c.saved)]


def _read_binding(holder: Any, name: str) -> object:
    if isinstance(holder, dict | type):
        return (holder if isinstance(holder, dict) else vars(holder)).get(name, _MISSING)
    return getattr(holder, name, _MISSING)


def _get_weights(model: nn.Module) -> dict[str, Tensor]:
    return {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}


def _list_ids(container: Any) -> list[int]:
    members = [*container, *container.values()] if isinstance(container, dict) else container
    return sorted(map(id, members)) if isinstance(container, set) else list(map(id, members))


def _is_changed(tensor: Tensor, saved: Tensor | None) -> bool:
    if saved is None or tensor.layout != torch.strided:
        return saved is None
    tensor, saved = dequantize_weight(tensor), dequantize_weight(saved)
    return not (torch.equal(tensor, saved) or saved.isnan().any())

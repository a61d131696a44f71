"""Traversal of the objects that a model refers to: attributes, closures, classes and globals."""

import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

_LIBRARIES = frozenset(["foveate", "torch", "torchvision", "timm", "transformers"])
_CONTAINER_TYPES = dict, list, set, frozenset, tuple, deque
_WRAPPER_TYPES = MethodType, partial, property, cached_property, staticmethod, classmethod


class Reference(NamedTuple):
    """`holder` refers to `value` by `name`: an attribute, a variable, a key or an index."""

    holder: Any
    name: Any
    value: Any


class UserCode:
    """The user's code: whatever is not installed, and the packages that define `root`'s layers.

    Globals and class attributes are followed only in user code, not in libraries.
    """

    def __init__(self, root: object) -> None:
        layers = root.modules() if isinstance(root, nn.Module) else [root]
        self._packages = {get_package(getattr(layer, "function", layer)) for layer in layers}
        self._packages -= _LIBRARIES | (sys.stdlib_module_names - {"__main__"})

    def __contains__(self, item: object) -> bool:
        """Return whether user code defines `item`, or its class if it is an instance."""
        if (package := get_package(item)) in self._packages or package == "__main__":
            return True
        if package in _LIBRARIES or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return not ("-packages" in file or file.startswith(sysconfig.get_path("stdlib")))

    def list_references(self, item: Any) -> Iterator[Reference]:
        """Yield the direct references of `item`."""
        if isinstance(item, _CONTAINER_TYPES):
            pairs = item.items() if isinstance(item, dict) else enumerate(item)
            yield from (Reference(item, *pair) for pair in list(pairs))
        if isinstance(item, FunctionType):
            yield from self._list_variables(item)
        elif isinstance(item, CellType):
            with suppress(ValueError):  # the cell is empty
                yield Reference(item, "cell_contents", item.cell_contents)
        elif isinstance(item, type):
            if item in self:
                names = (n for n, value in vars(item).items() if callable(value) or n[:2] != "__")
                yield from (Reference(item, name, vars(item)[name]) for name in list(names))
                yield Reference(item, "__bases__", item.__bases__)
        elif not isinstance(item, ModuleType) and type(item) not in _CONTAINER_TYPES:
            yield Reference(item, "__class__", type(item))
            yield from _list_attributes(item, _list_slots(item))
            attributes = list(getattr(item, "__dict__", {}).items())
            yield from (Reference(item, *pair) for pair in attributes)

    def _list_variables(self, function: FunctionType) -> Iterator[Reference]:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        yield from (Reference(function, *pair) for pair in cells)
        yield from _list_attributes(function, ["__defaults__", "__kwdefaults__", *vars(function)])
        if function not in self:
            return
        names = sorted(_list_names(function.__code__))
        # A module that the function imports, or whose attribute it reads, is a namespace too.
        modules = filter(self._is_user_module, map(sys.modules.get, names))
        namespaces = [function.__globals__, *map(vars, modules)]
        for namespace in namespaces:
            for name in names:
                if self._is_user_module(value := namespace.get(name)):
                    if all(vars(value) is not listed for listed in namespaces):
                        namespaces.append(vars(value))
                elif name in namespace:
                    yield Reference(namespace, name, value)

    def _is_user_module(self, value: object) -> bool:
        return isinstance(value, ModuleType) and value in self


def get_package(item: object) -> str:
    """Return the top-level package that defines `item`, or its class if it is an instance."""
    if isinstance(item, ModuleType):
        return item.__name__.partition(".")[0]
    if isinstance(item, FunctionType):  # `functools.wraps` overwrites `__module__`
        return str(item.__globals__.get("__name__", "__main__")).partition(".")[0]
    return str((item if isinstance(item, type) else type(item)).__module__).partition(".")[0]


def is_library_code(item: object) -> bool:
    """Return whether foveate, or a library whose models it loads, defines `item`."""
    return get_package(item) in _LIBRARIES


def is_wrapper(item: object) -> bool:
    """Return whether `item` only binds or decorates a function."""
    return isinstance(item, _WRAPPER_TYPES) or (callable(item) and "__wrapped__" in dir(item))


def _list_slots(item: object) -> list[str]:
    """Return the names of the attributes that are stored outside `__dict__`."""
    if isinstance(item, MethodType):
        return ["__func__", "__self__"]
    return [
        name
        for base in type(item).__mro__
        if base is not nn.Module  # the slowest to search, and it has none
        for name, value in vars(base).items()
        if type(value) is MemberDescriptorType and (name[:2] != "__" or name == "__func__")
    ]


def _list_attributes(item: object, names: Iterable[str]) -> Iterator[Reference]:
    return (Reference(item, name, getattr(item, name, None)) for name in names)


def _list_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code` and in its nested functions."""
    nested = map(_list_names, filter(inspect.iscode, code.co_consts))
    return {part for name in code.co_names for part in name.split(".")}.union(*nested)

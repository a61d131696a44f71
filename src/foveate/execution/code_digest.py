"""Digests of the code and settings of a model, an attack or a threat.

Runs store these, because outputs on a few images do not reveal a threshold or a patch size.
"""

import hashlib
import inspect
import io
import logging
import os
import pickle
import random
import re
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foveate.execution.snapshot import Location
from foveate.models.classifier import get_tensor_bytes
from foveate.modules.references import Reference, UserCode, get_package, is_library_code

OPAQUE_KEY = "unreadable objects"  # present in the result if some object could not be digested
_VALUE_TYPES = bool, int, float, complex, bytes, range, type(None), Enum, np.generic, torch.dtype
# These hold no setting, and differ between processes.
_IGNORED_TYPES: tuple[type, ...] = logging.Logger, io.IOBase, weakref.ref, torch.device, ModuleType
_IGNORED_TYPES += random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_IGNORED_TYPES += type(threading.Lock()), type(threading.RLock())
_MODULE_CONTENTS = "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"
_MODULE_INTERNALS = frozenset(vars(nn.Module())).difference(_MODULE_CONTENTS)


def digest_code(root: object, volatile: Collection[Location] = ()) -> dict[str, str]:
    """Return a digest of each function and setting that `root` refers to, by a readable label.

    User functions are digested by their bytecode, so comments and formatting do not matter. Library
    code is digested by its name, and library objects by their settings.

    Args:
        root: A module, function or any other object.
        volatile: Locations to leave out, such as a model's call counter.
    """
    user_code, digests = UserCode(root), defaultdict[str, Any](hashlib.sha256)
    stack: list[tuple[str, object]] = [("its type", root)]
    visited: dict[int, object] = {}
    while stack:
        label, item = stack.pop()
        if isinstance(item, _IGNORED_TYPES) or (id(item), None) in volatile:
            continue
        if (content := _serialize_value(item)) is not None:
            digests[label].update(content)
        elif isinstance(item, tuple) or id(item) not in visited:  # equal tuples may be interned
            visited[id(item)] = item
            if isinstance(item, FunctionType) and item in user_code:
                digests[f"the code of {item.__name__}"].update(_serialize_code(item.__code__))
            settings = [r for r in user_code.list_references(item) if _is_setting(r, user_code)]
            description = _describe_object(item, user_code, has_settings=len(settings) > 1)
            digests[label if description else OPAQUE_KEY].update(description or b"")
            if isinstance(item, set | frozenset):  # iteration order varies between processes
                settings.sort(key=lambda reference: repr(reference.value))
            for holder, name, value in settings:
                if (id(holder), name) not in volatile:
                    if isinstance(item, dict) and "hooks" not in label:  # hook ids vary
                        stack.append((label, name))
                    stack.append((_label_reference(item, name, label), value))
    return {label: digest.hexdigest()[:16] for label, digest in sorted(digests.items())}


def _serialize_value(item: object) -> bytes | memoryview | None:
    """Return the content of a leaf value, or None for an object that refers to others."""
    if isinstance(item, Tensor):
        return get_tensor_bytes(item)
    if isinstance(item, np.ndarray) and item.dtype != object:
        return repr((item.dtype, item.shape)).encode() + item.tobytes()
    if isinstance(item, str | Path):
        if "." in (text := str(item)) and os.path.isfile(text):  # noqa: PTH113 - it never raises
            with Path(text).open("rb") as file:  # such as the graph of an inference session
                return hashlib.file_digest(file, "sha256").digest()
        return repr(re.sub(r"^(cpu|mps|cuda(:\d+)?)$", "a device", text)).encode()
    return repr(item).encode() if isinstance(item, _VALUE_TYPES) else None


def _serialize_code(code: CodeType) -> bytes:
    def normalize_constant(constant: object) -> object:
        if isinstance(constant, frozenset):  # iteration order varies between processes
            return sorted(map(repr, constant))
        return _serialize_code(constant) if inspect.iscode(constant) else constant

    constants = list(map(normalize_constant, code.co_consts))
    return repr((code.co_code, code.co_names, constants)).encode()


def _describe_object(item: Any, user_code: UserCode, has_settings: bool) -> bytes | None:
    """Return bytes that identify `item` apart from its references, or None if it is opaque."""
    if isinstance(item, torch.jit.ScriptModule):
        text = item._c.dump_to_str(True, True, False)
        return re.sub(r"___torch_mangle_\d+\.|0x[0-9a-f]+|# \S+:\d+:\d+", "", text).encode()
    package = get_package(item)
    if isinstance(item, type) or inspect.isroutine(item):
        is_third_party = not (item in user_code or is_library_code(item))
        version = getattr(sys.modules.get(package), "__version__", "") if is_third_party else ""
        return f"{getattr(item, '__name__', '')} {version}".encode()
    if has_settings or hasattr(item, "__dict__") or package in ("builtins", "collections"):
        return f"{type(item).__name__} ".encode()
    try:
        return pickle.dumps(item)
    except Exception:  # an extension type can raise anything
        return None


def _is_setting(reference: Reference, user_code: UserCode) -> bool:
    """Return False for `nn.Module` internals, and for a library object's caches and internals."""
    holder, name, value = reference
    is_empty = name in _MODULE_CONTENTS and not value
    if isinstance(holder, nn.Module) and (is_empty or name in _MODULE_INTERNALS):
        return False
    if name in ("__class__", "_code", *_MODULE_CONTENTS) or not is_library_code(holder):
        return True
    if isinstance(holder, FunctionType):
        return name == "__wrapped__"
    if is_dataclass(holder):
        return name in [field.name for field in fields(holder)]
    is_internal = is_library_code(value) and "._" in type(value).__module__
    is_configuration = isinstance(value, dict) or (
        hasattr(value, "__dict__") and not (callable(value) or torch.is_tensor(value))
    )
    is_plain = is_dataclass(value) or isinstance(value, Enum) or value in user_code
    return not (str(name).startswith("_") or is_internal or (is_configuration and not is_plain))


def _label_reference(item: object, name: object, label: str) -> str:
    """Return "Class.attribute" or "variable in function"; a container's members keep `label`."""
    if isinstance(item, FunctionType) and not str(name).startswith("__"):
        return f"{name} in {item.__name__}"
    if isinstance(item, dict | list | tuple | set | frozenset) or inspect.isroutine(item):
        return label
    if get_package(item) in ("builtins", "functools") or name == "__class__":
        return label
    class_name = item.__name__ if isinstance(item, type) else type(item).__name__
    is_layer = is_library_code(item) and get_package(item) != "foveate" and "hooks" not in str(name)
    return "its layers" if is_layer else f"{class_name}.{name}"

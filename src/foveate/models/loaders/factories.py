"""Loading a network from a user's factory, named `module:function` or `file.py:function`."""

import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from foveate.core.errors import FoveateError, require
from foveate.models.loaders.request import LoadRequest
from foveate.modules.adapters import convert_to_module


def load_from_factory(request: LoadRequest) -> nn.Module:
    network = convert_to_module(import_function(request.name)())
    if request.weights:
        request.weights.match_network(network).load_into(network)
    # `eval` calls `train`, which some models redefine as their training loop.
    if list(inspect.signature(network.train).parameters) == ["mode"]:
        with suppress(NotImplementedError):  # a module from `torch.export` has a fixed mode
            network.eval()
    return network


def import_function(name: str) -> Callable[..., Any]:
    """Import `module:function` or `file.py:function`."""
    source, _, attribute = name.rpartition(":")
    require(source, f"Expected module:function or file.py:function, got {name!r}.")
    path = Path(source)
    sys.path.insert(0, str(path.parent.resolve()))  # a console script has no "." in `sys.path`
    try:
        module = _execute_file(path) if source.endswith(".py") else importlib.import_module(source)
    except (ImportError, FileNotFoundError) as error:
        raise FoveateError(f"Cannot import {source}: {error}.") from error
    finally:
        sys.path.pop(0)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise FoveateError(f"{source} has no function {attribute!r}.")
    return function


def _execute_file(path: Path) -> ModuleType:
    """Execute `path` as a new module, bypassing the import cache in case it has been edited."""
    module = ModuleType(f"<{path.resolve()}>")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # needed to resolve its annotations
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module

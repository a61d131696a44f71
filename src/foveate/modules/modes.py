"""Temporary modes for a forward pass: evaluation mode, and no gradient unblocking."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from foveate.core.errors import require

_is_unblocking_disabled = ContextVar("is_unblocking_disabled", default=False)
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_Dropout = nn.modules.dropout._DropoutNd


@contextmanager
def disable_unblocking() -> Iterator[None]:
    """Exempt a discrete choice, such as where to fixate, from `run_unblocked`."""
    token = _is_unblocking_disabled.set(True)
    try:
        yield
    finally:
        _is_unblocking_disabled.reset(token)


def is_unblocking_disabled() -> bool:
    return _is_unblocking_disabled.get()


def is_training(model: nn.Module) -> bool:
    """Return `model.training`, or False for frozen TorchScript, which has no such attribute."""
    return getattr(model, "training", False)


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore the mode of every submodule on exit.

    Only the `training` flags are set. An override of `train` is never called, because it may merge
    an adapter into the weights or start fitting. Active dropout whose parent is already in
    evaluation mode is Monte Carlo dropout, and stays active.

    Raises:
        FoveateError: If an override of `train` controls dropout, so its mode cannot be inferred.
    """
    modules = list(model.modules())
    training_modules = list(filter(is_training, modules))
    if any(isinstance(module, _Dropout) for module in training_modules):
        training_modules = _exclude_monte_carlo_dropout(model, training_modules)
    with ExitStack() as stack:
        for module in modules:
            # DDP's forward broadcasts buffers, and would wait for ranks that do not take part.
            if isinstance(module, DistributedDataParallel) and "forward" not in vars(module):
                vars(module)["forward"] = module.module
                stack.callback(delattr, module, "forward")
        for module in training_modules:
            if type(module).train is not nn.Module.train:
                stack.enter_context(_restore_attributes(module))
            stack.callback(setattr, module, "training", True)
            module.training = False
        yield


@contextmanager
def use_eager_eval_mode(model: nn.Module) -> Iterator[None]:
    """Use evaluation mode, and disable `torch.compile`, which would recompile for each batch."""
    with use_eval_mode(model), torch.compiler.set_stance("force_eager"):
        yield


def _exclude_monte_carlo_dropout(model: nn.Module, modules: list[nn.Module]) -> list[nn.Module]:
    parents = (module for module in model.modules() if not is_training(module))
    children = (child for parent in parents for child in parent.children())
    monte_carlo_layers = {child for child in children if isinstance(child, _Dropout)}
    modules = [module for module in modules if module not in monte_carlo_layers]
    for module in modules:
        if (train := type(module).train) is not nn.Module.train:
            names = " ".join([type(module).__name__, *inspect.unwrap(train).__code__.co_names])
            require(
                "drop" not in names.lower(),
                f"{type(module).__name__} is in training mode, and its train() method controls "
                "whether dropout stays active. Call model.eval() first.",
            )
    return modules


@contextmanager
def _restore_attributes(module: nn.Module) -> Iterator[None]:
    """Discard what `module` caches in evaluation mode, which its `train` would have cleared."""
    attributes = {k: v for k, v in vars(module).items() if k not in _MODULE_ATTRIBUTES}
    caches = [(value, value.copy()) for value in attributes.values() if type(value) is dict]
    try:
        yield
    finally:
        vars(module).update(attributes)
        for cache, content in caches:
            cache.clear()
            cache.update(content)

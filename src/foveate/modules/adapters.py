"""Adapters from functions and exported programs to modules that accept any batch size."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from foveate.core import rng
from foveate.core.errors import require
from foveate.data.batch import Batch
from foveate.modules.logits import BatchModule, compute_logits
from foveate.modules.outputs import OutputCache
from foveate.modules.references import UserCode, is_wrapper

Model = nn.Module | Callable[[Tensor], Any] | torch.export.ExportedProgram


def convert_to_module(model: Model) -> nn.Module:
    """Return `model` as a module, unwrapping `DistributedDataParallel` and adapting other forms."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, torch.fx.GraphModule):
        image_input, *other_inputs = model.graph.find_nodes(op="placeholder")
        if [node.name for node in other_inputs] == ["seeds"]:
            return SeededProgram(model)
        example = image_input.meta.get("val")
        if isinstance(example, Tensor) and (bounds := _get_batch_bounds(example.shape[0])):
            return BoundedBatch(model, *bounds)
    if isinstance(model, nn.Module):
        return model
    require(
        callable(model) and not isinstance(model, type),
        f"The model must be a module or a function from images to scores, got {model!r:.80}.",
    )
    return Function(model)


class Function(nn.Module):
    """Wraps a function. Modules that it refers to become children, for their mode and device."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function, self.networks = function, nn.ModuleList(_find_modules(function))

    def forward(self, images: Tensor) -> Any:
        return self.function(images)

    def __deepcopy__(self, memo: object) -> "Function":
        return self  # a copy of the function would still call the original modules


def _find_modules(function: object) -> list[nn.Module]:
    """Return the modules that `function` refers to, directly or through other user code."""
    user_code, queue, visited = UserCode(function), [function], dict[int, object]()
    for item in queue:
        is_container = isinstance(item, list | tuple | dict | CellType | FunctionType)
        is_followed = is_container or item is function or is_wrapper(item) or item in user_code
        if id(item) not in visited and is_followed and not isinstance(item, nn.Module):
            queue += (reference.value for reference in user_code.list_references(item))
        visited[id(item)] = item
    return [item for item in visited.values() if isinstance(item, nn.Module)]


def _get_batch_bounds(size: int | torch.SymInt) -> tuple[int, int | None, int] | None:
    """Return the minimum, maximum and step of an exported batch size, or None if unconstrained."""
    if isinstance(size, int):
        return size, size, 1
    expression, shape_env = size.node.expr, size.node.shape_env
    assert shape_env is not None
    bounds = shape_env.bound_sympy(expression)
    step = max((int(expression.coeff(symbol)) for symbol in expression.free_symbols), default=1)
    minimum, maximum = int(bounds.lower), int(bounds.upper) if bounds.upper < 2**31 else None
    # Export assumes that a size is at least 2, and does not enforce it.
    is_unconstrained = minimum <= 2 and maximum is None and step == 1
    return None if is_unconstrained else (minimum, maximum, max(1, step))


class SeededProgram(nn.Module):
    """Runs the `.pt2` export of a random model with new `seeds` on every call."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph
        seed_users = graph.graph.find_nodes(op="placeholder")[1].users
        # Export derives a sample that the whole batch shares from a slice of the seeds.
        self.has_shared_sample = any(n.target is torch.ops.aten.slice.Tensor for n in seed_users)

    def forward(self, images: Tensor) -> Tensor:
        count, device = images.shape[0], images.device
        if not self.has_shared_sample:
            return self.graph(images, rng.generate_keys(count, device))
        # One key for the batch makes validation conclude that each image needs a separate pass.
        indices = torch.arange(count, device=device)
        return self.graph(images, rng.get_nth_key(rng.generate_keys(1, device), indices))


class BoundedBatch(nn.Module):
    """Runs a graph that was exported for limited batch sizes, by splitting and padding batches."""

    def __init__(
        self, graph: nn.Module, min_size: int, max_size: int | None, size_step: int
    ) -> None:
        super().__init__()
        self.graph, self.output_cache = graph, OutputCache()
        self.min_size, self.max_size, self.size_step = min_size, max_size, size_step

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(list(map(self._run_padded, images.split(self.max_size or len(images)))))

    def _run_padded(self, images: Tensor) -> Tensor:
        missing_count = self.min_size - len(images)
        padding = images[-1:].expand(max(missing_count, missing_count % self.size_step), -1, -1, -1)
        padded = Batch.wrap(torch.cat([images, padding]))
        return compute_logits(self.graph, padded, self.output_cache)[: len(images)]


class TensorInput(BatchModule):
    """Adapts a `BatchModule` subclass whose `forward` accepts only tensors."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Batch) -> Tensor:
        batches = [images] if images.uniform else [images[row] for row in range(len(images))]
        return torch.cat([self.model(batch.tensor()) for batch in batches])

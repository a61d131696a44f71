"""Rewriting a traced graph so that its random operators use a `seeds` input, not a generator.

Neither torch's runtime nor ONNX's can read the system's entropy. Their generators repeat in
forked workers and in the sessions of one process, which would make a random defence predictable.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from foveate.core.errors import FoveateError
from foveate.workflows.export.samplers import Arguments, RandomStream, sample_operator


class SeededGraph(nn.Module):
    """Runs `traced`, which takes `images` and optionally `seeds`, without using a generator."""

    def __init__(self, traced: fx.GraphModule) -> None:
        super().__init__()
        self.traced = traced

    def forward(self, images: Tensor, seeds: Tensor) -> Tensor:
        torch._check(seeds.shape[0] == images.shape[0])
        placeholders = self.traced.graph.find_nodes(op="placeholder")
        batch_size = placeholders[0].meta["val"].shape[0].node.expr
        operator_indices = itertools.count()

        def create_stream(result: Any) -> RandomStream:
            # A result whose length is no multiple of the batch size uses only the first seed.
            size = result.shape[0] if torch.is_tensor(result) and result.ndim else 1
            per_image = isinstance(size, torch.SymInt) and (size.node.expr / batch_size).is_Integer
            return RandomStream(seeds if per_image else seeds[:1], next(operator_indices))

        inputs = (images, seeds)[: len(placeholders)]
        return _SeededInterpreter(self.traced, create_stream).run(*inputs)


class _SeededInterpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule, create_stream: Callable[[Any], RandomStream]) -> None:
        super().__init__(graph)
        self.create_stream, self.extra_traceback = create_stream, False

    def run_node(self, node: fx.Node) -> Any:
        if not _is_random(node):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if not isinstance(node.target, torch._ops.OpOverload):
            return self._inline_subgraphs(node.target, *args)
        arguments = _bind_arguments(node.target, args, kwargs)
        name = node.target.overloadpacket.__name__
        example, *other_outputs = tree_leaves(node.meta["val"])
        output = sample_operator(name.removesuffix("_"), arguments, self.create_stream(example))
        if output is None or arguments.get("generator"):
            raise _create_unsupported_error(f"aten.{name}")
        results = tree_leaves(output)
        if name.endswith("_"):
            return args[0].copy_(results[0])
        return results if other_outputs else results[0].to(example.dtype)

    def _inline_subgraphs(self, operator: Any, *args: Any) -> Any:
        def run_subgraph(graph: fx.GraphModule, *inputs: Any) -> Any:
            return _SeededInterpreter(graph, self.create_stream).run(*inputs)

        if operator is torch.ops.higher_order.cond:  # both branches may run: they are pure
            predicate, *branches, inputs = args
            pairs = zip(*(run_subgraph(branch, *inputs) for branch in branches), strict=True)
            return [torch.where(torch.as_tensor(predicate).reshape(()), *pair) for pair in pairs]
        if operator.__name__ == "wrap_with_set_grad_enabled":
            with torch.set_grad_enabled(args[0]):
                return run_subgraph(*args[1:])
        if operator.__name__ == "wrap_with_autocast":
            with torch.autocast(*args[:4]):
                return run_subgraph(*args[4:])
        raise _create_unsupported_error(f"a random operator inside {operator.__name__}")


def has_random_operators(graph: fx.Graph) -> bool:
    """Return whether running `graph` or its subgraphs would use a generator."""
    return any(map(_is_random, graph.nodes))


def remove_unused_random_operators(graph: fx.Graph) -> None:
    """Erase each random operator on which the output cannot depend, with its dependents.

    `eliminate_dead_code` keeps them, and keeps the in-place operators that follow them.
    """
    for source in list(filter(_is_random, graph.nodes)):
        dependents = {source: None}  # an ordered set
        for node in graph.nodes:
            if any(operand in dependents for operand in node.all_input_nodes):
                dependents[node] = None
        if not any(_has_external_effect(node, dependents) for node in dependents):
            for node in reversed(dependents):
                graph.erase_node(node)


def _has_external_effect(node: fx.Node, group: dict[fx.Node, None]) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.op == "output" or isinstance(node.target, torch._ops.HigherOrderOperator)
    is_in_place = node.target._schema.is_mutable
    return is_in_place and (node.args[0] not in group or bool(node.kwargs))


def _is_random(node: fx.Node) -> bool:
    if node.op != "call_function":
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        owner = node.graph.owning_module
        names = (str(arg.target) for arg in node.all_input_nodes if arg.op == "get_attr")
        attributes = (getattr(owner, name, None) for name in names)
        subgraphs = (value.graph for value in attributes if isinstance(value, fx.GraphModule))
        return any(map(has_random_operators, subgraphs))
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    arguments = _bind_arguments(node.target, node.args, node.kwargs)
    # An operator such as dropout is deterministic if any of these arguments is False or 0.
    switches = ["train", "training", "dropout", "dropout_p", *["p"] * ("train" in arguments)]
    return all(arguments.get(name) not in (False, 0) for name in switches)


def _bind_arguments(operator: torch._ops.OpOverload, args: Any, kwargs: Any) -> Arguments:
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _create_unsupported_error(operator: str) -> FoveateError:
    return FoveateError(
        f"The model cannot be exported: it uses {operator}, which cannot sample from the file's "
        "`seeds` input. Use another distribution, such as that of torch.rand or torch.randn."
    )

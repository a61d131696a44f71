"""Forward passes whose gradient flows through detached graphs, rounding and NaNs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from foveate.core.dispatch import get_operator_name
from foveate.data.batch import Batch
from foveate.gradients.bpda import redirect_gradient
from foveate.gradients.int8 import DequantizedMode
from foveate.modules.modes import is_unblocking_disabled

Forward = Callable[[Batch], Tensor]

_ROUNDING_NODES = ("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn")
_CONVERSION_OPERATORS = {"numpy", "__array__", "__dlpack__", "tolist"}
_RNN_OPERATORS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_METADATA_OPERATORS = {"__get__", "__set__", "__len__", "size", "dim", "numel", "requires_grad"}


def run_unblocked(forward: Forward, images: Batch | Tensor) -> Tensor:
    """Return `forward(images)`, with a gradient that passes every known form of blocking.

    These are `detach`, `no_grad`, int8, reentrant checkpoints and cuDNN's RNNs. Rounding and a
    round trip outside torch count as the identity. Forward values do not change.
    """
    images = Batch.wrap(images).copied()  # a leaf has no `grad_fn` by which to track it
    with _disable_reentrant_checkpoints(), _UnblockingMode(), DequantizedMode():
        logits = forward(images)
    for node in _walk_graph(logits):
        if node.name().partition("Backward")[0] in _ROUNDING_NODES:
            node.register_hook(lambda _, grad_outputs: grad_outputs)
    return logits


def run_with_finite_gradient(forward: Forward, images: Batch) -> Tensor:
    """Return `forward(images)`, with each non-finite gradient zeroed before it propagates.

    Pixels are clamped to [1e-6, 1 - 1e-6], because most divisions by zero occur at 0 and 1.
    """
    pixels = redirect_gradient(images.pixels, images.pixels.clamp(1e-6, 1 - 1e-6))
    logits = forward(images.with_pixels(pixels))
    for node in _walk_graph(logits):
        node.register_hook(lambda gradients, _: tree_map_only(Tensor, _zero_nonfinite, gradients))
    return logits


class _UnblockingMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.latest_by_shape: dict[torch.Size, Tensor] = {}  # NCHW tensors that have a `grad_fn`
        # Maps (id, version) to the tensor, which keeps its id reserved, and its reattached copy.
        self.reattached: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = get_operator_name(func), kwargs or {}
        if is_unblocking_disabled():
            return func(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and args[0].grad_fn is not None:
            if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                return args[0]
            if name in _CONVERSION_OPERATORS:
                self._record(args[0])
                return func(args[0].detach(), *args[1:], **kwargs)
        if name in _METADATA_OPERATORS:
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            if not any(tensor.grad_fn for tensor in tensors):
                is_inplace = name == "__setitem__" or func.__name__.removeprefix(name)[:1] == "_"
                start = 1 if is_inplace else 0  # an in-place target must stay the caller's tensor
                linked = (*args[:start], *tree_map_only(Tensor, self._reattach, args[start:]))
                if all(a is b for a, b in zip(tree_leaves(linked), tree_leaves(args), strict=True)):
                    return func(*args, **kwargs)
                args = linked
            with torch.enable_grad():
                for tensor in tensors:
                    self._record(tensor)
                return _call_differentiably(func, name, args, kwargs)

    def _record(self, tensor: Tensor) -> None:
        if tensor.grad_fn and tensor.ndim == 4:
            self.latest_by_shape[tensor.shape] = tensor

    def _reattach(self, tensor: Tensor) -> Tensor:
        """Link `tensor`, back from NumPy or an integer dtype, to its source in the graph."""
        source = self.latest_by_shape.get(tensor.shape)
        if source is None or tensor.is_inference() or not _is_correlated(source, tensor):
            return tensor
        key = id(tensor), tensor._version
        if key not in self.reattached:
            self.reattached[key] = tensor, redirect_gradient(source, tensor)
        return self.reattached[key][1]


def _call_differentiably(func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    if name in _RNN_OPERATORS:  # cuDNN's RNNs have a backward pass only in training mode
        with _disable_cudnn():
            return func(*args, **kwargs)
    if name in ("floor_divide", "__floordiv__") or kwargs.get("rounding_mode"):
        return redirect_gradient(args[0] / args[1], func(*args, **kwargs))
    if name in ("__setitem__", "copy") and args[0].grad_fn:
        old, new = (args[0], args[1]) if name == "copy" else (args[0][args[1]], args[2])
        if torch.is_tensor(new) and not new.requires_grad and _is_correlated(old, new):
            new = redirect_gradient(old.clone(), new)
            args = (args[0], new, *args[2:]) if name == "copy" else (*args[:2], new)
    return func(*args, **kwargs)


@contextmanager
def _disable_reentrant_checkpoints() -> Iterator[None]:
    """Call checkpointed functions directly, because `autograd.grad` rejects reentrant checkpoints.

    Torch has no switch for this, and no mode intercepts `autograd.Function.apply`.
    """
    if "apply" in vars(CheckpointFunction):  # a nested call
        yield
        return
    CheckpointFunction.apply = lambda function, _, *inputs: function(*inputs)
    try:
        yield
    finally:
        del CheckpointFunction.apply


@contextmanager
def _disable_cudnn() -> Iterator[None]:
    """Clear only `cudnn.enabled`; `cudnn.flags` would reset the other flags too."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _is_correlated(source: Tensor, tensor: Tensor) -> bool:
    """Return whether `tensor` derives from `source`, unlike noise or a constant of its shape."""
    if source.shape != tensor.shape or not tensor.is_floating_point():
        return False
    pair = torch.stack([values.detach().flatten().float().cpu() for values in (source, tensor)])
    return pair.shape[1] > 1 and bool(pair.corrcoef()[0, 1] > 0.5)


def _zero_nonfinite(gradient: Tensor) -> Tensor:
    return gradient.nan_to_num(0, 0, 0)


def _walk_graph(output: Tensor) -> Iterator[Node]:
    stack, visited = [output.grad_fn], set()
    while stack:
        if (node := stack.pop()) is not None and node not in visited and node.next_functions:
            visited.add(node)
            stack += [parent for parent, _ in node.next_functions]
            yield node

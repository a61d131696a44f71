"""Replay of a fixed-shape step as a CUDA graph, which launches all its kernels in one call."""

import copy
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_is_leaf, tree_leaves, tree_map
from torch.utils.weak import WeakIdRef

type Step[State] = Callable[[State, Tensor, Tensor], State]  # takes the iteration and the cooling
type Scalars = tuple[int, float]
type Procedure = Callable[[], None]
type Recorder = Callable[[Procedure], Procedure]  # runs a procedure, and returns its replay

_WARM_UP_STEP_COUNT = 2  # eager steps that fill every lazy cache before a capture
_MIN_STEP_COUNT = 12  # past and scheduled, to repay a capture, which runs 3 more steps
_MAX_GRAPH_COUNT = 32
# Atomic additions round differently in each run, which can flip the sign of a tiny gradient.
_MAX_MISMATCH_FRACTION = 0.01


class GraphCache:
    """Runs steps eagerly at first, and as graphs once a step of the same shapes has recurred.

    A step that cannot be captured, or whose first replay differs from its eager result, stays
    eager. `outcomes` counts the steps that were "captured", "failed" and "mismatched".
    """

    def __init__(self, record: Recorder, device: torch.device) -> None:
        self._record, self._device = record, device
        self._graphs: OrderedDict[Hashable, _Graph | None] = OrderedDict()
        self._eager_counts: Counter[Hashable] = Counter()
        self.outcomes: Counter[str] = Counter()

    def run_steps[State](
        self, step: Step[State], key: Hashable, state: State, schedule: Sequence[Scalars]
    ) -> State:
        """Apply `step` once for each entry of `schedule`. Steps with equal `key` must be equal."""
        for index, scalars in enumerate(schedule):
            remaining = len(schedule) - index
            if key in self._graphs:
                self._graphs.move_to_end(key)
                if graph := self._graphs[key]:
                    return graph.replay(state, schedule[index:])
            elif self._eager_counts[key] >= max(_WARM_UP_STEP_COUNT, _MIN_STEP_COUNT - remaining):
                state = self._capture_step(step, key, state, scalars)
                continue
            self._eager_counts[key] += 1
            state = run_eagerly(step, state, [scalars], self._device)
        return state

    def clear(self) -> None:
        self._graphs.clear()
        self._eager_counts.clear()

    def _capture_step[State](
        self, step: Step[State], key: Hashable, state: State, scalars: Scalars
    ) -> State:
        """Store a graph of `step`, or None if it is unusable, and return the eager result."""
        try:
            graph = _Graph(step, state, self._record, self._device)
            actual = graph.replay(state, [scalars])
        except Exception:  # a user's model, threat or attack can raise anything under capture
            graph = None
        expected = run_eagerly(step, state, [scalars], self._device)
        is_valid = graph is not None and _is_same_state(actual, expected)
        self.outcomes["captured" if is_valid else "mismatched" if graph else "failed"] += 1
        self._graphs[key] = graph if is_valid else None
        if len(self._graphs) > _MAX_GRAPH_COUNT:
            del self._eager_counts[self._graphs.popitem(last=False)[0]]
        return expected


class _Graph:
    """A recorded step that overwrites its own inputs, so that replays can follow each other."""

    def __init__(self, step: Step[Any], state: Any, record: Recorder, device: torch.device) -> None:
        state = _map_tensors(torch.clone, state)
        self._tensors = _list_tensors(state)
        # These differ from the first replay's, whose check then detects a constant in their place.
        self._scalars = _create_scalars((0, 1.0), device)

        def update_inputs() -> None:
            result = step(_map_tensors(lambda tensor: tensor, state), *self._scalars)
            if compute_signature(result) != compute_signature(state):
                raise TypeError("The step changes a shape, a dtype or a value that is no tensor.")
            addresses = {tensor.untyped_storage().data_ptr() for tensor in self._tensors}
            updates = [  # a view of one input must be copied before that input is overwritten
                (old, new.clone() if new.untyped_storage().data_ptr() in addresses else new)
                for old, new in zip(self._tensors, _list_tensors(result), strict=True)
                if new is not old
            ]
            for old, new in updates:
                old.copy_(new)

        self._replay = record(update_inputs)

    def replay[State](self, state: State, schedule: Sequence[Scalars]) -> State:
        torch._foreach_copy_(self._tensors, _list_tensors(state))
        for scalars in schedule:
            for tensor, value in zip(self._scalars, scalars, strict=True):
                tensor.fill_(value)
            self._replay()
        results = iter(self._tensors)
        return _map_tensors(lambda _: next(results).clone(), state)


class CudaRecorder:
    """Records CUDA graphs on one device. They never run concurrently, so they share memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the memory pool alive

    def __call__(self, procedure: Procedure) -> Procedure:
        graph, main_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(self._stream):
                _run_without_synchronization(procedure)
                # `torch.cuda.graph` would also empty the allocator's cache, which is slow.
                pool = self._latest.pool() if self._latest else None
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    procedure()
                finally:
                    graph.capture_end()
        finally:
            main_stream.wait_stream(self._stream)
        self._latest = graph
        return graph.replay


def _run_without_synchronization(procedure: Procedure) -> None:
    """Raise RuntimeError if `procedure` waits for the device. In a capture, that is fatal."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            procedure()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


def run_eagerly[State](
    step: Step[State], state: State, schedule: Sequence[Scalars], device: torch.device
) -> State:
    """Apply `step` once for each entry of `schedule`."""
    for scalars in schedule:
        state = step(state, *_create_scalars(scalars, device))
    return state


def compute_signature(value: object, is_input: bool = True) -> Hashable:
    """Return the types, shapes and other values in `value` that a graph takes as constants.

    Unless `value` is an input, which is copied into the graph, its tensors are constants too.
    """

    def describe_leaf(leaf: object) -> Hashable:
        if is_input and isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype, leaf.device
        # A weak reference, since the owner of the cache is among the leaves.
        return WeakIdRef(leaf) if hasattr(leaf, "__weakref__") else repr(leaf)

    return tuple(map(describe_leaf, _iterate_leaves(value)))


def _create_scalars(scalars: Scalars, device: torch.device) -> tuple[Tensor, Tensor]:
    iteration, cooling = (torch.full((), value, device=device) for value in scalars)
    return iteration, cooling


def _is_same_state(actual: object, expected: object) -> bool:
    mismatches = [
        (~torch.isclose(first, second, rtol=1e-3, atol=1e-6, equal_nan=True)).float().mean()
        for first, second in zip(_list_tensors(actual), _list_tensors(expected), strict=True)
    ]
    return not (torch.stack(mismatches) > _MAX_MISMATCH_FRACTION).any()


def _iterate_leaves(value: object) -> Iterator[object]:
    if is_dataclass(value) and not isinstance(value, type):
        yield type(value)
        value = vars(value)
    elif tree_is_leaf(value):
        yield value
        return
    for child in tree_leaves(value):
        yield from _iterate_leaves(child)


def _list_tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in _iterate_leaves(value) if isinstance(leaf, Tensor)]


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return a copy of the dataclasses and containers in `value`, with its tensors mapped."""
    if is_dataclass(value) and not isinstance(value, type):
        mapped = copy.copy(value)
        vars(mapped).update(_map_tensors(function, vars(value)))
        return mapped
    if tree_is_leaf(value):
        return function(value) if isinstance(value, Tensor) else value
    return tree_map(partial(_map_tensors, function), value)

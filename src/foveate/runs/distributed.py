"""Collective operations among the ranks that share a run. With one rank they do nothing.

The ranks use private backends. torch's default process group belongs to the user, and is never
created, used or destroyed here.
"""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from foveate.core.errors import FoveateError
from foveate.runs.rendezvous import join_ranks

_TIMEOUT = timedelta(days=7)  # one rank can be hours ahead of another


class ProcessGroup:
    """The ranks of one run. Each backend connects at its first use."""

    def __init__(self, store: Any = None, rank: int = 0, world_size: int = 1) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size

    @cached_property
    def gloo(self) -> Any:
        return self._create_backend("gloo", dist.ProcessGroupGloo)

    @cached_property
    def nccl(self) -> Any:
        return self._create_backend("nccl", dist.ProcessGroupNCCL)

    def select_backend(self, device: torch.device) -> Any:
        """Return NCCL, which is far faster between GPUs, if each rank has its own; else Gloo."""
        if device.type != "cuda" or torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            return self.gloo
        return self.nccl

    def close(self) -> None:
        """Disconnect, so that a rank that is waiting for this rank raises and does not hang."""
        for name in ("nccl", "gloo"):
            if (backend := vars(self).pop(name, None)) is not None:
                backend.shutdown()

    def _create_backend(self, name: str, backend_class: Any) -> Any:
        self.store.set_timeout(_TIMEOUT)
        store = dist.PrefixStore(name, self.store)
        return backend_class(store, self.rank, self.world_size, _TIMEOUT)


_active_group: ContextVar[ProcessGroup | None] = ContextVar("active_group", default=None)


def init_process_group(directory: Path) -> AbstractContextManager[None]:
    """Share the run in `directory` if every rank opens it. A nested run has the same ranks."""
    if _active_group.get() is not None:
        return nullcontext()
    return use_group(ProcessGroup(*join_ranks(directory) or ()))


def disable_distribution() -> AbstractContextManager[None]:
    """Return a context in which runs are not shared, such as one training run of a study."""
    return use_group(ProcessGroup())


@contextmanager
def use_group(group: ProcessGroup) -> Iterator[None]:
    """Make `group` the one that this module's functions use, and close it afterwards."""
    token = _active_group.set(group)
    try:
        yield
        barrier()
    finally:
        _active_group.reset(token)
        group.close()


def get_world_size() -> int:
    return _get_group().world_size


def get_rank() -> int:
    return _get_group().rank


def barrier() -> None:
    if get_world_size() > 1:
        _get_group().gloo.barrier().wait()


def broadcast[Item](value: Item) -> Item:
    """Return rank 0's `value`, which must be picklable, on every rank."""
    if get_world_size() == 1:
        return value
    backend = _get_group().gloo
    payload = bytearray(pickle.dumps(value if get_rank() == 0 else None))
    backend.broadcast([length := torch.tensor(len(payload))]).wait()
    payload = payload if get_rank() == 0 else bytearray(int(length))
    backend.broadcast([torch.frombuffer(payload, dtype=torch.uint8)]).wait()
    return value if get_rank() == 0 else cast(Item, pickle.loads(payload))


def run_on_rank_zero[Item](function: Callable[[], Item]) -> Item:
    """Call `function` on rank 0. Every rank returns its result, or raises its FoveateError."""
    try:
        result = function() if get_rank() == 0 else None
    except FoveateError as error:
        broadcast((None, error))
        raise
    result, remote_error = broadcast((result, None))
    if remote_error is not None:
        raise remote_error
    return cast(Item, result)


def get_local_shard[Item](items: list[Item]) -> list[Item]:
    return items[get_rank() :: get_world_size()]


def all_reduce(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, in one exchange.

    Unlike `DistributedDataParallel`, this lets one rank run out of memory and retry.
    """
    if get_world_size() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        _get_group().select_backend(flat.device).allreduce([flat]).wait()
        totals = flat.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.copy_(total.view_as(tensor))


def _get_group() -> ProcessGroup:
    return _active_group.get() or ProcessGroup()

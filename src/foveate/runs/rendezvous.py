"""The rendezvous that decides whether all the ranks that `torchrun` started share a run.

Environment variables cannot tell, since they are the same when only one rank of the user's job
calls foveate. So each caller registers in the launcher's key-value store, and waits for the others.
"""

import logging
import math
import os
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from foveate.core.errors import FoveateError, is_command_line

TIMEOUT_VARIABLE = "FOVEATE_JOIN_TIMEOUT"
_COMMAND_TIMEOUT_SECONDS = 1800  # every rank runs the command, but some may be slow to load
_SCRIPT_TIMEOUT_SECONDS = 20
_USER_GROUP_TIMEOUT_SECONDS = 5  # the other ranks of the user's process group may be blocked
_POLL_SECONDS = 0.05
_CONNECT_TIMEOUT = timedelta(seconds=10)
_log = logging.getLogger("foveate")


def has_other_ranks() -> bool:
    """Return whether this process is part of a distributed job, under any launcher."""
    return int(os.environ.get("WORLD_SIZE") or 1) > 1 or _has_default_group()


def join_ranks(directory: Path) -> tuple[dist.Store, int, int] | None:
    """Return a new store, the rank and the world size; or None if the run is not shared.

    All ranks that call with the same `directory` get the same decision, even after the timeout.
    """
    is_launched = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    world_size = int(os.environ.get("WORLD_SIZE") or 1)
    if not is_launched or world_size == 1 or not (timeout := _get_timeout_seconds()):
        return None
    rank = int(os.environ["RANK"])
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store: dist.Store = dist.PrefixStore(
        f"foveate/{restart}/{directory.absolute().as_uri()}",
        dist.TCPStore(*address, timeout=_CONNECT_TIMEOUT),
    )
    store = dist.PrefixStore(f"call-{store.add(f'calls-of-{rank}', 1)}", store)
    is_last_arrival = store.add("arrivals", 1) == world_size
    deadline = time.monotonic() + timeout
    # Polled, because a `store.wait` that times out logs what looks like a network fault.
    while not (is_last_arrival or store.check(["decision"])) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    # The first proposal is the decision.
    if store.compare_set("decision", "", "shared" if is_last_arrival else "alone") == b"shared":
        return store, rank, world_size
    _log.warning(
        "Rank %d runs alone: not all %d ranks opened the run in %s within %g s. Set %s to a longer "
        "timeout in seconds, or to 0 to skip the wait.",
        *(rank, world_size, directory, timeout, TIMEOUT_VARIABLE),
    )
    return None


def _get_timeout_seconds() -> float:
    if text := os.environ.get(TIMEOUT_VARIABLE):
        with suppress(ValueError):
            if 0 <= float(text) < math.inf:
                return float(text)
        raise FoveateError(f"{TIMEOUT_VARIABLE} must be a number of seconds, got {text!r}.")
    if _has_default_group():
        return _USER_GROUP_TIMEOUT_SECONDS
    # torchrun starts each worker as a session leader, which a worker's subprocess is not.
    is_worker = not hasattr(os, "getsid") or os.getsid(0) == os.getpid()
    return _COMMAND_TIMEOUT_SECONDS if is_command_line() and is_worker else _SCRIPT_TIMEOUT_SECONDS


def _has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()

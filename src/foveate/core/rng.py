"""Counter-based random numbers: pure functions of one 64-bit key per image.

A stateful generator's output depends on earlier calls, hence on batch size, order and process
count. A hash of (key, counter) does not, and is the same on every device.
"""

import hashlib
import math
import pickle
import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from foveate.core.tracing import is_traced

# SplitMix64 (Steele et al. 2014), with its constants as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
_GPU_TYPES = ("cuda", "mps")
_is_seeded = ContextVar("is_seeded", default=False)


def _mix_bits(state: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        high_bits = (state >> shift).bitwise_and_((1 << (64 - shift)) - 1)
        state = high_bits.bitwise_xor_(state).mul_(factor)
    return state


@torch.compiler.assume_constant_result
def hash_to_key(*parts: object) -> int:
    """Hash the `repr` of `parts` to an int64 key that is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def derive_keys(keys: Tensor, *purpose: int | str) -> Tensor:
    """Return keys that are independent of `keys` and of those derived for any other `purpose`."""
    return _mix_bits(keys ^ hash_to_key(*purpose))


def get_nth_key(keys: Tensor, counter: Tensor | int) -> Tensor:
    """Return element `counter` of the SplitMix64 sequence that each key seeds."""
    offset = (counter + 1) * _INCREMENT
    if isinstance(offset, int):  # wrap around as int64 does
        offset = (offset + 2**63) % 2**64 - 2**63
    return _mix_bits(keys + offset)


def hash_images(pixels: Tensor) -> Tensor:
    """Return (N,) keys that depend only on each image's pixels, on any device."""
    indices = torch.arange(math.prod(pixels.shape[1:]), device=pixels.device)
    weights = _mix_bits((indices + 1) * _INCREMENT) | 1
    chunks = pixels.detach().flatten(1).split(max(1, 2**22 // len(weights)))
    return torch.cat(
        [(chunk.float().contiguous().view(torch.int32) * weights).sum(1) for chunk in chunks]
    )


def make_keys_unique(keys: Tensor) -> Tensor:
    """Hash each key with the number of its earlier duplicates, so that no two are equal."""
    ordered, order = keys.sort(stable=True)
    occurrences = torch.arange(len(keys), device=keys.device) - torch.searchsorted(ordered, ordered)
    return get_nth_key(keys, occurrences[order.argsort()])


@torch.compiler.disable
def generate_keys(count: int, device: torch.device) -> Tensor:
    """Return `count` unpredictable keys from the system's entropy.

    They come from torch's generator instead within `use_seed`, and in a traced graph, which would
    store the entropy as a constant.
    """
    if _is_seeded.get() or is_traced():
        seeds, counters = torch.rand(count, 2, device=device).mul(2**24).long().unbind(1)
        return get_nth_key(_mix_bits(seeds), counters)
    keys = [secrets.randbits(63) for _ in range(count)]
    return torch.tensor(keys, dtype=torch.int64, device=device)


def bits_to_uniform(words: Tensor) -> Tensor:
    """Map the low 23 bits of each integer to a float32 in the open interval (0, 1)."""
    return (words & (2**23 - 1)).float().add_(0.5).mul_(2.0**-23)


def sample_uniform(keys: Tensor, *shape: int) -> Tensor:
    """Return (len(keys), *shape) uniform samples in the open interval (0, 1)."""
    count = math.prod(shape)
    words = get_nth_key(keys[:, None], torch.arange((count + 1) // 2, device=keys.device))
    # Viewing an int64 as two int32 is much faster, but other runtimes cannot do it.
    half_words = (
        torch.stack([words, words >> 32], 2).flatten(1) if is_traced() else words.view(torch.int32)
    )
    return bits_to_uniform(half_words[:, :count]).reshape(keys.shape[0], *shape)


def sample_normal(keys: Tensor, *shape: int) -> Tensor:
    """Return (len(keys), *shape) standard normal samples."""
    return sample_uniform(keys, *shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))


def get_global_state(device: torch.device) -> bytes:
    """Return the serialised state of torch's, NumPy's and Python's global generators."""
    is_gpu = device.type in _GPU_TYPES
    gpu_state = torch.get_device_module(device).get_rng_state(device) if is_gpu else torch.empty(0)
    return pickle.dumps((torch.get_rng_state().numpy(), gpu_state.numpy(), get_non_torch_state()))


def get_non_torch_state() -> bytes:
    """Return the serialised state of NumPy's and Python's global generators."""
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))


@contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's global generators, and restore their state on exit."""
    numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
    token = _is_seeded.set(True)
    try:
        gpus = [device] if device.type in _GPU_TYPES else []
        with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            elif device.type == "mps":
                torch.mps.manual_seed(seed % 2**63)
            np.random.seed([seed % 2**32, seed // 2**32 % 2**32])
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        _is_seeded.reset(token)

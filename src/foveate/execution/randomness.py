"""Sources of a model's randomness, and how each image gets independent, repeatable samples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from foveate.core import rng
from foveate.data.batch import Batch

_SAMPLERS: dict[Any, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    torch.rand: (torch.empty, rng.sample_uniform),
    torch.randn: (torch.empty, rng.sample_normal),
    torch.rand_like: (torch.empty_like, rng.sample_uniform),
    torch.randn_like: (torch.empty_like, rng.sample_normal),
}


class Randomness(Enum):
    """Where a model gets its random numbers."""

    NONE = auto()
    KEYS = auto()  # `Batch.keys`, as in a foveation
    NOISE = auto()  # `torch.rand` or `randn` with a row for each image, which `KeyedNoise` replaces
    GLOBAL = auto()  # any other use of torch's, NumPy's or Python's global generator
    PRIVATE = auto()  # its own generator, which cannot be seeded

    @property
    def may_be_shared(self) -> bool:
        """Whether a batch may share one sample, so that each image needs a separate pass."""
        return self in (Randomness.GLOBAL, Randomness.PRIVATE)

    @contextmanager
    def use_image_keys(self, images: Batch) -> Iterator[None]:
        """Derive the model's random numbers from the keys of `images`, as far as possible."""
        if self in (Randomness.NONE, Randomness.KEYS):
            yield
            return
        keys = images.draw_keys()
        noise = KeyedNoise(keys) if self is Randomness.NOISE else nullcontext()
        with rng.use_seed(int(keys[0]), images.device), noise:
            yield


class KeyedNoise(TorchFunctionMode):
    """Fills each image's rows of `torch.rand` and `randn` from its key, whatever the batch."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__()
        self.keys = keys
        self.rows_per_image: list[int] = []  # for each intercepted call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SAMPLERS and not kwargs.keys() & {"generator", "requires_grad"}:
            allocate, sample = _SAMPLERS[func]
            output = allocate(*args, **kwargs)
            if output.ndim and len(output) % len(self.keys) == 0:
                self.rows_per_image.append(len(output) // len(self.keys))
                keys = rng.derive_keys(self.keys, "noise", len(self.rows_per_image))
                return output.copy_(sample(keys, output.numel() // len(keys)).view(output.shape))
        return func(*args, **kwargs)

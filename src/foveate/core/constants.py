"""Small constant tensors, created without a transfer from the host."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from foveate.core.tracing import is_compiled


def create_constant(like: Tensor, values: ArrayLike, dtype: torch.dtype | None = None) -> Tensor:
    """Return `like.new_tensor(values, dtype=dtype)`, for a few `values`.

    Each value is a kernel's argument, because a CUDA graph cannot capture a copy from the host.
    """
    if is_compiled():
        return torch.tensor(values, dtype=dtype or like.dtype, device=like.device)
    array = np.asarray(values)
    elements = [like.new_full((), value, dtype=dtype) for value in array.flatten().tolist()]
    return torch.stack(elements).view(array.shape)

"""Device selection."""

import os
import re
from itertools import chain

import torch
from torch import nn

from foveate.core.errors import require


def resolve_device(device: str | torch.device = "auto") -> torch.device:
    """Return the named device. "cuda" is this process's GPU, and so is "auto" if there is one."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    name = ("cuda" if gpu_count else "cpu") if device == "auto" else str(device)
    if name == "cuda" and gpu_count:
        local_rank = os.environ.get("LOCAL_RANK")
        index = torch.cuda.current_device() if local_rank is None else int(local_rank)
        name = f"cuda:{index % gpu_count}"
    available = ["cpu", *(f"cuda:{index}" for index in range(gpu_count))]
    if torch.backends.mps.is_available():
        available.append("mps")
    require(
        re.sub(r"^(cpu|mps):0$", r"\1", name) in available,
        f"There is no device {str(device)!r}. Available devices: {', '.join(available)}.",
    )
    return torch.device(name)


def get_device(model: nn.Module, default: torch.device | None = None) -> torch.device:
    """Return the device of the first parameter or buffer; without one, `default` or the CPU."""
    devices = (tensor.device for tensor in chain(model.parameters(), model.buffers()))
    return next(devices, default or torch.device("cpu"))

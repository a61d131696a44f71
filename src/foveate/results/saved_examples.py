"""An audit's adversarial examples, stored as NumPy files that are named by their digest."""

import hashlib
import io
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from foveate.core.errors import require
from foveate.runs.atomic import write_atomically


def save_example(run_path: Path, image: Tensor) -> str:
    """Store `image` unless it is stored already, and return its path relative to `run_path`."""
    np.save(buffer := io.BytesIO(), image.cpu().contiguous().numpy())
    relative_path = _get_relative_path(buffer.getvalue())
    if not (path := run_path / relative_path).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, buffer.getvalue())
    return relative_path


def load_example(run_path: Path, relative_path: str) -> Tensor:
    path = run_path / relative_path
    content = path.read_bytes() if path.is_file() else b""
    require(_get_relative_path(content) == relative_path, f"{path} is missing or damaged.")
    return torch.from_numpy(np.load(io.BytesIO(content)))


def _get_relative_path(content: bytes) -> str:
    digest = hashlib.sha256(content).hexdigest()
    return f"examples/{digest[:2]}/{digest[2:32]}.npy"

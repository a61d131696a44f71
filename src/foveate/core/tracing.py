"""Detection of graph tracing by `torch.export`, `torch.jit.trace` and `make_fx`."""

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode


def is_traced() -> bool:
    """Return whether the current forward pass is being recorded as a graph.

    If so, no shape or branch may depend on the data, and `len(tensor)` would fix the batch size.
    """
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return True
    return not torch.compiler.is_compiling() and get_proxy_mode() is not None


def is_compiled() -> bool:
    """Return whether the current forward pass is being traced or compiled."""
    return torch.compiler.is_compiling() or is_traced()

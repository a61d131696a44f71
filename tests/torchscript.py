"""TorchScript's constructors, which torch 2.16 no longer exports. Its modules still run."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["freeze", "script", "trace"]

"""Foveation as a defence against adversarial examples, and what it is worth."""

from typing import TYPE_CHECKING

import lazy_loader

# Importing torch takes seconds, which `foveate --help` should not pay. The names are in the stub.
if not TYPE_CHECKING:
    __getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

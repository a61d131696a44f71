"""Threat models: the sets of allowed adversarial examples, independent of models and attacks."""

from foveate.core.errors import FoveateError
from foveate.threats.base import Ball, Narrowed, Threat
from foveate.threats.eight_bit import EightBit
from foveate.threats.l1 import L1
from foveate.threats.l2 import L2
from foveate.threats.linf import Linf
from foveate.threats.masked import Masked
from foveate.threats.patch import AnyPatch

__all__ = ["L1", "L2", "AnyPatch", "Ball", "EightBit", "Linf", "Masked", "Narrowed", "Threat"]

Norm = str | Threat  # a name in BALLS, or a threat whose eps is ignored
BALLS: dict[str, Ball] = {str(ball): ball for ball in (Linf(), L2(), L1(), AnyPatch())}


def create_threat(norm: Norm, eps: float | None = None) -> Threat:
    """Return the threat that `norm` names, with the budget `eps` (None is unbounded)."""
    if isinstance(norm, list | tuple | set):
        raise FoveateError(f"norm takes one threat in each call, got {norm!r}.")
    threat = BALLS.get(norm) if isinstance(norm, str) else norm
    if not isinstance(threat, Threat):
        raise FoveateError(f"norm must be {', '.join(BALLS)} or a Threat, got {norm!r}.")
    return threat.at(eps)

"""Recovery of the logits behind a final softmax, sigmoid or argmax, which may have saturated."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from foveate.core.dispatch import OperatorMode

_aten = torch.ops.aten
# The inverse temperature of each head operator. argmax is a softmax at a very low temperature.
_INVERSE_TEMPERATURES: dict[object, int] = {
    _aten._softmax: 1,
    _aten.softmax: 1,
    _aten.sigmoid: 1,
    _aten.exp: 1,
    _aten.argmax: 2**20,
}


class HeadRecorder(OperatorMode):
    """Records the inputs of head operators in one forward pass, even inside TorchScript."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[tuple[Tensor, int]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        scale = _INVERSE_TEMPERATURES.get(getattr(func, "overloadpacket", None))
        if scale and args[0].is_floating_point() and sum(bool(n > 1) for n in args[0].shape) <= 2:
            self.inputs.append((args[0], scale))
        return func(*args, **kwargs or {})

    def find_logits(self, scores: Tensor) -> tuple[int, Tensor] | None:
        """Return the index and value of the recorded logits that reproduce `scores`, if any do."""
        tolerance, scores = get_rounding_tolerance(scores), scores.detach().float()

        def is_close(actual: Tensor, expected: Tensor) -> bool:
            return actual.shape == expected.shape and torch.allclose(
                actual.float(), expected, rtol=0, atol=tolerance, equal_nan=True
            )

        for index, logits in self._list_candidates(*scores.shape):
            softmax = expand_binary_logits(logits.detach()).softmax(1)
            pairs = (logits.detach().sigmoid(), scores), (softmax, scores), (softmax, scores.exp())
            if any(is_close(*pair) for pair in pairs):
                return index, expand_binary_logits(logits)
        return None

    def get_logits(self, scores: Tensor, index: int) -> Tensor:
        """Return the logits at an `index` from `find_logits`. A trace has no values to compare."""
        return expand_binary_logits(dict(self._list_candidates(*scores.shape))[index])

    def _list_candidates(self, image_count: int, class_count: int) -> Iterator[tuple[int, Tensor]]:
        """Yield the logits of an ensemble's mean probability, then each input, the last first."""
        inputs = [
            scale * x.to(torch.promote_types(x.dtype, torch.float32)).reshape(image_count, -1)
            for x, scale in self.inputs
            if image_count and x.numel() in (image_count, image_count * class_count)
        ]
        members = [logits for logits in inputs if logits.shape[1] == class_count > 1]
        if len(members) > 1:
            yield -1, torch.stack(members).log_softmax(2).logsumexp(0)
        yield from enumerate(reversed(inputs))


def expand_binary_logits(logits: Tensor) -> Tensor:
    """Convert (N, 1) logits to (N, 2). Logits with more columns are returned unchanged."""
    return torch.cat([-logits / 2, logits / 2], 1) if logits.shape[1] == 1 else logits


def get_rounding_tolerance(probabilities: Tensor) -> float:
    return max(1e-5, 2 * torch.finfo(probabilities.dtype).eps)

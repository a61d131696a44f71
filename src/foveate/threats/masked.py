"""The restriction of a threat to a mask of pixels."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from foveate.core.errors import require
from foveate.data.batch import Batch
from foveate.threats.base import Narrowed


@dataclass
class Masked(Narrowed):
    """The examples in the threat `within` that change only the pixels in `mask`.

    Args:
        mask: True where pixels may change: (H, W), (N, H, W), or an NCHW shape that broadcasts.
    """

    mask: Tensor

    def __post_init__(self) -> None:
        self.mask = torch.as_tensor(self.mask)

    def fitted(self, source: Batch) -> Self:
        mask, shape = self.mask.to(source.device), source.pixels.shape
        require(((mask == 0) | (mask == 1)).all(), "mask must hold only 0 and 1, or booleans.")
        require(
            not (mask.ndim == 3 and len(mask) == shape[1] > 1),
            f"A mask of shape {tuple(mask.shape)} could have a row for each image or for each "
            "channel. Give it four dimensions.",
        )
        mask = mask[:, None] if mask.ndim == 3 else mask
        size_pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
        require(
            mask.ndim in (2, 4) and all(size in (1, expected) for size, expected in size_pairs),
            f"A mask of shape {tuple(self.mask.shape)} does not fit images of {tuple(shape)}.",
        )
        return replace(super().fitted(source), mask=mask.bool().expand(shape))

    def project(self, pixels: Tensor, source: Tensor) -> Tensor:
        return super().project(pixels.where(self.mask, source), source)

    def contains(self, pixels: Tensor, source: Tensor) -> Tensor:
        return super().contains(pixels, source) & (self.mask | (pixels == source)).all((1, 2, 3))

    def restrict(self, delta: Tensor) -> Tensor:
        return super().restrict(delta).where(self.mask, 0)

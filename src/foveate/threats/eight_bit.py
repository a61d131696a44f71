"""The restriction of a threat to images that an 8-bit file can store."""

import torch
from torch import Tensor

from foveate.data.per_image import unsqueeze_chw
from foveate.threats.base import Narrowed
from foveate.threats.linf import Linf


class EightBit(Narrowed):
    """The examples in `within` whose values are multiples of 1/255, as the clean images' are."""

    def contains(self, pixels: Tensor, source: Tensor) -> Tensor:
        is_quantized = ((255 * pixels - (255 * pixels).round()).abs() < 1e-3).all((1, 2, 3))
        return super().contains(pixels, source) & is_quantized

    def rounded(self, pixels: Tensor, source: Tensor) -> Tensor:
        """Round an attack's continuous `pixels` away from `source`, as far as the budget allows."""
        levels, delta = (255 * source).round(), 255 * (pixels - source)
        is_linf = isinstance(self.ball, Linf)
        max_levels = int(255 * min(self.budget, 1) + 1e-4) if is_linf else 255

        def quantize_with_offset(offset: Tensor) -> Tensor:
            magnitudes = (delta.abs() + unsqueeze_chw(offset)).floor_().clamp_(max=max_levels)
            return magnitudes.copysign_(delta).add_(levels).clamp_(0, 255).div_(255)

        offset = pixels.new_zeros(len(pixels))
        if is_linf:
            return quantize_with_offset(offset + 0.5)
        # In other norms most changes are under half a level, which rounding to nearest would lose.
        # Bisect for the largest offset that stays within the budget.
        for bit in range(1, 11):
            candidate = offset + 0.5**bit
            norms = self.size(quantize_with_offset(candidate) - source)
            offset = torch.where(norms <= self.budget, candidate, offset)
        return quantize_with_offset(offset)

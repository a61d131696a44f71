"""Each image's best example so far, tracked on the device."""

from dataclasses import dataclass

from torch import Tensor

from foveate.data.per_image import PerImageRecord, unsqueeze_chw


@dataclass
class BestExample(PerImageRecord):
    pixels: Tensor
    loss: Tensor

    def keep_improvements(self, pixels: Tensor, loss: Tensor) -> Tensor:
        """Store `pixels` where the (N,) `loss` is the lowest so far, and return that mask."""
        is_better = loss < self.loss
        self.pixels = pixels.where(unsqueeze_chw(is_better), self.pixels)
        self.loss = loss.where(is_better, self.loss)
        return is_better

"""R-Blur (Shah et al. 2023), computed on the image pyramid of Geisler and Perry (1998)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.core.errors import require_range
from foveate.data.batch import Batch
from foveate.foveations.controls import add_gaussian_noise
from foveate.foveations.gaze import Gaze, offsets_from
from foveate.foveations.resample import resize_images


@dataclass(frozen=True)
class PeripheralBlur(Gaze):
    """A `Gaze` that adds Gaussian noise, then blur and desaturation that grow with eccentricity.

    Args:
        noise: Standard deviation of the noise, in [0, 1] pixel units.
        blur: At d pixels from the fixation, detail finer than `blur` * d pixels is lost. In [0, 1].
        fade: Saturation is multiplied by exp(-`fade` * d / the view's longer side). In [0, 100].
    """

    noise: float = 0.125
    blur: float = 0.08
    fade: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("noise", self.noise, 0, 1)
        require_range("blur", self.blur, 0, 1)
        require_range("fade", self.fade, 0, 100)

    def see(self, views: Batch, points: Tensor) -> Tensor:
        height, width = views.pixels.shape[2:]

        def compute_eccentricity(level: Tensor) -> Tensor:
            dx, dy = offsets_from(points, level.shape[2:])
            return ((dx * width).square() + (dy * height).square()).sqrt_()[:, None]

        pyramid = [add_gaussian_noise(views, self.noise)]
        while 2 ** (len(pyramid) - 1) < self.blur * math.hypot(height, width):
            rows, columns = pyramid[-1].shape[2:]
            pyramid.append(resize_images(pyramid[-1], ((rows + 1) // 2, (columns + 1) // 2)))
        blurred = pyramid.pop()
        for octave, level in reversed(list(enumerate(pyramid))):
            weight = (compute_eccentricity(level) * (self.blur / 2**octave)).clamp_(1, 2).log2_()
            blurred = level.lerp(resize_images(blurred, (level.shape[2], level.shape[3])), weight)
        saturation = torch.exp(compute_eccentricity(blurred) * (-self.fade / max(height, width)))
        return blurred.mean(1, keepdim=True).lerp(blurred, saturation)

"""Spatially uniform noise and blur: controls against which a foveation is measured."""

from dataclasses import dataclass

from torch import Tensor

from foveate.core import rng
from foveate.core.errors import require, require_range
from foveate.data.batch import Batch
from foveate.foveations.base import Fixations, Framing
from foveate.foveations.crops import CenterCrop, repeat_center_crop
from foveate.foveations.resample import resize_images


@dataclass(frozen=True)
class Noise(CenterCrop):
    """Gaussian noise on the network's input.

    Args:
        fixations: Number of views, each with independent noise.
        sigma: Standard deviation, in [0, 1] pixel units. The result is not clipped.
    """

    fixations: int = 5
    sigma: float = 0.125

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("sigma", self.sigma, 0, 1)

    def apply(self, images: Batch, fixations: Fixations, framing: Framing) -> Batch:
        views = repeat_center_crop(images, fixations, framing)
        return views.with_pixels(add_gaussian_noise(views, self.sigma))


@dataclass(frozen=True)
class Blur(CenterCrop):
    """The network's input, downsampled by `factor` (at least 1) and upsampled again."""

    factor: float = 3.0

    def __post_init__(self) -> None:
        require(self.factor >= 1, f"factor must be at least 1, got {self.factor}.")

    def apply(self, images: Batch, fixations: Fixations, framing: Framing) -> Batch:
        views = repeat_center_crop(images, fixations, framing)
        height, width = (max(1, round(side / self.factor)) for side in framing.size)
        downsampled = resize_images(views.pixels, (height, width))
        return views.with_pixels(resize_images(downsampled, framing.size))


def add_gaussian_noise(views: Batch, sigma: float) -> Tensor:
    """Return the pixels plus noise. Clipping the sum would mask part of the gradient."""
    if not sigma:
        return views.pixels
    noise = rng.sample_normal(rng.derive_keys(views.draw_keys(), "noise"), *views.pixels.shape[1:])
    return views.pixels.add(noise, alpha=sigma)

"""Saliency maps, their centroids, and the crops that Luo et al. centre on them."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveate.core import rng
from foveate.core.errors import require
from foveate.data.batch import Batch
from foveate.foveations.base import Framing
from foveate.foveations.crops import RandomCrop
from foveate.foveations.resample import resample_boxes
from foveate.modules.logits import run_forward
from foveate.modules.modes import disable_unblocking, use_eval_mode

Saliency = str | Callable[[Tensor], Tensor]
_MAP_SIZE = (16, 16)
_KMEANS_ITERATIONS = 8


@dataclass(frozen=True)
class SaliencyCrop(RandomCrop):
    """A `RandomCrop` whose crops are centred on saliency centroids, then shifted into the image.

    Gradients pass through the crops and treat the centroids as constants.

    Args:
        saliency: `features` (the norm of the model's last feature map), `spectral` (the spectral
            residual), or a callable from NCHW images to (N, h, w) maps.
    """

    needs_saliency: ClassVar[bool] = True

    saliency: Saliency = "features"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_saliency(self.saliency)

    def choose_corners(
        self, images: Batch, extents: Tensor, framing: Framing, model: nn.Module
    ) -> Tensor:
        centers = find_salient_points(images, framing, model, self.saliency, self.fixations)
        return (centers - extents / 2).clamp_min(0).minimum(images.frames()[:, None, 2:] - extents)


def check_saliency(saliency: Saliency) -> None:
    require(
        callable(saliency) or saliency in ("features", "spectral"),
        f"saliency must be 'features', 'spectral' or a callable, got {saliency!r}.",
    )


def find_salient_points(
    images: Batch, framing: Framing, model: nn.Module, saliency: Saliency, count: int
) -> Tensor:
    """Return the (N, count, 2) x and y of the saliency centroids, in source pixels."""
    maps = compute_saliency_maps(images, framing, model, saliency)
    return compute_centroids(maps, count) * images.frames()[:, None, 2:]


@torch.compiler.disable
@torch.no_grad()
@disable_unblocking()
def compute_saliency_maps(
    images: Batch, framing: Framing, model: nn.Module, saliency: Saliency
) -> Tensor:
    """Return (N, 16, 16) saliency maps of the uncropped images, each with a minimum of zero."""
    boxes, max_size = images.frames(), images.pixels.shape[2:]
    pixels = resample_boxes(images, boxes, framing.size, framing.interpolation, max_size=max_size)
    if callable(saliency):
        maps = saliency(pixels)
        require(
            maps.ndim in (3, 4) and maps.shape[0] == pixels.shape[0],
            f"A saliency callable must return (N, h, w) maps, got {tuple(maps.shape)}.",
        )
    elif saliency == "features":
        keys = rng.derive_keys(images.draw_keys(), "saliency")
        maps = compute_feature_energy(model, Batch.wrap(pixels).with_keys(keys))
    else:
        maps = compute_spectral_residual(pixels)
    maps = maps.float().reshape(pixels.shape[0], 1, *maps.shape[-2:])
    maps = F.interpolate(maps, _MAP_SIZE, mode="bilinear", antialias=True)[:, 0]
    return maps - maps.amin((1, 2), keepdim=True)


def compute_feature_energy(model: nn.Module, views: Batch) -> Tensor:
    """Return the L2 norm over channels of the last feature map, or else the spectral residual."""
    last_map: Tensor | None = None

    def record_feature_map(module: nn.Module, inputs: object, output: object) -> None:
        nonlocal last_map
        if isinstance(output, Tensor) and (feature_map := _convert_to_nchw(output)) is not None:
            last_map = feature_map

    with ExitStack() as hooks, use_eval_mode(model):
        for layer in model.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(record_feature_map))
        run_forward(model, views.copied())
    if last_map is None or last_map.shape[0] != views.pixels.shape[0]:
        return compute_spectral_residual(views.pixels)
    return last_map.float().square().sum(1).sqrt()


def _convert_to_nchw(features: Tensor) -> Tensor | None:
    """Convert an NCHW map, an NHWC map or transformer tokens. Return None for anything else."""
    if features.ndim == 4:
        is_channels_last = features.shape[1] == features.shape[2] < features.shape[3]
        feature_map = features.permute(0, 3, 1, 2) if is_channels_last else features
        return feature_map if min(feature_map.shape[2:]) > 1 else None
    if features.ndim == 3 and (side := math.isqrt(features.shape[1])) > 1:
        return features[:, -side * side :].mT.unflatten(2, (side, side))  # class tokens come first
    return None


def compute_spectral_residual(images: Tensor) -> Tensor:
    """Return the (N, 64, 64) spectral residual saliency of Hou and Zhang (2007)."""
    gray = F.interpolate(images.mean(1, keepdim=True), (64, 64), mode="bilinear", antialias=True)
    spectrum = torch.fft.fft2(gray)
    log_amplitude = spectrum.abs().add(1e-3).log()
    local_mean = F.avg_pool2d(F.pad(log_amplitude, (1, 1, 1, 1), mode="circular"), 3, stride=1)
    return torch.fft.ifft2(spectrum * (-local_mean).exp()).abs().square()[:, 0]


def compute_centroids(maps: Tensor, count: int) -> Tensor:
    """Return (N, count, 2) x and y in [0, 1], by k-means weighted with the (N, h, w) `maps`."""
    y, x = ((torch.arange(side, device=maps.device) + 0.5) / side for side in maps.shape[1:])
    cells = torch.cartesian_prod(y, x).flip(1)
    weights = maps.flatten(1).nan_to_num() + 1e-12

    def compute_squared_distances(points: Tensor) -> Tensor:
        return (points[:, :, None] - cells).square().sum(3)

    points = cells[weights.argmax(1)][:, None]
    for _ in range(count - 1):  # k-means++ initialisation, with argmax instead of sampling
        farthest = (weights * compute_squared_distances(points).amin(1)).argmax(1)
        points = torch.cat([points, cells[farthest][:, None]], 1)
    for _ in range(_KMEANS_ITERATIONS):
        nearest = compute_squared_distances(points).argmin(1, keepdim=True)
        mass = weights[:, None] * (nearest == torch.arange(count, device=maps.device)[:, None])
        total = mass.sum(2, keepdim=True)
        points = torch.where(total > 0, (mass[..., None] * cells).sum(2) / total, points)
    return points

"""Retinal sampling (Vuyyuru et al. 2020): dense at the fixation, sparse in the periphery."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foveate.core.errors import require_range
from foveate.data.batch import Batch
from foveate.foveations.gaze import Gaze, offsets_from


@dataclass(frozen=True)
class Retinal(Gaze):
    """A `Gaze` that magnifies the fovea. The fixation and the frame's edges do not move.

    Args:
        strength: Sample spacing grows by exp(`strength`) from fixation to edge. In [0.1, 10].
    """

    strength: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("strength", self.strength, 0.1, 10)

    def see(self, views: Batch, points: Tensor) -> Tensor:
        dx, dy = offsets_from(points, views.pixels.shape[2:])
        x, y = points[:, :, None, None].unbind(1)
        radius = torch.maximum(  # 0 at the fixation, 1 at the frame's edge
            dx / torch.where(dx > 0, 1 - x, -x), dy / torch.where(dy > 0, 1 - y, -y)
        ).clamp_min_(1e-4)
        warped_radius = (self.strength * radius).exp_().sub_(1)  # several times faster than expm1
        scale = warped_radius.div_(radius).mul_(2 / math.expm1(self.strength))
        grid = torch.stack([(dx * scale).add_(2 * x - 1), (dy * scale).add_(2 * y - 1)], 1)
        return F.grid_sample(
            views.pixels, grid.movedim(1, 3), padding_mode="border", align_corners=False
        )

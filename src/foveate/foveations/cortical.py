"""Cortical fixations (Vuyyuru et al. 2020): concentric crops, all resampled to one size."""

from dataclasses import dataclass
from typing import ClassVar

from foveate.core.constants import create_constant
from foveate.core.errors import require
from foveate.data.batch import Batch
from foveate.foveations.base import Fixations, Framing, make_boxes
from foveate.foveations.gaze import PointFoveation, compute_frame
from foveate.foveations.resample import resample_boxes

_CROP_SCALES = (1 / 6, 1 / 3, 2 / 3, 1)  # the paper's 40, 80, 160 and 240 px


@dataclass(frozen=True)
class Cortical(PointFoveation):
    """A 2 x 2 mosaic of concentric crops, narrowest first. `train` gives each its own branch.

    A crop that would leave the frame is shifted into it. `Gaze` describes the other settings.

    Args:
        widest: Side of the widest crop as a fraction of the frame, in (0, 1].
    """

    tiles: ClassVar[int] = 2

    widest: float = 0.75

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 < self.widest <= 1, f"widest must be in (0, 1], got {self.widest}.")

    def apply(self, images: Batch, fixations: Fixations, framing: Framing) -> Batch:
        image_indices, _ = fixations.present()
        origin, extent = (part[image_indices] for part in compute_frame(images, framing))
        sides = extent * self.widest * create_constant(extent, _CROP_SCALES)[:, None]
        corners = fixations.centres.reshape(-1, 1, 2) - sides / 2
        boxes = make_boxes(corners.clamp(origin, origin + extent - sides), sides).flatten(0, 1)
        height, width = framing.size
        tile_size = (height + 1) // 2, (width + 1) // 2
        sources = image_indices.repeat_interleave(len(_CROP_SCALES))
        max_size = framing.get_max_crop_size(images)
        max_size = max_size and [self.widest * side for side in max_size]
        crops = resample_boxes(images, boxes, tile_size, framing.interpolation, sources, max_size)
        mosaic = crops.unflatten(0, (-1, 2, 2)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        return Batch.wrap(mosaic[..., :height, :width]).with_keys(fixations.view_keys().flatten())

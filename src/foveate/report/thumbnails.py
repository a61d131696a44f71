"""JPEG thumbnails of images and perturbations."""

import io

from PIL import ImageDraw
from torch import Tensor

from foveate.data.images import to_pillow

BOX_COLORS = ("#F0E442", "#56B4E9", "#FF6F91", "#2EE6A8", "#FFFFFF")


def amplify_perturbation(delta: Tensor) -> Tensor:
    """Rescale each (C, H, W) perturbation to fill [0, 1], with zero at 0.5."""
    return 0.5 + delta / (2 * delta.abs().amax((-3, -2, -1), keepdim=True).clamp_min(1e-12))


def encode_thumbnail(image: Tensor, boxes: Tensor | None = None, side: int = 256) -> bytes:
    """Return a JPEG whose longest side is `side` px, with (N, 4) `boxes` in pixels drawn on it."""
    thumbnail = to_pillow(image).convert("RGB")
    scale = side / max(thumbnail.size)
    thumbnail = thumbnail.resize([max(1, round(length * scale)) for length in thumbnail.size])
    canvas = ImageDraw.Draw(thumbnail)
    scaled_boxes = [] if boxes is None else (boxes[~boxes[:, 0].isnan()] * scale).tolist()
    for index, (x0, y0, x1, y1) in enumerate(scaled_boxes):
        color = BOX_COLORS[index % len(BOX_COLORS)]
        canvas.rectangle([min(x0, x1), y0, max(x0, x1), y1], outline=color, width=2)
    thumbnail.save(buffer := io.BytesIO(), "JPEG", quality=88)
    return buffer.getvalue()

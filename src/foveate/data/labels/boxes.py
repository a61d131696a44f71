"""Parse annotated bounding boxes, and transform them to the coordinates of the decoded image."""

import math
import re

import torch
from torch import Tensor

from foveate.core.errors import FoveateError, require, spell_option
from foveate.data.base import Box, BoxFrame, Entry
from foveate.data.images import DecodedImage


def parse_box(cells: list[str], separator: str = ",", is_xywh: bool = False) -> Box:
    """Parse four cells of a table with `separator`. Error texts become `Entry.box_fault`."""
    # "12,5" can only be 12.5, but the comma in "1,234" may separate thousands. So may the point
    # in "1.234" if the separator is ";", which indicates a locale with decimal commas.
    ambiguous = r"[1-9]\d{0,2}[.,]\d{3}" if separator == ";" else r"[1-9]\d{0,2},\d{3}"
    for cell in cells:
        require(not re.fullmatch(ambiguous, cell), f"{cell} could be thousands or a decimal")
    try:
        numbers = [float("".join(cell.split()).replace(",", ".")) for cell in cells]
        left, top, right, bottom = filter(math.isfinite, numbers)
    except ValueError:
        raise FoveateError(f"{' '.join(cells)!r:.80} is not four numbers") from None
    is_normalized = max(numbers) <= 1 and any(number % 1 for number in numbers)
    require(not is_normalized, "it is in shares of the image, and must be in pixels")
    if is_xywh:
        right, bottom = left + right - 1, top + bottom - 1
    return left, top, right, bottom


def transform_boxes(entry: Entry, image: DecodedImage, frame: BoxFrame | None = None) -> Tensor:
    """Return the (K, 4) edges of `entry.boxes` on the upright, downscaled `image`, in pixels."""
    require(entry.box_fault is None, str(entry.box_fault))
    edges = torch.tensor(entry.boxes).reshape(-1, 4) + torch.tensor([0.0, 0, 1, 1])
    if not entry.boxes:
        return edges
    size = image.stored_size
    sizes = {"stored": size, "upright": size[::-1] if image.orientation > 4 else size}
    known_frame = "stored" if image.orientation == 1 else frame or entry.box_frame
    frames = [known_frame] if known_frame else list(sizes)
    if entry.annotated_size:
        frames = [name for name in frames if sizes[name] == entry.annotated_size]
        require(frames, f"its boxes were drawn on an image of size {entry.annotated_size}")
    frames = [name for name in frames if _is_within_bounds(edges, sizes[name])]
    require(frames, f"a box is empty or lies outside the {size[0]} x {size[1]} image")
    require(
        len(frames) == 1,
        "its boxes fit the image both before and after EXIF orientation; set "
        f"{spell_option('--box-frame')} to stored or upright",
    )
    normalized = (edges / torch.tensor(sizes[frames[0]] * 2)).clamp(0, 1)
    if frames[0] == "stored":
        normalized = _apply_orientation(normalized, image.orientation)
    height, width = image.pixels.shape[1:]
    return normalized * torch.tensor([width, height, width, height])


def _is_within_bounds(edges: Tensor, size: tuple[int, int]) -> bool:
    start, end, limit = edges[:, :2], edges[:, 2:], torch.tensor(size)
    # One pixel of tolerance, for tools that write exclusive maxima.
    return bool(((start >= 0) & (start < end) & (start < limit) & (end <= limit + 1)).all())


def _apply_orientation(normalized: Tensor, orientation: int) -> Tensor:
    left, top, right, bottom = normalized.unbind(1)
    if orientation > 4:
        left, top, right, bottom = top, left, bottom, right
    if orientation in (2, 3, 6, 7):
        left, right = 1 - right, 1 - left
    if orientation in (3, 4, 7, 8):
        top, bottom = 1 - bottom, 1 - top
    return torch.stack([left, top, right, bottom], 1)

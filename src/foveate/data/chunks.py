"""Group decoded entries into chunks, which are the unit of work of a run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from foveate.data.arrays import match_channels
from foveate.data.base import Problem
from foveate.data.batch import Batch

_PADDING_ALLOWANCE = 2**18  # this many padding pixels cost less than another batch


@dataclass(frozen=True)
class DecodedEntry:
    name: str
    pixels: Tensor | None = None  # (C, H, W), or None if the entry is skipped
    boxes: Tensor | None = None
    id: int = 0
    label: int | None = None
    problem: Problem | None = None
    content_key: str | None = None

    @property
    def size(self) -> tuple[int, int]:
        return (0, 0) if self.pixels is None else (self.pixels.shape[1], self.pixels.shape[2])

    @property
    def area(self) -> int:
        return self.size[0] * self.size[1]


@dataclass(frozen=True)
class Chunk:
    """A batch of decoded entries. Each entry is in `names`, or is skipped and in `problems`."""

    names: list[str]
    images: Batch | None  # None if every entry is skipped
    labels: Tensor | None  # None if any image has no label
    problems: list[Problem]
    content_keys: Mapping[str, str] = field(default_factory=dict)  # by name, if requested

    @staticmethod
    def from_entries(entries: Sequence[DecodedEntry]) -> "Chunk":
        problems = [entry.problem for entry in entries if entry.problem]
        usable = [entry for entry in entries if entry.pixels is not None]
        if not usable:
            return Chunk([], None, None, problems)
        rows = ((entry.name, entry.pixels, entry.boxes, entry.id, entry.label) for entry in usable)
        names, pixels, boxes, ids, labels = zip(*rows, strict=True)
        images = Batch.of(match_channels(pixels), boxes, ids)
        label_tensor = None if None in labels else torch.tensor(labels)
        content_keys = {entry.name: entry.content_key for entry in usable if entry.content_key}
        return Chunk(list(names), images, label_tensor, problems, content_keys)

    def __getitem__(self, rows: slice) -> "Chunk":
        assert self.images is not None
        labels = None if self.labels is None else self.labels[rows]
        return Chunk(self.names[rows], self.images[rows], labels, [])


def group_consecutive(
    entries: Iterable[DecodedEntry], max_images: int, max_pixels: float, initial: int | None = None
) -> Iterator[list[DecodedEntry]]:
    """Yield groups of consecutive entries, ending each at `max_images` or at `max_pixels`.

    With `initial`, a group has at most that many images more than all earlier groups together.
    """
    group: list[DecodedEntry] = []
    image_count = pixel_count = 0
    limit = max_images if initial is None else initial
    for entry in entries:
        if entry.area and (image_count == min(max_images, limit) or pixel_count >= max_pixels):
            yield group
            limit += image_count
            group, image_count, pixel_count = [], 0, 0
        group.append(entry)
        image_count += bool(entry.area)
        pixel_count += entry.area
    if group:
        yield group


def group_by_size(entries: Sequence[DecodedEntry]) -> Iterator[list[DecodedEntry]]:
    """Yield groups in which padding each image to the largest at most doubles the pixel count."""
    indices: list[int] = []
    image_count = pixel_count = height = width = 0
    for index, entry in sorted(enumerate(entries), key=lambda pair: pair[1].area):
        padded_count = (image_count + 1) * max(height, entry.size[0]) * max(width, entry.size[1])
        if image_count and padded_count > 2 * (pixel_count + entry.area) + _PADDING_ALLOWANCE:
            yield [entries[i] for i in sorted(indices)]
            indices, image_count, pixel_count, height, width = [], 0, 0, 0, 0
        indices.append(index)
        image_count += bool(entry.area)
        pixel_count += entry.area
        height, width = max(height, entry.size[0]), max(width, entry.size[1])
    yield [entries[i] for i in sorted(indices)]

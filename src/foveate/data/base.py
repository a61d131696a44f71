"""The `Source` interface, and the `Entry` that a source returns for each image."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Label = str | int | None
Box = tuple[float, float, float, float]
BoxFrame = Literal["stored", "upright"]
# A path, arrays, a torch or Hugging Face data set, a `DataLoader`, a `Source` or a `Dataset`.
Data = Any


@dataclass(frozen=True, slots=True)
class Entry:
    """One image with its annotations, before decoding.

    Args:
        name: Unique within the source. For a file, its POSIX path relative to the data's root.
        image: A `Path`, encoded bytes, a Pillow image, or a uint8 or [0, 1] array or tensor.
        label: A class name or a class index, which refers to `Source.classes` if that is set.
        boxes: `(xmin, ymin, xmax, ymax)` of each object, as inclusive zero-based pixel indices.
        box_frame: Whether `boxes` refer to the pixels before ("stored") or after ("upright") the
            EXIF orientation is applied. None infers it.
        annotated_size: `(width, height)` in pixels of the image that `boxes` were drawn on.
        fault: Why the entry is unusable. It is then skipped and reported.
        box_fault: Why the entry's box annotations are unusable.
    """

    name: str
    image: Any
    label: Label = None
    boxes: tuple[Box, ...] = ()
    box_frame: BoxFrame | None = None
    annotated_size: tuple[int, int] | None = None
    # Both texts are hashed into stored identities, so rewording one invalidates stored runs.
    fault: str | None = None
    box_fault: str | None = None


@dataclass(frozen=True)
class Problem:
    """An error in one entry, for the report. If `skipped` is False, only its boxes were dropped."""

    file: str
    reason: str
    skipped: bool = True


class Source(ABC):
    """A collection of images that are addressed by name.

    Implement `names` and `read`. `Dataset` adds sampling, decoding, resuming and sharding.
    """

    classes: Sequence[str] | None = None  # the class name of each integer label
    unusable: Collection[str] = ()  # names of entries whose `fault` is known without reading them

    @abstractmethod
    def names(self) -> Sequence[str]:
        """Return a unique name for each image, in the same order on every run."""

    @abstractmethod
    def read(self, name: str) -> Entry:
        """Return the entry for `name`, identical on every call. Only one thread calls this."""


class NumberedSource(Source):
    """A source whose entry names are zero-padded `indices`, which sort in numeric order."""

    indices: Sequence[int]

    def names(self) -> list[str]:
        return [f"{index:06}" for index in self.indices]

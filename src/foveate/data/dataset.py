"""A selection of a source's images, with label resolution and chunked decoding."""

import hashlib
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched, islice
from pathlib import Path

import torch

from foveate.core import rng
from foveate.core.errors import FoveateError, require, require_range
from foveate.data.base import BoxFrame, Data, Entry, Label, Problem, Source
from foveate.data.batch import Batch
from foveate.data.chunks import Chunk, DecodedEntry, group_by_size, group_consecutive
from foveate.data.identity import EntryIdentity, compute_content_key, compute_image_digest
from foveate.data.images import (
    DEFAULT_LONGEST_SIDE,
    FULL_RESOLUTION,
    UnreadableImageError,
    decode_image,
)
from foveate.data.labels.boxes import transform_boxes
from foveate.data.labels.classes import Classes, drop_missing_values, match_class_names
from foveate.data.labels.columns import ColumnNames
from foveate.data.sources.factory import open_source
from foveate.data.sources.files import FileSource

BUNDLED_PHOTOS = Path(__file__).parent / "photos"
CHUNK_PIXELS = 2**23  # 32 photos of 512 x 512
_PROBE_COUNT = 16  # entries that are read to detect the label type, image shape and channels


@dataclass(frozen=True)
class Dataset:
    """An immutable selection of images from a `Source`. Create one with `Dataset.open`.

    Args:
        source: Provides the entries.
        names: The selected entries, in order.
        classes: The model's classes. Without them, chunks have no labels.
        longest_side: Larger images are downscaled to this many pixels.
        channels: 1 or 3. None reads files as RGB, and leaves other images unchanged.
        needs_labels: Skip and report entries without a label.
        needs_boxes: Skip and report entries without a valid box.
        box_frame: Overrides `Entry.box_frame` for all entries.
        prepare: Transforms each image as a batch of one, before padding, which saves memory.
        chunk_pixels: The pixel count at which `alike` ends a chunk.
        title: The name of the data's file or directory.
        needs_content_keys: Compute a digest of each image's pixels, for pairing runs.
        restriction: If `classes` is a subset of the model's classes, all of them and the
            subset's indices.
    """

    source: Source
    names: list[str]
    classes: Classes | None = None
    longest_side: int = DEFAULT_LONGEST_SIDE
    channels: int | None = None
    needs_labels: bool = False
    needs_boxes: bool = False
    box_frame: BoxFrame | None = None
    prepare: Callable[[Batch], Batch] | None = None
    chunk_pixels: int = CHUNK_PIXELS
    title: str = ""
    needs_content_keys: bool = False
    restriction: tuple[Classes, list[int]] | None = None
    # The cache of `compute_identities`, which copies share.
    _marks: dict[str, EntryIdentity] = field(default_factory=dict, repr=False)

    @staticmethod
    def open(
        data: Data,
        classes: Classes | Sequence[str] | None = None,
        *,
        first: int | None = None,
        file_column: str | None = None,
        label_column: str | None = None,
    ) -> "Dataset":
        """Select all images of `data`, in its standard order.

        Args:
            data: A path, `(images, labels)`, a torch or Hugging Face data set, a `DataLoader`, a
                `Source` or a `Dataset`. A path may name a split, as in `mnist.npz:test`.
            classes: Class names in the model's order, for a model that has none.
            first: The maximum number of images to read from a stream.
            file_column: The table column of the images, if it is not detected.
            label_column: The table column of the labels, if it is not detected.

        Raises:
            FoveateError: If `data` is empty, ambiguous or unsupported, or has duplicate names.
        """
        classes = Classes(tuple(classes)) if isinstance(classes, Sequence) else classes
        if isinstance(data, Dataset):
            return replace(data, classes=classes or data.classes, _marks={})
        source = open_source(data, first, ColumnNames(file_column, label_column))
        names = list(source.names())
        require(names, "The data contains no images.")
        require(len(set(names)) == len(names), "The data contains two images with the same name.")
        title = Path(data).resolve().name if isinstance(data, str | Path) else ""
        return Dataset(source, names, classes, title=title)

    def __len__(self) -> int:
        return len(self.names)

    def sample(self, limit: int | None, seed: int = 0) -> "Dataset":
        """Shuffle by `seed` and select `limit` images. A larger sample contains a smaller one."""
        require_range("--limit", limit, 1)
        shuffled = sorted(self.names, key=lambda name: rng.hash_to_key(seed, name))
        return replace(self, names=shuffled).first(limit)

    def first(self, count: int | None) -> "Dataset":
        """Select entries up to the `count`-th one that is not known to be unusable."""
        unusable = self.source.unusable
        ends = (end for end, name in enumerate(self.names, 1) if name not in unusable)
        end = None if count is None else next(islice(ends, max(0, count - 1), None), None)
        return replace(self, names=self.names[:end])

    def select_names(self, names: Collection[str]) -> "Dataset":
        selected = set(names)
        return replace(self, names=[name for name in self.names if name in selected])

    def in_order(self) -> "Dataset":
        """Sort the entries by name, which is the fastest order to read."""
        return replace(self, names=sorted(self.names))

    def read_entries(self) -> Iterator[Entry]:
        return map(self.source.read, self.names)

    @cached_property
    def labels(self) -> list[str | int]:
        """The source's distinct labels, sorted, without missing values such as "n/a"."""
        entries = self.in_order().read_entries()
        labels = {entry.label for entry in entries if entry.label is not None}
        if not (isinstance(self.source, FileSource) and self.source.has_class_directories):
            class_labels = {label for label in labels if self.find_class_index(label) is not None}
            labels = class_labels.union(drop_missing_values(labels))
        return sorted(labels, key=lambda label: (isinstance(label, str), label))

    @cached_property
    def text_labels(self) -> list[str]:
        """`labels` if they are text. Empty for integer labels, which avoids reading every entry."""
        are_integers = any(isinstance(label, int) for label in self.first(_PROBE_COUNT).labels)
        return [] if are_integers or self.source.classes else list(map(str, self.labels))

    def has_labels(self) -> bool:
        names = [name for name in sorted(self.names) if name not in self.source.unusable]
        entries = map(self.source.read, _subsample_names(names, 500))
        return any(entry.label is not None and entry.fault is None for entry in entries)

    def for_model(self, classes: Classes | None, count: int) -> "Dataset":
        """Set the `classes` of a model with `count` outputs. None infers them from the labels."""
        classes = classes or Classes.from_labels(self.text_labels, count, self.source.classes)
        classes.check_count(count)
        return replace(self, classes=classes)

    def resolve_label(self, label: str | int) -> int:
        """Return the index of `label` in `classes`, or raise `FoveateError` if it is not there.

        An integer is resolved through the source's name for it, if any such name matches a class.
        """
        classes, subset = self.restriction or (self.classes, None)
        assert classes is not None
        matches = self.class_matches
        if matches and isinstance(label, int) and 0 <= label < len(matches):
            if (index := matches[label]) is None:
                index = classes.get_index(self.get_label_name(label))  # raises, naming the cause
        else:
            index = classes.get_index(str(label))
        require(subset is None or index in subset, f"the label {label!r} is an excluded class")
        return index if subset is None else subset.index(index)

    def find_class_index(self, label: Label) -> int | None:
        """Return the index of `label` in `classes`, or None if it is missing or not there."""
        try:
            return None if label is None or self.classes is None else self.resolve_label(label)
        except FoveateError:
            return None

    def get_label_name(self, label: str | int) -> str:
        """Return the source's class name for `label`, or else `label` as text."""
        names = self.source.classes or ()
        return names[label] if isinstance(label, int) and 0 <= label < len(names) else str(label)

    @cached_property
    def class_matches(self) -> list[int | None] | None:
        """The model's index for each of the source's class names, or None if no name matches."""
        classes = self.restriction[0] if self.restriction else self.classes
        names = self.source.classes
        return match_class_names(names, classes) if classes and names else None

    def ready_shape(self) -> tuple[int, ...] | None:
        """Return the (C, H, W) that the first images share. None if they differ, or are files."""
        probe = self.first(_PROBE_COUNT)
        if any(isinstance(entry.image, Path) for entry in probe.read_entries()):
            return None
        channels = self.detect_channels()
        probe = replace(probe, classes=None, longest_side=FULL_RESOLUTION, channels=channels)
        images = probe.first_images(_PROBE_COUNT).images
        return tuple(images.pixels.shape[1:]) if images and images.uniform else None

    def detect_channels(self) -> int | None:
        """Return `channels`, or else a subsample's majority of 1 and 3. None for other counts."""
        if self.channels:
            return self.channels
        names = _subsample_names(self.names, _PROBE_COUNT)
        probe = replace(self, names=names, classes=None, needs_labels=False, prepare=None)
        entries = probe._decode_entries()
        counts = Counter(len(entry.pixels) for entry in entries if entry.pixels is not None)
        if not counts or counts.keys() - {1, 3}:
            return None
        return 1 if counts[1] > counts[3] else 3

    def first_images(self, count: int) -> Chunk:
        """Return the first non-empty chunk of `count` entries, or else raise `FoveateError`."""
        problems, names = [], sorted(self.names, key=self.source.unusable.__contains__)
        for chunk_names in batched(names, count):
            chunk = next(replace(self, names=list(chunk_names)).chunks(count))
            if chunk.images is not None:
                return chunk
            problems += chunk.problems
            if chunk_names[0] in self.source.unusable:
                break
        raise FoveateError(f"No image can be used. {problems[0].file}: {problems[0].reason}.")

    def compute_identities(self) -> dict[str, EntryIdentity]:
        """Return the digests of each entry, by name. Each entry is hashed only once."""
        for name in sorted(set(self.names) - self._marks.keys()):
            self._marks[name] = EntryIdentity.from_entry(self.source.read(name))
        return {name: self._marks[name] for name in self.names}

    def fingerprint(self) -> str:
        """Hash the entries and the class of each integer label, but not the data's location.

        A text label's class depends only on `classes`, which callers must compare separately.
        """
        digest = hashlib.sha256()
        for identity in self.compute_identities().values():
            digest.update(identity.digest)
            is_integer = self.classes and isinstance(identity.label, int)
            if is_integer and (index := self.find_class_index(identity.label)) != identity.label:
                digest.update(f"class {index}".encode())
        return digest.hexdigest()

    def chunks(self, size: int) -> Iterator[Chunk]:
        """Yield chunks of `size` decoded images, in order."""
        return map(Chunk.from_entries, group_consecutive(self._decode_entries(), size, math.inf))

    def alike(self, size: int, lead: int | None = None) -> Iterator[Chunk]:
        """Yield chunks of at most `size` similarly sized images and about `chunk_pixels` pixels.

        With `lead`, the first chunk has that many images, and the count doubles up to `size`.
        """
        for group in group_consecutive(self._decode_entries(), size, self.chunk_pixels, lead):
            yield from map(Chunk.from_entries, group_by_size(group))

    def _decode_entries(self) -> Iterator[DecodedEntry]:
        """Prefetch in a thread pool. Four entries per task amortise the overhead for arrays."""
        thread_count = min(8, torch.get_num_threads())
        pending = deque[Future[list[DecodedEntry]]]()
        with ThreadPoolExecutor(thread_count) as pool:
            for entries in batched(self.read_entries(), 4):
                pending.append(pool.submit(list, map(self._decode_entry, entries)))
                if len(pending) > 4 * thread_count:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()

    def _decode_entry(self, entry: Entry) -> DecodedEntry:
        def skip_entry(error: FoveateError) -> DecodedEntry:
            return DecodedEntry(entry.name, problem=Problem(entry.name, str(error)))

        try:
            require(entry.fault is None, str(entry.fault))
            require(entry.label is not None or not self.needs_labels, "it has no label")
            label = None
            if self.classes and entry.label is not None:
                label = self.resolve_label(entry.label)
            require(entry.boxes or not self.needs_boxes, entry.box_fault or "it has no box")
        except FoveateError as error:
            return skip_entry(error)
        try:
            decoded = decode_image(entry.image, self.longest_side, self.channels)
        except UnreadableImageError as error:  # other errors concern all the data, and end the run
            return skip_entry(error)
        try:
            boxes, problem = transform_boxes(entry, decoded, self.box_frame), None
        except FoveateError as error:
            if self.needs_boxes:
                return skip_entry(error)
            boxes, problem = torch.empty(0, 4), Problem(entry.name, str(error), skipped=False)
        pixels = decoded.pixels
        # Rows of different arrays have the same names, but must not share random samples.
        content = () if isinstance(self.source, FileSource) else (compute_image_digest(pixels),)
        image_id = rng.hash_to_key(entry.name, *content)
        if self.prepare:
            prepared = self.prepare(Batch.of([pixels], [boxes], [image_id]))
            pixels, boxes = prepared.pixels[0], prepared.boxes[0]
        content_key = compute_content_key(entry.image, decoded) if self.needs_content_keys else None
        return DecodedEntry(entry.name, pixels, boxes, image_id, label, problem, content_key)


def _subsample_names(names: list[str], count: int) -> list[str]:
    """Return the first `count` of `names`, and about as many more at even steps after them."""
    return names[:count] + names[count :: max(1, len(names) // count)]

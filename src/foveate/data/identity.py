"""Image digests: exact ones for reusing stored results, and content keys for pairing runs.

Run directories store all of these, so their encodings are part of the run format.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveate.core import rng
from foveate.data import images
from foveate.data.base import Entry, Label
from foveate.data.filesystem import MAX_FILE_BYTES, get_file_size


@dataclass(frozen=True, slots=True)
class EntryIdentity:
    """Digests of everything in an entry that can change a result."""

    digest: bytes  # of the name, the unresolved label, the boxes, the fault and the image
    label: Label
    box_key: str  # of the fields that position the boxes on the image

    @staticmethod
    def from_entry(entry: Entry) -> "EntryIdentity":
        fields = repr((entry.name, entry.label, entry.boxes, entry.fault))
        digest = fields.encode() + compute_image_digest(entry.image)
        box_key = rng.hash_to_key(entry.box_frame, entry.annotated_size, entry.box_fault)
        return EntryIdentity(digest, entry.label, f"{box_key:x}")


def compute_image_digest(image: Any) -> bytes:
    """Hash the entire content of an `Entry.image`. Return b"" if it is unreadable."""
    if isinstance(image, Path):
        try:
            size = get_file_size(image)
            with image.open("rb") as file:
                is_allowed = size <= MAX_FILE_BYTES
                digest = hashlib.file_digest(file, "blake2b").digest() if is_allowed else b""
                return digest + str(size).encode()
        except (OSError, ValueError):
            return b""
    if not isinstance(image, bytes):
        try:
            pixels = images.decode_image(image, images.FULL_RESOLUTION, None).pixels
        except images.UnreadableImageError:
            return b""
        image = repr(tuple(pixels.shape)).encode() + pixels.numpy().tobytes()
    return hashlib.blake2b(image).digest()


def compute_content_key(image: Any, decoded: images.DecodedImage) -> str:
    """Hash the pixels of `image`, independently of its name, its container and the model.

    `decoded` is `image` as the run read it, and is reused if it has the key's size and colours.
    """
    key_side = min(max(decoded.stored_size), images.DEFAULT_LONGEST_SIDE)
    if max(decoded.pixels.shape[1:]) != key_side or decoded.is_color_discarded:
        decoded = images.decode_image(image, images.DEFAULT_LONGEST_SIDE, None)
    pixels = decoded.pixels.expand(3, -1, -1) if len(decoded.pixels) == 1 else decoded.pixels
    # Quantise to 16 bits, because x / 255 and x * (1 / 255) differ in the last bit of a float.
    levels = (pixels * 65535).round_().numpy().astype("<u2")
    return hashlib.sha256(repr(levels.shape).encode() + levels.tobytes()).hexdigest()[:32]

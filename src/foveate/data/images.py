"""Decode an image file or an in-memory image to upright, opaque, downscaled float32 pixels."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from foveate.core.errors import FoveateError, require
from foveate.data.arrays import convert_to_float, is_array, move_channels_first
from foveate.data.filesystem import MAX_FILE_BYTES, get_file_size

MAX_PIXELS = 80_000_000
MAX_INPUT_SIDE = 4096
DEFAULT_LONGEST_SIDE = 512
FULL_RESOLUTION = 2**30  # a `longest_side` that downscales no image
# HEIC is listed although Pillow cannot read it, so that such photos are reported and not ignored.
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
    | {".avif", ".heic", ".heif"}
)
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF"]
_TAG = ExifTags.Base
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # those of Pillow's RGB to greyscale conversion


class UnreadableImageError(FoveateError):
    """One image cannot be decoded. The rest of the data may be valid."""


@dataclass(frozen=True)
class DecodedImage:
    pixels: Tensor  # (C, H, W) float32 in [0, 1], upright
    stored_size: tuple[int, int]  # width and height before EXIF orientation and downscaling
    is_color_discarded: bool  # a colour image was converted to greyscale
    orientation: int = 1  # the EXIF tag, 1 to 8; values above 4 swap width and height


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def read_image(
    path: str | Path, longest_side: int = DEFAULT_LONGEST_SIDE, channels: int = 3
) -> Tensor:
    """Read an image file, apply its EXIF orientation, and composite transparency over white.

    Args:
        path: A JPEG, PNG, WebP, AVIF, BMP, GIF, TIFF or PPM file.
        longest_side: A larger image is downscaled to this many pixels, keeping its aspect ratio.
        channels: 3 for RGB, or 1 for greyscale.

    Returns:
        A (C, H, W) float32 tensor in [0, 1].

    Raises:
        FoveateError: If the file cannot be decoded, or exceeds 256 MiB or 80 megapixels.
    """
    try:
        return decode_image(Path(path), longest_side, channels).pixels
    except FoveateError as error:
        raise FoveateError(f"Cannot read {path}: {error}.") from error


def decode_image(image: Any, longest_side: int, channels: int | None) -> DecodedImage:
    """Decode an `Entry.image`. `channels=None` means RGB for a path, and otherwise unchanged."""
    if is_array(image):
        return _decode_array(image, longest_side, channels)
    require(
        isinstance(image, Path | bytes | Image.Image),
        f"An image must be a tensor, array, Pillow image or file, got {type(image).__name__}.",
    )
    if channels is None and isinstance(image, Path):
        channels = 3
    try:
        with _open_image(image) as pillow_image:
            return _decode_pillow(pillow_image, longest_side, channels)
    except Image.UnidentifiedImageError as error:
        message = f"not an image in a known format ({', '.join(_FORMATS)})"
        raise UnreadableImageError(message) from error
    except Exception as error:  # decoders raise arbitrary exceptions on corrupt files
        raise UnreadableImageError(getattr(error, "strerror", None) or str(error)) from error


def to_pillow(image: Tensor) -> Image.Image:
    """Convert (C, H, W) in [0, 1] to 8 bits: the first three channels, or the first if C < 3."""
    levels = image[: 1 if len(image) < 3 else 3].detach().clamp(0, 1).mul(255).round().byte().cpu()
    return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy())


def _open_image(image: Path | bytes | Image.Image) -> Image.Image:
    if isinstance(image, Image.Image):
        return image.copy()
    size = get_file_size(image) if isinstance(image, Path) else len(image)
    require(size <= MAX_FILE_BYTES, f"larger than {MAX_FILE_BYTES // 2**20} MiB")
    # Given a path, Pillow memory-maps an uncompressed TIFF, which scrambles a rotated one.
    content = image.read_bytes() if isinstance(image, Path) else image
    is_pointer = content.startswith(b"version https://git-lfs")
    require(not is_pointer, "a Git LFS pointer; run `git lfs pull` to fetch the image")
    return Image.open(io.BytesIO(content), formats=_FORMATS)


def _decode_pillow(image: Image.Image, longest_side: int, channels: int | None) -> DecodedImage:
    require(image.width * image.height <= MAX_PIXELS, f"more than {MAX_PIXELS // 10**6} megapixels")
    is_color = Image.getmodebase(image.mode) != "L"
    is_rgb = channels == 3 if channels else is_color
    tags = dict(getattr(image, "tag_v2", {}))  # a copy, since transposing drops some TIFF tags
    # Pillow reports a TIFF's size after EXIF orientation, and any other format's before it.
    stored_size = (tags[_TAG.ImageWidth], tags[_TAG.ImageLength]) if tags else image.size
    width, height = _limit_size(stored_size, longest_side)
    image.draft(None, (2 * width, 2 * height))
    tag = image.getexif().get(_TAG.Orientation, 1)
    orientation = tag if tag in range(1, 9) else 1
    ImageOps.exif_transpose(image, in_place=True)
    require(image.mode != "F", "floating-point pixels have no standard range")
    if image.mode.startswith("I"):
        image = _convert_to_8_bit(image, tags)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    size = (height, width) if orientation > 4 else (width, height)
    resized = image.convert("RGB" if is_rgb else "L").resize(size, Image.Resampling.BICUBIC)
    levels = torch.atleast_3d(torch.from_numpy(np.array(resized))).permute(2, 0, 1)
    return DecodedImage(convert_to_float(levels), stored_size, is_color and not is_rgb, orientation)


def _decode_array(
    image: Tensor | np.ndarray, longest_side: int, channels: int | None
) -> DecodedImage:
    pixels = convert_to_float(move_channels_first(image).cpu())
    original_channels, height, width = pixels.shape
    if channels not in (None, original_channels):
        is_convertible = {channels, original_channels} == {1, 3}
        require(is_convertible, f"Images must have {channels} channels, got {original_channels}.")
        if channels == 1:
            pixels = (pixels * torch.tensor(_LUMA_WEIGHTS).view(3, 1, 1)).sum(0, keepdim=True)
        pixels = pixels.clamp_max(1).repeat(channels, 1, 1)
    if (size := _limit_size((height, width), longest_side)) != (height, width):
        pixels = F.interpolate(pixels[None], size, mode="bicubic", antialias=True)[0].clamp_(0, 1)
    return DecodedImage(pixels, (width, height), is_color_discarded=len(pixels) < original_channels)


def _limit_size(size: tuple[int, int], longest_side: int) -> tuple[int, int]:
    scale = min(1.0, longest_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _convert_to_8_bit(image: Image.Image, tiff_tags: dict[int, Any]) -> Image.Image:
    """Rescale 16-bit or 32-bit greyscale, which Pillow clips. 32 bits must hold 8 or 16 bits."""
    levels = np.asarray(image)
    default_bits = 32 if image.mode == "I" and image.format not in ("PNG", "PPM") else 16
    (bits,) = tiff_tags.get(_TAG.BitsPerSample, (default_bits,))
    white = 2**bits - 1 if bits <= 16 else 255 if levels.max() <= 255 else 65535
    require(
        levels.min() >= 0 and levels.max() <= white,
        f"pixels from {levels.min()} to {levels.max()} have no standard range",
    )
    if tiff_tags.get(_TAG.PhotometricInterpretation) == 0:  # WhiteIsZero
        levels = white - levels
    levels = np.where(levels == image.info.get("transparency", -1), white, levels)
    return Image.fromarray((levels * (255 / white)).round().astype(np.uint8))

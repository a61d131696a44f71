"""Decoding image files: EXIF orientation, pixel formats and size limits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from data_helpers import PETS, read_chunk, write_images
from PIL import ExifTags, Image, ImageOps

from foveate import Dataset, FoveateError, read_image


@pytest.mark.parametrize("frame", ["stored", "upright"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_to_pixels_and_boxes(orientation, frame, tmp_path):
    image, exif = Image.new("RGB", (40, 30)), Image.Exif()
    image.paste("white", (4, 2, 14, 8))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as stored:
        upright = ImageOps.exif_transpose(stored)
    left, top, right, bottom = (image if frame == "stored" else upright).getbbox()
    (tmp_path / "l.csv").write_text(
        f"file,label,xmin,ymin,xmax,ymax\na.png,cat,{left},{top},{right - 1},{bottom - 1}"
    )
    images = next(replace(Dataset.open(tmp_path, PETS), box_frame=frame).chunks(1)).images
    assert torch.equal(images.pixels[0, 0] > 0, torch.tensor(np.array(upright)[..., 0] > 0))
    assert torch.equal(images.covered_by(images.boxes), images.pixels[:, :1] > 0)
    if orientation == 3:
        assert "`box_frame`" in read_chunk(tmp_path).problems[0].reason


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_png(orientation, mode, compression, tmp_path):
    image, exif = Image.effect_noise((40, 30), 50).convert(mode), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    image.save(tmp_path / "b.tif", exif=exif, compression=compression)
    with Image.open(tmp_path / "a.png") as png:
        assert read_image(tmp_path / "b.tif").shape[:0:-1] == ImageOps.exif_transpose(png).size
    assert torch.equal(read_image(tmp_path / "a.png"), read_image(tmp_path / "b.tif"))
    (tmp_path / "l.csv").write_text("file,label,x,y,w,h\na,cat,31,2,8,9\nb,cat,31,2,8,9")
    png_boxes, tiff_boxes = read_chunk(tmp_path).images.boxes
    assert torch.equal(png_boxes, tiff_boxes)


@pytest.mark.parametrize(
    ("image", "file_format", "expected"),
    [
        (Image.fromarray(np.full((4, 4), 0x8080, np.uint16)), "PNG", (128, 128, 128)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGB", (1, 1), (1, 2, 3)), "BMP", (1, 2, 3)),
        (Image.new("1", (3, 2), 1), "TIFF", (255, 255, 255)),
    ],
)
def test_any_format_and_mode_decodes_to_rgb_regardless_of_suffix(
    image, file_format, expected, tmp_path
):
    image.save(tmp_path / "a.JPEG", file_format)
    actual = (255 * read_image(tmp_path / "a.JPEG")[:, 0, 0]).tolist()
    assert actual == pytest.approx(expected, abs=1)


def set_white_is_zero(path):
    """Patch the TIFF tag in place, because Pillow would also invert some pixels on saving."""
    black_is_zero = bytes.fromhex("0601 0300 01000000 0100")
    path.write_bytes(path.read_bytes().replace(black_is_zero, black_is_zero[:-2] + b"\0\0"))


@pytest.mark.parametrize(
    ("dtype", "value", "is_inverted", "expected"),
    [
        (np.int32, 51, False, 51),
        (np.int32, 51 * 257, False, 51),
        (np.uint16, 51, False, 0),
        (np.uint16, 51 * 257, True, 204),
        (np.uint8, 51, True, 204),
    ],
)
def test_grayscale_tiff_is_scaled_to_8_bits(dtype, value, is_inverted, expected, tmp_path):
    Image.fromarray(np.full((3, 3), value, dtype)).save(tmp_path / "a.tif")
    if is_inverted:
        set_white_is_zero(tmp_path / "a.tif")
    assert (255 * read_image(tmp_path / "a.tif")).round().unique().tolist() == [expected]


def test_negative_pixel_values_raise(tmp_path):
    Image.fromarray(np.full((3, 3), -1000, np.int32)).save(tmp_path / "a.tif")
    with pytest.raises(FoveateError, match="no standard range"):
        read_image(tmp_path / "a.tif")


def test_large_image_is_downscaled_with_its_box(tmp_path):
    write_images(tmp_path, "a.png", size=(2048, 1024))
    (tmp_path / "labels.csv").write_text("file,label,xmin,ymin,xmax,ymax\na.png,0,400,0,1023,511")
    images = read_chunk(tmp_path).images
    assert (images.sizes.tolist(), images.boxes.tolist()) == ([[256, 512]], [[[100, 0, 256, 128]]])


def test_48_megapixels_are_downscaled_and_oversized_files_raise(tmp_path):
    Image.new("L", (8000, 6000), 51).save(tmp_path / "phone.jpg")
    assert read_image(tmp_path / "phone.jpg").shape == (3, 384, 512)
    Image.new("1", (9000, 9000)).save(tmp_path / "many_pixels.png")
    with pytest.raises(FoveateError, match="80 megapixels"):
        read_image(tmp_path / "many_pixels.png")
    with (tmp_path / "many_bytes.png").open("wb") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(FoveateError, match="256 MiB"):
        read_image(tmp_path / "many_bytes.png")

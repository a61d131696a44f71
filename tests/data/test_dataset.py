"""Sampling, chunking and identity digests of a `Dataset`."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from data_helpers import (
    IMAGES,
    create_gray_images,
    encode_png,
    read_chunk,
    write_images,
    write_voc_annotation,
)
from PIL import Image

from foveate import Dataset
from foveate.data.images import to_pillow


def test_samples_are_seeded_and_nested(photo_directory):
    dataset = Dataset.open(photo_directory)
    assert dataset.sample(4).names == dataset.sample(8).names[:4]
    assert dataset.sample(4).names != dataset.sample(4, seed=1).names


def test_chunk_size_is_limited_by_pixel_count():
    small, large = torch.zeros(3, 32, 32), torch.zeros(3, 512, 512)
    mixed = Dataset.open([*[small] * 100, large, *[small] * 155])
    assert [chunk.images.pixels.shape[::3] for chunk in mixed.alike(256)] == [(255, 32), (1, 512)]
    assert [len(chunk.names) for chunk in Dataset.open([large[:1]] * 70).alike(256)] == [32, 32, 6]


def test_rows_of_different_arrays_have_different_ids():
    first, second = (read_chunk(images).images.ids for images in IMAGES.split(6))
    assert len(set(first.tolist() + second.tolist())) == 12


def test_labels_are_detected_after_many_unlabeled_images():
    assert Dataset.open((create_gray_images([0] * 1200), [-1] * 1100 + [0] * 100)).has_labels()


def read_content_key(data, channels):
    dataset = replace(Dataset.open(data), channels=channels, needs_content_keys=True)
    (key,) = next(dataset.chunks(1)).content_keys.values()
    return key


@pytest.mark.parametrize("side", [40, 600])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "I;16", "P", "RGB"])
def test_content_key_is_independent_of_channels_and_container(mode, side, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (30, side, 4), np.uint8)
    levels = noise.view(np.uint16)[..., 0] if mode == "I;16" else noise
    image = Image.fromarray(levels).convert(mode)
    image.save(tmp_path / "a.png")
    containers = (tmp_path / "a.png", [encode_png(image)], [image])
    assert (
        len({read_content_key(data, channels) for data in containers for channels in (1, 3)}) == 1
    )


def test_grayscale_file_is_decoded_once_for_its_content_key(tmp_path, monkeypatch):
    to_pillow(IMAGES[0, :1]).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "open", open_image := Mock(wraps=Image.open))
    assert read_content_key(tmp_path, channels=1) == read_content_key([IMAGES[0, :1]], channels=1)
    assert open_image.call_count == 1


def test_fault_texts_are_stable_because_stored_identities_hash_them(tmp_path):
    write_images(tmp_path, *(f"{name}.png" for name in ("a", "b", "c", "d", "x/e", "y/e")))
    rows = ["a,cat,0.1,0.2,0.5,0.9", "b,cat", "b,dog", "c,cat,1,1,2,2,9", "e,cat", "f,cat", ",cat"]
    (tmp_path / "l.csv").write_text("\n".join(["file,label,x1,y1,x2,y2", *rows]))
    assert {e.fault or e.box_fault for e in Dataset.open(tmp_path).read_entries()} == {
        "the box on line 2 of l.csv cannot be read: "
        "it is in shares of the image, and must be in pixels",
        "it has several labels (cat, dog)",
        "line 5 of l.csv has more cells than the header",
        "it has no label",
        "it could be any of y/e.png, x/e.png",
        "no such image",
        "the row names no file",
    }
    write_images(voc := tmp_path / "voc", "a.png", "b.png", "b.jpg")
    write_voc_annotation(voc / "a.xml", "cat", (1, 2, 3, "x"))
    write_voc_annotation(voc / "b.xml", "cat")
    assert {e.fault or e.box_fault for e in Dataset.open(voc).read_entries()} == {
        "a box in a.xml cannot be read: '1 2 3 x' is not four numbers",
        "b.xml could describe b.jpg or b.png",
    }

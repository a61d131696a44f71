"""Detection of class directories, wrapper directories, splits and VOC annotations."""

import os
import sys

import pytest
import torch
from data_helpers import read_chunk, read_labels, write_images, write_voc_annotation

from foveate import Dataset, FoveateError
from foveate.data.labels.classes import Classes
from foveate.workflows.train.datasets import split_data


def test_class_directories_use_the_model_class_order(tmp_path):
    write_images(tmp_path, "cat/a.png", "dog/b.png")
    chunk = read_chunk(tmp_path, Classes(("dog", "bird", "cat")))
    assert (chunk.names, chunk.labels.tolist()) == (["cat/a.png", "dog/b.png"], [2, 0])
    torch.testing.assert_close(chunk.images.pixels[0, :, 0, 0], torch.tensor([1, 0, 0.2]))


def test_flat_directory_has_no_labels(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    chunk = read_chunk(tmp_path)
    assert (len(chunk.images), chunk.labels) == (2, None)


def test_hidden_files_are_ignored(tmp_path):
    hidden = ["cat/.ipynb_checkpoints/A.png", ".ipynb_checkpoints/x.png", "cat/._A.jpg"]
    write_images(tmp_path, "cat/A B.JPG", "dog/é.PNG", *hidden)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    chunk = read_chunk(tmp_path)
    assert (chunk.names, chunk.problems) == (["cat/A B.JPG", "dog/é.PNG"], [])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such file names")
def test_undecodable_file_name_is_escaped(tmp_path):
    write_images(tmp_path, os.fsdecode(b"caf\xe9.png"))
    assert read_chunk(tmp_path).names[0].encode() == rb"caf\udce9.png"


@pytest.mark.parametrize("wrapper", ["images", "pets-v2/images", "pets/val"])
def test_wrapper_directories_are_not_classes(wrapper, tmp_path):
    write_images(tmp_path, f"{wrapper}/cat/a.png", f"{wrapper}/dog/images/b.png", "cover.png")
    assert list(read_labels(tmp_path).values()) == ["it is in no class folder", "cat", "dog"]


def test_label_file_is_found_in_a_wrapper_directory(tmp_path):
    write_images(tmp_path, "set/1/a.png", "set/2/b.png")
    (tmp_path / "set/l.csv").write_text("file,label\n1/a.png,dog\n2/b.png,cat")
    assert read_chunk(tmp_path).labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("train", "other"),
    [("Train", "Test"), ("training", "validation"), ("seg_train", "seg_val"), ("x/train", "x/Val")],
)
def test_split_directories_are_not_classes(train, other, tmp_path):
    for split, count in ((train, 10), (other, 1)):
        names = (f"{split}/{label}/{n}.png" for label in ("cat", "dog") for n in range(count))
        write_images(tmp_path, *names)
    training, validation = (split.dataset for split in split_data(tmp_path))
    assert training.classes.descriptions == ("cat", "dog")
    assert (len(training), len(validation)) == ((18, 2) if other == "Test" else (20, 2))
    with pytest.raises(FoveateError, match="several splits"):
        Dataset.open(tmp_path)


def test_class_names_with_split_words_are_not_splits(tmp_path):
    names = ("bullet_train", "test_tube", "train")
    write_images(tmp_path, *(f"{name}/{number}.png" for name in names for number in range(4)))
    assert split_data(tmp_path).training.dataset.classes.descriptions == names


@pytest.mark.parametrize(
    ("image", "annotation"),
    [
        ("{}/1.png", "{}/1.xml"),
        ("Images/{}/1.png", "Annotations/{}/1.xml"),
        ("{}/img/1.png", "{}/ann/1.xml"),
    ],
)
def test_images_with_equal_stems_match_their_own_annotations(image, annotation, tmp_path):
    write_images(tmp_path, *map(image.format, ("a", "b", "c")))
    for directory, label in (("a", "cat"), ("b", "dog"), ("missing", "cow")):
        write_voc_annotation(tmp_path / annotation.format(directory), label)
    write_images(tmp_path, image.format("missing").replace("1", "2"))
    assert list(read_labels(tmp_path).values()) == ["cat", "dog", *["it has no XML annotation"] * 2]


def test_segmentation_masks_are_not_images(tmp_path):
    masks = ("VOC/SegmentationClass/1.png", "VOC/SegmentationObject/1.png")
    write_images(tmp_path, "VOC/JPEGImages/1.jpg", *masks)
    write_voc_annotation(tmp_path / "VOC/Annotations/1.xml", "cat")
    assert read_labels(tmp_path) == {"VOC/JPEGImages/1.jpg": "cat"}
    write_images(tmp_path, "VOC/masks/1.png")
    write_voc_annotation(tmp_path / "VOC/Annotations/1.xml", "cat", filename="1.jpg")
    assert read_chunk(tmp_path).names == ["VOC/JPEGImages/1.jpg"]


@pytest.mark.parametrize(
    ("database", "other_xmin", "origin"),
    [("The VOC2007 Database", 0, 1), ("Unknown", 1, 1), ("Unknown", 0, 0), ("ILSVRC_2012", 1, 0)],
)
def test_voc_coordinate_origin_is_detected(database, other_xmin, origin, tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    box = [edge + origin for edge in (4, 2, 39, 29)]
    write_voc_annotation(tmp_path / "a.xml", "cat", box, database)
    write_voc_annotation(tmp_path / "b.xml", "cat", (other_xmin, 1, 9, 9), database)
    assert read_chunk(tmp_path).images.boxes[0].round().tolist() == [[4, 2, 40, 30]]


INVALID_XML = [
    b"<settings/>",
    b"<annotation>",
    b"<?xml version='1.0' encoding='nonsense'?><annotation/>",
    b"<?xml version='1.0' encoding='gb2312'?><annotation/>",
    b"<annotation><filename>caf\xe9</filename></annotation>",
    b"<annotation><size><width>inf</width></size></annotation>",
    b"<annotation>" + b" " * 2**22 + b"</annotation>",
]


@pytest.mark.parametrize("content", INVALID_XML, ids=range(len(INVALID_XML)))
def test_invalid_xml_file_affects_only_its_own_image(content, tmp_path):
    write_images(tmp_path, "cat/a.png", "cat/b.png", "dog/c.png")
    (tmp_path / "cat/a.xml").write_bytes(content)
    assert read_chunk(tmp_path).labels.tolist() == [0, 0, 1]
    write_voc_annotation(tmp_path / "cat/b.xml", "dog")
    write_voc_annotation(tmp_path / "dog/c.xml", "dog")
    chunk = read_chunk(tmp_path)
    assert chunk.labels.tolist() == [1, 1]
    assert [problem.file for problem in chunk.problems] == ["cat/a.png"]

"""The Hugging Face Hub's layouts: Parquet shards, configs, splits and metadata files."""

import json

import pandas as pd
import pytest
from data_helpers import create_hugging_face_dataset, read_chunk, read_labels, write_images

from foveate import Dataset, FoveateError
from foveate.workflows.train.datasets import split_data


def write_shards(root, *names):
    """Write shards of one row each, whose label is the shard's index in `names`."""
    for index, name in enumerate(names):
        (path := root / f"{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"image": [b""], "label": [index]}).to_parquet(path)
    return root


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "data/test-00000-of-00002 data/test-00001-of-00002-3f2a data/test_corrupted-0-of-1",
            {"test": [0, 1], "test_corrupted": [2]},
        ),
        ("test-0 test-1 test_corrupted-0", {"test": [0, 1], "test_corrupted": [2]}),
        ("test_1-0-of-1 test_2-0-of-1", {"test_1": [0], "test_2": [1]}),
        ("a/test-0-of-1 b/test-0-of-1 b/train-0-of-1", {"a/test": [0], "b/test": [1]}),
        ("a/test-0-of-1 b/test-0-of-1", {"a": [0], "b": [1]}),
        ("x/test/0000 x/test/0001 x/extra/0000", {"test": [0, 1], "extra": [2]}),
        ("mnist-train mnist-val", {"train": [0], "val": [1], "validation": [1]}),
        ("val valid", {"val": [0], "valid": [1]}),
        ("clean fog", {"clean": [0], "fog": [1]}),
    ],
)
def test_parquet_splits_and_configs_are_never_merged(names, expected, tmp_path):
    write_shards(tmp_path, *names.split())
    for name, labels in expected.items():
        assert Dataset.open(f"{tmp_path}:{name}").labels == labels
    with pytest.raises(FoveateError, match="has the splits") as error:
        Dataset.open(tmp_path)
    assert all(name in str(error.value) for name in expected)


@pytest.mark.parametrize(
    "names",
    ["part-0 part-1", "0000 0001", "data_0 data_1", "part-0-1a-c0.snappy part-1-1a-c0.snappy"],
)
def test_numbered_shards_are_one_split(names, tmp_path):
    assert Dataset.open(write_shards(tmp_path, *names.split(), ".cache/x")).labels == [0, 1]


def test_repository_with_a_readme_image_and_an_extra_split(tmp_path):
    write_shards(tmp_path, *(f"data/{name}-0-of-1" for name in ("train", "val", "val_hard")))
    write_shards(tmp_path / "data", "x", "train-1-of-1")
    write_images(tmp_path, "samples.png")
    assert [split.dataset.labels for split in split_data(tmp_path)] == [[0, 1], [1]]


def test_inconsistent_shards_raise(tmp_path):
    with pytest.raises(FoveateError, match="two versions"):
        Dataset.open(write_shards(tmp_path / "a", "test-0-of-1", "test-0-of-2"))
    for number, names in enumerate(["abcd", "dcba"]):
        create_hugging_face_dataset(names).to_parquet(tmp_path / f"b/test-{number}.parquet")
    with pytest.raises(FoveateError, match="class names"):
        Dataset.open(tmp_path / "b")


def test_split_variants_are_separate_in_directories_and_dicts(tmp_path):
    write_images(tmp_path, "test/cat/a.png", "test_corrupted/dog/a.png")
    for data in (tmp_path, {name: tmp_path / name for name in ("test", "test_corrupted")}):
        with pytest.raises(FoveateError, match="test, test_corrupted"):
            Dataset.open(data)
    assert Dataset.open(f"{tmp_path}:test_corrupted").labels == ["dog"]


def write_metadata(path, **columns):
    frame = pd.DataFrame(columns)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv", "metadata.parquet"])
def test_metadata_files_label_the_images_of_their_directory(name, tmp_path):
    write_images(tmp_path, "test/a/1.png", "test/a/x/2.png", "test/b/1.png", "train/1.png")
    write_metadata(tmp_path / "test/a" / name, file_name=["1.png", "x/2.png"], label=[1, None])
    write_metadata(tmp_path / "test/b" / name, image_file_name=["1.png"], label=["cat"])
    write_metadata(tmp_path / "train" / name, file_name=["1.png"], label=[1], text=["A dog."])
    expected = {"a/1.png": "1.0", "a/x/2.png": "it has no label", "b/1.png": "cat"}
    assert read_labels(f"{tmp_path}:test") == expected
    for data in (tmp_path / "train", tmp_path / "train" / name):
        assert read_chunk(data).labels.tolist() == [1]
    with pytest.raises(FoveateError, match="several splits"):
        Dataset.open(tmp_path)


def test_top_level_metadata_file_labels_every_split(tmp_path):
    write_images(tmp_path, *(names := ["test/1.png", "train/1.png"]))
    write_metadata(tmp_path / "metadata.jsonl", file_name=names, label=["cat", "dog"])
    assert read_labels(f"{tmp_path}:test") == {"1.png": "cat"}
    assert read_labels(tmp_path / "train") == {"1.png": "dog"}


def test_caption_metadata_is_ignored_and_invalid_json_raises(tmp_path):
    write_images(tmp_path, "cat/a.png", "dog/b.png")
    row = json.dumps({"file_name": "cat/a.png", "text": "A cat."})
    (tmp_path / "metadata.jsonl").write_text(row)
    assert read_chunk(tmp_path).labels.tolist() == [0, 1]
    (tmp_path / "metadata.jsonl").write_text(f"{row}\n\n{row[:-1]}")
    with pytest.raises(FoveateError, match=r"metadata\.jsonl, line 3"):
        read_chunk(tmp_path)

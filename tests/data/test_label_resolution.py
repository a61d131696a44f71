"""A label's class comes from the data, never from its index among the sorted distinct labels."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from data_helpers import (
    classify_brightness,
    create_gray_images,
    create_hugging_face_dataset,
    write_gray_classes,
    write_gray_label_file,
)
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from toys import COLOURS

import foveate
from foveate import Dataset, FoveateError
from foveate.evaluation.inputs import resolve_inputs
from foveate.workflows.model_under_test import resolve_model
from foveate.workflows.preparation import RunOptions, prepare_run
from foveate.workflows.train.datasets import split_data

CIFAR = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905
STL = "airplane bird car cat deer dog horse monkey ship truck".split()  # noqa: SIM905
CIFAR_SUBSET = {"cat": 3, "dog": 5, "ship": 8}


def evaluate_data(data, classes=None, **settings):
    """Return the clean accuracy and the problems of `data`, read as a run reads it."""
    model = foveate.load_model(classify_brightness, input_size=4, classes=classes)
    options = RunOptions(**settings)
    dataset = options.open_dataset(data)
    model = resolve_model(model, dataset, options.input_size, options.size)
    context = prepare_run(dataset, model, options, top_k=1)
    chunk = next(context.dataset.in_order().chunks(1000))
    accuracy = (context.model.runner.logits(chunk.images).argmax(1) == chunk.labels).float().mean()
    return float(accuracy), [problem.reason for problem in chunk.problems]


@pytest.mark.parametrize("absent", [0, 5, 9])
@pytest.mark.parametrize("label", ["n/a", "NaN", "#N/A", "-1", "?", "None", "unsure", "5.5", "99"])
def test_invalid_label_does_not_renumber_digits(label, absent, tmp_path):
    rows = [(digit, f"{digit:.1f}") for digit in range(10) if digit != absent]
    accuracy, problems = evaluate_data(write_gray_label_file(tmp_path, [*rows, (absent, label)]))
    assert (accuracy, problems) == (1, [f"the label {label!r} is none of the model's 10 classes"])


@pytest.mark.parametrize("open_data", [str, ImageFolder])
def test_extra_directory_does_not_renumber_digits(open_data, tmp_path):
    digits = {str(digit): digit for digit in range(10) if digit != 5}
    accuracy, problems = evaluate_data(open_data(write_gray_classes(tmp_path, digits | {"x": 0})))
    assert (accuracy, len(problems)) == (1, 3)


def test_named_class_after_the_digits_is_a_class(tmp_path):
    rows = [(digit, "blank" if digit == 9 else digit) for digit in range(10)] * 3
    assert evaluate_data(write_gray_label_file(tmp_path, rows)) == (1, [])


@pytest.mark.parametrize(("label", "message"), [("NULL", "9 labels"), ("trukc", "label order")])
def test_invalid_label_does_not_replace_an_absent_class(label, message, tmp_path):
    rows = [(index, name) for index, name in enumerate(CIFAR) if name != "dog"] * 3
    write_gray_label_file(tmp_path, [*rows, (9, label)])
    with pytest.raises(FoveateError, match=message):
        evaluate_data(tmp_path)
    assert evaluate_data(tmp_path, CIFAR)[0] == evaluate_data(Dataset.open(tmp_path, CIFAR))[0] == 1


def test_class_that_is_never_predicted_is_not_an_order_mismatch(tmp_path):
    write_gray_classes(tmp_path, {name: index for index, name in enumerate(CIFAR)} | {"cat": 5})
    assert evaluate_data(tmp_path) == (pytest.approx(0.9), [])


def test_missing_value_is_a_class_only_if_the_model_names_it(tmp_path):
    write_gray_label_file(tmp_path, [(0, "none"), (1, "rust"), (2, "NA")])
    assert split_data(tmp_path).training.dataset.classes.descriptions == ("none", "rust")
    assert evaluate_data(tmp_path, ["none", "rust", "NA", *"abcdefg"]) == (1, [])


@pytest.mark.parametrize(
    "labels",
    [
        np.array([0, np.nan, 7]),
        torch.tensor([0, torch.nan, 7]),
        [0, pd.NA, 7],
        pd.Series([0, None, 7], dtype="Int64"),
        pd.Series(["0", None, "7"], dtype="category"),
    ],
)
def test_missing_labels_in_arrays_are_reported(labels):
    assert evaluate_data((create_gray_images([0, 3, 7]), labels)) == (1, ["it has no label"])
    with pytest.raises(FoveateError, match="label of image 1 is missing"):
        foveate.PGD(0.01)(classify_brightness, create_gray_images([0, 3, 7]), labels)


def remap_labels(dataset, attributes, indices):
    """Renumber an `ImageFolder`'s classes to `indices`, in the named `attributes` only."""
    mapping = dict(zip(dataset.classes, indices, strict=True))
    samples = [(path, indices[label]) for path, label in dataset.samples]
    values = {"class_to_idx": mapping, "samples": samples, "targets": [s[1] for s in samples]}
    for attribute in attributes.split():
        setattr(dataset, attribute, values[attribute])
    return dataset


@pytest.mark.parametrize("indices", [[3, 5, 8], [2, 0, 1]])
@pytest.mark.parametrize(
    "attributes",
    ["class_to_idx targets", "class_to_idx targets samples", "targets", "samples", "class_to_idx"],
)
def test_remapped_image_folder_keeps_the_edited_labels(attributes, indices, tmp_path):
    write_gray_classes(tmp_path, dict(zip(CIFAR_SUBSET, indices, strict=True)))
    dataset = remap_labels(ImageFolder(tmp_path), attributes, indices)
    assert evaluate_data(dataset) == (1, [])
    assert evaluate_data(DataLoader(Subset(dataset, [8, 0, 4])), CIFAR[::-1]) == (1, [])


def test_subclass_that_remaps_its_items_keeps_its_labels(tmp_path):
    class Remapped(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image, [3, 5, 8][label], self.samples[index][0]

    dataset = Remapped(write_gray_classes(tmp_path, CIFAR_SUBSET))
    assert evaluate_data(dataset, CIFAR[::-1]) == (1, [])


@pytest.mark.parametrize("rows", [range(8, -1, -1), [4, 8, 0, 1, 7, 2, 6, 3, 5], [8, 0]])
def test_reordered_or_filtered_samples_override_stale_targets(rows, tmp_path):
    dataset = ImageFolder(write_gray_classes(tmp_path, CIFAR_SUBSET))
    dataset.samples = [dataset.samples[row] for row in rows]
    assert evaluate_data(dataset, CIFAR) == (1, [])


def test_conflicting_label_attributes_raise(tmp_path):
    dataset = ImageFolder(write_gray_classes(tmp_path, CIFAR_SUBSET))
    remap_labels(dataset, "samples", [3, 5, 8]).targets = [1] * 9
    with pytest.raises(FoveateError, match="samples and targets"):
        Dataset.open(dataset)
    dataset = TensorDataset(create_gray_images([0, 1]), torch.arange(2))
    dataset.classes, dataset.class_to_idx = ["b", "a"], {"a": 0, "b": 1}
    with pytest.raises(FoveateError, match="classes and class_to_idx"):
        Dataset.open(dataset)


def test_corrected_targets_keep_the_class_names(tmp_path):
    write_gray_classes(tmp_path, {"a": 3, "b": 5})
    shutil.copy(tmp_path / "b/0.png", tmp_path / "a/0.png")
    dataset = ImageFolder(tmp_path)
    dataset.classes, dataset.targets[0] = ["cat", "dog"], 1
    assert evaluate_data(dataset, CIFAR) == (1, [])


@pytest.mark.parametrize("transform", [None, torch.tensor, [3, 5, 8].__getitem__])
def test_target_transform_keeps_names_only_if_it_preserves_labels(transform, tmp_path):
    dataset = ImageFolder(write_gray_classes(tmp_path, CIFAR_SUBSET), target_transform=transform)
    assert evaluate_data(dataset, CIFAR) == (1, [])


def test_each_part_of_a_concat_dataset_has_its_own_numbering(tmp_path):
    first = ImageFolder(write_gray_classes(tmp_path / "a", CIFAR_SUBSET))
    second = ImageFolder(write_gray_classes(tmp_path / "b", {"bird": 2, "dog": 5}))
    unnamed = TensorDataset(create_gray_images([1, 9]), torch.tensor([1, 9]))
    assert evaluate_data(ConcatDataset([first, Subset(second, [5, 0]), unnamed]), CIFAR) == (1, [])


def test_class_subset_raises_for_a_model_without_names(tmp_path):
    dataset = ImageFolder(write_gray_classes(tmp_path, CIFAR_SUBSET))
    with pytest.raises(FoveateError, match="classes=FILE"):
        foveate.PGD(0.01)(classify_brightness, dataset)


def test_stl_10_labels_match_a_cifar_10_model_by_name():
    images = create_gray_images([0, 2, 1, 3, 4, 5, 7, 6, 8, 9] * 3)
    dataset = TensorDataset(images, torch.arange(30) % 10)
    dataset.classes = STL
    accuracy, problems = evaluate_data(dataset, CIFAR)
    assert (accuracy, {reason.split("'")[1] for reason in problems}) == (1, {"car", "monkey"})
    assert evaluate_data(dataset, CIFAR, restrict_classes=True) == (1, problems)
    with pytest.raises(FoveateError, match="label order"):
        evaluate_data(dataset)


def test_hugging_face_subsets_and_columns_match_by_name(classifier):
    dataset = create_hugging_face_dataset(["grey", "green"], torch.tensor([1, 0, -1] * 4))
    for data in (dataset, (dataset["img"], dataset["label"])):
        chunk = next(Dataset.open(data, COLOURS).select_names(["000000", "000001"]).chunks(2))
        assert chunk.labels.tolist() == [1, 3]
    subset = dataset.select([1])
    assert resolve_inputs(classifier, subset["img"], subset["label"])[2].tolist() == [3]


def test_shuffled_dataframe_of_paths_and_class_names(tmp_path):
    paths = sorted(write_gray_classes(tmp_path, CIFAR_SUBSET).glob("*/*"))
    frame = pd.DataFrame({"path": map(str, paths), "class": [p.parent.name for p in paths]})
    frame = frame.sample(frac=1, random_state=0)
    assert evaluate_data(frame, CIFAR) == (1, [])
    assert evaluate_data((frame["path"], frame["class"]), CIFAR) == (1, [])
    model = foveate.load_model(classify_brightness, input_size=4, classes=CIFAR)
    assert foveate.PGD(1e-4)(model, frame["path"], frame["class"]).accuracy.min() == 1

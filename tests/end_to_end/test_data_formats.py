"""The same images give the same results in every supported data format."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
import toys
from cli_helpers import run_cli, run_cli_subprocess
from data_helpers import IMAGES, LABELS, create_hugging_face_dataset, encode_png
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset
from toys import COLOURS, create_linear_problem, generate_tinted_images

import foveate
from foveate import PGD, FoveateError
from foveate.data.images import to_pillow

pytestmark = pytest.mark.usefixtures("module_short_protocol")

UINT8_IMAGES = (255 * IMAGES).round().byte()
AUDIT_SETTINGS = {"foveations": ["random-crop"], "eps": 0.03, "minimal": False, "effort": "quick"}
TRAINING_SETTINGS = {
    "model": "small-resnet",
    "width": 0.25,
    "input_size": 16,
    "epochs": 2,
    "device": "cpu",
}


class Stream(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


class CustomSource(foveate.Source):
    def names(self):
        return [f"{row:06}" for row in range(12)]

    def read(self, name):
        return foveate.Entry(name, encode_png(to_pillow(IMAGES[int(name)])), int(LABELS[int(name)]))


class RandomlyFlipped(TensorDataset):
    def __getitem__(self, row):
        return torchvision.transforms.RandomHorizontalFlip(0.01)(IMAGES[row]), LABELS[row]


def write_npz(directory, **arrays):
    np.savez_compressed(directory / "data.npz", **arrays)
    return directory / "data.npz"


def write_npz_splits(directory):
    path = write_npz(
        directory, x_train=UINT8_IMAGES[:2], y_train=LABELS[:2], x_test=UINT8_IMAGES, y_test=LABELS
    )
    return f"{path}:test"


def write_parquet(directory):
    create_hugging_face_dataset().to_parquet(directory / "data.parquet", batch_size=5)
    return directory / "data.parquet"


def write_shards(directory):
    (directory / "hub/data").mkdir(parents=True)
    dataset = create_hugging_face_dataset()
    for name, rows in {"test-0": range(7), "test-1": range(7, 12), "train-0": range(3)}.items():
        dataset.select(rows).to_parquet(directory / f"hub/data/{name}.parquet")
    return f"{directory / 'hub'}:test"


def create_hugging_face_columns(_):
    dataset = create_hugging_face_dataset()
    return dataset["img"], dataset["label"]


# Each factory takes an empty directory and returns the data.
FORMATS = {
    "uint8, channels last": lambda _: (
        UINT8_IMAGES.permute(0, 2, 3, 1).numpy(),
        LABELS[:, None].numpy(),
    ),
    "float64": lambda _: (IMAGES.double().numpy(), LABELS.tolist()),
    "one-hot": lambda _: [UINT8_IMAGES, torch.eye(4)[LABELS]],
    "lists": lambda _: (list(IMAGES), LABELS),
    "dict": lambda _: {"images": IMAGES, "labels": LABELS},
    "Dataset": lambda _: TensorDataset(IMAGES, LABELS),
    "Pillow items": lambda _: list(zip(map(to_pillow, IMAGES), LABELS, strict=True)),
    "shuffled loader": lambda _: DataLoader(TensorDataset(IMAGES, LABELS), 5, shuffle=True),
    "collating loader": lambda _: DataLoader(
        range(12), 5, collate_fn=lambda rows: {"pixel_values": IMAGES[rows], "labels": LABELS[rows]}
    ),
    "stream": lambda _: DataLoader(Stream(), 5),
    "batches": lambda _: zip(IMAGES.split(5), LABELS.split(5), strict=True),
    "Hugging Face": lambda _: create_hugging_face_dataset(),
    "Hugging Face columns": create_hugging_face_columns,
    "Hugging Face tensors": lambda _: DataLoader(
        create_hugging_face_dataset().with_format("torch"), 5
    ),
    "Hugging Face stream": lambda _: create_hugging_face_dataset().to_iterable_dataset(),
    "npz": lambda directory: write_npz(directory, images=UINT8_IMAGES, labels=LABELS),
    "npz splits": write_npz_splits,
    "Parquet": write_parquet,
    "Parquet shards": write_shards,
    "Source": lambda _: CustomSource(),
}


@pytest.fixture(scope="module")
def tensor_results(trained_problem, tmp_path_factory):
    """The audit results and the PGD examples for plain tensors."""
    out = tmp_path_factory.mktemp("tensors")
    audit = foveate.audit((IMAGES, LABELS), trained_problem[0], first=9, out=out, **AUDIT_SETTINGS)
    return audit.results, PGD(0.04)(trained_problem[0], IMAGES, LABELS).images


@pytest.mark.parametrize("name", FORMATS)
def test_audit_attack_and_predict_match_tensors(
    name, trained_problem, tensor_results, tmp_path_factory
):
    def create_data():
        return FORMATS[name](tmp_path_factory.mktemp("data"))

    network, (expected_results, expected_examples) = trained_problem[0], tensor_results
    out = tmp_path_factory.mktemp("out")
    audit = foveate.audit(create_data(), network, first=9, out=out, **AUDIT_SETTINGS)
    pd.testing.assert_frame_equal(audit.results, expected_results)
    assert sorted(set(audit.results.file)) == [f"00000{row}" for row in range(9)]
    result = PGD(0.04)(network, create_data())
    torch.testing.assert_close(result.images, expected_examples)
    assert 0 < result.fooled.sum() < 12
    predicted = [prediction.top[0].index for prediction in foveate.predict(create_data(), network)]
    assert predicted == network(IMAGES).argmax(1).tolist()


def test_image_folder_subset_is_matched_by_class_name(photo_directory, classifier, tmp_path):
    dataset = torchvision.datasets.ImageFolder(photo_directory, torchvision.transforms.ToTensor())
    assert dataset.classes != list(COLOURS)
    loader = DataLoader(Subset(dataset, range(10)), 4, sampler=SubsetRandomSampler([9, 1, 4]))
    results = foveate.audit(loader, classifier, out=tmp_path / "out", **AUDIT_SETTINGS).results
    expected = [COLOURS.index(dataset.classes[dataset.targets[index]]) for index in (1, 4, 9)]
    assert results.query("attacker == 'clean'").label.tolist() == expected


def test_model_without_class_names_uses_those_of_the_data(trained_problem):
    (prediction,) = foveate.predict(create_hugging_face_dataset(), trained_problem[0], first=1)
    assert prediction.top[0].name == "red"


def test_grayscale_arrays_of_any_shape_need_no_settings(tmp_path):
    model, images, labels = create_linear_problem(shape=(1, 5, 9))
    audit = foveate.audit((images[:, 0].numpy(), labels), model, foveations="none", out=tmp_path)
    assert (audit.settings["model"]["channels"], audit.settings["model"]["size"]) == (1, [5, 9])
    assert audit.results.query("attacker == 'clean'").accuracy.min() == 1


def test_plain_module_needs_only_input_size_for_files_or_mixed_sizes(
    training_directory, trained_problem, tmp_path
):
    mixed_sizes = [
        (to_pillow(generate_tinted_images(4, 0, (20 + row, 24))[0][row]), row) for row in range(4)
    ]
    for data in (training_directory / "val/red", mixed_sizes):
        with pytest.raises(FoveateError, match="input_size"):
            foveate.audit(data, trained_problem[0], out=tmp_path, **AUDIT_SETTINGS)
    audit = foveate.audit(
        mixed_sizes, trained_problem[0], input_size=16, out=tmp_path, **AUDIT_SETTINGS
    )
    assert (audit.image_count, audit.settings["model"]["size"]) == (4, [16, 16])


@pytest.mark.parametrize(
    ("create_data", "message"),
    [
        (lambda _: (255 * IMAGES, LABELS), "0-255"),
        (lambda _: TensorDataset((IMAGES - 0.5) / 0.2, LABELS), "normalised"),
        (lambda _: (IMAGES, LABELS[:5]), "12 images and 5 labels"),
        (lambda _: (IMAGES, LABELS + 0.5), "must be an integer"),
        (lambda _: (IMAGES, LABELS + 7), "none of the model's 4 classes"),
        (lambda _: (IMAGES[:0], LABELS[:0]), "no images"),
        (lambda _: (IMAGES.flatten(1), LABELS), r"got \(12, 768\)"),
        (lambda _: RandomlyFlipped(LABELS), "random transforms"),
        (lambda _: {"train": (IMAGES, LABELS), "test": (IMAGES, LABELS)}, r"data\['test'\]"),
        (lambda root: write_npz(root, x_train=UINT8_IMAGES, x_test=UINT8_IMAGES), "data.npz:test"),
        (
            lambda root: write_npz(root, images=UINT8_IMAGES, answers=LABELS),
            "It has: images, answers",
        ),
        (lambda root: write_npz(root, images=np.array([None])), "not a plain array"),
        (lambda root: f"{write_npz(root, images=UINT8_IMAGES)}:test", "has no splits"),
        (lambda _: IMAGES[0], "one colour image"),
        (lambda _: 3, "got int"),
    ],
)
def test_invalid_data_raises_before_any_output(create_data, message, trained_problem, tmp_path):
    with pytest.raises(FoveateError, match=message):
        foveate.audit(
            create_data(tmp_path), trained_problem[0], out=tmp_path / "out", **AUDIT_SETTINGS
        )
    assert not (tmp_path / "out").exists()


def test_examples_of_float_images_are_saved_with_the_rounded_source(trained_problem, tmp_path):
    manifest = foveate.attack(
        (IMAGES * 0.999, LABELS), trained_problem[0], eps="40/255", first=3, out=tmp_path
    )
    assert manifest.status.tolist() == ["fooled"] * 3
    example = foveate.read_image(tmp_path / "images/000001.png")
    source = foveate.read_image(tmp_path / "resized/000001.png")
    assert (example - source).abs().max() <= 40.001 / 255


def test_training_keeps_the_indices_or_the_names_of_the_labels(tmp_path):
    numbered = foveate.train(
        (IMAGES[:, 0], torch.arange(12)), out=tmp_path / "numbered", **TRAINING_SETTINGS
    )
    assert foveate.load_model(numbered.folder).classes.descriptions == tuple(map(str, range(12)))
    splits = {
        "train": create_hugging_face_dataset(),
        "val": create_hugging_face_dataset(COLOURS[::-1], 3 - LABELS),
    }
    named = foveate.train(splits, out=tmp_path / "named", **TRAINING_SETTINGS)
    assert foveate.load_model(named.folder).classes.descriptions == COLOURS
    path = write_npz(
        tmp_path,
        train_images=UINT8_IMAGES,
        train_labels=LABELS,
        val_images=UINT8_IMAGES,
        val_labels=LABELS,
    )
    from_npz = foveate.train(path, out=tmp_path / "npz", **TRAINING_SETTINGS)
    pd.testing.assert_series_equal(from_npz.history.validation_loss, named.history.validation_loss)


def test_training_with_first_reads_no_later_images(tmp_path):
    data = torch.cat([IMAGES, torch.full_like(IMAGES, torch.nan)]), LABELS.repeat(2)
    assert len(foveate.train(data, first=12, out=tmp_path, **TRAINING_SETTINGS).history) == 2


def test_studies_accept_arrays(trained_problem, tmp_path):
    data = IMAGES, LABELS, np.tile([2, 3, 13, 12], (12, 1))
    page = foveate.reproduce_crops(
        data, trained_problem[0], only=["minimum"], top_k=1, first=3, out=tmp_path / "crops"
    )
    assert "Object Crop" in page.read_text()
    page = foveate.leaderboard(
        data[:2], search=True, entries=[], out=tmp_path / "board", **TRAINING_SETTINGS
    )
    assert "none" in page.read_text()


def test_cli_audits_an_npz_with_a_model_factory_and_defences(trained_problem, tmp_path):
    torch.save(trained_problem[0].state_dict(), tmp_path / "w.pt")
    (tmp_path / "user_models.py").write_text(
        "from toys import create_small_cnn as build\n"
        "def dim(model):\n"
        "    return lambda images: model(0 * images + 0.4)\n"
        "def negate(model):\n"
        "    model.register_forward_hook(lambda module, inputs, logits: -logits)\n"
        "    return model\n"
    )
    shutil.copy(toys.__file__, tmp_path)
    arguments = [
        *("audit", write_npz(tmp_path, images=UINT8_IMAGES, labels=LABELS), "--first", 8),
        *("--model", "user_models:build", "--weights", "w.pt", "--eps", 0.3, "--effort", "quick"),
        *(
            "--defence",
            "<b>=user_models.py:dim",
            "--defence",
            "negated=user_models:negate",
            "--out",
            "out",
        ),
    ]
    process = run_cli(*arguments, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    rows = pd.read_parquet(tmp_path / "out/results.parquet").query("attacker == 'clean'")
    assert rows.groupby("foveation").accuracy.mean().to_dict() == {
        "none": float((trained_problem[0](IMAGES).argmax(1) == LABELS)[:8].float().mean()),
        "<b>": 0.25,
        "negated": 0,
    }
    assert "<b>" not in (tmp_path / "out/report.html").read_text()
    assert "Resuming out" in run_cli_subprocess(*arguments, cwd=tmp_path).stderr

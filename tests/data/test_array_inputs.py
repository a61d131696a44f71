"""In-memory inputs: single examples, mixed greyscale and RGB images, and pandas objects."""

import numpy as np
import pandas as pd
import pytest
import torch
from data_helpers import (
    IMAGES,
    LABELS,
    classify_brightness,
    create_gray_images,
    encode_png,
    read_chunk,
)
from toys import create_linear_problem

import foveate
from foveate import PGD, Dataset
from foveate.data.images import to_pillow
from foveate.evaluation.inputs import resolve_inputs


@pytest.mark.parametrize("gray_rows", [[0, 1], [7], [19]])
@pytest.mark.parametrize("container", ["Hugging Face", "Pillow", "arrays", "Parquet"])
def test_grayscale_images_among_rgb_become_rgb(container, gray_rows, trained_problem, tmp_path):
    import datasets

    network, pixels, labels = (
        trained_problem[0],
        trained_problem[1][:20].clone(),
        trained_problem[2][:20].tolist(),
    )
    pixels[gray_rows] = pixels[gray_rows, :1]
    images = [to_pillow(image[: 1 if row in gray_rows else 3]) for row, image in enumerate(pixels)]
    encoded = {"image": list(map(encode_png, images)), "label": labels}
    pd.DataFrame(encoded).to_parquet(tmp_path / "data.parquet")
    data = {
        "Hugging Face": datasets.Dataset.from_dict(encoded).cast_column("image", datasets.Image()),
        "Pillow": list(zip(images, labels, strict=True)),
        "arrays": (list(map(np.array, images)), labels),
        "Parquet": tmp_path / "data.parquet",
    }[container]
    torch.testing.assert_close(PGD(0.0)(network, data).images, pixels)
    predicted = [prediction.top[0].index for prediction in foveate.predict(data, network)]
    assert predicted == network(pixels).argmax(1).tolist()


def test_rgb_image_among_grayscale_becomes_grayscale():
    model, pixels, labels = create_linear_problem(shape=(1, 5, 9), count=4)
    images = [to_pillow(image) for image in pixels]
    result = PGD(0.0)(model, [images[0].convert("RGB"), *images[1:]], labels)
    torch.testing.assert_close(result.images, pixels, atol=0.002, rtol=0)


@pytest.mark.parametrize("label", [1, np.int64(1), LABELS[1], [1], "green"])
def test_single_image_with_a_scalar_label(label, classifier):
    expected = PGD(0.1, steps=2)(classifier, IMAGES[1:2], LABELS[1:2]).images
    torch.testing.assert_close(PGD(0.1, steps=2)(classifier, IMAGES[1], label).images, expected)
    scored = foveate.score(classifier, IMAGES[1], label, examples=expected[0], eps=0.1)
    assert scored.images.equal(expected)
    assert resolve_inputs(classifier, IMAGES[1], label)[2].tolist() == [1]
    for image in (IMAGES[1], IMAGES[1].permute(1, 2, 0).numpy(), IMAGES[1:2]):
        chunk = read_chunk((image, label), classifier.classes)
        assert (chunk.labels.tolist(), chunk.images.pixels.equal(IMAGES[1:2])) == ([1], True)


def test_single_image_with_boxes():
    chunk = read_chunk((IMAGES[1], 1, [[0, 1, 2, 3], [4, 5, 6, 7]]))
    assert chunk.images.boxes.tolist() == [[[0, 1, 3, 4], [4, 5, 7, 8]]]


def test_single_pillow_image_with_a_scalar_label(classifier):
    assert PGD(0.0)(classifier, (to_pillow(IMAGES[1]), 1)).images.equal(IMAGES[1:2])


def test_two_grayscale_images_are_not_an_image_and_its_label():
    assert len(Dataset.open(list(IMAGES[:2, :1]))) == 2


@pytest.mark.parametrize("index", [[4, 0, 5, 2, 1, 3], [7] * 6, list("uvwxyz")])
def test_pandas_rows_are_paired_by_position(index):
    labels = [0, 3, 3, 7, 9, 1]
    frame = pd.DataFrame({"image": list(create_gray_images(labels).numpy()), "label": labels})
    frame = frame.assign(xmax=3, ymax=3, xmin=np.arange(6) % 3, ymin=0)
    frame["boxes"] = frame[["xmin", "ymin", "xmax", "ymax"]].to_numpy().tolist()
    frame = frame.set_axis(index)
    for data in (
        frame,
        (frame.image, frame.label, frame.boxes),
        [frame.image, frame[["label"]], frame[["xmax", "ymax", "xmin", "ymin"]]],
        {"images": frame.image, "labels": frame.label, "boxes": frame.boxes},
    ):
        chunk = read_chunk(data, list("abcdefghij"))
        assert classify_brightness(chunk.images.pixels).argmax(1).tolist() == labels
        assert chunk.labels.tolist() == labels
        assert chunk.images.boxes[:, 0].tolist() == [[x, 0, 4, 4] for x in [0, 1, 2] * 2]
    assert PGD(1e-4)(classify_brightness, frame.image, frame.label).accuracy.min() == 1
    predictions = foveate.predict(frame.image, classify_brightness)
    assert [prediction.top[0].index for prediction in predictions] == labels

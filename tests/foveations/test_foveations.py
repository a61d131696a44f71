"""The resampler, the crops, saliency, and the properties that every foveation must have."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision import transforms
from toys import PROPERTY_SETTINGS

import foveate
from foveate import Batch, Foveated, FoveateError, Framing
from foveate.core import rng
from foveate.foveations import parse_foveation
from foveate.foveations.crops import preprocess_images
from foveate.foveations.parsing import get_foveation_classes
from foveate.foveations.resample import resample_boxes
from foveate.foveations.saliency import compute_centroids, compute_spectral_residual

FOVEATION_NAMES = [
    *sorted(get_foveation_classes()),
    *("retinal:at=fixed", "cortical:at=salient", "peripheral-blur:at=salient,saliency=spectral"),
    *("object-crop+retinal+noise", "noise:fixations=2+blur"),
]


def sample_pixels(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def padded_batch():
    boxes = [torch.tensor([[2.0, 3, 15, 18]]), torch.tensor([[0.0, 0, 9, 9], [12, 4, 30, 17]])]
    return Batch.of([sample_pixels(3, 28, 20), sample_pixels(3, 18, 31, seed=1)], boxes).seeded(0)


FILTERS = st.sampled_from(["bilinear", "bicubic", "lanczos", "nearest"])
SIZES = st.tuples(st.integers(9, 60), st.integers(12, 60))


@PROPERTY_SETTINGS
@given(FILTERS, SIZES, st.integers(0, 999))
def test_resampler_matches_pillow(interpolation, size, seed):
    image = sample_pixels(1, 1, 90, 110, seed=seed)
    box = (sample_pixels(4, seed=seed) * 15 + torch.tensor([24, 24, 65, 50])).tolist()
    expected = Image.fromarray(image[0, 0].numpy()).resize(
        size[::-1], Image.Resampling[interpolation.upper()], box
    )
    actual = resample_boxes(Batch.of(image), torch.tensor([box]), size, interpolation)
    np.testing.assert_allclose(actual[0, 0], np.asarray(expected), atol=3e-5)


@PROPERTY_SETTINGS
@given(FILTERS, SIZES, st.lists(st.floats(-20, 50, width=32), min_size=4, max_size=4))
def test_a_constant_image_stays_constant_for_any_box_and_padding(interpolation, size, box):
    images = Batch.of([torch.full((1, 9, 13), 0.7), torch.zeros(1, 30, 30)])
    actual = resample_boxes(images, torch.tensor([box]), size, interpolation)
    torch.testing.assert_close(actual, torch.full((1, 1, *size), 0.7))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_coordinate_conventions(interpolation):
    images = sample_pixels(1, 3, 6, 8)

    def resample_box(*box):
        return resample_boxes(Batch.of(images), torch.tensor([box]), (6, 8), interpolation)

    assert torch.equal(resample_box(0, 0, 8, 6), images)
    assert torch.equal(resample_box(8, 0, 0, 6), images.flip(3))
    assert torch.equal(resample_box(2, 0, 10, 6), images[..., [2, 3, 4, 5, 6, 7, 7, 7]])


@pytest.mark.parametrize("size", [(375, 500), (500, 333), (231, 300)])
def test_none_matches_torchvision_resize_and_center_crop(size):
    image = nn.functional.interpolate(sample_pixels(1, 3, 40, 40), size, mode="bilinear")
    transform = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
    model = Foveated(nn.Identity(), foveate.CenterCrop(), Framing((224, 224), 0.875))
    torch.testing.assert_close(model.views(image).pixels, transform(image), atol=1e-4, rtol=0)
    assert torch.equal(model.views(transform(image)).pixels, transform(image))


def test_preprocessed_boxes_still_cover_the_object():
    image = torch.zeros(3, 40, 80)
    image[:, 10:20, 30:50] = 1
    images = Batch.of([image], [torch.tensor([30.0, 10, 50, 20])])
    actual = preprocess_images(images, Framing((20, 20)))
    assert actual.boxes.tolist() == [[[5, 5, 15, 10]]]
    assert torch.equal(actual.covered_by(actual.boxes), actual.pixels[:, :1] > 0.5)


@pytest.mark.parametrize("name", FOVEATION_NAMES)
def test_output_is_the_same_alone_and_in_a_padded_batch(name, classifier, padded_batch):
    model = Foveated(classifier, parse_foveation(name))
    batched = model(padded_batch)
    torch.testing.assert_close(batched.exp().sum(1), torch.ones(2))
    for row in range(2):
        image, boxes = padded_batch.get_image(row), padded_batch.boxes[row : row + 1]
        single = Batch.of([image], boxes).seeded(0)
        torch.testing.assert_close(model(single)[0], batched[row], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FOVEATION_NAMES)
def test_views_pass_gradcheck(name, classifier, padded_batch):
    model = Foveated(classifier, parse_foveation(name))
    fixations = model.draw(padded_batch)
    pixels = padded_batch.pixels.double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda pixels: model.views(padded_batch.with_pixels(pixels), fixations).pixels,
        pixels,
        fast_mode=True,
    )


def test_probabilities_are_averaged_over_each_images_boxes(classifier, padded_batch):
    crops = [resample_boxes(padded_batch[1], box[None], (16, 16)) for box in padded_batch.boxes[1]]
    expected = classifier(torch.cat(crops)).softmax(1).mean(0)
    torch.testing.assert_close(
        Foveated(classifier, foveate.ObjectCrop())(padded_batch)[1].exp(), expected
    )


def test_crop_geometry_matches_the_paper(classifier):
    image = Batch.of(torch.zeros(1, 3, 256, 256), [torch.tensor([10.0, 10, 237, 237])])

    def sample_boxes(foveation):
        sampled = Foveated(classifier, foveation, 227).draw(image).boxes[0]
        return {tuple(round(edge, 2) for edge in box) for box in sampled.tolist()}

    corners = {(0, 0), (29, 0), (0, 29), (29, 29), (14.5, 14.5)}
    ten_crops = {
        box for x, y in corners for box in [(x, y, x + 227, y + 227), (x + 227, y, x, y + 227)]
    }
    assert sample_boxes(foveate.TenCrop()) == ten_crops
    assert len(three_crops := sample_boxes(foveate.ThreeCrop())) == 3
    assert three_crops < ten_crops
    shifts = {tuple(edge - 4.5 for edge in box) for box in ten_crops}
    assert sample_boxes(foveate.TenShift()) == shifts
    assert sample_boxes(foveate.OneShift()) < shifts
    assert sample_boxes(foveate.Shrink(3, shift=1, around="object")) == {(14, 14, 235, 235)}


@pytest.mark.parametrize(
    "foveation", [foveate.RandomCrop(), foveate.SaliencyCrop(saliency="spectral")]
)
def test_random_crops_span_60_to_100_percent_inside_the_image(foveation, classifier):
    images = Batch.of(sample_pixels(200, 3, 20, 40)).seeded(0)
    boxes = Foveated(classifier, foveation).draw(images).boxes
    fractions = boxes / torch.tensor([40, 20, 40, 20])
    sides = fractions[..., 2:] - fractions[..., :2]
    assert fractions.min() >= 0
    assert fractions.max() <= 1 + 1e-6
    assert (sides.min(), sides.mean(), sides.max()) == pytest.approx((0.6, 0.8, 1), abs=0.015)


def test_centroids_find_three_blobs():
    maps = torch.zeros(1, 20, 20)
    for x, y in [(2, 3), (15, 4), (8, 16)]:
        maps[0, y : y + 2, x : x + 2] = 1
    actual = sorted((compute_centroids(maps, 3)[0] * 20).round().tolist())
    assert actual == [[3, 4], [9, 17], [16, 5]]


@pytest.mark.parametrize("saliency", ["features", "spectral", lambda images: images.mean(1)])
def test_saliency_crop_is_centered_near_the_bright_region(saliency):
    image = 0.02 * sample_pixels(1, 3, 64, 64)
    image[..., 6:12, 50:56] = 1
    network = nn.Sequential(nn.AvgPool2d(4), nn.Flatten())
    foveation = foveate.SaliencyCrop(1, smallest=0.3, saliency=saliency)
    boxes = (
        Foveated(network, foveation).draw(Batch.of(image.expand(20, -1, -1, -1)).seeded(0)).boxes
    )
    x, y = ((boxes[..., :2] + boxes[..., 2:]) / 2).mean((0, 1))
    assert x > 37
    assert y < 27
    assert compute_spectral_residual(torch.zeros(1, 3, 8, 8)).isfinite().all()


def test_unseeded_samples_neither_use_nor_advance_the_global_generator(classifier):
    model, images = Foveated(classifier, foveate.RandomCrop()), sample_pixels(2, 3, 20, 20)
    with torch.random.fork_rng():
        state = torch.manual_seed(0).get_state()
        fixations = model.draw(images)
        assert torch.equal(state, torch.get_rng_state())
        assert not torch.equal(fixations.boxes, model.draw(images).boxes)
    assert torch.equal(model(images, fixations), copy.deepcopy(model)(images, fixations))


def test_keyed_random_numbers_are_splitmix64_and_standard_normal():
    # The generator's published first output for seed 0.
    assert int(rng.get_nth_key(torch.tensor(0), torch.tensor(0))) % 2**64 == 0xE220A8397B1DCDAF
    values = rng.sample_normal(rng.derive_keys(torch.arange(4), "test"), 50_000)
    torch.testing.assert_close(values.cov(), torch.eye(4), atol=0.02, rtol=0)
    assert values.mean().abs() < 0.01


@pytest.mark.parametrize("name", ["object-crop", "ten-shift", "one-shift", "shrink:around=object"])
def test_missing_boxes_are_rejected(name, classifier):
    with pytest.raises(FoveateError, match="needs a box"):
        Foveated(classifier, parse_foveation(name))(sample_pixels(1, 3, 16, 16))


def test_names_round_trip():
    assert parse_foveation("random-crop: fixations=5") == foveate.RandomCrop(5)
    assert (
        str(foveate.SaliencyCrop(2, saliency="spectral"))
        == "saliency-crop:fixations=2,saliency=spectral"
    )
    assert parse_foveation("blur:factor=1e+1 + noise") == foveate.Chain(
        foveate.Blur(10), foveate.Noise()
    )
    assert [str(parse_foveation(name)) for name in FOVEATION_NAMES] == FOVEATION_NAMES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("crop", "Choose from"),
        ("random-crop:n=3", "It has: fixations"),
        ("random-crop:fixations=1.5", "must be an integer"),
        ("random-crop:fixations=0", "at least 1"),
        ("retinal:at=centre", "one of fixed, random, salient"),
        ("retinal:x=112", "x, a fraction of the frame"),
        ("retinal:strength=nan", "strength must be"),
        ("retinal+", "no foveation ''"),
        ("noise+ten-crop", "Put it first"),
        ("noise+retinal:at=salient", "Put it first"),
        ("cortical+retinal", "Put it first"),
        ("retinal+noise:fixations=3", "only the first step"),
    ],
)
def test_invalid_names_are_rejected_with_the_reason(text, message):
    with pytest.raises(FoveateError, match=message):
        parse_foveation(text)

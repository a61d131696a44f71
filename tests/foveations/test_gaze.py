"""Point-centred foveations and their controls, checked against closed forms."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import foveate
from foveate import Batch, Foveated, Framing
from foveate.foveations import parse_foveation
from foveate.models.architecture import Architecture


def render_views(foveation, images, size=None):
    return Foveated(nn.Identity(), foveation, size).views(Batch.of(images).seeded(0)).pixels


def sample_pixels(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


def create_coordinate_image(height, width):
    """Return an image whose two channels are each pixel's x and y."""
    y, x = ((torch.arange(side) + 0.5) / side for side in (height, width))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"))[None]


def sample_points(foveation, images, size=None):
    return Foveated(nn.Identity(), foveation, size).draw(Batch.of(images).seeded(0)).centres


def test_five_fixed_points_are_the_centre_and_four_corners():
    actual = (
        sample_points(foveate.Retinal(at="fixed"), torch.zeros(1, 3, 40, 80))[0].round().tolist()
    )
    assert actual[0] == [40, 20]
    assert sorted(actual[1:]) == [[20, 10], [20, 30], [60, 10], [60, 30]]


def test_a_fixed_point_is_relative_to_the_center_crop():
    gaze = foveate.Cortical(1, at="fixed", x=0.25, y=1)
    actual = sample_points(gaze, torch.zeros(1, 3, 40, 80), Framing((20, 20)))
    assert actual.tolist() == [[[30, 40]]]


def test_random_points_are_uniform_in_their_square():
    actual = sample_points(foveate.Retinal(x=0.4, spread=0.2), torch.zeros(400, 1, 10, 10)).flatten(
        0, 1
    )
    torch.testing.assert_close(actual.amin(0), torch.tensor([2.0, 3]), atol=0.02, rtol=0)
    torch.testing.assert_close(actual.amax(0), torch.tensor([6.0, 7]), atol=0.02, rtol=0)
    torch.testing.assert_close(actual.T.cov(), torch.eye(2) * 16 / 12, atol=0.1, rtol=0)


def test_a_salient_point_is_on_the_bright_region():
    image = torch.zeros(1, 3, 64, 64)
    image[..., 8:12, 48:52] = 1
    gaze = foveate.PeripheralBlur(1, at="salient", saliency=lambda images: images.mean(1))
    assert sample_points(gaze, image)[0, 0].tolist() == pytest.approx([50, 10], abs=0.5)


def test_single_replaces_several_points_with_a_random_one():
    assert foveate.Retinal(at="fixed").single() == foveate.Retinal(1)
    assert foveate.Retinal(1, at="fixed").single() == foveate.Retinal(1, at="fixed")
    assert str(parse_foveation("cortical+noise").single()) == "cortical:fixations=1+noise"


@pytest.mark.parametrize(("x", "y"), [(0.5, 0.5), (0.3, 0.8), (0, 1), (1, 0.35)])
def test_retinal_sampling_matches_the_formula(x, y):
    height, width, strength = 20, 30, 2
    pixels = render_views(
        foveate.Retinal(1, "fixed", x, y, strength=strength), create_coordinate_image(height, width)
    )
    for row, column in np.ndindex(height, width):
        position = np.array([(column + 0.5) / width, (row + 0.5) / height])
        ray = position - (x, y)
        radius = max(d / (1 - f if d > 0 else -f) for d, f in zip(ray, (x, y), strict=True) if d)
        expected = (x, y) + ray / radius * math.expm1(strength * radius) / math.expm1(strength)
        half_pixel = 0.5 / np.array([width, height])
        assert pixels[0, :, row, column].tolist() == pytest.approx(
            expected.clip(half_pixel, 1 - half_pixel), abs=1e-5
        )


def test_cortical_tiles_are_the_papers_crops():
    image = sample_pixels(1, 1, 320, 320)
    (mosaic,) = render_views(foveate.Cortical(1, at="fixed"), image, 80)
    tiles = [tile for row in mosaic[0].chunk(2) for tile in row.chunk(2, 1)]
    for tile, side in zip(tiles, (40, 80, 160, 240), strict=True):
        box = [160 - side / 2] * 2 + [160 + side / 2] * 2
        expected = Image.fromarray(image[0, 0].numpy()).resize((40, 40), Image.BILINEAR, box)
        np.testing.assert_allclose(tile, np.asarray(expected), atol=3e-5)


def test_cortical_crops_are_shifted_into_the_image():
    (mosaic,) = render_views(foveate.Cortical(1, "fixed", 0, 1), create_coordinate_image(48, 48))
    assert mosaic[:, 24:, 24:].mean((1, 2)).tolist() == pytest.approx([0.375, 0.625], abs=0.002)


def test_each_cortical_scale_has_its_own_branch():
    architecture = Architecture(model="small-resnet", input_size=32, foveation="cortical+noise")
    network = architecture.create_classifier(("a", "b")).network.eval()
    mosaic = sample_pixels(1, 3, 32, 32).requires_grad_()
    outputs = []
    network.branches[1].register_forward_hook(lambda *arguments: outputs.append(arguments[2]))
    network(mosaic)
    is_used = torch.autograd.grad(outputs[0].sum(), mosaic)[0].abs().sum((0, 1)) > 0
    assert is_used[:16, 16:].all()
    assert is_used.sum() == 16 * 16
    assert len({float(branch.stem[0].weight.detach().sum()) for branch in network.branches}) == 4


def test_peripheral_blur_increases_with_eccentricity():
    def measure_contrast(period):
        stripes = torch.sin(2 * math.pi * torch.arange(128.0) / period)[:, None].expand(128, 128)
        gaze = foveate.PeripheralBlur(1, "fixed", 0, 0.5, noise=0, blur=0.05)
        return render_views(gaze, stripes[None, None])[0, 0, 56:72].std(0) / stripes[56:72].std(0)

    fine, coarse = measure_contrast(4), measure_contrast(16)
    assert fine[:16].tolist() == pytest.approx([1] * 16, abs=1e-4)  # under one pixel of blur
    assert fine[80] < 0.05 < 0.5 < coarse[80]
    assert coarse[120] < coarse[80] < coarse[40]


def test_saturation_decays_exponentially_and_brightness_is_unchanged():
    color = torch.tensor([0.8, 0.2, 0.2])[:, None, None].expand(1, 3, 33, 33)
    (pixels,) = render_views(foveate.PeripheralBlur(1, "fixed", noise=0, fade=3), color)
    distance = (create_coordinate_image(33, 33)[0] - 0.5).norm(dim=0)
    torch.testing.assert_close(pixels[0] - pixels[1], 0.6 * torch.exp(-3 * distance))
    torch.testing.assert_close(pixels.mean(0), torch.full((33, 33), 0.4))


@pytest.mark.parametrize(
    ("name", "sigma"),
    [
        ("noise:sigma=0.2", 0.2),
        ("peripheral-blur:blur=0,fade=0", 0.125),
        ("noise:sigma=0.3+noise:sigma=0.4", 0.5),
    ],
)
def test_noise_is_independent_across_views_and_chain_steps(name, sigma):
    pixels = render_views(parse_foveation(name), torch.zeros(2, 3, 64, 64)).flatten(1)
    torch.testing.assert_close(pixels.cov() / sigma**2, torch.eye(10), atol=0.05, rtol=0)


def test_blur_matches_pillow_downsampling_and_upsampling():
    image = sample_pixels(1, 1, 48, 48)
    downsampled = Image.fromarray(image[0, 0].numpy()).resize((16, 16), Image.BILINEAR)
    expected = np.asarray(downsampled.resize((48, 48), Image.BILINEAR))
    actual = render_views(foveate.Blur(3), image)[0, 0]
    np.testing.assert_allclose(actual[5:-5, 5:-5], expected[5:-5, 5:-5], atol=3e-5)


def test_a_chain_applies_its_steps_in_order():
    image, first, then = sample_pixels(2, 3, 24, 24), foveate.TenCrop(), foveate.Retinal(1, "fixed")
    assert torch.equal(
        render_views(foveate.Chain(first, then), image),
        render_views(then, render_views(first, image)),
    )

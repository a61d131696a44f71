"""The texture transform, its pooling fields and its colour-matched noise."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import timm
import torch
from texture_reference import apply_reference_transform, compute_reference_fields
from toys import generate_tinted_images

import foveate
from foveate import Batch, TextureTransform
from foveate.core import rng
from foveate.execution.code_digest import digest_code
from foveate.execution.snapshot import Snapshot
from foveate.foveations.texture import transform
from foveate.foveations.texture.fields import compute_log_polar_fields
from foveate.foveations.texture.model import match_colors

ORACLE = Path(__file__).parents[3] / "shared/oracles/texture.npz"


def sample_feature_pair(*shape, seed=0):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed)).relu().unbind()


@pytest.mark.skipif(not ORACLE.exists(), reason="needs the original implementation's outputs")
def test_output_matches_the_original_implementation():
    with np.load(ORACLE) as stored:
        oracle = {name: torch.tensor(stored[name]).float() for name in stored}
    oracle = {name: value[None] if value.ndim == 3 else value for name, value in oracle.items()}
    actual = TextureTransform(0.4)(oracle["features"], oracle["noise_features"])
    assert (actual - oracle["output"]).norm() < 0.01 * oracle["output"].norm()
    matched = match_colors(oracle["noise"], oracle["image"])
    assert (matched - oracle["matched_noise"]).norm() < 0.001 * oracle["matched_noise"].norm()


@pytest.mark.parametrize(("scale", "count"), [(0.3, 301), (0.4, 187), (0.5, 126), (0.7, 91)])
def test_field_count_and_coverage(scale, count):
    fields = compute_log_polar_fields((34, 34), scale)
    assert len(fields.masks) == count
    assert fields.masks.any(0).all()
    assert fields.masks[0, 17, 17]
    assert fields.alpha[0] == 0


@pytest.mark.parametrize(
    ("size", "scale", "fixation"), [((9, 34), 1, (0.5, 0.5)), ((40, 7), 2, (0.1, 1))]
)
def test_fields_equal_those_of_dense_windows(size, scale, fixation):
    fields = compute_log_polar_fields(size, scale, fixation)
    expected_masks, expected_alpha = compute_reference_fields(size, scale, fixation)
    assert torch.equal(fields.masks, expected_masks)
    assert torch.equal(fields.alpha, expected_alpha)


def test_the_fovea_follows_the_fixation():
    fields = compute_log_polar_fields((20, 40), 0.4, (0.25, 0.5))
    strength = fields.alpha[fields.field_indices][10]
    assert strength[10] == 0 < strength[18] < strength[32]


@pytest.mark.parametrize(
    ("size", "scale", "fixation"),
    [
        ((34, 34), 0.4, (0.5, 0.5)),
        ((7, 12), 0.7, (0.1, 0.9)),
        ((1, 1), 0.7, (0.5, 0.5)),
        ((2, 3), 0.7, (0, 0)),
    ],
)
def test_values_and_gradients_match_the_reference_loop(size, scale, fixation):
    layer = TextureTransform(scale, fixation=fixation)
    pair = [
        tensor.double().add(100).requires_grad_() for tensor in sample_feature_pair(2, 3, *size)
    ]
    actual, expected = layer(*pair), apply_reference_transform(*pair, layer.compute_fields(size))
    torch.testing.assert_close(actual, expected)
    weights = sample_feature_pair(*actual.shape, seed=1)[0]
    torch.testing.assert_close(
        *(torch.autograd.grad(output, pair, weights) for output in (actual, expected))
    )
    torch.testing.assert_close(
        layer(*(tensor.float() for tensor in pair)), expected.float(), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("control", ["random", "fixed"])
def test_controls_shuffle_the_same_change_within_each_field(control):
    content, noise = sample_feature_pair(2, 4, 12, 12)
    layer = TextureTransform(control=control)
    baseline = TextureTransform()(content, noise) - content
    shuffled = layer(content, noise) - content
    assert (baseline - shuffled).norm() > 0.5 * baseline.norm()
    field_indices = layer.compute_fields((12, 12)).field_indices
    for field in field_indices.unique():
        values = (delta[:, :, field_indices == field].flatten(1) for delta in (baseline, shuffled))
        torch.testing.assert_close(*(tensor.sort().values for tensor in values))
    assert torch.equal(layer(content, noise), layer(content, noise)) == (control == "fixed")


def test_color_matching_follows_the_formula_and_is_differentiable_on_gray_images():
    images, noise = (
        generate_tinted_images(1, 0, (6, 5))[0].double(),
        sample_feature_pair(1, 3, 6, 5)[0].double(),
    )
    x, z = (tensor.flatten(2)[0].numpy() for tensor in (images, noise))
    xs, zs = ((v - v.mean(1, keepdims=True)) / v.std(1, ddof=1, keepdims=True) for v in (x, z))
    root_x, root_z = (scipy.linalg.sqrtm(v @ v.T + np.eye(3)) for v in (xs, zs))
    std, mean = x.std(1, ddof=1, keepdims=True), x.mean(1, keepdims=True)
    expected = std * (root_x @ np.linalg.inv(root_z) @ zs) + mean
    np.testing.assert_allclose(match_colors(noise, images).flatten(2)[0], expected, atol=1e-6)
    gray = images[:, :1].repeat(1, 3, 1, 1).requires_grad_()
    assert torch.autograd.gradcheck(lambda pixels: match_colors(noise, pixels), gray)


@pytest.fixture(scope="module")
def small_vgg():
    with rng.use_seed(0, torch.device("cpu")):
        return foveate.gant_vgg11(4, 1 / 16, 48).eval()


@pytest.mark.parametrize("control", [None, "random", "fixed"])
@pytest.mark.parametrize("use_autocast", [False, True])
def test_degenerate_images_stay_finite_and_do_not_affect_their_batch(
    small_vgg, control, use_autocast
):
    images = generate_tinted_images(4, 0, (48, 48))[0]
    images[1], images[2], images[3, 0] = 0, images[2, :1].clone(), 0.7
    model = foveate.with_texture(small_vgg, "encoder", control=control)
    batch = Batch.of(images.requires_grad_()).seeded(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
        logits = model(batch)
        torch.testing.assert_close(
            model(batch[0]), logits[:1], atol=0.02 if use_autocast else 1e-5, rtol=0
        )
    assert torch.autograd.grad(logits.sum(), images)[0].isfinite().all()
    assert logits.isfinite().all()


def test_the_fixed_control_is_stored_in_the_state_dict(small_vgg):
    images = generate_tinted_images(2, 0, (48, 48))[0]
    first, second = (
        foveate.with_texture(small_vgg, "encoder", control="fixed", seed=s) for s in (1, 2)
    )
    assert not torch.equal(first(images), second(images))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(images), second(images))


def test_operators_are_shared_by_copies_and_omitted_from_pickles(monkeypatch):
    sizes = []

    def record_size(size, *settings):
        sizes.append(size)
        return compute_log_polar_fields(size, *settings)

    monkeypatch.setattr(transform, "compute_log_polar_fields", record_size)
    layer, pair = TextureTransform(1), sample_feature_pair(2, 3, 8, 8)
    pickle_size = len(pickle.dumps(layer))
    with torch.inference_mode():
        expected = layer(*pair)
    assert torch.equal(copy.deepcopy(layer)(pair[0].requires_grad_(), pair[1]), expected)
    assert sizes == [(8, 8)]
    assert list(layer.state_dict()) == ["key"]
    assert len(pickle.dumps(layer)) < pickle_size + 100
    assert torch.equal(pickle.loads(pickle.dumps(layer))(*pair), expected)
    layer.strength = 0
    assert torch.equal(layer(*pair), pair[0])


def test_building_operators_changes_neither_the_state_nor_the_code_digest(small_vgg):
    model = foveate.with_texture(small_vgg, "encoder", scale=1)
    snapshot, digest = Snapshot(model), digest_code(model)
    model.transform(*sample_feature_pair(2, 3, 8, 8))
    assert not snapshot.find_changes()
    assert digest_code(model) == digest


def test_with_texture_does_not_modify_a_timm_model():
    network = timm.create_model("resnet10t", num_classes=3).eval()
    model, images = (
        foveate.load_model(network, input_size=64),
        generate_tinted_images(2, 0, (64, 64))[0],
    )
    expected, textured = model(images), foveate.with_texture(model, "layer2")
    assert not torch.equal(textured(images), textured(images))
    assert torch.equal(model(images), expected)
    torch.testing.assert_close(foveate.with_texture(model, "layer2", strength=0)(images), expected)
    assert foveate.Runner(textured, images, low_precision=False).optimizations.folded

    baseline, trained = copy.deepcopy(model).train(), copy.deepcopy(textured).train()
    baseline(images), trained(images).sum().backward()
    torch.testing.assert_close(
        trained.network.network.bn1.running_mean, baseline.network.bn1.running_mean
    )
    with pytest.raises(foveate.FoveateError, match="It has layer"):
        foveate.with_texture(model, "layer_2")


def test_gant_vgg11_has_the_papers_shapes_and_parameter_count():
    with torch.device("meta"):
        network = foveate.gant_vgg11()
        assert network.encoder(torch.empty(1, 3, 256, 256)).shape == (1, 512, 34, 34)
        assert network(torch.empty(1, 3, 256, 256)).shape == (1, 20)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == 235.8

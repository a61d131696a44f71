"""The fast path matches the original model, and rarely synchronises with the host."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import PROPERTY_SETTINGS, generate_tinted_images

import foveate
from foveate.execution import optimization, winograd
from foveate.execution.batching import BatchPolicy

GPU_POLICY = BatchPolicy.from_device(torch.device("cuda"))


@PROPERTY_SETTINGS
@given(st.integers(3, 13), st.integers(3, 13), st.integers(0, 1), st.integers(1, 3), st.booleans())
def test_winograd_output_and_gradient_match_conv2d(height, width, padding, count, bias):
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 5, 3, padding=padding, bias=bias).requires_grad_(False)
    features = torch.randn(count, 3, height, width, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_is_faster", lambda *sizes: True)
        patch.setattr(winograd, "_TILES_PER_CHUNK", 8)
        actual, expected = (
            winograd.WinogradConv2d(conv, winograd.IndexCache())(features),
            conv(features),
        )
    assert "_Convolve" in actual.grad_fn.name()
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, features, weights)[0] for output in (actual, expected)]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_wide_float32_network_uses_winograd():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 128, 1), nn.Conv2d(128, 128, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    runner = foveate.Runner(
        nn.Sequential(*layers), generate_tinted_images(2, 0)[0], low_precision=False
    )
    layer_types = set(map(type, runner.model_for("tuned").modules()))
    assert (winograd.WinogradConv2d in layer_types) == bool(
        torch.cpu.get_capabilities().get("avx2")
    )


@pytest.mark.parametrize(
    ("stride", "groups", "expected"), [(1, 8, True), (2, 1, True), (2, 8, False)]
)
def test_mobile_network_stays_in_float32(stride, groups, expected, monkeypatch):
    monkeypatch.setattr(optimization, "has_fast_bfloat16", lambda device: True)
    network = nn.Sequential(nn.Conv2d(8, 8, 3, stride, groups=groups), nn.Linear(400, 400))
    assert optimization.is_bfloat16_beneficial(network, torch.device("cpu")) == expected


@pytest.mark.parametrize(("offset", "expected"), [(0, True), (200, False)])
def test_bfloat16_is_rejected_when_rounding_erases_the_input(offset, expected, monkeypatch):
    monkeypatch.setattr(optimization, "is_bfloat16_beneficial", lambda *arguments: True)
    torch.manual_seed(0)
    first, second = nn.Linear(768, 32), nn.Linear(32, 32)
    with torch.no_grad():
        first.bias += offset
        second.bias -= offset * second.weight.sum(1)
    network = nn.Sequential(nn.Flatten(), first, second, nn.Tanh(), nn.Linear(32, 10))
    assert (
        foveate.Runner(network, generate_tinted_images(2, 0)[0]).optimizations.bfloat16 == expected
    )


def test_gpu_policy_pads_to_few_batch_sizes():
    batches = {
        count: torch.arange(999)[GPU_POLICY.get_batch_indices(5, count, 200, "cpu")]
        for count in range(1, 201)
    }
    assert len(set(map(len, batches.values()))) == 16
    for count, indices in batches.items():
        assert indices.unique().tolist() == list(range(5, 5 + count))
        assert len(indices) <= min(200, 1.5 * count)


def test_gpu_policy_finds_the_same_examples(trained_problem):
    network, images, labels = trained_problem
    runner = foveate.Runner(network, images)
    cpu_result = foveate.PGD(0.03)(runner, images, labels)
    runner.batch_policy = GPU_POLICY
    gpu_result = foveate.PGD(0.03)(runner, images, labels)
    assert 0 < cpu_result.fooled.sum() < len(images)
    assert cpu_result.status == gpu_result.status
    torch.testing.assert_close(cpu_result.margins, gpu_result.margins, atol=1e-3, rtol=0)

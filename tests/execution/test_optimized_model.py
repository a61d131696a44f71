"""The optimized copy matches its model, and the original is not modified."""

import copy
import threading

import pytest
import timm
import torch
from torch import nn
from torchvision.transforms import Normalize, v2
from toys import WrappedModel, create_linear_problem, generate_tinted_images

import foveate
from foveate import Batch
from foveate.core import rng
from foveate.execution.optimization import compute_response, has_fast_bfloat16, optimize_network
from foveate.execution.rewrites import (
    Affine,
    ColumnStem,
    DenseHead,
    PackedStem,
    replace_slow_layers,
)

pytestmark = pytest.mark.usefixtures("module_short_protocol")

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050"])
def test_optimized_model_folds_batch_norm_and_preserves_gradients(name):
    images = Batch.of(generate_tinted_images(2, 0, (64, 64))[0]).seeded(0)
    with rng.use_seed(0, CPU):
        network = timm.create_model(name, num_classes=10)
        network(torch.rand(8, 3, 64, 64))  # running statistics that are not the identity
    optimized = optimize_network(network.eval(), images, low_precision=False)
    assert str(optimized.optimizations) == "folded, channels last"
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in optimized.modules())
    responses = compute_response(optimized, images), compute_response(network, images)
    for actual, expected in zip(*responses, strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()
    if name == "resnet10t":
        optimized = optimize_network(network, images, low_precision=True)
        assert optimized.optimizations.bfloat16 == has_fast_bfloat16(CPU)


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(7, 2, 3), (3, 2, 0), (11, 4, 2), (4, 4, 0)])
@pytest.mark.parametrize("size", [(32, 32), (29, 35)])
@pytest.mark.parametrize("stem", [PackedStem, ColumnStem])
def test_stem_matches_convolution(stem, kernel, stride, pad, size):
    conv, (images, _) = nn.Conv2d(3, 5, kernel, stride, pad), generate_tinted_images(2, 0, size)
    outputs = [layer(images.requires_grad_()) for layer in (stem(conv), conv)]
    torch.testing.assert_close(*outputs)
    weights = torch.randn_like(outputs[1])
    torch.testing.assert_close(*(torch.autograd.grad(out, images, weights) for out in outputs))


@pytest.mark.parametrize("normalize", [Normalize, v2.Normalize])
def test_normalize_becomes_one_operation(normalize):
    network, images = nn.Sequential(normalize([0.1, 0.2, 0.3], [0.5, 2, 3])), torch.rand(2, 3, 4, 4)
    expected = network(images)
    replace_slow_layers(network, CPU, bfloat16=False)
    assert isinstance(network[0], Affine)
    torch.testing.assert_close(network(images), expected)


@pytest.mark.parametrize("size", [(4, 6), (5, 9)])
def test_dense_head_matches_convolution(size):
    conv, (images, _) = nn.Conv2d(3, 5, (4, 6)), generate_tinted_images(2, 0, size)
    torch.testing.assert_close(DenseHead(conv)(images), conv(images))


@pytest.mark.parametrize(("channels", "kernel", "stride"), [(3, 32, 32), (512, 3, 1)])
def test_convolution_that_matches_two_rewrites_is_replaced_once(channels, kernel, stride):
    network = nn.Sequential(nn.Conv2d(channels, 1280, kernel, stride)).requires_grad_(False)
    features = torch.rand(1, channels, kernel, kernel)
    expected = network(features)
    replace_slow_layers(network, CPU, bfloat16=False)
    assert isinstance(network[0], PackedStem | DenseHead)
    torch.testing.assert_close(network(features), expected, atol=1e-4, rtol=0)


def test_convolution_with_a_second_consumer_is_not_folded():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
            self.norm.running_var.fill_(0.1)

        def forward(self, images):
            features = self.conv(images)
            return (features + self.norm(features)).mean((2, 3))

    images = Batch.of(generate_tinted_images(2, 0)[0]).seeded(0)
    assert not optimize_network(Branching().eval(), images, False).optimizations.folded


def test_attack_supports_model_without_deepcopy_or_channels_last():
    network, images, labels = create_linear_problem()
    model = WrappedModel(network, before=lambda x: x.view(len(x), -1))
    model.lock = threading.Lock()
    assert torch.equal(
        foveate.PGD(0.003)(model, images, labels).fooled,
        foveate.PGD(0.003)(network, images, labels).fooled,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attack_does_not_modify_model_or_rng_state(trained_problem, dtype):
    network, images, labels = trained_problem
    model = foveate.Foveated(copy.deepcopy(network).to(dtype), foveate.SaliencyCrop()).train()
    model.model[1].eval()
    model.model[0].bias.requires_grad_(False)

    def capture_state():
        return (
            [
                (m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
                for m in model.modules()
            ],
            [(p.requires_grad, p.grad, p.dtype, p.stride()) for p in model.parameters()],
            {key: value.tolist() for key, value in model.state_dict().items()},
            torch.get_rng_state().tolist(),
        )

    before = capture_state()
    foveate.Adaptive(0.01)(model, images[:4], labels[:4])
    assert capture_state() == before

"""The softened backward pass, against the derivative of a softplus."""

import pytest
import torch
import torch.nn.functional as F
import torchscript
from torch import nn

import foveate
from foveate.gradients.rectifiers import soften_rectifiers

RECTIFIERS = {
    "module": nn.ReLU(),
    "in place": nn.ReLU(inplace=True),
    "functional": F.relu,
    "method": torch.Tensor.relu_,
    "exported": torch.ops.aten.relu.default,
    "clamp": lambda z: z.clamp(min=0),
    "clamp_min": lambda z: z.clamp_min(0),
    "leaky": nn.LeakyReLU(0.2),
    "six": nn.ReLU6(),
}


@pytest.mark.parametrize("name", RECTIFIERS)
def test_forward_is_exact_and_gradient_matches_softplus(name):
    scales = torch.tensor([1.0, 4, 9]).view(3, 1, 1, 1)
    inputs = (scales * torch.randn(3, 2, 4, 4, generator=torch.manual_seed(0))).requires_grad_()
    with soften_rectifiers(0.3):
        outputs = RECTIFIERS[name](inputs.clone())
    assert torch.equal(outputs, RECTIFIERS[name](inputs.clone()))

    width = 0.3 * inputs.detach().square().mean((1, 2, 3), keepdim=True).sqrt()
    smooth = width * F.softplus(inputs / width)
    smooth = 0.2 * inputs + 0.8 * smooth if name == "leaky" else smooth
    smooth = smooth - width * F.softplus((inputs - 6) / width) if name == "six" else smooth
    actual, expected = (
        torch.autograd.grad(values.sum(), inputs)[0] for values in (outputs, smooth)
    )
    torch.testing.assert_close(actual, expected)


def test_clamp_to_pixel_range_is_not_softened():
    pixels = torch.tensor([[-0.01, 0.01, 0.5, 1.01]], requires_grad=True)
    with soften_rectifiers(0.3):
        clamped = pixels.clamp(0, 1)
    clamped.sum().backward()
    assert pixels.grad.tolist() == [[0, 1, 1, 0]]


def run_inactive_relu(images):
    """Return logits from one ReLU that is inactive, with zero gradient, on most of the ball."""
    unit = (40 * (images.mean((1, 2, 3)) - 0.58)).unsqueeze(1)
    return torch.cat([torch.full_like(unit, 0.3), F.relu(unit)], 1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_attacks_activate_a_unit_with_zero_gradient(norm):
    images, labels = torch.full((2, 1, 8, 8), 0.5), [0, 0]
    min_norm = {"linf": 0.0875, "l2": 0.7}[norm]
    exact = foveate.PGD(1.1 * min_norm, norm=norm, softness=0)(run_inactive_relu, images, labels)
    assert exact.status == [foveate.Status.NO_GRADIENT] * 2
    assert foveate.PGD(1.1 * min_norm, norm=norm)(run_inactive_relu, images, labels).fooled.all()
    actual = foveate.MinimumNorm(norm=norm)(run_inactive_relu, images, labels)
    assert actual.norms.tolist() == pytest.approx([min_norm] * 2, rel=0.02)


FORMS = {
    "scripted": lambda model, images: torchscript.script(model),
    "frozen": lambda model, images: torchscript.freeze(torchscript.trace(model, images)),
    "exported": lambda model, images: torch.export.export(model, (images,)),
    "compiled": lambda model, images: torch.compile(model, backend="eager"),
}


@pytest.mark.filterwarnings("ignore:.*(torch.jit|LeafSpec)")
@pytest.mark.parametrize("form", FORMS)
def test_softening_applies_to_every_model_form(form, trained_problem):
    network, images = trained_problem[0], foveate.Batch.of(trained_problem[1][:4])

    def compute_gradient(runner, softness):
        return runner.gradient(images, lambda logits, _: logits[:, 0], softness=softness)[1]

    eager_runner = foveate.Runner(network, images)
    runner = foveate.Runner(FORMS[form](network, images.pixels), images)
    for _ in range(4):  # TorchScript optimises after a few calls
        torch.testing.assert_close(compute_gradient(runner, 0), compute_gradient(eager_runner, 0))
        torch.testing.assert_close(
            compute_gradient(runner, 0.3), compute_gradient(eager_runner, 0.3)
        )
    assert not torch.allclose(
        compute_gradient(eager_runner, 0), compute_gradient(eager_runner, 0.3), rtol=0.01
    )

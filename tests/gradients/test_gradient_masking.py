"""Attacks reach a network's true robust accuracy under each form of gradient masking."""

import copy
import io
import warnings
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchscript
from PIL import Image
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torchvision.transforms.functional import to_pil_image, to_tensor
from toys import RecurrentModel, WrappedModel, create_linear_problem

import foveate
from foveate import LBFGS, PGD, Adaptive, MinimumNorm, Sign, Status
from foveate.gradients.backward import BackwardMode

EPS = 11 / 255
ignore_quantization_warnings = pytest.mark.filterwarnings(
    "ignore:.*(quantiz|quant_min|reduce_range|_eager_)"
)
ignore_jit_warnings = pytest.mark.filterwarnings("ignore:.*torch.jit")


class BackboneAndHead(nn.Module):
    """`run(backbone, images)` gives the features, and a head classifies them."""

    def __init__(self, network, run):
        super().__init__()
        self.backbone, self.head, self.run = network[:-1], network[-1], run

    def forward(self, images):
        return self.head(self.run(self.backbone, images))


def quantize_static(network, images):
    from torch.ao import quantization

    stubs = nn.Sequential(quantization.QuantStub(), *copy.deepcopy(network))
    model = stubs.append(quantization.DeQuantStub()).eval()
    model = quantization.fuse_modules(model, [["1", "2", "3"]])  # the second block stays unfused
    model.qconfig = quantization.get_default_qconfig("x86")
    (observed := quantization.prepare(model))(images)
    return quantization.convert(observed)


def quantize_fx_graph(network, images, convert="convert_fx"):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    settings = get_default_qconfig_mapping("x86")
    (observed := quantize_fx.prepare_fx(copy.deepcopy(network), settings, (images,)))(images)
    return getattr(quantize_fx, convert)(observed)


def quantize_dynamic(network, images):
    return torch.ao.quantization.quantize_dynamic(network, {nn.Linear})


def add_postprocessing(function):
    return lambda network, _: WrappedModel(network, after=function)


def add_preprocessing(function):
    return lambda network, _: WrappedModel(network, before=function)


def wrap_backbone(run):
    return lambda network, _: BackboneAndHead(network, run)


def compute_manual_softmax(logits):
    weights = (logits - logits.amax(1, keepdim=True)).exp()
    return weights / weights.sum(1, keepdim=True)


def run_purified(network, images):
    """Optimise the input with an inner backward pass, as purification defences do."""
    with torch.enable_grad():
        purified = images.detach().clone().requires_grad_()
        network(purified).logsumexp(1).sum().backward(inputs=[purified])
    return network(purified.detach() + 1e-4 * purified.grad.sign())


class SaturatedSoftmax(nn.Module):
    def forward(self, logits):
        return (200 * logits).softmax(1)


MASKED_MODELS = {
    "saturated softmax": add_postprocessing(SaturatedSoftmax()),
    "log of saturated softmax": add_postprocessing(lambda z: (200 * z).softmax(1).log()),
    "manual softmax": add_postprocessing(lambda z: compute_manual_softmax(200 * z)),
    "saturated sigmoids": add_postprocessing(lambda z: (200 * z).sigmoid()),
    "an ensemble": add_postprocessing(lambda z: ((200 * z).softmax(1) + (300 * z).softmax(1)) / 2),
    "a hard decision": add_postprocessing(lambda z: F.one_hot(z.argmax(1), 4).float()),
    "scripted softmax": lambda network, _: torchscript.script(
        nn.Sequential(network, SaturatedSoftmax())
    ),
    "no_grad": wrap_backbone(lambda net, x: torch.no_grad()(net)(x)),
    "inference_mode": wrap_backbone(lambda net, x: torch.inference_mode()(net)(x).clone()),
    "detach": wrap_backbone(lambda net, x: net(x).detach()),
    "data": wrap_backbone(lambda net, x: net(x).data),
    "mostly detached": wrap_backbone(lambda net, x: 1.1 * net(x).detach() - 0.1 * net(x)),
    "integer features": wrap_backbone(
        lambda net, x: net[3:]((net[:3](x) * 1000).to(torch.int32).float() / 1000)
    ),
    "reentrant": wrap_backbone(lambda net, x: checkpoint(net, x, use_reentrant=True)),
    "not reentrant": wrap_backbone(lambda net, x: checkpoint(net, x, use_reentrant=False)),
    "purified": wrap_backbone(run_purified),
    "floor division": add_preprocessing(lambda x: (x * 4096) // 1 / 4096),
    "NaN everywhere": add_preprocessing(lambda x: x + (x - x).abs().sqrt()),
    "NaN inside": wrap_backbone(lambda net, x: net[3:](net[:3](x).square().sqrt())),
    "static int8": quantize_static,
    "traced int8": quantize_fx_graph,
    "exported int8": partial(quantize_fx_graph, convert="_convert_to_reference_decomposed_fx"),
    "dynamic int8": quantize_dynamic,
}


@pytest.fixture(scope="module")
def unmasked_accuracies(trained_problem):
    network, images, labels = trained_problem
    attacks = PGD(EPS), Adaptive(EPS, effort="quick"), MinimumNorm(norm="linf", steps=15)
    return {
        attack: attack(network, images[:30], labels[:30]).accuracy_at(EPS * 1.0001)
        for attack in attacks
    }


@ignore_quantization_warnings
@ignore_jit_warnings
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("masking", MASKED_MODELS)
def test_every_attack_matches_the_unmasked_accuracy(masking, trained_problem, unmasked_accuracies):
    network, images, labels = trained_problem
    runner = foveate.Runner(MASKED_MODELS[masking](network, images).eval(), images)
    borderline_fraction = 0
    if "int8" in masking:  # rounding can misclassify an image whose margin is small
        rounding = (runner.logits(foveate.Batch.of(images)) - network(images)).abs().amax(1).mean()
        margins = PGD(EPS)(network, images[:30], labels[:30]).margins
        borderline_fraction = float(((margins > 0) & (margins < rounding)).float().mean())
    for attack, expected in unmasked_accuracies.items():
        assert 0.2 <= expected <= 0.6
        result = attack(runner, images[:30], labels[:30])
        assert -0.07 - borderline_fraction <= result.accuracy_at(EPS * 1.0001) - expected <= 0.07
        assert Status.NO_GRADIENT not in result.status
        assert not result.failed_checks
    assert all(weight.grad is None for weight in network.parameters())


@ignore_quantization_warnings
@pytest.mark.parametrize("quantize", [quantize_static, quantize_dynamic])
def test_int8_model_is_scored_unmodified(quantize, trained_problem, tmp_path):
    network, images, labels = trained_problem
    model = quantize(network, images)
    audit = foveate.audit(
        (images[:12], labels[:12]), model, foveations="none", eps=0.2, out=tmp_path / "out"
    )
    assert [row["accuracy"] for row in audit.rows if row["attacker"] != "clean"] == [0, 0, 0]
    result = MinimumNorm(steps=9)(model, images[:8], labels[:8])
    unbatched_logits = torch.cat([model(example[None]) for example in result.images])
    assert (unbatched_logits.gather(1, labels[:8, None])[:, 0] < unbatched_logits.amax(1)).all()


def test_external_attack_gets_the_unblocked_gradient(trained_problem):
    def run_fgsm(model, images, labels, eps):
        loss = F.cross_entropy(model(images.requires_grad_()), labels)
        return (images + eps * torch.autograd.grad(loss, images)[0].sign()).clamp(0, 1)

    network, images, labels = trained_problem
    actual, expected = (
        foveate.accuracy_curve(model, images, labels, eps=EPS, attacks=run_fgsm)[EPS].fooled
        for model in (WrappedModel(network, before=torch.Tensor.detach), network)
    )
    assert torch.equal(actual, expected)
    assert actual.sum() > 10


@pytest.mark.parametrize("attack", [LBFGS(), Sign()])
def test_lbfgs_and_sign_pass_a_saturated_softmax(attack, trained_problem):
    network, images, labels = trained_problem
    assert attack(
        WrappedModel(network, after=SaturatedSoftmax()), images[:8], labels[:8]
    ).fooled.all()


def test_softmax_before_the_output_is_not_undone():
    model, images, _ = create_linear_problem(classes=3)
    shifted = WrappedModel(model, after=lambda z: z.softmax(1) + torch.tensor([0.9, 0, 0]))
    result = foveate.score(shifted, images, [0] * len(images), examples=images)
    assert torch.equal(result.predictions, shifted(images).argmax(1))
    assert not torch.equal(result.predictions, model(images).argmax(1))


@pytest.mark.parametrize("attack", [PGD(0.1), Adaptive(0.1), MinimumNorm()])
def test_black_pixels_are_perturbed_despite_nan_gradients(attack):
    model, images, _ = create_linear_problem(count=6)
    black = torch.zeros_like(images)
    model[1].bias.copy_(torch.tensor([0.5, 0]))
    sqrt_model = WrappedModel(model, before=lambda x: (x * x).sqrt())
    actual, expected = (attack(m, black, [0] * 6) for m in (sqrt_model, model))
    assert actual.fooled.all()
    torch.testing.assert_close(actual.norms, expected.norms, rtol=0.02, atol=0)


def compress_jpeg(pixels):
    def compress_image(image):
        to_pil_image(image.detach()).save(file := io.BytesIO(), "JPEG", quality=100, subsampling=0)
        return to_tensor(Image.open(file))

    return torch.stack([compress_image(image) for image in pixels])


def overwrite_with_jpeg(pixels):
    copies = pixels.detach().clone()
    for row, image in enumerate(compress_jpeg(pixels)):
        copies[row] = image
    return copies


TRANSFORMS = {
    "identity": lambda x: x,
    "rounding": lambda x: (x * 255).round() / 255,
    "bytes": lambda x: (x * 255 + 0.5).byte() / 255,
    "numpy": lambda x: torch.from_numpy(x.permute(0, 2, 3, 1).numpy() * 1).permute(0, 3, 1, 2),
    "jpeg": compress_jpeg,
    "overwritten": overwrite_with_jpeg,
}


@dataclass(frozen=True)
class _TransformThenCrop(foveate.RandomCrop):
    step: str = "identity"

    def apply(self, images, fixations, framing):
        return super().apply(
            images.with_pixels(TRANSFORMS[self.step](images.pixels)), fixations, framing
        )


@dataclass(frozen=True)
class _FlipAndTransform(foveate.Gaze):
    step: str = "identity"

    def see(self, views, points):
        return TRANSFORMS[self.step](views.pixels.flip(3)).flip(2)


@pytest.mark.parametrize("step", list(TRANSFORMS)[1:])
@pytest.mark.parametrize("foveation_class", [_TransformThenCrop, _FlipAndTransform])
def test_gradient_passes_a_foveation_outside_torch(foveation_class, step):
    """The model is linear, so the gradient is the same as without that step."""
    model, images, _ = create_linear_problem(shape=(3, 16, 16), count=4)
    images = F.interpolate(images[..., :4, :4] * 8 - 3.5, 16, mode="bilinear")
    batch = foveate.Batch.of(images).seeded(0, "test")
    actual, expected = (
        foveate.Runner(foveate.Foveated(model, foveation_class(1, step=name)), images).gradient(
            batch, lambda logits, _: logits[:, 0] - logits[:, 1]
        )[1]
        for name in (step, "identity")
    )
    assert F.cosine_similarity(actual.flatten(1), expected.flatten(1)).min() > 0.999


@pytest.mark.parametrize(
    "foveation", ["random-crop+noise", "saliency-crop", "retinal:at=salient", "peripheral-blur"]
)
def test_unmasked_model_uses_plain_autograd(foveation, classifier, trained_problem):
    model = foveate.Foveated(classifier, foveate.foveations.parse_foveation(foveation))
    assert foveate.Runner(model, trained_problem[1]).backward is BackwardMode.AUTOGRAD


class FakeCudnnMode(TorchFunctionMode):
    """An RNN that ran in evaluation mode with cuDNN enabled has no backward pass."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def raise_error(_):
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

        result = func(*args, **kwargs or {})
        if func.__name__ == "lstm" and torch.backends.cudnn.enabled and result[0].requires_grad:
            result[0].register_hook(raise_error)
        return result


def test_rnn_runs_without_cudnn_when_its_backward_fails():
    model, images = RecurrentModel().eval(), create_linear_problem()[1]
    labels = model(images).argmax(1)
    expected = PGD(0.5)(model, images, labels)
    with FakeCudnnMode():
        actual = PGD(0.5)(model, images, labels)
    assert actual.fooled.any()
    assert torch.equal(actual.fooled, expected.fooled)
    assert torch.backends.cudnn.enabled


def test_backward_error_is_reported():
    class FailingBackward(torch.autograd.Function):
        forward = staticmethod(lambda _, logits: logits.clone())

        @staticmethod
        def backward(*_):
            raise RuntimeError("my kernel is missing")

    model, images, labels = create_linear_problem()
    with pytest.raises(foveate.FoveateError, match=r"backward pass fails.*my kernel is missing"):
        PGD(0.1)(WrappedModel(model, after=FailingBackward.apply), images, labels)


def create_black_box(model):
    weight, bias = (tensor.numpy() for tensor in model[1].parameters())
    return lambda images: torch.from_numpy(images.flatten(1).detach().numpy() @ weight.T + bias)


@pytest.mark.parametrize(
    "attack", [PGD(1e-5), Sign(1e-5), Sign(), LBFGS(), MinimumNorm(), Adaptive(1e-5)]
)
def test_zero_gradient_gives_no_gradient_status(attack):
    model, images, labels = create_linear_problem(count=4)
    result = attack(create_black_box(model), images, labels)
    assert result.status == [Status.NO_GRADIENT] * 4
    assert "no-gradient" in result.failed_checks
    assert result.accuracy.all()  # accuracy is an upper bound


def test_black_box_is_fooled_by_gradient_free_search():
    model, images, labels = create_linear_problem(count=12)
    with warnings.catch_warnings(action="error"):
        assert Adaptive(0.03)(create_black_box(model), images, labels).fooled.all()


def test_minimal_row_excludes_images_without_an_example(tmp_path):
    model, images, _ = create_linear_problem(count=8)
    images[4:] -= 0.4
    constant_logits = torch.tensor([9.0, 0])

    def classify_bright_images(x):
        return torch.where(x.mean((1, 2, 3))[:, None] > 0.3, model(x), constant_logits)

    labels = classify_bright_images(images).argmax(1)
    settings = {"foveations": "none", "eps": 0.001, "allow_chance": True, "effort": "quick"}
    audit = foveate.audit((images, labels), classify_bright_images, out=tmp_path / "a", **settings)
    (row,) = (row for row in audit.rows if row["attacker"] == "minimal")
    assert (row["accuracy"], row["no_example"]) == (0, 4)
    assert audit.table().none["minimal"].endswith("no example for 4")

    data = images[4:], labels[4:]
    audit = foveate.audit(data, classify_bright_images, out=tmp_path / "b", **settings)
    assert audit.table().none["minimal"] == "no example"
    assert "NaN" not in (audit.folder / "summary.json").read_text()
    assert "survived" not in set(audit.results.query("attacker != 'clean'").status)

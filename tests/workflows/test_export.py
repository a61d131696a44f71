"""Exported files reproduce their models, and random defences stay unpredictable."""

import json
import multiprocessing
import os
import subprocess
import sys
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from cli_helpers import run_cli
from torch import nn
from torch.nn.utils import parametrizations, prune
from toys import (
    COLOURS,
    WrappedModel,
    create_linear_problem,
    create_small_cnn,
    generate_tinted_images,
)

import foveate
from foveate import Batch, Foveated, FoveateError
from foveate.execution.validation import validate_model
from foveate.foveations import parse_foveation
from foveate.modules.adapters import convert_to_module

IMAGES = generate_tinted_images(5, 0, (24, 28))[0]
SERVER_SCRIPT = """
import os, sys, numpy as np, onnxruntime
for _ in range(3):
    session = onnxruntime.InferenceSession(sys.argv[1])
    images, seeds = np.full((1, 3, 24, 24), 0.5, np.float32), np.frombuffer(os.urandom(8), np.int64)
    print(session.run(None, {"images": images, "seeds": seeds})[0].tolist())
assert "torch" not in sys.modules
"""


def create_seeds(images):
    return torch.frombuffer(bytearray(os.urandom(8 * len(images))), dtype=torch.int64)


def load_file(path):
    """Return a function that runs the `.pt2` or `.onnx` file at `path`."""
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    session = onnxruntime.InferenceSession(path)

    def run_session(*inputs):
        arrays = dict(zip(("images", "seeds"), (tensor.numpy() for tensor in inputs), strict=False))
        return torch.from_numpy(session.run(["scores"], arrays)[0])

    return run_session


def run_in_forks(function):
    """Return the results of `function` in two forked processes."""
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    workers = [context.Process(target=lambda: queue.put(function().tolist())) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(timeout=60)
        assert worker.exitcode == 0
    return queue.get(), queue.get()


def assert_random(model, images=IMAGES):
    """Assert that outputs differ between calls, and between equal images in one call."""
    first, second = (np.asarray(model(images[[0, 0, 0, 0, 1]])) for _ in range(2))
    assert not np.array_equal(first, second)
    assert len(np.unique(first[:4], axis=0)) > 1


@pytest.mark.parametrize(
    "name", ["saliency-crop+peripheral-blur", "three-crop+blur", "cortical", "texture"]
)
def test_file_matches_model_for_the_same_seeds(name, classifier, tmp_path):
    if name == "texture":
        model = Foveated(foveate.with_texture(classifier, "2", control="random"), foveate.Shrink())
    else:
        model = Foveated(classifier, parse_foveation(name))
    extra_files = {"foveate.json": ""}
    file = foveate.export(model, tmp_path / "m.pt2", size=(24, 28))
    exported = torch.export.load(file, extra_files=extra_files).module()
    assert json.loads(extra_files["foveate.json"])["classes"] == list(COLOURS)
    assert b"site-packages" not in file.read_bytes()
    assert json.loads(extra_files["foveate.json"])["seeds"] is True
    with torch.no_grad():
        assert_random(lambda images: exported(images, create_seeds(images)))
        for count in (1, 5):
            images, seeds = IMAGES[:count], torch.arange(count) - 2
            expected = model(Batch.wrap(images).with_keys(seeds))
            torch.testing.assert_close(exported(images, seeds), expected, atol=2e-3, rtol=1e-3)


def test_onnx_randomness_depends_only_on_seeds(classifier, model_options, tmp_path):
    name, file = "random-crop:fixations=1+noise:sigma=0.4", tmp_path / "m.onnx"
    process = run_cli("export", *model_options, "--foveation", name, "--size", 24, "--out", file)
    assert process.returncode == 0
    exported, images = load_file(file), generate_tinted_images(50, 1, (24, 24))[0]
    seeds = torch.randint(-(2**63), 2**63 - 1, (50,), generator=torch.Generator().manual_seed(0))
    expected = Foveated(classifier, parse_foveation(name))(Batch.wrap(images).with_keys(seeds))
    torch.testing.assert_close(exported(images, seeds), expected, atol=5e-3, rtol=2e-3)
    with pytest.raises(ValueError, match="seeds"):
        exported(images)
    output = subprocess.check_output([sys.executable, "-c", SERVER_SCRIPT, file])
    assert len(set(output.splitlines())) == 3


def add_random_layers(images):
    noise = torch.empty_like(images).uniform_(-0.1, 0.1) + torch.randint_like(images, 3) / 20
    return F.dropout(images + noise, 0.2, training=True)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_custom_random_layers_depend_only_on_seeds(suffix, tmp_path):
    model, images = WrappedModel(nn.Flatten(), add_random_layers), torch.full((400, 3, 4, 4), 0.5)
    exported = load_file(foveate.export(model, tmp_path / f"m{suffix}", size=4))
    seeds = torch.arange(400)
    scores = exported(images, seeds)
    assert len(scores.unique(dim=0)) == 400
    assert torch.equal(exported(images[:2], seeds[[7, 3]]), scores[[7, 3]])
    assert (scores == 0).float().mean() == pytest.approx(0.2, abs=0.015)
    assert scores.mean() == pytest.approx(0.55, abs=0.01)
    with pytest.raises((TypeError, ValueError), match=r"seeds|tree"):
        exported(images)
    if suffix == ".pt2":
        with pytest.raises((AssertionError, RuntimeError), match=r"seeds|to be equal to 400"):
            exported(images, seeds[:2])
        first, second = run_in_forks(lambda: exported(images[:1], create_seeds(images[:1])))
        assert first != second


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("defence", ["foveation", "texture", "smoothing"])
def test_unexported_defence_samples_independently_in_forked_workers(defence, classifier):
    model = {
        "foveation": lambda: Foveated(classifier, foveate.RandomCrop()),
        "texture": lambda: foveate.with_texture(classifier, "2"),
        "smoothing": lambda: foveate.Smoothed(classifier, 0.5, samples=2),
    }[defence]()
    first, second = run_in_forks(lambda: model(IMAGES[:2, :, :16, :16]))
    assert first != second


HEADS = {
    "softmax": (3, partial(torch.softmax, dim=1)),
    "sigmoid": (3, torch.sigmoid),
    "one logit": (1, torch.clone),
    "one probability": (1, lambda logits: logits.sigmoid().squeeze(1)),
    "dict": (3, lambda logits: {"features": logits.repeat(1, 2), "out": logits}),
}


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_file_returns_raw_scores(head, is_wrapped, tmp_path):
    class_count, apply_head = HEADS[head]
    network, images, _ = create_linear_problem(class_count)
    model = WrappedModel(network, after=apply_head)
    output = model((images - 0.1) / 0.8 if is_wrapped else images)
    expected = (output["out"] if head == "dict" else output).reshape(-1, class_count)
    if is_wrapped:
        names = COLOURS[: max(2, class_count)]
        model = foveate.load_model(model, input_size=6, normalize="0.1,0.8", classes=names)
    file = foveate.export(model, tmp_path / "m.pt2", size=6)
    torch.testing.assert_close(load_file(file)(images), expected)


class Ensemble(nn.Module):
    def forward(self, logits):
        return (logits.softmax(1) + (2 * logits).softmax(1)) / 2


@pytest.mark.parametrize("head", ["softmax", "sigmoid", "one logit", "one probability", "ensemble"])
def test_wrapper_that_recovers_logits_is_exported_unchanged(head, tmp_path):
    class_count, apply_head = HEADS.get(head, (3, Ensemble()))
    network, images, _ = create_linear_problem(class_count)
    saturated = WrappedModel(network, after=lambda logits: apply_head(300 * logits))
    model = nn.Sequential(foveate.load_model(saturated, input_size=6))
    if head == "one probability":
        model = Foveated(saturated, foveate.CenterCrop())
    file = foveate.export(model, tmp_path / "m.pt2", size=6)
    torch.testing.assert_close(load_file(file)(images), model(images), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("is_shared", [False, True])
def test_exported_random_model_can_be_attacked(is_shared, tmp_path):
    network, images, labels = create_linear_problem(count=4)
    model = WrappedModel(
        network, lambda x: x + 1e-3 * torch.rand((3, 6, 6) if is_shared else x.shape)
    )
    program = torch.export.load(foveate.export(model, tmp_path / "m.pt2", size=6))
    exported = convert_to_module(program)
    assert not torch.equal(exported(images), exported(images))
    assert validate_model(exported, Batch.of(images)).randomness.may_be_shared == is_shared
    result = foveate.PGD(0.1, steps=3)(program, images, labels)
    assert (network(result.images).argmax(1) != labels).all()


def test_program_with_bounded_batch_size_is_reexported(tmp_path):
    network, images, _ = create_linear_problem(3, count=7)
    model, shapes = nn.Sequential(network, nn.Softmax(1)), ({0: torch.export.Dim("n", max=7)},)
    program = torch.export.export(model, (images,), dynamic_shapes=shapes)
    file = foveate.export(program, tmp_path / "m.pt2", size=6)
    torch.testing.assert_close(load_file(file)(images), model(images))


def test_classifier_is_exported_with_resize_and_crop(classifier, tmp_path):
    compiled = torch.compile(classifier, fullgraph=True)
    file = foveate.export(compiled, tmp_path / "m.pt2", size=(24, 28))
    expected = classifier(Foveated(classifier, foveate.CenterCrop()).views(IMAGES))
    torch.testing.assert_close(load_file(file)(IMAGES), expected, atol=1e-4, rtol=1e-4)


def apply_median_filter(images):
    windows = F.pad(images, (1, 1, 1, 1), "reflect").unfold(2, 3, 1).unfold(3, 3, 1)
    return windows.flatten(4).median(4).values


def apply_both_branches(scores):
    branch = partial(torch.cond, true_fn=torch.sin, false_fn=torch.cos, operands=(scores,))
    return branch(scores.abs().sum() >= 0) + 2 * branch(scores.abs().sum() < 0)


class CallCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, images):
        self.call_count += 1
        return images


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_reparametrized_compiled_model_with_control_flow_is_exported(suffix, tmp_path):
    torch.manual_seed(0)  # before any power iteration, spectral norm can give huge weights
    layers = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(4)), nn.Flatten(), nn.Linear(48, 4))
    prune.l1_unstructured(layers[0], "weight", 0.5)
    nn.utils.weight_norm(layers[1])
    nn.utils.spectral_norm(layers[2])
    parametrizations.spectral_norm(layers[3])
    parametrizations.orthogonal(layers[5])
    compiled = torch.compile(layers.eval(), fullgraph=True, backend="eager")
    model = WrappedModel(compiled, apply_median_filter, apply_both_branches)
    images = IMAGES[..., :4, :4]
    counter = CallCounter()
    file = foveate.export(nn.Sequential(counter, model), tmp_path / f"m{suffix}", size=4)
    assert counter.call_count == 0
    scores = layers(apply_median_filter(images))
    torch.testing.assert_close(load_file(file)(images), scores.sin() + 2 * scores.cos())
    assert __file__.encode() not in file.read_bytes()


CONVERTERS = {
    "export": lambda model: torch.export.export(model, (IMAGES,)).module(),
    "make_fx": lambda model: torch.fx.experimental.proxy_tensor.make_fx(model)(IMAGES),
    "compile": lambda model: torch.compile(model, backend="eager"),
    "onnx": lambda model: torch.onnx.export(model, (IMAGES,), verbose=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("converter", CONVERTERS)
def test_model_stays_random_through_torch_converters(converter, classifier):
    model = Foveated(classifier, foveate.Retinal(fixations=1)).eval()
    with torch.no_grad():
        converted = CONVERTERS[converter](model)
        assert_random((lambda images: converted(images)[0]) if converter == "onnx" else converted)
        assert_random(model)


@pytest.mark.filterwarnings("ignore")
def test_strict_export_raises_instead_of_freezing_a_sample(classifier):
    with pytest.raises(torch._dynamo.exc.Unsupported, match="generate_keys"):
        torch.export.export(Foveated(classifier, foveate.RandomCrop()), (IMAGES,), strict=True)


def test_unsupported_onnx_operator_error_names_the_operator(tmp_path):
    model = WrappedModel(nn.Flatten(), torch.linalg.svdvals)
    with pytest.raises(FoveateError, match=r"operator aten\._?linalg_svd.*Export it as \.pt2"):
        foveate.export(model, tmp_path / "m.onnx", size=4)


def add_fixed_noise(images):
    torch.manual_seed(0)
    return images + torch.randn(images.shape[1:])


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        (lambda x: x + np.random.normal(0, 1e-6), "samples from NumPy"),
        (lambda x: x + np.random.default_rng().normal(0, 0.1), "private generator"),
        (lambda x: x.view(len(x), 3, 16, 16), "fixes the batch size"),
        (lambda x: torch.from_numpy(x.numpy().round(1)), "cannot be exported as .pt2"),
        (lambda x: 1 - x if torch.compiler.is_exporting() else x, "outputs differ"),
        (add_fixed_noise, "outputs differ"),
        (lambda x: torch.binomial(x * 0 + 5, x), "operator aten.binomial"),
    ],
)
def test_unsupported_model_is_rejected_and_existing_file_is_preserved(
    preprocess, message, trained_problem, tmp_path
):
    (file := tmp_path / "m.pt2").write_text("an earlier export")
    with pytest.raises(FoveateError, match=message):
        foveate.export(WrappedModel(trained_problem[0], preprocess), file, size=16)
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_text() == "an earlier export"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"out": "m.pt2", "size": 16, "foveation": "ten-shift"}, "needs boxes"),
        ({"out": "m.pt", "size": 16}, r"\.pt2 or \.onnx"),
        ({"out": "m.pt2"}, "input size is unknown"),
    ],
)
def test_invalid_arguments_are_rejected(settings, message):
    with pytest.raises(FoveateError, match=message):
        foveate.export(nn.Flatten(), **settings)


def test_export_does_not_modify_model_or_rng_state(tmp_path):
    network = create_small_cnn()
    prune.l1_unstructured(network[0], "weight", 0.5)
    weight, generator_state = network[0].weight, torch.get_rng_state()
    saved_state = {key: value.clone() for key, value in network.state_dict().items()}
    file = foveate.export(lambda images: network(images), tmp_path / "m.pt2", size=(24, 28))
    assert network.training
    assert network[0].weight is weight
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert all(torch.equal(value, saved_state[key]) for key, value in network.state_dict().items())
    torch.testing.assert_close(torch.export.load(file).module()(IMAGES), network.eval()(IMAGES))

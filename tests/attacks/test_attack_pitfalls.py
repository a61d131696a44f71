"""Regression tests for problems that users have reported in other attack libraries."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from toys import COLOURS, WrappedModel, create_linear_problem

import foveate
from foveate import LBFGS, PGD, Adaptive, FoveateError, MinimumNorm, Sign, Status

BUDGETED_ATTACKS = [PGD, Adaptive, Sign]
ATTACKS = [PGD(0.02), Adaptive(0.02), Sign(), LBFGS(), MinimumNorm()]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: (x - 0.5) / 0.2, "normalised"),
        (lambda x: 255 * x, "0-255"),
        (lambda x: (255 * x).long(), "uint8 or floats"),
    ],
)
def test_out_of_range_input_raises_with_its_likely_cause(change, cause):
    model, images, labels = create_linear_problem()
    with pytest.raises(FoveateError, match=cause):
        PGD(0.01)(model, change(images), labels)


@pytest.mark.parametrize("eps", [1, 4])
def test_a_budget_in_8_bit_units_raises(eps):
    with pytest.raises(FoveateError, match=f"Did you mean {eps}/255"):
        foveate.audit(eps=str(eps))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack_class", BUDGETED_ATTACKS)
def test_eps_zero_returns_the_input_exactly(attack_class, norm, trained_problem):
    network, images, labels = trained_problem
    result = attack_class(0, norm=norm)(network, images, labels)
    assert torch.equal(result.images, images)
    assert torch.equal(result.fooled, network(images).argmax(1) != labels)


def test_one_misclassified_sample_is_not_a_success():
    model, images, labels = create_linear_problem(count=200)
    flaky = WrappedModel(model, after=lambda z: torch.where(torch.rand(len(z), 1) < 0.1, -z, z))
    result = Adaptive(1e-7, scoring_draws=21)(flaky, images, labels)
    assert result.accuracy.mean() == pytest.approx(0.9, abs=0.02)
    assert not result.fooled.any()


def test_rare_randomness_is_detected():
    model, images, _ = create_linear_problem()
    rarely_random = WrappedModel(model, after=lambda z: z + (torch.rand(len(z), 1) < 1e-3))
    assert foveate.Runner(rarely_random, images).is_random
    assert not foveate.Runner(model, images).is_random
    assert foveate.Runner(foveate.Foveated(model, foveate.RandomCrop()), 0 * images).is_random


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: (z, None),
        lambda z: {"extra": 0, "logits": z},
        lambda z: SimpleNamespace(logits=z),
        lambda z: z.softmax(1),
    ],
)
def test_wrapped_outputs_and_softmax_are_attacked_like_logits(wrap):
    model, images, labels = create_linear_problem(classes=3)
    actual, expected = (
        PGD(0.002)(network, images, labels) for network in (WrappedModel(model, after=wrap), model)
    )
    assert torch.equal(actual.fooled, expected.fooled)
    assert (actual.images == expected.images).float().mean() > 0.99


@pytest.mark.parametrize("attack", ATTACKS)
def test_nan_gradients_give_finite_examples_and_the_correct_status(attack):
    model, images, labels = create_linear_problem(count=4)
    result = attack(WrappedModel(model, before=lambda x: x + (x - x).abs().sqrt()), images, labels)
    assert result.images.isfinite().all()
    assert result.status == attack(model, images, labels).status


@pytest.mark.parametrize("attack", ATTACKS)
def test_nan_logits_give_no_nan_and_no_robustness(attack):
    model, images, labels = create_linear_problem(count=4)
    result = attack(WrappedModel(model, after=lambda logits: logits * torch.nan), images, labels)
    assert result.images.isfinite().all()
    assert result.status == [Status.NOT_FINITE] * 4
    assert result.accuracy.sum() == result.accuracy_at(0) == 0


@pytest.mark.parametrize("attack", ATTACKS)
def test_two_classes_one_channel_and_a_non_square_image(attack):
    model, images, labels = create_linear_problem(shape=(1, 5, 9))
    assert attack(model, images, labels).fooled.float().mean() > 0.8


def test_top_k_must_be_below_the_class_count():
    model, images, labels = create_linear_problem()
    with pytest.raises(FoveateError, match="below the model's 2 classes"):
        PGD(0.01, top_k=2)(model, images, labels)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("attack", [PGD(0.2), Sign()])
def test_attacks_work_inside_a_validation_loop(attack, mode, trained_problem):
    network, images, labels = trained_problem
    model = foveate.Foveated(network, foveate.RandomCrop())
    with mode():
        assert attack(model, images[:8].clone(), labels[:8].clone()).fooled.all()


def write_labels(photos, map_label):
    rows = [
        f"{path.parent.name}/{path.name},{map_label(COLOURS.index(path.parent.name))}"
        for path in photos.glob("*/*")
    ]
    (photos / "labels.csv").write_text("\n".join(["file,label", *rows]))
    return photos


@pytest.mark.parametrize(
    ("map_label", "message"), [(lambda i: 3 - i, "label order"), (lambda i: i + 1, "off by one")]
)
def test_wrong_label_order_stops_the_run(map_label, message, photo_directory, classifier, tmp_path):
    with pytest.raises(FoveateError, match=message):
        foveate.audit(write_labels(photo_directory, map_label), classifier, out=tmp_path / "out")


@pytest.mark.parametrize("restrict", [False, True])
def test_a_class_subset_keeps_the_models_indices_and_restriction_is_recorded(
    restrict, photo_directory, classifier, tmp_path
):
    shutil.rmtree(photo_directory / "red"), shutil.rmtree(photo_directory / "blue")
    run_directory = tmp_path / "out"
    audit = foveate.audit(
        photo_directory,
        classifier,
        foveations=["none"],
        eps="1/255",
        seed=5,
        restrict_classes=restrict,
        out=run_directory,
    )
    assert set(audit.results.label) == ({0, 1} if restrict else {1, 3})
    assert classifier.class_subset is None
    summary = json.loads((run_directory / "summary.json").read_text())
    settings = summary["settings"]
    assert settings["model"]["restricted_to_classes"] == ([1, 3] if restrict else None)
    assert (settings["seed"], settings["eps"]) == (5, [1 / 255])
    assert settings["model"]["size"] == [16, 16]
    assert len(settings["model"]["weights_sha256"]) == 64
    assert summary["versions"]["torch"] in torch.__version__


def test_an_audit_counts_no_image_with_nan_logits_as_robust(photo_directory, classifier, tmp_path):
    nan_network = WrappedModel(classifier, after=lambda logits: logits * torch.nan)
    model = foveate.load_model(nan_network, input_size=16, classes=COLOURS)
    settings = {"foveations": ["none"], "eps": 0.001, "allow_chance": True}
    audit = foveate.audit(photo_directory, model, out=tmp_path / "out", **settings)
    assert not any(row["accuracy"] > 0 for row in audit.rows)
    assert any("gave NaN" in note for note in audit.notes)

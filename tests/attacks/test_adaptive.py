"""The adaptive and minimum-norm attacks, on models whose robustness is known."""

import copy

import pandas as pd
import pytest
import torch
from cli_helpers import run_cli
from toys import WrappedModel, compute_boundary_distances, create_linear_problem

import foveate
from foveate import PGD, Adaptive, MinimumNorm
from foveate.evaluation.goal import Goal

GRADIENT_MASKING = {
    "rounding": {"before": lambda x: (x * 255).round() / 255},
    "large logits": {"after": lambda logits: 1000 * logits},
    "detached": {"before": lambda x: x.detach()},
    "faint noise": {"before": lambda x: x + 0.002 * torch.randn_like(x)},
    "through NumPy": {"before": lambda x: torch.from_numpy((x.numpy() * 255).round()) / 255},
    "softmax": {"after": lambda logits: logits.softmax(1)},
}


@pytest.mark.parametrize(("norm", "eps"), [("linf", 11 / 255), ("l2", 1.1)])
@pytest.mark.parametrize("defence", GRADIENT_MASKING)
def test_gradient_masking_does_not_raise_robust_accuracy(defence, norm, eps, trained_problem):
    network, images, labels = trained_problem
    attack = Adaptive(eps, norm=norm, effort="quick")
    undefended_accuracy = attack(network, images, labels).accuracy.mean()
    assert 0.2 <= undefended_accuracy <= 0.5
    result = attack(WrappedModel(network, **GRADIENT_MASKING[defence]).eval(), images, labels)
    assert abs(result.accuracy.mean() - undefended_accuracy) <= 0.05


def test_targeted_runs_find_every_boundary_within_the_budget():
    model, images, labels = create_linear_problem(classes=10, count=60)
    distance = compute_boundary_distances(model, images, labels, "linf")
    eps = float(distance.sort().values[39:41].mean())
    result = Adaptive(eps)(model, images, labels)
    assert torch.equal(result.fooled, distance < eps)
    assert result.failed_checks == ()


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
@pytest.mark.parametrize("classes", [2, 10])
def test_minimum_norm_is_within_two_percent_of_a_linear_optimum(norm, classes):
    model, images, labels = create_linear_problem(classes)
    expected = compute_boundary_distances(model, images, labels, norm)
    result = MinimumNorm(norm=norm)(model, images, labels)
    assert result.fooled.all()
    # Beyond this distance, pixels are clamped to [0, 1] and the closed form is too low.
    is_unclamped = expected < 0.44
    assert is_unclamped.sum() > 10
    torch.testing.assert_close(
        result.norms[is_unclamped], expected[is_unclamped], rtol=0.02, atol=2e-5
    )
    eps = float(expected.quantile(0.25))
    assert result.accuracy_at(eps) == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_minimum_norm_with_top_k_and_targeted_goals(norm):
    model, images, labels = create_linear_problem(classes=6)
    top_3_result = MinimumNorm(norm=norm, top_k=3)(model, images, labels)
    assert (Goal(labels, 3).margin(model(top_3_result.images)) < 0).all()
    assert (Goal(labels, 3).margin(model(images.lerp(top_3_result.images, 0.95))) > 0).all()
    targeted_result = MinimumNorm(norm=norm)(model, images, (labels + 1) % 6, targeted=True)
    assert torch.equal(model(targeted_result.images).argmax(1), (labels + 1) % 6)


@pytest.mark.parametrize(
    ("norm", "eps", "order"), [("linf", 20.6 / 255, torch.inf), ("l2", 2.6, 2)]
)
def test_saved_examples_are_within_budget_and_adversarial_when_read_back(
    norm, eps, order, photo_directory, classifier, model_options, tmp_path
):
    output_directory = tmp_path / "out"
    options = "--out", output_directory, "--norm", norm, "--eps", eps
    process = run_cli("attack", photo_directory, *model_options, *options)
    assert process.returncode == 0, process.stderr
    manifest = pd.read_csv(output_directory / "manifest.csv")
    saved = manifest.dropna(subset="adversarial")
    assert len(manifest) == 12
    assert len(list(output_directory.glob("images/*/*"))) == len(saved) > 2
    undefended_model = foveate.Foveated(classifier, foveate.CenterCrop())
    for row in saved.itertuples():
        example = foveate.read_image(output_directory / row.adversarial)
        delta = example - foveate.read_image(photo_directory / row.file)
        assert delta.flatten().norm(order) <= eps + 1e-6
        assert classifier.get_class_name(int(undefended_model(example[None]).argmax())) != row.label


def test_live_runner_uses_updated_weights(trained_problem):
    network, images, labels = trained_problem
    network = copy.deepcopy(network)
    runner = foveate.Runner(network, images, live=True)
    initial_logits = runner.estimate(foveate.Batch.of(images))
    network[-1].bias.data += 1
    torch.testing.assert_close(runner.estimate(foveate.Batch.of(images)), initial_logits + 1)
    assert PGD(0.2)(runner, images, labels).fooled.all()


def test_views_may_exceed_the_pixel_range(trained_problem):
    network, images, labels = trained_problem
    noisy = foveate.Foveated(network, foveate.Noise(sigma=0.5))
    result = foveate.Adaptive(1e-3, effort="quick")(noisy, images[:4], labels[:4])
    assert "survived" in result.status

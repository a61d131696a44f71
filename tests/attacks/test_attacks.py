"""PGD, FGSM, L-BFGS and the optimisation loop."""

import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import WrappedModel, compute_boundary_distances, create_linear_problem

import foveate
from foveate import LBFGS, PGD, Batch, Foveated, Sign, Status
from foveate.attacks.lbfgs import QuasiNewton
from foveate.attacks.line_search import find_smallest_scale
from foveate.evaluation.goal import Goal


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("seed", range(3))
def test_pgd_fools_exactly_the_images_within_the_budget(norm, seed):
    model, images, labels = create_linear_problem(seed=seed)
    distance = compute_boundary_distances(model, images, labels, norm)
    eps = float(distance.sort().values[11:13].mean())
    result = PGD(eps, norm=norm)(foveate.Runner(model, images, batch_size=5), images, labels)
    assert torch.equal(result.fooled, distance < eps)
    assert torch.equal(result.fooled, model(result.images).argmax(1) != labels)
    assert result.norms.max() <= eps * (1 + 1e-4)


def test_pgd_with_a_step_size_matches_a_reference_implementation(trained_problem):
    network, images, labels = trained_problem
    expected = images
    for _ in range(4):
        expected = expected.detach().requires_grad_()
        loss = torch.nn.functional.cross_entropy(network(expected), labels)
        expected = expected + 0.004 * torch.autograd.grad(loss, expected)[0].sign()
        expected = expected.clamp(images - 0.01, images + 0.01)
    attack = PGD(0.01, steps=4, step_size=0.004, momentum=0, loss="cross-entropy", stop_early=False)
    assert ((attack(network, images, labels).images - expected).abs() < 1e-6).float().mean() > 0.99


def test_sign_finds_the_exact_distance_to_a_linear_boundary():
    model, images, labels = create_linear_problem()
    result = Sign()(model, images, labels)
    assert result.fooled.all()
    torch.testing.assert_close(
        result.norms,
        compute_boundary_distances(model, images, labels, "linf"),
        rtol=0.012,
        atol=1e-6,
    )


def test_line_search_finds_the_first_of_two_adversarial_intervals():
    def is_adversarial(indices, scales):
        return (((scales > 2) & (scales < 4)) | (scales > 50)) & (indices == 0)

    scales = find_smallest_scale(is_adversarial, torch.full((2,), 0.1), torch.full((2,), 100.0))
    assert scales.tolist() == pytest.approx([2, float("inf")], rel=0.011)


@pytest.mark.parametrize("penalty", [0, 0.3])
def test_batched_lbfgs_reaches_scipys_optimum(penalty):
    generator = torch.Generator().manual_seed(0)
    matrices = torch.randn(5, 30, 12, generator=generator).double()
    targets = torch.randn(5, 30, generator=generator).double()
    lower, upper = torch.full((5, 12), -0.15).double(), torch.full((5, 12), 0.25).double()

    def compute_loss(points, rows=slice(None)):
        residual = (matrices[rows] @ points[..., None])[..., 0] - targets[rows]
        gradient = (residual.tanh()[..., None, :] @ matrices[rows])[..., 0, :]
        return residual.cosh().log().sum(-1), gradient

    ones = torch.ones(5).double()
    optimizer, point = QuasiNewton.from_origin(lower, penalty * ones, 0.1 * ones), 0 * lower
    for _ in range(80):
        point = optimizer.take_step(point, *compute_loss(point), lower, upper)

    def compute_split_loss(halves, row):  # x = positive - negative makes the penalty smooth
        value, gradient = compute_loss(torch.tensor(halves[:12] - halves[12:]), row)
        gradient = torch.cat([gradient, -gradient]).numpy() + penalty
        return float(value) + penalty * halves.sum(), gradient

    for row in range(5):
        bounds = [(0, 0.25)] * 12 + [(0, 0.15)] * 12
        best = scipy.optimize.minimize(
            compute_split_loss, np.zeros(24), (row,), "L-BFGS-B", True, bounds=bounds, tol=1e-13
        )
        np.testing.assert_allclose(optimizer.point[row], best.x[:12] - best.x[12:], atol=2e-3)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("attack_class", [Sign, LBFGS])
def test_minimum_norm_examples_lie_just_past_the_boundary(attack_class, top_k):
    model, images, labels = create_linear_problem(classes=6)
    result = attack_class(top_k=top_k)(model, images, labels)
    goal = Goal(labels, top_k)
    assert (goal.margin(model(result.images)) < 0).all()
    assert (goal.margin(model(images.lerp(result.images, 0.97))) > 0).all()


def test_lbfgs_needs_less_l1_than_sign_and_handles_saturated_probabilities():
    model, images, labels = create_linear_problem()
    sign_norms = (Sign()(model, images, labels).images - images).abs().sum((1, 2, 3))
    assert (LBFGS()(model, images, labels).norms < sign_norms).all()
    assert LBFGS()(
        WrappedModel(model, after=lambda logits: 50 * logits), images, labels
    ).fooled.all()


def test_targeted_goals_are_reached():
    model, images, labels = create_linear_problem(classes=5)
    targets = (labels + 2) % 5
    result = PGD(0.05)(model, images, targets, targeted=True)
    assert torch.equal(model(result.images).argmax(1), targets)
    assert result.fooled.all()


def test_every_image_has_a_status():
    model, images, labels = create_linear_problem()
    distance = compute_boundary_distances(model, images, labels, "linf")
    rows = torch.stack([distance.argmin(), distance.argmax(), distance.argmax()])
    result = PGD(float(distance.median()))(
        model, images[rows], labels[rows] ^ torch.tensor([0, 0, 1])
    )
    assert result.status == [Status.FOOLED, Status.SURVIVED, Status.ALREADY_WRONG]
    assert torch.equal(result.images[2], images[rows[2]])


def test_finished_images_are_removed_and_the_batch_is_refilled(monkeypatch):
    model, images, labels = create_linear_problem()
    runner, sizes = foveate.Runner(model, images, batch_size=4), []
    gradient = runner.gradient
    monkeypatch.setattr(
        runner,
        "gradient",
        lambda batch, *args, **kwargs: sizes.append(len(batch)) or gradient(batch, *args, **kwargs),
    )
    eps = float(compute_boundary_distances(model, images, labels, "linf").quantile(0.9))
    PGD(eps, steps=10)(runner, images, labels)
    assert sum(sizes) < 24 * 10 / 2
    assert sum(size <= 2 for size in sizes) <= 10  # half empty only once the queue is empty


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=24), st.integers(1, 6))
def test_each_image_takes_its_steps_in_order_when_others_finish(step_counts, batch_size):
    model, images, labels = create_linear_problem(count=len(step_counts))
    iterations = [[] for _ in step_counts]

    class EarlyStopping(foveate.Descent):
        def step(self, state, logits, gradient):
            for row in state.rows:
                iterations[row].append(state.iteration)
            return torch.tensor(step_counts)[state.rows] == state.iteration + 1

    EarlyStopping(0.01, steps=6)(
        foveate.Runner(model, images, batch_size=batch_size), images, labels
    )
    assert iterations == [list(range(min(steps, 6))) for steps in step_counts]


@pytest.mark.parametrize(
    "attack",
    [PGD(0.02, start="random"), PGD(0.5, norm="l2", start="random"), foveate.Adaptive(0.01)],
)
def test_results_do_not_depend_on_batching_and_padding_stays_zero(
    attack, classifier, trained_problem
):
    _, images, labels = trained_problem
    batch = Batch.of([image[:, : 12 + row % 5] for row, image in enumerate(images[:6])])
    model = Foveated(classifier, foveate.RandomCrop())
    batched = attack(model, batch, labels[:6])
    unbatched = attack(foveate.Runner(model, batch, batch_size=1), batch[3:], labels[3:6])
    assert (
        (batched.images.pixels[3:] - unbatched.images.pixels).abs() < 1e-4
    ).float().mean() > 0.99
    assert not (batched.images.pixels * ~batch.inside()).any()


def test_eot_samples_lower_the_margin_of_a_noisy_model():
    model, images, labels = create_linear_problem()
    noisy = WrappedModel(model, before=lambda x: x * (1 + 3 * torch.randn_like(x)))

    def compute_mean_margin(sample_count):
        attack = PGD(0.01, steps=1, draws=sample_count, stop_early=False)
        return Goal(labels).margin(model(attack(noisy, images, labels).images)).mean()

    assert compute_mean_margin(30) < compute_mean_margin(1) - 0.3


@pytest.mark.parametrize("change", [0.02, -2, torch.nan])
def test_judge_rejects_an_example_outside_the_threat(change):
    model, images, labels = create_linear_problem()

    class Unprojected(foveate.Attack):
        def search(self, judge, rows):
            judge.offer(rows, judge.source.pixels[rows] + change)

    with pytest.raises(RuntimeError, match="budget"):
        Unprojected(0.01)(model, images, labels)


@pytest.mark.parametrize("attack_type", [PGD, foveate.MinimumNorm, Sign, LBFGS])
def test_bpda_applies_to_every_descent_step(attack_type, monkeypatch):
    model, images, labels = create_linear_problem(count=2)
    routes, compute_gradient = [], foveate.Runner.gradient

    def record_route(*arguments, **options):
        routes.append(options.get("route"))
        return compute_gradient(*arguments, **options)

    monkeypatch.setattr(foveate.Runner, "gradient", record_route)
    attack_type(eps=0.01 if attack_type is PGD else None, bpda=True)(model, images, labels)
    assert set(routes) == {"bpda"}

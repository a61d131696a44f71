"""Norm balls, masks, accuracy curves, and users' threats and attacks."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import PROPERTY_SETTINGS, compute_boundary_distances, create_linear_problem

import foveate
from foveate import (
    L1,
    L2,
    LBFGS,
    PGD,
    Adaptive,
    Batch,
    FoveateError,
    Linf,
    Masked,
    MinimumNorm,
    Sign,
)
from foveate.threats import EightBit

ORDERS = {Linf: torch.inf, L2: 2, L1: 1}


def create_random_case(seed, noise_scale):
    generator = torch.Generator().manual_seed(seed)
    source = (torch.rand(3, 2, 4, 5, generator=generator) * 300 - 20).clamp(0, 255).round() / 255
    noise, mask_noise = torch.randn(2, *source.shape, generator=generator)
    return source, source + noise_scale * noise, mask_noise[:, :1] > 0


@PROPERTY_SETTINGS
@given(
    st.sampled_from(list(ORDERS)),
    st.floats(0, 1),
    st.floats(0, 3),
    st.integers(0, 999),
    st.booleans(),
)
def test_projection_is_in_the_threat_and_idempotent(ball, eps, noise_scale, seed, is_masked):
    source, pixels, mask = create_random_case(seed, noise_scale)
    threat = (Masked(ball(eps), mask) if is_masked else ball(eps)).fitted(Batch.of(source))
    projected = threat.project(pixels, source)
    assert threat.contains(projected, source).all()
    assert (projected - source).flatten(1).norm(ORDERS[ball], 1).max() <= eps + 1e-5
    assert not is_masked or torch.equal(projected * ~mask, source * ~mask)
    torch.testing.assert_close(
        threat.project(projected.clone(), source), projected, atol=1e-5, rtol=0
    )
    quantized = EightBit(threat).rounded(projected, source)
    assert EightBit(threat).contains(quantized, source).all()


@PROPERTY_SETTINGS
@given(st.sampled_from(list(ORDERS)), st.integers(0, 999))
def test_sizes_and_slopes_are_the_norm_and_its_dual(ball, seed):
    delta, dual = create_random_case(seed, 1)[1], {Linf: 1, L2: 2, L1: torch.inf}[ball]
    torch.testing.assert_close(ball().size(delta), delta.flatten(1).norm(ORDERS[ball], 1))
    torch.testing.assert_close(ball().slope(delta), delta.flatten(1).norm(dual, 1))
    torch.testing.assert_close(ball().size(ball().step(delta)), torch.ones(3))


def compute_masked_distance(model, images, labels, mask, norm):
    """Return the distances to a two-class linear model's boundary, changing only `mask`."""
    logits, weight = model(images), model[1].weight[1] - model[1].weight[0]
    slope = (weight * mask.expand_as(images).flatten(1)).norm({"linf": 1, "l2": 2}[norm], 1)
    return (logits[:, 1] - logits[:, 0]).abs() / slope


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("attack_class", [PGD, Adaptive, Sign])
def test_a_masked_attack_fools_exactly_the_images_within_the_budget(attack_class, norm):
    model, images, labels = create_linear_problem()
    mask = torch.rand(24, 1, 6, 6, generator=torch.Generator().manual_seed(0)) < 0.3
    distance = compute_masked_distance(model, images, labels, mask, norm)
    eps = float(distance.sort().values[11:13].mean())
    result = attack_class(eps, norm=norm)(
        foveate.Runner(model, images, batch_size=5), images, labels, mask=mask
    )
    assert torch.equal(result.fooled, distance < eps)
    assert torch.equal(result.images * ~mask, images * ~mask)
    assert result.failed_checks == ()


@pytest.mark.parametrize("attack", [Sign(), MinimumNorm(), MinimumNorm(norm="l1"), LBFGS()])
def test_the_smallest_example_within_a_mask(attack):
    model, images, labels = create_linear_problem()
    mask = torch.arange(36).view(6, 6) % 3 == 0
    result = attack(model, images, labels, mask=mask.numpy())
    assert result.fooled.all()
    assert torch.equal(result.images * ~mask, images * ~mask)
    if attack.norm != "l1":
        expected = compute_masked_distance(model, images, labels, mask, attack.norm)
        torch.testing.assert_close(result.norms, expected, rtol=0.02, atol=1e-5)


def test_surviving_an_empty_mask_fails_no_check():
    model, images, labels = create_linear_problem()
    result = Adaptive(0.5)(model, images, labels, mask=torch.zeros(6, 6))
    assert (result.accuracy.mean(), result.failed_checks) == (1, ())


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(5, 6), "does not fit"),
        (torch.full((6, 6), 0.5), "only 0 and 1"),
        (torch.ones(3, 6, 6), "four dimensions"),
    ],
)
def test_an_invalid_or_ambiguous_mask_raises(mask, message):
    model, images, labels = create_linear_problem(count=3)
    with pytest.raises(FoveateError, match=message):
        PGD(0.1)(model, images, labels, mask=mask)


@dataclass
class Darker(foveate.Narrowed):
    def project(self, pixels, source):
        return super().project(pixels.minimum(source), source)

    def contains(self, pixels, source):
        return super().contains(pixels, source) & (pixels <= source).all((1, 2, 3))


def test_a_custom_threat_is_audited(tmp_path):
    model, images, labels = create_linear_problem()
    margin_gradient = (model[1].weight[labels] - model[1].weight[1 - labels]).view_as(images)
    distance = compute_masked_distance(model, images, labels, margin_gradient > 0, "linf")
    eps = float(distance.sort().values[11:13].mean())
    audit = foveate.audit(
        (images, labels), model, foveations="none", norm=Darker(Linf()), eps=eps, out=tmp_path
    )
    rows = audit.results.query("attacker == 'adaptive'")
    assert rows.accuracy.tolist() == (distance > eps).tolist()
    assert "darker(linf)" in audit.notes[0]


def test_the_curve_is_exact_and_skips_fooled_images():
    model, images, labels = create_linear_problem()
    distance = compute_boundary_distances(model, images, labels, "l2")
    budgets, batch_sizes = distance.sort().values.view(12, 2).mean(1)[[9, 2, 5]].tolist(), []

    def record_batch_size(model, images, labels, eps):
        batch_sizes.append(len(images))
        return images

    curve = foveate.accuracy_curve(
        model, images, labels, eps=budgets, norm="l2", attacks=[record_batch_size, PGD()]
    )
    assert list(curve) == sorted(budgets)
    for eps, result in curve.items():
        assert torch.equal(result.fooled, distance < eps)
        assert (result.images - images).flatten(1).norm(2, 1).max() <= eps * 1.0001
    assert batch_sizes == [24, 24 - 5, 24 - 11]


class Backdoor(torch.nn.Module):
    """Robust to any search, but wrong whenever the first row equals a trigger pattern."""

    TRIGGER = torch.tensor([1.0, -1, -1, 1, 1, -1]) * torch.tensor([1.0, 0.3, 0.7, 0.1, 0.9, 0.5])

    def forward(self, images):
        is_triggered = ((images[:, 0, 0] - 0.5) / 0.01 - self.TRIGGER).abs().amax(1) < 0.01
        margin = images.mean((1, 2, 3)) - 0.2
        return torch.stack([margin, -margin], 1) * (1 - 2.0 * is_triggered[:, None])


def insert_trigger(model, images, labels, eps):
    images[:, 0, 0] = 0.5 + eps * Backdoor.TRIGGER
    return images


class TriggerAttack(foveate.Descent):
    def step(self, state, logits, gradient):
        state.move_to(insert_trigger(None, state.pixels, None, state.threat.budget))


@pytest.mark.parametrize("attack", [insert_trigger, TriggerAttack(steps=1)])
def test_a_custom_attack_is_included_in_the_worst_case(attack, tmp_path):
    data = torch.full((4, 3, 6, 6), 0.5), [0] * 4
    settings = {"foveations": "none", "eps": 0.01, "minimal": False}
    assert foveate.audit(data, Backdoor(), out=tmp_path / "a", **settings).rows[0]["accuracy"] == 1
    audit = foveate.audit(data, Backdoor(), attacks={"key": attack}, out=tmp_path / "b", **settings)
    assert audit.rows[0]["accuracy"] == 0
    assert audit.notes[1] == "The worst case includes key. Images that only it fooled: 4."


def test_a_custom_attack_that_exceeds_the_budget_raises():
    def exceed_budget(model, images, labels, eps):
        return images + 2 * eps

    with pytest.raises(FoveateError, match="exceed_budget returned examples outside"):
        foveate.accuracy_curve(*create_linear_problem(), eps=iter([0.01]), attacks=exceed_budget)


def test_a_minimum_norm_attack_counts_only_within_the_budget():
    model, images, labels = create_linear_problem()
    distance = compute_boundary_distances(model, images, labels, "linf")
    eps = float(distance.sort().values[11:13].mean())
    (result,) = foveate.accuracy_curve(
        model, images, labels, eps=eps, attacks=MinimumNorm()
    ).values()
    assert torch.equal(result.fooled, distance < eps)


def test_defended_models_are_compared_with_the_undefended_one(
    photo_directory, classifier, tmp_path, short_protocol
):
    defences = {
        "same": torch.nn.Sequential(torch.nn.Identity(), classifier),
        "crops": foveate.Foveated(classifier, foveate.RandomCrop()),
    }
    audit = foveate.audit(
        photo_directory,
        classifier,
        foveations="random-crop",
        defences=defences,
        eps=0.04,
        out=tmp_path / "out",
    )
    table = audit.table()
    assert list(table) == ["none", "random-crop", "same", "crops"]
    assert table["same"].equals(table["none"])
    assert table["crops"].equals(table["random-crop"])
    assert audit.differences()["same"].str.startswith("+0.0 (").all()
    gain = audit.rows[1]["accuracy"] - audit.rows[0]["accuracy"]
    assert audit.differences().iloc[0, 0].startswith(f"{100 * gain:+.1f} (")
    for invalid, message in (
        ({"none": classifier}, "Two defences are named 'none'"),
        ({"two": lambda images: classifier(images)[:, :2]}, "has 2 classes"),
        ([classifier], "defences must be a mapping"),
    ):
        with pytest.raises(FoveateError, match=message):
            foveate.audit(photo_directory, classifier, defences=invalid, out=tmp_path / "invalid")

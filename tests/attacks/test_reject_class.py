"""Attacks on models with a reject class, and on detectors with a hard threshold."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import WrappedModel, compute_boundary_distances, create_linear_problem

import foveate
from foveate import PGD, Adaptive, FoveateError, MinimumNorm, Status
from foveate.evaluation.goal import Goal


@settings(derandomize=True, deadline=None)
@given(st.permutations(range(5)), st.integers(1, 3), st.booleans())
def test_the_margins_sign_agrees_with_the_class_ranking(scores, top_k, targeted):
    ranking = sorted(range(5), key=lambda index: -scores[index])
    is_in_top_k = 0 in [index for index in ranking if index != 4][:top_k]
    goal = Goal(torch.tensor([0]), top_k, targeted, reject=4)
    is_met = goal.margin(torch.tensor([scores]).float()) <= 0
    assert bool(is_met) == (is_in_top_k == targeted and ranking[0] != 4)


def add_reject_class(model, gap):
    """Return `model` with a class that rejects unless one of the two others leads by `gap`."""
    return WrappedModel(model, after=lambda z: torch.cat([z, z.mean(1, keepdim=True) + gap / 2], 1))


def test_an_attack_must_cross_the_rejected_region():
    model, images, labels = create_linear_problem(count=30)
    lead = (model(images) @ torch.tensor([1.0, -1])).abs()
    distance = compute_boundary_distances(model, images, labels, "linf") * (lead + 0.2) / lead
    eps, defended = float(distance.sort().values[14:16].mean()), add_reject_class(model, 0.2)
    for attack in (PGD(eps, reject=2), Adaptive(eps, reject=2)):
        result = attack(defended, images, labels)
        assert torch.equal(result.fooled, distance < eps)
        assert torch.equal(result.predictions[result.fooled], 1 - labels[result.fooled])
        assert torch.equal(result.accuracy.bool(), (distance > eps) & (lead > 0.2))
    assert Adaptive(eps)(defended, images, labels).fooled.sum() > result.fooled.sum()
    minimum_norm_result = MinimumNorm(norm="linf", reject=2)(defended, images, labels)
    torch.testing.assert_close(minimum_norm_result.norms, distance, rtol=0.02, atol=0)


def test_rejecting_every_input_gives_zero_accuracy():
    model, images, labels = create_linear_problem(count=4)
    result = PGD(0.01, reject=2)(add_reject_class(model, 1e3), images, labels)
    assert result.status == [Status.REJECTED] * 4
    assert result.accuracy.sum() == result.accuracy_at(0.01) == result.fooled.sum() == 0


def test_an_audit_accepts_a_defence_that_adds_the_reject_class(tmp_path):
    model, images, labels = create_linear_problem(count=12)
    defended, eps = add_reject_class(model, 0.2), 0.005
    settings = {"defences": {"defended": defended}, "eps": eps, "out": tmp_path / "out"}
    with pytest.raises(FoveateError, match="pass `reject=2`"):
        foveate.audit((images, labels), model, **settings)
    audit = foveate.audit((images, labels), model, reject=2, **settings)
    expected = Adaptive(eps, reject=2)(defended, images, labels).accuracy
    assert audit.get_image_accuracies("defended", "adaptive", eps).sum() == expected.sum() > 0
    accepted = (defended(images).argmax(1) < 2).sum()
    assert audit.get_image_accuracies("defended", "clean", None).sum() == accepted


@pytest.mark.parametrize(
    ("reject", "message"), [(3, "0 to 2"), (-1, "0 to 2"), (0, "both a label")]
)
def test_an_invalid_reject_class_raises(reject, message):
    model, images, labels = create_linear_problem()
    with pytest.raises(FoveateError, match=message):
        PGD(0.01, reject=reject)(add_reject_class(model, 1), images, labels)


def test_an_unlabelled_image_that_is_rejected_counts_as_an_error(tmp_path):
    model, images, _ = create_linear_problem(count=12)
    defended = add_reject_class(model, 0.2)
    audit = foveate.audit(images, defended, foveations="none", reject=2, eps=0.005, out=tmp_path)
    accepted = (defended(images).argmax(1) < 2).sum()
    assert 0 < audit.get_image_accuracies("none", "clean", None).sum() == accepted < 12


def compute_detector_score(images):
    """Return the first row's mean offset, which a non-adaptive attack raises."""
    return (images[:, :, 0] - 0.5).mean((1, 2))


def append_flag(logits, is_rejected):
    return torch.cat([logits, torch.where(is_rejected, 1e3, -1e3)[:, None]], 1)


def reject_without_gradients(logits, images):
    with torch.no_grad():
        return append_flag(logits, compute_detector_score(images) > 0.01)


DETECTORS = {
    "a large logit": lambda z, x: append_flag(z, compute_detector_score(x) > 0.01),
    "accepts below": lambda z, x: append_flag(z, ~(compute_detector_score(x) <= 0.01)),
    "a tensor threshold": lambda z, x: append_flag(
        z, torch.tensor(0.01) < compute_detector_score(x)
    ),
    "either of two": lambda z, x: append_flag(
        z, (x.mean((1, 2, 3)) < 0.1) | (compute_detector_score(x) - 0.01 > 0)
    ),
    "hides the classes": lambda z, x: append_flag(
        z * ~(flag := compute_detector_score(x) > 0.01)[:, None], flag
    ),
    "no_grad": reject_without_gradients,
    "a Python loop": lambda z, x: append_flag(
        z, torch.tensor([bool(score > 0.01) for score in compute_detector_score(x)])
    ),
}


def create_brightness_model(detector, min_rise):
    """Class 1 needs the mean to rise by `min_rise`. Undetected, eps 0.05 adds at most 0.04."""

    def forward(images):
        lead = 100 * (images.mean((1, 2, 3)) - 0.5 - min_rise)
        return detector(torch.stack([-lead, lead], 1), images)

    return forward


@pytest.mark.parametrize("detector", DETECTORS)
def test_a_detectors_score_is_attacked_through_its_hard_threshold(detector):
    images, attack = torch.full((2, 1, 4, 4), 0.5), Adaptive(0.05, reject=2, effort="quick")
    result = attack(create_brightness_model(DETECTORS[detector], 0.036), images, [0, 0])
    assert result.fooled.all()
    assert not result.failed_checks
    assert (compute_detector_score(result.images) <= 0.01).all()


def test_a_robust_detector_fails_no_check():
    model = create_brightness_model(DETECTORS["a large logit"], 0.045)
    result = Adaptive(0.05, reject=2, effort="quick")(model, torch.full((2, 1, 4, 4), 0.5), [0, 0])
    assert (result.status, result.failed_checks) == ([Status.SURVIVED] * 2, ())

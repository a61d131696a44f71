"""Each self-check fails on a model built to defeat the stages before it."""

import pytest
import torch
from torch import nn
from toys import WrappedModel, create_linear_problem

import foveate
from foveate import Adaptive, Judge, Linf
from foveate.attacks.ensemble import protocol
from foveate.attacks.ensemble.run import EnsembleRun
from foveate.evaluation.goal import Goal
from foveate.evaluation.self_checks import (
    CHECK_DESCRIPTIONS,
    RANDOM_MODEL_CHECKS,
    get_failed_checks,
)

EPS = 0.02


class CustomGradient(torch.autograd.Function):
    """The identity, whose gradient is `change(gradient)`. Unblocking cannot bypass it."""

    @staticmethod
    def forward(context, values, change):
        context.change = change
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return context.change(gradient), None


class BrightnessModel(nn.Module):
    """Class 0 leads by `margin(offset)`. The offset is 0 on grey, and -1 at grey minus `EPS`."""

    def __init__(self, margin):
        super().__init__()
        self.margin = margin

    def forward(self, images):
        margin = self.margin((images.mean((1, 2, 3)) - 0.5) / EPS)
        return torch.stack([margin, 0 * margin], 1)


def create_gray_images(count):
    return torch.full((count, 1, 4, 4), 0.5), torch.zeros(count, dtype=torch.long)


def create_ensemble(model, images, labels, reject=None):
    goal = Goal(labels, reject=reject)
    judge = Judge(foveate.Runner(model, images), foveate.Batch.of(images), goal, Linf(EPS))
    return EnsembleRun(judge, protocol.Effort(1, 1))


def run_ensemble(model, images, labels, transfers=None, reject=None):
    """Return the self-checks that fail in one run of the ensemble."""
    ensemble = create_ensemble(model, images, labels, reject)
    ensemble.run_attacks(transfers)
    counts = {check: int(flags.sum()) for check, flags in ensemble.flags.items()}
    return get_failed_checks(counts, len(images))


def negate_gradient(model):
    return WrappedModel(model, after=lambda logits: CustomGradient.apply(logits, torch.neg))


def add_gradient_noise(model, level):
    """Return `model` with gradients so noisy that only their mean over samples is useful."""

    def attach_noise(images):
        noise = torch.randn_like(images)
        return CustomGradient.apply(
            images, lambda gradient: gradient + level * gradient.abs() * noise
        )

    return WrappedModel(model, before=attach_noise)


def test_useful_gradients_fail_no_check():
    assert run_ensemble(BrightnessModel(lambda offset: 1.5 + offset), *create_gray_images(64)) == ()


def test_gradient_free():
    assert "gradient-free" in run_ensemble(
        negate_gradient(BrightnessModel(lambda offset: 0.5 + offset)), *create_gray_images(8)
    )


def test_one_step_and_a_retry_does_not_erase_it():
    """Only the far corner fools, and only the clean image's true gradient points there."""

    def compute_margin(offset):
        inactive_unit = (-5 - offset[:, None]).relu()[:, 0]  # misdirects a softened gradient
        clean_gradient_only = CustomGradient.apply(
            offset, lambda gradient: gradient * (offset.abs() < 1e-4)
        )
        no_gradient = CustomGradient.apply(offset, torch.zeros_like)
        return torch.where(
            offset < -0.999,
            -1,
            1 + 1e-3 * (2 * clean_gradient_only - 2 * no_gradient - offset) + 100 * inactive_unit,
        )

    model = BrightnessModel(compute_margin)
    assert "one-step" in run_ensemble(model, *create_gray_images(8))
    result = Adaptive(EPS, effort="quick")(model, *create_gray_images(8))
    assert result.fooled.all()
    assert "one-step" in result.failed_checks


def compute_narrow_margin(offset):
    """Return a margin that is flat, except in an interval too narrow for any search."""
    return torch.where((offset + 0.7531).abs() < 1e-4, -1, 1 + 1e-3 * offset)


def test_transfer():
    images, labels = create_gray_images(8)
    assert "transfer" in run_ensemble(
        BrightnessModel(compute_narrow_margin), images, labels, transfers=[images - 0.7531 * EPS]
    )


def test_more_effort():
    model = add_gradient_noise(BrightnessModel(lambda offset: 0.9 + offset), level=3)
    assert "more-effort" in run_ensemble(model, *create_gray_images(60))


def test_unbounded():
    model, images, _ = create_linear_problem()
    capped = WrappedModel(model, after=lambda logits: 1e-3 * logits.tanh() + torch.tensor([1.0, 0]))
    result = Adaptive(0.01, effort="quick")(capped, images[:3], [0, 0, 0])
    assert result.failed_checks == ("unbounded",)


def test_frozen():
    model = add_gradient_noise(BrightnessModel(lambda offset: 1.1 + offset), level=8)
    assert "frozen" in run_ensemble(model, *create_gray_images(8))


def test_no_gradient():
    flat = BrightnessModel(lambda offset: 1 + 0 * offset)
    assert "no-gradient" in run_ensemble(flat, *create_gray_images(4))


def test_no_effect():
    cached = BrightnessModel(lambda offset: 1 + offset - offset.detach())
    assert "no-effect" in run_ensemble(cached, *create_gray_images(4))


def test_hard_detector():
    def forward(images):
        logits = BrightnessModel(lambda offset: 0.5 + offset)(images)
        flags = [1e3 if margin < 0.2 else -1e3 for margin in logits[:, 0].tolist()]
        return torch.cat([logits, torch.tensor(flags)[:, None]], 1)

    assert "hard-detector" in run_ensemble(forward, *create_gray_images(4), reject=2)


def create_steep_model():
    """Return a model whose small gain on one class skips the stages that target the other."""

    def forward(images):
        offset = (images.mean((1, 2, 3)) - 0.5) / EPS
        near, far = 1e-2 * offset - 1, -30 + 31 * (-offset).clamp_min(0) ** 9 - 1e-3 * offset
        return torch.stack([0 * offset, near, far], 1)

    return forward


def test_skipped_triggers_retries_until_every_image_is_fooled():
    images, labels = create_gray_images(100)
    assert "skipped" in run_ensemble(create_steep_model(), images, labels)
    result = Adaptive(EPS)(create_steep_model(), images, labels)
    assert result.fooled.all()
    assert "skipped" not in result.failed_checks


def test_every_check_has_a_test():
    tests = [name for name in globals() if name.startswith("test_")]
    for check in CHECK_DESCRIPTIONS:
        assert any(name.startswith(f"test_{check.replace('-', '_')}") for name in tests)


@pytest.mark.parametrize("noise_level", [0, 1])
def test_only_a_random_model_runs_the_random_model_checks(noise_level):
    model = BrightnessModel(lambda offset: 9 + offset)
    model = add_gradient_noise(model, noise_level) if noise_level else model
    ensemble = create_ensemble(model, *create_gray_images(2))
    ensemble.run_attacks()
    stages = {statistics.stage for statistics in ensemble.stage_statistics}
    assert stages.issuperset(RANDOM_MODEL_CHECKS) == bool(noise_level)


def test_an_audit_retries_with_more_effort(tmp_path):
    settings = {"foveations": "none", "eps": EPS, "minimal": False, "out": tmp_path / "out"}
    audit = foveate.audit(create_gray_images(100), create_steep_model(), **settings)
    assert audit.rows[0]["accuracy"] == 0
    assert audit.stages.effort.max() == 3
    assert foveate.audit(create_gray_images(100), create_steep_model(), **settings).stages.equals(
        audit.stages
    )


def test_a_retry_does_not_erase_the_check_that_triggered_it(tmp_path):
    """The undefended model's examples fool every image, so none remains for the retry."""
    hidden = BrightnessModel(lambda offset: torch.where(offset < -0.999, -1, 1 - 1e-3 * offset))
    audit = foveate.audit(
        create_gray_images(6),
        BrightnessModel(lambda offset: 0.5 + offset),
        defences={"hidden": hidden},
        eps=EPS,
        effort="quick",
        minimal=False,
        out=tmp_path / "out",
    )
    undefended, defended, *others = audit.rows
    assert (defended["accuracy"], undefended["failed_checks"]) == (0, [])
    assert "transfer" in defended["failed_checks"]
    assert not any(row["failed_checks"] for row in others)
    assert "unreliable" in audit.table().hidden.iloc[0]
    assert "unreliable" in audit.verdict
    assert "unreliable" in (tmp_path / "out/report.html").read_text()


def test_a_retry_covers_the_images_that_are_still_correct(photo_directory, classifier, tmp_path):
    saturated = WrappedModel(
        classifier, after=lambda z: 1e-3 * z.tanh() + torch.tensor([1.0, 0, 0, 0])
    )
    model = foveate.load_model(saturated, input_size=16, classes=classifier.classes.descriptions)
    settings = {"foveations": "none", "eps": 0.01, "minimal": False, "allow_chance": True}
    audit = foveate.audit(photo_directory, model, effort="quick", out=tmp_path / "out", **settings)
    rows = audit.results.query("attacker == 'adaptive'")
    assert len(rows) == 12
    assert (rows.effort == 2).tolist() == (rows.label == 0).tolist()
    assert audit.rows[0]["failed_checks"] == ["unbounded"]

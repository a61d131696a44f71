"""Model validation: which models are accepted or rejected, and that none is modified."""

import copy
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torchscript
from torch import nn
from toys import (
    WrappedModel,
    compute_boundary_distances,
    create_linear_problem,
    generate_tinted_images,
)

import foveate
from foveate import PGD, Adaptive, Batch, Foveated, FoveateError, RandomCrop, Runner
from foveate.evaluation.goal import Goal
from foveate.execution.randomness import Randomness

QUICK_OPTIONS = {"eps": 0.02, "minimal": False, "effort": "quick"}


def get_clean_margins(audit, name):
    rows = audit.results.query("attacker == 'clean' and foveation == @name")
    return torch.tensor(rows.margin.tolist())


def compute_margins(logits, labels):
    return Goal(labels).margin(logits.detach())


class DoubledLogits(Foveated):
    def forward(self, images, fixations=None):
        return 2 * super().forward(images, fixations)


class TensorOnly(Foveated):
    def forward(self, images):
        return super().forward(0.8 * images)  # multiplication needs a tensor


def add_output_hook(model):
    model.register_forward_hook(lambda module, inputs, logits: 3 * logits)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda model, foveation: Foveated(model, foveation, size=8),
        lambda model, foveation: Foveated(model.network, foveation, size=8),
        DoubledLogits,
        TensorOnly,
        lambda model, foveation: add_output_hook(Foveated(model, foveation)),
    ],
)
@pytest.mark.parametrize("foveation", [foveate.TenCrop(), foveate.CenterCrop()], ids=str)
def test_foveated_model_is_audited_and_predicted_unmodified(
    build, foveation, trained_problem, classifier, tmp_path
):
    images, labels = trained_problem[1][:8], trained_problem[2][:8]
    model = build(classifier, foveation)
    audit = foveate.audit((images, labels), model, out=tmp_path, **QUICK_OPTIONS)
    assert audit.settings["foveations"] == [str(foveation)]
    expected = compute_margins(model(images), labels)
    torch.testing.assert_close(
        get_clean_margins(audit, str(foveation)), expected, atol=1e-4, rtol=1e-4
    )
    actual = [prediction.top[0].probability for prediction in foveate.predict(images, model)]
    assert actual == pytest.approx(model(images).softmax(1).amax(1).tolist(), abs=1e-4)


def test_tensor_only_subclass_accepts_mixed_image_sizes(photo_directory, classifier, tmp_path):
    model = TensorOnly(classifier, foveate.TenCrop())
    audit = foveate.audit(photo_directory, model, eps=0.3, out=tmp_path / "out")
    rows = audit.results.query("attacker == 'clean'")
    logits = torch.cat(
        [model(foveate.read_image(photo_directory / file)[None]) for file in rows.file]
    )
    expected = compute_margins(logits, torch.tensor(rows.label.tolist()))
    torch.testing.assert_close(get_clean_margins(audit, "ten-crop"), expected, atol=1e-4, rtol=1e-4)
    assert audit.rows[0]["accuracy"] == 0


@pytest.mark.parametrize(
    "attack", [PGD(0.03), Adaptive(0.03), foveate.Sign(), foveate.MinimumNorm(steps=9)]
)
def test_in_place_model_does_not_modify_attack_inputs(attack, trained_problem):
    network, images, labels = trained_problem
    inputs = images[:12].clone()
    in_place = WrappedModel(network, before=lambda x: x.mul_(2).sub_(0.5).add_(0.5).div_(2))
    actual, expected = (
        attack(in_place, inputs, labels[:12]),
        attack(network, images[:12], labels[:12]),
    )
    assert torch.equal(inputs, images[:12])
    assert torch.equal(actual.fooled, expected.fooled)


def test_in_place_model_does_not_modify_audit_inputs(trained_problem, tmp_path):
    network, images, labels = trained_problem
    inputs, model = images[:8].clone(), WrappedModel(network, before=lambda x: x.mul_(0.9))
    audit = foveate.audit((inputs, labels[:8]), model, out=tmp_path, **QUICK_OPTIONS)
    assert torch.equal(inputs, images[:8])
    expected = compute_margins(network(0.9 * images[:8]), labels[:8])
    torch.testing.assert_close(get_clean_margins(audit, "none"), expected, atol=1e-4, rtol=1e-4)


class Tent(nn.Module):
    """Test-time adaptation by entropy minimisation."""

    def __init__(self, network, grad_context=torch.enable_grad):
        super().__init__()
        self.network, self.grad_context = network, grad_context
        self.optimizer = torch.optim.Adam(network.parameters(), 1e-9)

    def forward(self, images):
        with self.grad_context():
            logits = self.network(images)
            (logits.softmax(1) * -logits.log_softmax(1)).sum().backward()
        self.optimizer.param_groups[0]["lr"] = 1e-3
        self.optimizer.step()
        return logits.detach()


class MovingAverage(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.average = network, 0

    def forward(self, images):
        self.average = 0.5 * self.average + self.network(images)
        return self.average


class QueryLog:
    def __init__(self):
        self.queries = []


class RepeatDetector(nn.Module):
    """Negates its logits for a repeated query."""

    def __init__(self, network):
        super().__init__()
        self.network, self.log = network, QueryLog()

    def forward(self, images):
        self.log.queries.append(float(images.sum()))
        return self.network(images) * (-1) ** (self.log.queries.count(self.log.queries[-1]) > 1)


def create_adaptive_norm(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_pre_hook(lambda norm, _: setattr(norm, "training", True))
    return network


def create_closure_state(network):
    mean = 0.0

    def center_images(images):
        nonlocal mean
        mean = 0.9 * mean + 0.1 * float(images.mean())
        return images - mean

    return WrappedModel(network, before=center_images)


def create_warm_model(network):
    model = MovingAverage(network)
    model(generate_tinted_images(7, 0)[0])
    return model


@pytest.mark.parametrize(
    "build",
    [
        Tent,
        lambda network: Tent(network, grad_context=lambda: torch.autocast("cpu", enabled=False)),
        lambda network: Tent(network).forward,
        MovingAverage,
        create_warm_model,
        create_closure_state,
        RepeatDetector,
        create_adaptive_norm,
    ],
)
def test_stateful_model_is_rejected_and_restored(build, trained_problem, tmp_path):
    network, images, labels = trained_problem
    network_copy = copy.deepcopy(network)
    model = build(network_copy)
    for run in (
        lambda: PGD(0.01)(model, images, labels),
        lambda: foveate.audit((images, labels), model, out=tmp_path),
        lambda: foveate.audit((images, labels), network, defences={"x": model}, out=tmp_path),
        lambda: foveate.predict(images, model),
    ):
        with pytest.raises(FoveateError, match="state"):
            run()
    torch.testing.assert_close(network_copy.state_dict(), network.state_dict(), atol=0, rtol=0)
    assert all(weight.grad is None for weight in network_copy.parameters())
    assert not getattr(getattr(model, "optimizer", None), "state", None)
    assert not any(tmp_path.iterdir())


class DelayedAdaptation(nn.Module):
    """Updates a weight only after 40 images."""

    def __init__(self, network):
        super().__init__()
        self.network, self.image_count = network, 0

    def forward(self, images):
        self.image_count += len(images)
        if self.image_count > 40:
            self.network[-1].bias.data += 1
        return self.network(images)


def test_delayed_weight_update_is_rejected(trained_problem):
    network, images, labels = trained_problem
    network_copy = copy.deepcopy(network)
    with pytest.raises(FoveateError, match="keeps state"):
        PGD(0.01)(DelayedAdaptation(network_copy), images, labels)
    torch.testing.assert_close(network_copy.state_dict(), network.state_dict(), atol=0, rtol=0)

    def adapt_on_large_batches(x):
        if len(x) > 9 and not x.requires_grad:
            network_copy[-1].bias.detach().add_(1)
        return network_copy(x)

    with pytest.raises(FoveateError, match="keeps state"):
        PGD(0.01)(adapt_on_large_batches, images, labels)


def test_counter_and_cache_are_accepted(trained_problem):
    class Counting(WrappedModel):
        calls = 0

        def forward(self, images):
            self.calls, self.latest = self.calls + 1, images
            return super().forward(images)

    network, images, labels = trained_problem
    assert PGD(0.3)(Counting(network), images, labels).fooled.all()


def remove_running_statistics(network):
    network = copy.deepcopy(network)
    network[1] = nn.BatchNorm2d(8, track_running_stats=False)
    return network


@pytest.mark.parametrize(
    "build",
    [
        remove_running_statistics,
        lambda network: Foveated(remove_running_statistics(network), RandomCrop()),
        lambda network: WrappedModel(network, before=lambda x: x - 0.1 * x.mean()),
        lambda network: WrappedModel(network, before=lambda x: x / x.max() + 0.1 * torch.rand(())),
    ],
)
def test_batch_dependent_model_is_rejected(build, trained_problem):
    network, images, labels = trained_problem
    with pytest.raises(FoveateError, match="others in its batch"):
        PGD(0.01)(build(network), images[:1], labels[:1])


PRIVATE_GENERATOR = np.random.default_rng(0)
SAMPLERS = {
    "per batch": (lambda z: torch.rand(()), Randomness.GLOBAL),
    "indexed": (lambda z: torch.rand(12)[0], Randomness.GLOBAL),
    "per batch and per image": (
        lambda z: torch.rand(1) + 0 * torch.randn_like(z),
        Randomness.GLOBAL,
    ),
    "numpy": (lambda z: torch.tensor(np.random.rand()), Randomness.GLOBAL),
    "python": (lambda z: torch.tensor(random.random()), Randomness.GLOBAL),
    "per image": (lambda z: torch.rand(len(z), 1), Randomness.NOISE),
    "private generator": (lambda z: torch.tensor(PRIVATE_GENERATOR.random()), Randomness.PRIVATE),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_image_gets_independent_samples(sampler):
    model, images, labels = create_linear_problem(count=400)
    sample, randomness = SAMPLERS[sampler]
    random_model = WrappedModel(model, after=lambda z: z * (sample(z) - 0.26))  # 74% correct
    state = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    runner = Runner(random_model, images)
    assert runner.randomness is randomness
    actual = foveate.score(runner, images, labels, examples=images, scoring_draws=1).accuracy
    assert actual.mean() == pytest.approx(0.74, abs=0.07)  # three standard errors
    if randomness is not Randomness.PRIVATE:
        subset = slice(37, 80)
        subset_result = foveate.score(
            random_model, images[subset], labels[subset], examples=images[subset], scoring_draws=1
        )
        assert torch.equal(subset_result.accuracy, actual[subset])
    assert torch.equal(state[0], torch.get_rng_state())
    assert (state[1] == np.random.get_state()[1]).all()
    assert state[2] == random.getstate()


def test_private_generator_with_two_outcomes_is_detected():
    model, images, _ = create_linear_problem()
    for generator in map(np.random.default_rng, range(20)):
        flipped = WrappedModel(
            model, before=lambda x, rng=generator: x.flip(2 + int(rng.integers(2)))
        )
        assert Runner(flipped, images).randomness is Randomness.PRIVATE


def test_nested_foveation_is_repeatable_only_when_seeded(trained_problem):
    network, images, _ = trained_problem
    model = nn.Sequential(nn.Identity(), Foveated(network, RandomCrop()))
    runner, batch = Runner(model, images), Batch.of(images).seeded(0)
    torch.testing.assert_close(runner.logits(batch)[5:9], runner.logits(batch[5:9]))
    assert not torch.equal(model(images), model(images))


def test_different_images_never_share_samples(trained_problem):
    network, images, labels = trained_problem
    loader = torch.utils.data.DataLoader(list(zip(images, labels, strict=True)), 20)
    attack = PGD(0.01, steps=1, step_size=0, start="random", stop_early=False)
    starts = torch.cat([attack(network, x, y).images - x for x, y in loader])
    correlations = torch.corrcoef(starts.flatten(1)) - torch.eye(60)
    assert correlations.abs().max() < 0.2
    torch.testing.assert_close(attack(network, images, labels).images - images, starts)
    assert len(Batch.of(images[:1].expand(9, -1, -1, -1)).ids.unique()) == 9


PRECISION_FLAGS_SCRIPT = """
import torch, foveate
backends = torch.backends
mkldnn = backends.mkldnn
operators = backends.cuda.matmul, backends.cudnn.conv, mkldnn.matmul, mkldnn.conv

def read_flags():
    flags = [operator.fp32_precision for operator in operators]
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            flags.append(read())
        except RuntimeError:
            flags.append("unreadable")
    return flags

def model(images):
    observed.append(read_flags())
    return images.flatten(1)[:, :3]

for setting in (
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium'); backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('highest'); backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'tf32'",
):
    exec(setting)
    observed, before, images = [], read_flags(), torch.rand(2, 1, 2, 2)
    foveate.score(model, images, [0, 1], examples=images)
    assert observed[0] == observed[-1] == ["ieee"] * 4 + ["highest", False], (setting, observed)
    assert read_flags() == before, (setting, before, read_flags())
"""


def test_scoring_uses_full_float32_and_restores_precision_flags():
    process = subprocess.run(
        [sys.executable, "-c", PRECISION_FLAGS_SCRIPT], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def create_frozen_script(network, images):
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and still in use
        return torchscript.freeze(torchscript.trace(network, images))


def create_closure(network, images):
    network.train()
    return lambda x: network(x)


def create_global_function(network, images):
    return eval(
        "lambda x: cat([net(chunk) for chunk in x.split(2)])",
        {"net": network.train(), "cat": torch.cat},
    )


FORMS = {
    "function": create_closure,
    "function of globals": create_global_function,
    "squeezed": lambda network, x: WrappedModel(network, after=torch.squeeze),
    "1 x 1 maps": lambda network, x: WrappedModel(network, after=lambda z: z[..., None, None]),
    "exported": lambda network, x: torch.export.export(network, (x[:5],)).module(),
    "exported for any batch": lambda network, x: torch.export.export(
        network, (x[:5],), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    ),
    "frozen": create_frozen_script,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_model_form_gives_the_same_results(form, trained_problem, tmp_path, short_protocol):
    network, images, labels = trained_problem
    images, labels, network_copy = images[:13], labels[:13], copy.deepcopy(network)
    model = FORMS[form](network_copy, images)
    audit = foveate.audit((images, labels), model, eps=0.3, batch_size=4, out=tmp_path)
    expected = compute_margins(network(images), labels)
    torch.testing.assert_close(get_clean_margins(audit, "none"), expected, atol=1e-4, rtol=1e-4)
    assert [row["accuracy"] for row in audit.rows[:3]] == [0, 0, 0]
    assert torch.equal(*(PGD(0.04)(m, images, labels).fooled for m in (model, network)))
    torch.testing.assert_close(network_copy.state_dict(), network.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "score",
    [
        lambda z: z[:, 1:] - z[:, :1],
        lambda z: (z[:, 1] - z[:, 0]).squeeze(),
        lambda z: (z[:, 1:] - z[:, :1]).sigmoid(),
        lambda z: (z[:, 1] - z[:, 0]).sigmoid().squeeze(),
    ],
)
def test_single_score_becomes_two_classes(score):
    model, images, labels = create_linear_problem()
    distance = compute_boundary_distances(model, images, labels, "linf")
    eps = float(distance.sort().values[11:13].mean())
    runner = Runner(WrappedModel(model, after=score), images, batch_size=23)
    assert torch.equal(PGD(eps)(runner, images, labels[:, None].float()).fooled, distance < eps)


@pytest.mark.parametrize("transform", [lambda z: z.argmax(1), lambda z: z[..., None] * z[:, None]])
def test_output_that_is_not_scores_is_rejected(transform):
    model, images, labels = create_linear_problem()
    with pytest.raises(FoveateError, match="must return a float tensor"):
        PGD(0.01)(WrappedModel(model, after=transform), images, labels)

"""Tests that need a CUDA GPU."""

import copy

import pytest
import timm
import torch
from toys import (
    RecurrentModel,
    compute_boundary_distances,
    create_linear_problem,
    generate_tinted_images,
)

import foveate
from foveate.foveations.parsing import get_foveation_classes, parse_foveation

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", sorted(get_foveation_classes()))
def test_foveations_match_the_cpu(name, classifier):
    boxes = [torch.tensor([2.0, 3, 15, 18])] * 4
    images = foveate.Batch.of(generate_tinted_images(4, 0, (24, 30))[0], boxes).seeded(0)
    model = foveate.Foveated(classifier, get_foveation_classes()[name]())
    actual = copy.deepcopy(model).cuda()(images.to("cuda"))
    torch.testing.assert_close(actual.cpu(), model(images), atol=0.05, rtol=0.01)


def test_attacks_use_the_model_device_and_return_on_the_image_device():
    model, images, labels = create_linear_problem()
    distance = compute_boundary_distances(model, images, labels, "linf")
    eps, state = float(distance.sort().values[11:13].mean()), torch.cuda.get_rng_state()
    for attack in (foveate.PGD(eps), foveate.Adaptive(eps)):
        assert torch.equal(attack(model.cuda(), images, labels).fooled, distance < eps)
    assert foveate.LBFGS()(model, images, labels).fooled.all()
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_cudnn_rnn_in_eval_mode_has_a_gradient():
    model, images = RecurrentModel().eval(), create_linear_problem()[1]
    labels = model(images).argmax(1)
    expected = foveate.PGD(0.5)(model, images, labels).fooled
    assert torch.equal(foveate.PGD(0.5)(model.cuda(), images, labels).fooled, expected)


def test_fast_path_uses_bfloat16():
    runner = foveate.Runner(
        timm.create_model("resnet18").cuda(), generate_tinted_images(2, 0, (64, 64))[0]
    )
    assert str(runner.optimizations) == "folded, channels last, bfloat16"


def test_audit_matches_the_cpu(photo_directory, classifier, tmp_path):
    cpu, cuda = (
        foveate.audit(
            photo_directory, copy.deepcopy(classifier).to(device), eps=0.02, out=tmp_path / device
        )
        for device in ("cpu", "cuda")
    )
    assert [row["accuracy"] for row in cuda.rows] == pytest.approx(
        [row["accuracy"] for row in cpu.rows], abs=0.2
    )


@pytest.mark.parametrize("control", [None, "random", "fixed"])
def test_texture_transform_matches_the_cpu(control):
    features, noise = torch.rand(2, 3, 8, 12, 17)
    layer, keys = foveate.TextureTransform(control=control), torch.arange(3)
    actual = layer(features.cuda(), noise.cuda(), keys.cuda())
    torch.testing.assert_close(actual.cpu(), layer(features, noise, keys), atol=1e-3, rtol=1e-3)


def test_adversarial_training_and_saved_examples(training_directory, tmp_path):
    settings = {"width": 0.125, "input_size": 36, "epochs": 2, "foveation": "random-crop"}
    run = foveate.train(
        training_directory, out=tmp_path / "run", texture="ftt", adversarial_eps=0.01, **settings
    )
    assert run.history.train_loss.notna().all()
    manifest = foveate.attack(
        training_directory / "val",
        run.folder,
        eps=0.2,
        limit=4,
        allow_chance=True,
        out=tmp_path / "a",
    )
    assert manifest.norm.max() <= 0.2 + 1e-6


def test_out_of_memory_reduces_the_batch_size():
    images = foveate.Batch.of(torch.rand(256, 3, 224, 224))
    runner = foveate.Runner(timm.create_model("resnet18").cuda(), images)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        assert runner.logits(images).shape == (256, 1000)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert runner.batch_size < 256


@pytest.mark.parametrize(
    ("attack", "foveation"),
    [
        (foveate.PGD(0.01, steps=30, softness=0.2), "none"),
        (foveate.PGD(0.01, steps=30, stop_early=False), "random-crop"),
        (foveate.PGD(0.01, steps=30, stop_early=False), "retinal+noise"),
        (foveate.Adaptive(0.3, norm="l2"), "none"),
        (foveate.MinimumNorm(), "none"),
    ],
)
def test_graphs_give_the_eager_result(trained_problem, attack, foveation):
    network, images, labels = trained_problem
    model = foveate.Foveated(copy.deepcopy(network), parse_foveation(foveation)).cuda()
    eager, captured = (foveate.Runner(model, images) for _ in range(2))
    eager.graphs = None
    expected, actual = (attack(runner, images, labels) for runner in (eager, captured))
    assert captured.graphs.outcomes.keys() == {"captured"}
    assert actual.status == expected.status
    torch.testing.assert_close(actual.margins, expected.margins, atol=0.05, rtol=0.05)


def test_model_that_reads_a_value_runs_without_a_graph(trained_problem):
    network, images, labels = trained_problem
    model = copy.deepcopy(network).cuda()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] / max(1, inputs[0].max().item()))
    runner = foveate.Runner(model, images)
    result = foveate.PGD(0.5, stop_early=False, softness=0)(runner, images, labels)
    assert runner.graphs.outcomes == {"failed": 1}
    assert result.fooled.all()
    assert torch.rand(1, device="cuda") < 1  # an aborted capture leaves the generator unusable

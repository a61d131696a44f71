"""The `train` command: learning, resuming, adversarial training and the consistency loss."""

import copy
import json

import pytest
import scipy.stats
import torch
from cli_helpers import run_cli
from safetensors.torch import load_file, save_file
from toys import COLOURS, generate_tinted_images

import foveate
from foveate.evaluation.goal import Goal
from foveate.models.architecture import Architecture
from foveate.models.networks import create_small_resnet
from foveate.workflows.train.config import TrainingConfig
from foveate.workflows.train.trainer import Trainer, TrainingAdversary, compute_consistency_loss

pytestmark = pytest.mark.usefixtures("module_short_protocol")

TINY_SETTINGS = {"width": 1 / 16, "input_size": 36, "device": "cpu"}


def test_the_command_learns_and_its_checkpoints_load_by_name(training_directory, tmp_path):
    out = tmp_path / "run"
    options = "--width 0.125 --input-size 36 --epochs 15 --learning-rate 0.002 --texture ftt"
    process = run_cli("train", training_directory, "--out", out, "--keep", 2, *options.split())
    assert process.returncode == 0, process.stderr
    assert len((out / "history.csv").read_text().splitlines()) == 1 + 15
    audit = foveate.audit(
        training_directory / "val",
        out,
        foveations=["none"],
        eps=0.3,
        minimal=False,
        out=tmp_path / "a",
    )
    assert [row["accuracy"] for row in audit.rows[:2]] == pytest.approx([0, 1], abs=0.35)
    assert audit.rows[0]["draws"] > 1
    classes = foveate.load_model(out / "epoch-002.safetensors").classes
    assert classes.descriptions == tuple(sorted(COLOURS))
    assert foveate.show(
        next(training_directory.glob("val/red/*")), out, out=tmp_path / "fields.png"
    ).exists()


@pytest.mark.parametrize(
    "settings",
    [
        TINY_SETTINGS | {"texture": "random"},
        {
            "model": "resnet10t",
            "input_size": 32,
            "augment": True,
            "foveation": "random-crop",
            "adversarial_eps": "2/255",
            "device": "cpu",
        },
    ],
)
def test_a_resumed_run_ends_with_the_same_weights_as_an_uninterrupted_one(
    training_directory, tmp_path, settings
):
    def interrupt_training(task, epoch, total):
        if epoch > 1.5:
            raise KeyboardInterrupt

    settings = settings | {"epochs": 3, "limit": 32}
    foveate.train(training_directory, out=tmp_path / "uninterrupted", **settings)
    with pytest.raises(KeyboardInterrupt):
        foveate.train(
            training_directory, out=tmp_path / "resumed", progress=interrupt_training, **settings
        )
    logged_rows = []
    foveate.train(training_directory, out=tmp_path / "resumed", log=logged_rows.append, **settings)
    assert [row["epoch"] for row in logged_rows] == [2, 3]
    uninterrupted, resumed = (
        load_file(tmp_path / name / "model.safetensors") for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(uninterrupted, resumed, rtol=0, atol=0)
    model = foveate.load_model(tmp_path / "uninterrupted")
    assert isinstance(model, foveate.Foveated) == ("foveation" in settings)


def test_the_paper_directory_describes_the_run_and_follows_its_extension(
    training_directory, tmp_path
):
    settings = TINY_SETTINGS | {"limit": 16, "validation_limit": 8, "sigma": 0.125}
    for epochs in (1, 2):
        history = foveate.train(training_directory, out=tmp_path, epochs=epochs, **settings).history
        methods = (tmp_path / "paper/methods.tex").read_text()
        assert f"epochs: {epochs};" in methods
        table = (tmp_path / "paper/history.tex").read_text()
        assert f"{history.validation_loss.iloc[-1]:.3f}" in table
    assert "sigma 0.125" in methods
    assert "adversarial" not in methods
    assert {".bib", ".pdf"} <= {path.suffix for path in (tmp_path / "paper").iterdir()}
    assert "under adaptive attack" in (tmp_path / "paper/methods.md").read_text()


def test_the_adversary_attacks_the_current_weights_within_its_budget(trained_problem):
    network, images, labels = trained_problem
    model = foveate.Foveated(copy.deepcopy(network), foveate.RandomCrop(1))
    adversary = TrainingAdversary(model, TrainingConfig(adversarial_eps=0.03))
    batch = foveate.Batch.of(images).seeded(0)
    for _ in range(2):
        examples = adversary(batch, labels)
        assert (examples.pixels - images).abs().max() == pytest.approx(0.03, abs=1e-6)
        before, after = (Goal(labels).margin(model(inputs)) for inputs in (batch, examples))
        assert (after < before).float().mean() > 0.9
        model.model[-1].weight.data *= -1


def test_the_consistency_loss_is_the_mean_divergence_from_the_average():
    logits = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))
    probabilities = logits.softmax(2).numpy()
    mean = probabilities.mean(0)
    expected = sum(scipy.stats.entropy(mean, sample, axis=1) for sample in probabilities) / 2
    assert compute_consistency_loss(logits).tolist() == pytest.approx(expected, abs=1e-6)


def test_agreement_lowers_the_consistency_loss(training_directory, tmp_path):
    images = foveate.Batch.of(generate_tinted_images(64, 9, (32, 32))[0]).seeded(0)

    def measure_consistency_loss(weight):
        settings = {"width": 0.25, "input_size": 32, "epochs": 8, "foveation": "noise:sigma=0.5"}
        run = foveate.train(
            training_directory,
            out=tmp_path / str(weight),
            preset="small",
            agreement=weight,
            **settings,
        )
        per_view_logits = foveate.load_model(run.folder).votes(images)
        return compute_consistency_loss(per_view_logits.transpose(0, 1)).mean()

    assert measure_consistency_loss(10) < measure_consistency_loss(0) / 2
    with pytest.raises(foveate.FoveateError, match="needs a `foveation`"):
        foveate.train(training_directory, out=tmp_path / "none", agreement=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "small-foveated"},
        {"preset": "small", "foveation": "cortical:fixations=2,at=salient"},
        {"preset": "small", "foveation": "peripheral-blur:fixations=2,at=fixed"},
    ],
    ids=str,
)
def test_a_foveated_model_can_be_trained_attacked_and_shown(training_directory, tmp_path, settings):
    overrides = {"width": 0.25, "input_size": 32, "epochs": 10, "batch_size": 32}
    run_directory = foveate.train(
        training_directory, out=tmp_path / "run", **overrides, **settings
    ).folder
    audit = foveate.audit(
        training_directory / "val", run_directory, eps=0.3, limit=8, out=tmp_path / "audit"
    )
    attacked, clean = audit.rows[:2]
    assert attacked["accuracy"] == 0
    assert clean["accuracy"] > 0.6
    image_path = next(training_directory.glob("val/red/*"))
    assert foveate.show(image_path, run_directory, out=tmp_path / "a.png").exists()


def test_resuming_requires_the_same_agreement(training_directory, tmp_path):
    settings = TINY_SETTINGS | {"epochs": 1, "limit": 16, "foveation": "noise"}
    for stored, requested in ((0, 1), (1, 0)):
        foveate.train(training_directory, out=tmp_path / str(stored), agreement=stored, **settings)
        with pytest.raises(foveate.FoveateError, match="different agreement"):
            foveate.train(
                training_directory, out=tmp_path / str(stored), agreement=requested, **settings
            )
    record = json.loads((tmp_path / "0/run.json").read_text())
    del record["settings"]["agreement"]  # as release 0.1.0 wrote it
    (tmp_path / "0/run.json").write_text(json.dumps(record))
    assert len(foveate.train(training_directory, out=tmp_path / "0", **settings).history) == 1


def test_the_paper_schedule_halves_the_learning_rate_at_epochs_15_and_30():
    rates = [TrainingConfig().get_learning_rate(epoch) for epoch in (0, 14.9, 15, 30)]
    assert rates == [1e-3, 1e-3, 5e-4, 2.5e-4]


def test_a_checkpoint_from_a_later_release_is_rejected(tmp_path):
    save_file({}, tmp_path / "model.safetensors", {"foveate": json.dumps({"format": 2})})
    with pytest.raises(foveate.FoveateError, match="Upgrade"):
        foveate.load_model(tmp_path)


def test_a_step_that_runs_out_of_memory_accumulates_micro_batches():
    images, labels = generate_tinted_images(16, 0, (36, 36))

    def train_one_step(max_batch_size):
        def simulate_out_of_memory(layer, inputs):
            if len(inputs[0]) > max_batch_size:
                raise torch.OutOfMemoryError

        model = Architecture(width=1 / 32, input_size=36).create_classifier(COLOURS)
        model.network.register_forward_pre_hook(simulate_out_of_memory)
        trainer = Trainer(model, foveate.CenterCrop(), TrainingConfig(learning_rate=1))
        trainer.train_step(foveate.Batch.of(images), labels)
        return model.state_dict()

    torch.testing.assert_close(train_one_step(5), train_one_step(16), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "low_precision"), [(16, False), (64, True)])
def test_one_pixel_feature_maps_are_trained_in_float32(size, low_precision, monkeypatch):
    monkeypatch.setattr("foveate.execution.optimization.has_fast_bfloat16", lambda device: True)
    classifier = foveate.load_model(create_small_resnet(4), input_size=size)
    trainer = Trainer(classifier, foveate.CenterCrop(), TrainingConfig())
    assert trainer.low_precision == low_precision

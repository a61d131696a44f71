"""A run directory is reused only for the same model, and is extended by the missing results."""

import json
import re
import shutil
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import run_cli
from safetensors.torch import load_file
from toys import STORED_DIRECTORY, WrappedModel, generate_tinted_images

import foveate
from foveate import FoveateError, RandomCrop, SaliencyCrop
from foveate.execution.batching import BatchPolicy
from foveate.runs.directory import RunDirectory
from foveate.workflows import reporting
from foveate.workflows.audit.attackers import Attackers

pytestmark = pytest.mark.usefixtures("module_short_protocol")

IMAGES, LABELS = generate_tinted_images(16, 0)
DATA = IMAGES[:6], LABELS[:6]
QUICK_SETTINGS = {"eps": 0.03, "minimal": False, "effort": "quick"}
PRIVATE_RNG = np.random.default_rng(0)


def posterize_input(network, levels):
    return WrappedModel(network, before=lambda x: (x * levels).round() / levels)


def skew_gradient(network, slope):
    """Return a model whose gradient depends on `slope`, and whose logits do not."""
    return WrappedModel(network, before=lambda x: x + slope * (x - x.detach()).flip(3))


def add_unseeded_noise(network, shift):
    return WrappedModel(network, before=lambda x: x + shift + 0.003 * PRIVATE_RNG.normal())


CHANGES = {
    "closure": lambda network, version: {
        "model": posterize_input(network, (200, 20)[version]),
        "foveations": "none",
    },
    "gradient": lambda network, version: {
        "model": skew_gradient(network, version),
        "foveations": "none",
    },
    "unseeded": lambda network, version: {
        "model": add_unseeded_noise(network, 0.2 * version),
        "foveations": "none",
    },
    "texture": lambda network, version: {
        "model": foveate.with_texture(network, "2", strength=1 + version),
        "foveations": "none",
    },
    "saliency": lambda network, version: {
        "model": network,
        "foveations": SaliencyCrop(saliency=lambda x: x[:, version]),
    },
    "view size": lambda network, version: {
        "model": foveate.Foveated(network, RandomCrop(), 16 - version)
    },
    "defence": lambda network, version: {
        "model": network,
        "defences": {"d": posterize_input(network, (200, 20)[version])},
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_model_is_detected_by_its_fingerprint(
    change, trained_problem, tmp_path, monkeypatch, caplog
):
    def run_audit(version, **overrides):
        caplog.clear()
        return foveate.audit(
            DATA, **CHANGES[change](trained_problem[0], version), **QUICK_SETTINGS, **overrides
        ).folder

    monkeypatch.chdir(tmp_path)
    first, second = run_audit(0), run_audit(1)
    assert first != second
    assert "Resuming" not in caplog.text
    assert run_audit(1) == second
    assert f"Resuming {second}:" in caplog.text
    assert run_audit(0) == first
    before = (first / "run.json").read_bytes()
    with pytest.raises(FoveateError, match="different model"):
        run_audit(1, out=first)
    assert (first / "run.json").read_bytes() == before


def test_rounding_of_another_device_keeps_the_fingerprint(trained_problem, tmp_path, monkeypatch):
    settings, convolve = (
        QUICK_SETTINGS | {"foveations": "none", "out": tmp_path},
        torch.nn.functional.conv2d,
    )
    foveate.audit(DATA, WrappedModel(trained_problem[0]), **settings)
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda *arguments: convolve(*arguments) * (1 + 1e-6)
    )
    assert foveate.audit(DATA, WrappedModel(trained_problem[0]), **settings).image_count == 6
    assert len(list(tmp_path.glob("parts/*/*"))) == 1


def test_attack_and_crops_study_verify_the_model_too(trained_problem, tmp_path):
    data = (*DATA, np.tile([2, 3, 13, 12], (6, 1)))
    for start_run in (
        lambda model: foveate.attack(data, model, first=2, out=tmp_path / "attack"),
        lambda model: foveate.reproduce_crops(
            data, model, only=["norms"], first=2, top_k=1, out=tmp_path / "crops"
        ),
    ):
        start_run(skew_gradient(trained_problem[0], 0))
        with pytest.raises(FoveateError, match="different model"):
            start_run(skew_gradient(trained_problem[0], 1))


@pytest.fixture
def attacked_cases(monkeypatch):
    """The (file, defence, eps) of every adaptive attack."""
    cases, original = [], Attackers.run_attempt

    def record_first_attempt(self, attempt, jobs, fooled_budgets):
        for job in jobs if attempt == 1 else ():
            cases.extend(product(self.names, [job.defence], job.budgets))
        return original(self, attempt, jobs, fooled_budgets)

    monkeypatch.setattr(Attackers, "run_attempt", record_first_attempt)
    return cases


def test_run_is_extended_by_images_budgets_and_defences(trained_problem, attacked_cases, tmp_path):
    network = trained_problem[0]
    defences = {"coarse": posterize_input(network, 20)}

    def run_audit(count, out="extended", **settings):
        return foveate.audit(
            (IMAGES[:count], LABELS[:count]),
            network,
            out=tmp_path / out,
            effort="quick",
            **settings,
        )

    run_audit(6, foveations="none", eps=0.04)
    run_audit(10, foveations="none", eps=0.04)
    run_audit(10, foveations="none", eps=[0.02, 0.06])
    run_audit(10, defences=defences, eps=0.04)
    extended = run_audit(16, foveations="random-crop", defences=defences, eps=0.04)
    assert len(attacked_cases) == len(set(attacked_cases)) == 16 * 3 * 3
    page = foveate.write_report(extended.folder).read_text()
    assert len(set(re.findall(r"<h3>(\d+)", page))) == 3

    single = run_audit(
        16, "single", foveations="random-crop", defences=defences, eps=[0.02, 0.04, 0.06]
    )
    keys = ["file", "foveation", "attacker", "eps"]
    assert extended.results[keys].equals(single.results[keys])
    expected = single.results.query("foveation != 'random-crop' or attacker != 'adaptive'")
    pd.testing.assert_series_equal(extended.results.accuracy[expected.index], expected.accuracy)
    curve = [
        row["accuracy"]
        for row in extended.rows
        if (row["foveation"], row["attacker"]) == ("none", "adaptive")
    ]
    assert curve[0] > curve[1] > curve[2]


def test_image_fooled_at_a_stored_budget_is_not_attacked_at_a_larger_one(trained_problem, tmp_path):
    attacked = []

    def record_attack(model, images, labels, eps):
        attacked.append(len(images))
        return images

    settings = {"foveations": "none", "attacks": record_attack, "minimal": False, "out": tmp_path}
    assert foveate.audit(DATA, trained_problem[0], eps=0.2, **settings).rows[0]["accuracy"] == 0
    rows = foveate.audit(DATA, trained_problem[0], eps=0.5, **settings).results
    assert rows.query("attacker == 'adaptive'").accuracy.tolist() == [0] * 12
    assert rows.query("attacker == 'adaptive'").norm.max() <= 0.2 + 1e-6
    assert not attacked


def test_new_files_are_added_and_stored_results_cannot_be_omitted(
    photo_directory, classifier, attacked_cases, tmp_path
):
    settings = QUICK_SETTINGS | {"foveations": ["none", "ten-crop"], "out": tmp_path / "out"}
    foveate.audit(photo_directory, classifier, **settings)
    shutil.copy(next(photo_directory.glob("red/*")), photo_directory / "red/new.png")
    with pytest.raises(FoveateError, match="ten-crop too"):
        foveate.audit(photo_directory, classifier, **settings | {"foveations": "none"})
    with pytest.raises(FoveateError, match="different data"):
        foveate.audit(photo_directory, classifier, limit=5, **settings)
    assert foveate.audit(photo_directory, classifier, **settings).image_count == 13
    assert len(attacked_cases) == 13 * 2
    extended = foveate.audit(photo_directory, classifier, **settings | {"foveations": "blur"})
    assert list(extended.table()) == ["none", "ten-crop", "blur"]


def test_interrupted_extension_keeps_its_results(trained_problem, tmp_path):
    def interrupt_run(task, completed, total):
        if completed >= 3 and total == 6:
            raise KeyboardInterrupt

    settings = {"foveations": "none", "minimal": False, "batch_size": 1, "out": tmp_path}
    foveate.audit(DATA, trained_problem[0], eps=0.02, **settings)
    with pytest.raises(KeyboardInterrupt):
        foveate.audit(DATA, trained_problem[0], eps=0.04, progress=interrupt_run, **settings)
    assert "Images still to do: 3" in foveate.write_report(tmp_path).read_text()
    assert len(foveate.audit(DATA, trained_problem[0], eps=0.04, **settings).results) == 6 * 5


def test_added_epochs_match_an_uninterrupted_run(training_directory, tmp_path):
    settings = {"model": "small-resnet", "width": 0.25, "input_size": 16, "limit": 32}
    foveate.train(training_directory, out=tmp_path / "single", epochs=4, keep=[2], **settings)
    foveate.train(training_directory, out=tmp_path / "extended", epochs=2, **settings)
    logged = []
    foveate.train(
        training_directory, out=tmp_path / "extended", epochs=4, log=logged.append, **settings
    )
    assert [row["epoch"] for row in logged] == [3, 4]
    for name in ("model.safetensors", "epoch-002.safetensors"):
        single, extended = (load_file(tmp_path / run / name) for run in ("single", "extended"))
        torch.testing.assert_close(extended, single, atol=0, rtol=0)
    assert len(list(tmp_path.glob("extended/momentum*"))) == 1
    with pytest.raises(FoveateError, match="no longer has epoch 3"):
        foveate.train(training_directory, out=tmp_path / "extended", epochs=4, keep=[3], **settings)
    foveate.train(
        training_directory, out=tmp_path / "cosine", epochs=1, schedule="cosine", **settings
    )
    with pytest.raises(FoveateError, match="cosine schedule"):
        foveate.train(
            training_directory, out=tmp_path / "cosine", epochs=2, schedule="cosine", **settings
        )


def test_format_1_audit_returns_its_results_and_cannot_be_extended(attacked_cases, tmp_path):
    stored = shutil.copytree(STORED_DIRECTORY / "resumable-1", tmp_path / "stored")
    model, before = foveate.load_model(stored / "training"), RunDirectory(stored / "audit")
    old_rows, count = before.read_table("audit", "results"), before.record["entries"]
    settings = {"foveations": ["none", "random-crop"], "eps": 0.02, "minimal": False}
    settings |= {"allow_chance": True, "out": stored / "audit", "limit": count}
    other = foveate.load_model(stored / "training")
    other.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    with pytest.raises(FoveateError, match="different model"):
        foveate.audit(stored / "data", other, **settings)
    for overrides in ({"limit": count + 2}, {"eps": 0.04}):
        with pytest.raises(FoveateError, match="attacker foveate-1, whose results cannot be mixed"):
            foveate.audit(stored / "data", model, **settings | overrides)
    assert RunDirectory(stored / "audit").record == before.record
    for _ in range(2):
        resumed = foveate.audit(stored / "data", model, **settings)
    assert (resumed.image_count, len(attacked_cases), resumed.protocol) == (count, 0, "foveate-1")
    keys = ["file", "foveation", "attacker", "accuracy", "margin"]
    assert len(resumed.results.merge(old_rows, on=keys)) == len(old_rows)


def test_format_1_training_resumes(tmp_path):
    stored = shutil.copytree(STORED_DIRECTORY / "resumable-1", tmp_path / "stored")
    settings = {"model": "small-resnet", "width": 1 / 16, "input_size": 12, "batch_size": 4}
    run = foveate.train(
        stored / "data", out=stored / "training", epochs=13, learning_rate=0.02, **settings
    )
    assert len(run.history) == 13
    torch.testing.assert_close(
        load_file(run.get_checkpoint_path(12)),
        load_file(STORED_DIRECTORY / "resumable-1/training/model.safetensors"),
    )


def test_ctrl_c_writes_a_report_of_the_completed_images(trained_problem, tmp_path):
    def interrupt_run(task, completed, total):
        if completed > 3:
            raise KeyboardInterrupt

    settings = {"foveations": "none", "minimal": False, "batch_size": 1, "out": tmp_path}
    reports = []
    with pytest.raises(KeyboardInterrupt):
        foveate.audit(
            DATA, trained_problem[0], progress=interrupt_run, interim=reports.append, **settings
        )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert reports[-1].image_count == summary["images"] == 3
    assert "Images still to do: 3" in (tmp_path / "report.html").read_text()


def test_interim_reports_start_with_few_images(
    photo_directory, model_options, tmp_path, monkeypatch
):
    monkeypatch.setattr(reporting, "_FIRST_REPORT_SECONDS", 0)
    monkeypatch.setattr(reporting, "_BACKOFF_FACTOR", 0)
    monkeypatch.setattr(
        BatchPolicy, "from_device", lambda device: BatchPolicy(first_chunk_pixels=2 * 16**2)
    )
    options = "--foveation", "none", "--eps", 0.1, "--no-minimal", "--json"
    process = run_cli("audit", photo_directory, *model_options, *options, "--out", tmp_path / "out")
    assert re.findall(r"So far: .* on (\d+) images", process.stderr) == ["2", "6"]
    assert json.loads(process.stdout)["images"] == 12

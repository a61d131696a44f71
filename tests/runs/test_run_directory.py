"""Run directories under several ranks, interruptions and conflicting settings."""

import copy
import errno
import os
import random
import signal
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
import torch
from cli_helpers import build_cli_command, run_cli, run_torchrun
from safetensors.torch import load_file

import foveate
from foveate import FoveateError
from foveate.runs.directory import RunDirectory
from foveate.workflows.audit.attackers import Attackers

QUICK_SETTINGS = {"foveations": ["random-crop"], "eps": 0.05, "minimal": False, "effort": "quick"}
QUICK_OPTIONS = ["--foveation", "random-crop", "--eps", "0.05", "--no-minimal", "--effort", "quick"]
KEY_COLUMNS = ["file", "attacker"]
RANK_1_OUT_OF_MEMORY = """
import os, torch, foveate.cli

def limit_batch_size(layer, inputs):
    if os.environ["RANK"] == "1" and isinstance(layer, torch.nn.Linear) and len(inputs[0]) > 4:
        raise torch.OutOfMemoryError

torch.nn.modules.module.register_module_forward_pre_hook(limit_batch_size)
foveate.cli.main()
"""


def kill_after_progress(has_progressed, arguments, signal_number, seed):
    """Stop a real process at a random moment once it has made some progress."""
    with subprocess.Popen(
        build_cli_command(*arguments),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A background job ignores SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not has_progressed():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        time.sleep(random.Random(seed).uniform(0, 0.1))
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0


def assert_same_results(actual, expected):
    assert actual[KEY_COLUMNS].equals(expected[KEY_COLUMNS])
    pd.testing.assert_series_equal(actual.accuracy, expected.accuracy)
    is_clean = expected.attacker == "clean"
    pd.testing.assert_series_equal(actual.margin[is_clean], expected.margin[is_clean], atol=1e-4)


def test_killed_audit_resumes_on_two_ranks_with_the_same_results(
    training_directory, classifier, model_options, tmp_path
):
    out, data = tmp_path / "out", training_directory / "train"
    arguments = ["audit", data, *model_options, *QUICK_OPTIONS, "--limit", 20, "--out", out]
    for seed, signal_number in enumerate([signal.SIGKILL, signal.SIGINT]):
        before = len(list(out.glob("parts/audit/*")))
        kill_after_progress(
            lambda count=before: len(list(out.glob("parts/audit/*"))) > count,
            [*arguments, "--batch-size", 1],
            signal_number,
            seed,
        )
    assert 0 < len(RunDirectory(out).get_completed("audit")) < 20
    assert run_torchrun(*arguments, "--batch-size", 4).count("Report:") == 1
    single = foveate.audit(data, classifier, limit=20, out=tmp_path / "single", **QUICK_SETTINGS)
    assert_same_results(pd.read_parquet(out / "results.parquet"), single.results)


def test_two_ranks_extend_an_audit_of_arrays(trained_problem, model_options, classifier, tmp_path):
    _, images, labels = trained_problem
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    arguments = [
        "audit",
        tmp_path / "data.npz",
        *model_options,
        "--foveation",
        "none",
        "--no-minimal",
    ]
    arguments += ["--effort", "quick"]
    assert (
        run_cli(*arguments, "--eps", 0.02, "--first", 6, "--out", tmp_path / "out").returncode == 0
    )
    run_torchrun(*arguments, "--eps", 0.04, "--first", 15, "--out", tmp_path / "out")
    settings = {"foveations": "none", "minimal": False, "eps": [0.02, 0.04], "first": 15}
    single = foveate.audit(
        (images, labels), classifier, effort="quick", out=tmp_path / "single", **settings
    )
    assert_same_results(pd.read_parquet(tmp_path / "out/results.parquet"), single.results)


def test_killed_and_distributed_training_match_plain_training(training_directory, tmp_path):
    def get_arguments(name):
        options = "--width 0.03125 --input-size 36 --epochs 6 --batch-size 15 --texture ftt"
        return [
            "train",
            training_directory,
            "--out",
            tmp_path / name,
            *options.split(),
            "--device",
            "cpu",
        ]

    assert run_cli(*get_arguments("plain")).returncode == 0
    kill_after_progress(
        (tmp_path / "killed/model.safetensors").exists, get_arguments("killed"), signal.SIGKILL, 0
    )
    assert run_cli(*get_arguments("killed")).returncode == 0
    (tmp_path / "launch.py").write_text(RANK_1_OUT_OF_MEMORY)
    run_torchrun(*get_arguments("shared"), nodes=2, program=[tmp_path / "launch.py"])
    plain, killed, shared = (
        load_file(tmp_path / name / "model.safetensors") for name in ("plain", "killed", "shared")
    )
    torch.testing.assert_close(killed, plain, atol=0, rtol=0)
    torch.testing.assert_close(shared, plain, atol=2e-3, rtol=0)


def test_two_ranks_share_a_leaderboard_and_then_a_study(
    training_directory, boxed_directory, model_options, tmp_path
):
    (tmp_path / "study.py").write_text(
        "import sys, foveate.cli\n"
        "entries = [{'foveation': f'blur:factor={factor}'} for factor in (2, 4)]\n"
        "small = {'width': 0.25, 'input_size': 32, 'epochs': 1, 'limit': 2, 'device': 'cpu'}\n"
        "data, out = sys.argv.pop(1), sys.argv.pop(1)\n"
        "foveate.leaderboard(data, out=out, search=True, entries=entries, **small)\n"
        "foveate.cli.main()"
    )
    crops = "reproduce", "crops", boxed_directory, *model_options, "--top-k", 1, "--only", "norms"
    leaderboard = tmp_path / "leaderboard"
    run_torchrun(
        training_directory,
        leaderboard,
        *crops,
        "--out",
        tmp_path / "out",
        program=[tmp_path / "study.py"],
    )
    assert len(list(leaderboard.glob("parts/networks/*"))) == 3
    assert "blur:factor=4" in (leaderboard / "report.html").read_text()
    (model,) = (tmp_path / "out/models").iterdir()
    assert len(RunDirectory(model).read_table("norms", "rows")) == 12 * 4
    (tmp_path / "out/report.html").unlink()
    assert foveate.write_report(tmp_path / "out").exists()


@pytest.mark.parametrize("write_count", [1, 3, 6, 13])
@pytest.mark.usefixtures("short_protocol")
def test_full_disk_loses_only_the_current_chunk(
    write_count, photo_directory, classifier, tmp_path, monkeypatch
):
    settings = QUICK_SETTINGS | {"out": tmp_path / "out", "batch_size": 1}
    countdown = iter(range(write_count - 1))

    def sync_until_full(descriptor):
        if next(countdown, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_until_full)
        with pytest.raises(OSError, match="No space"):
            foveate.audit(photo_directory, classifier, **settings)
    results = foveate.audit(photo_directory, classifier, **settings).results
    assert len(results) == len(results.drop_duplicates(KEY_COLUMNS)) == 12 * 3
    assert not list((tmp_path / "out").rglob("*draft*"))


@pytest.mark.usefixtures("short_protocol")
def test_different_settings_data_or_weights_are_rejected(photo_directory, classifier, tmp_path):
    out = tmp_path / "out"
    foveate.audit(photo_directory, classifier, out=out, **QUICK_SETTINGS)
    stored = {path: path.read_bytes() for path in out.rglob("*.*") if path.is_file()}
    other = copy.deepcopy(classifier)
    other.network[-1].bias.data += 1e-3
    with pytest.raises(FoveateError, match="different top_k"):
        foveate.audit(photo_directory, classifier, out=out, **QUICK_SETTINGS | {"top_k": 2})
    with pytest.raises(FoveateError, match="different model"):
        foveate.audit(photo_directory, other, out=out, **QUICK_SETTINGS)
    first, second, *_ = photo_directory.glob("red/*")
    first.write_bytes(second.read_bytes())
    with pytest.raises(FoveateError, match="different data"):
        foveate.audit(photo_directory, classifier, out=out, **QUICK_SETTINGS)
    with pytest.raises(FoveateError, match="holds other files"):
        foveate.audit(photo_directory, classifier, out=photo_directory, **QUICK_SETTINGS)
    assert stored == {path: path.read_bytes() for path in out.rglob("*.*") if path.is_file()}


def test_two_runs_cannot_write_to_one_directory(photo_directory, model_options, tmp_path):
    with RunDirectory.open(tmp_path / "out", "audit", {}):
        second = run_cli("audit", photo_directory, *model_options, "--out", tmp_path / "out")
    assert (second.returncode, second.stderr) == (
        1,
        f"Error: Another run is writing to {tmp_path / 'out'}.\n",
    )


@pytest.mark.usefixtures("short_protocol")
def test_out_of_memory_error_splits_the_batch(photo_directory, classifier, tmp_path, monkeypatch):
    expected = foveate.audit(
        photo_directory, classifier, out=tmp_path / "unlimited", **QUICK_SETTINGS
    ).results

    def limit_batch_size(layer, inputs):
        if len(inputs[0]) > 7:
            raise torch.OutOfMemoryError

    def limit_chunk_size(self, *arguments, original=Attackers.run_attempt):
        if len(self.names) > 5:
            raise torch.OutOfMemoryError
        return original(self, *arguments)

    model = copy.deepcopy(classifier)
    model.network.register_forward_pre_hook(limit_batch_size)
    monkeypatch.setattr(Attackers, "run_attempt", limit_chunk_size)
    assert_same_results(
        foveate.audit(photo_directory, model, out=tmp_path / "limited", **QUICK_SETTINGS).results,
        expected,
    )


@pytest.mark.usefixtures("short_protocol")
def test_reports_are_rebuilt_and_compared_from_stored_runs(photo_directory, classifier, tmp_path):
    foveate.audit(photo_directory, classifier, out=tmp_path / "a", **QUICK_SETTINGS)
    foveate.audit(photo_directory, classifier, out=tmp_path / "b", limit=8, **QUICK_SETTINGS)
    summary = (tmp_path / "a/summary.json").read_text()
    (tmp_path / "a/summary.json").unlink()
    foveate.write_report(tmp_path / "a")
    assert (tmp_path / "a/summary.json").read_text() == summary
    page = foveate.write_report(
        tmp_path / "a", tmp_path / "b", out=tmp_path / "both.html"
    ).read_text()
    assert "On the 8 images" in page
    assert page.count(">+0.0<") == 3

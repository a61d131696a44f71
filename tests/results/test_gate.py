"""A gate passes only on figures that describe the data and the model under test."""

import json
import math
from dataclasses import replace

import pytest
import torch
from cli_helpers import run_cli
from toys import STORED_DIRECTORY, WrappedModel, create_linear_problem

import foveate
from foveate import FoveateError
from foveate.results.audit import Audit
from foveate.results.base import AuditRequest
from foveate.runs.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("module_short_protocol")

QUICK_SETTINGS = {"foveations": "none", "effort": "quick", "minimal": False}
MODEL, IMAGES, LABELS = create_linear_problem(count=20)
EPS = 0.5  # the first attack fools every image, which keeps these audits short
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def run_audit(out, data=(IMAGES, LABELS), model=MODEL, **settings):
    return foveate.audit(data, model, out=out, **QUICK_SETTINGS | {"eps": EPS} | settings)


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    return run_audit(tmp_path_factory.mktemp("gate"))


@pytest.fixture
def arguments(photo_directory, model_options):
    options = "--foveation", "none", "--eps", EPS, "--no-minimal", "--effort", "quick"
    return "audit", photo_directory, *model_options, *options


def test_robust_and_clean_minimums_are_inclusive():
    audit = Audit.from_run_directory(RunDirectory(STORED_DIRECTORY / "audit-2"))
    assert audit.shortfalls(33.3333, clean=58.3333) == []
    assert audit.shortfalls("33.4%", clean=58.4) == [
        "detector, adaptive 0.004: 33.3 (13.8-60.9) is below 33.4",
        "detector, clean: 58.3 (32.0-80.7) is below 58.4",
    ]


@pytest.mark.parametrize("limit", [0.6, "0.6", 101, -1, math.nan, "most", True])
def test_an_invalid_minimum_is_rejected(audit, limit):
    for settings in ({"percent": limit}, {"clean": limit}):
        with pytest.raises(FoveateError, match="percentage"):
            audit.shortfalls(**settings)


def test_a_gate_without_a_limit_is_rejected(audit):
    with pytest.raises(FoveateError, match="needs a limit"):
        audit.shortfalls()
    with pytest.raises(FoveateError, match="needs `baseline`"):
        audit.shortfalls(50, max_drop=1)


def test_the_command_exits_with_3_and_still_reports(arguments, tmp_path):
    arguments += "--out", tmp_path / "out", "--json"
    failed = run_cli(*arguments, "--fail-under", 100)
    summary = json.loads(failed.stdout)
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    assert (failed.returncode, "the undefended model, adaptive 0.5" in failed.stderr) == (3, True)
    assert 0 < summary["prediction_seconds"]["none"] < 1
    robust, clean = (int(100 * row["accuracy"]) for row in summary["rows"][:2])
    limits = "--fail-under", f"{robust}%", "--fail-under-clean", clean
    assert run_cli(*arguments, *limits, "--baseline", tmp_path / "out").returncode == 0


@pytest.mark.parametrize(
    "options", [("--fail-under", 0.6), ("--max-drop", 1), ("--baseline", "missing")]
)
def test_the_command_rejects_bad_limits_before_it_runs(arguments, tmp_path, options):
    assert run_cli(*arguments, *options, "--out", tmp_path / "out").returncode == 1
    assert not (tmp_path / "out").exists()


def test_git_lfs_pointers_fail_any_minimum(arguments, photo_directory, tmp_path):
    for path in sorted(photo_directory.glob("*/*"))[2:]:
        path.write_text(LFS_POINTER)
    failed = run_cli(*arguments, "--fail-under", 0, "--out", tmp_path / "out")
    assert failed.returncode == 3
    assert "10 of 12 files were skipped" in failed.stderr
    assert "a Git LFS pointer" in failed.stderr


def test_files_with_unknown_classes_count_as_errors(tmp_path):
    audit = run_audit(tmp_path, (IMAGES, torch.cat([LABELS[:-2], torch.tensor([7, 7])])))
    assert audit.shortfalls(clean=90) == []
    (shortfall,) = audit.shortfalls(clean=91)
    assert "clean: 100.0" in shortfall
    assert "but 90.0" in shortfall
    assert "2 of 20 files" in audit.shortfalls(0, max_skipped=9)[0]


def test_unlabelled_images_fail(tmp_path):
    (shortfall,) = run_audit(tmp_path, IMAGES).shortfalls(0)
    assert "no labels" in shortfall


def test_unfinished_runs_older_protocols_and_nan_fail(audit):
    unfinished = replace(audit, results=audit.results[audit.results.file < "000015"])
    assert unfinished.shortfalls(0) == ["The run is unfinished. Images still to do: 5."]
    newer = replace(audit, request=AuditRequest(["none"], [EPS], "foveate-99-quick"))
    assert "not foveate-99-quick" in newer.shortfalls(0)[0]
    assert len(replace(audit, results=audit.results.assign(accuracy=math.nan)).shortfalls(0)) == 1


def test_only_the_requested_defences_and_budgets_are_tested(tmp_path):
    run_audit(tmp_path, defences={"wrapped": WrappedModel(MODEL)}, eps=[0.25, EPS])
    assert run_audit(tmp_path).shortfalls(1) == [
        "the undefended model, adaptive 0.5: 0.0 (0.0-16.1) is below 1"
    ]


def test_the_undefended_model_is_tested_if_no_defence_was_named(trained_problem, tmp_path):
    network, images, labels = trained_problem
    audit = run_audit(tmp_path, (images[:2], labels[:2]), network, foveations=None, eps=0.5)
    assert {shortfall.split(",")[0] for shortfall in audit.shortfalls(100)} == {
        "the undefended model",
        "random-crop",
        "saliency-crop",
    }


def test_a_drop_is_paired_by_content(audit, tmp_path):
    shifted = WrappedModel(MODEL, after=lambda logits: logits + torch.tensor([0.3, 0]))
    expected_drop = 100 * float((shifted(IMAGES[2:]).argmax(1) != LABELS[2:]).float().mean())
    assert expected_drop > 5
    data = IMAGES[2:].flip(0), LABELS[2:].flip(0)
    assert run_audit(tmp_path / "same", data).shortfalls(baseline=audit.folder) == []
    worse = run_audit(tmp_path / "worse", data, shifted)
    shortfall = worse.shortfalls(baseline=audit, max_drop=expected_drop - 0.1)[-1]
    assert f"clean: dropped from 100.0 to {100 - expected_drop:.1f} on the 18 images" in shortfall
    assert "clean" not in str(worse.shortfalls(baseline=audit, max_drop=expected_drop + 0.1))
    assert f"clean: {100 - expected_drop:.1f}" in worse.shortfalls(clean=100)[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data": (1 - IMAGES, 1 - LABELS)}, "no image in common"),
        ({"data": (torch.cat([IMAGES[:9], IMAGES[9:] + 1e-3]), LABELS)}, "only 9 of 20 images"),
        ({"eps": 0.25}, "has no figure for the undefended model, adaptive"),
        ({"norm": "l2", "eps": 5}, "differs in norm (linf, and now l2)"),
        ({"effort": "standard"}, "differs in attack protocol"),
    ],
)
def test_a_baseline_that_measured_something_else_fails(audit, tmp_path, settings, cause):
    (shortfall,) = run_audit(tmp_path, **settings).shortfalls(baseline=audit, max_drop=100)
    assert cause in shortfall


def test_certificates_have_the_same_gates(tmp_path):
    def run_certification(name, model):
        settings = {"sigma": 0.01, "radii": 0.005, "most": 200, "attack_first": 0}
        return foveate.certify((IMAGES, LABELS), model, out=tmp_path / name, **settings)

    earlier = run_certification("earlier", MODEL)
    worse = run_certification(
        "worse", WrappedModel(MODEL, after=lambda logits: logits + torch.tensor([0.5, 0]))
    )
    assert earlier.shortfalls(30, clean=30, baseline=worse.folder, max_drop=20) == []
    assert "smoothed, certified 0.005: dropped" in str(worse.shortfalls(baseline=earlier.folder))
    assert "smoothed, clean" in worse.shortfalls(clean=100)[0]

"""The certify command."""

import copy
import json
from dataclasses import replace

import pandas as pd
import pytest
import torch
from cli_helpers import run_cli, run_torchrun
from toys import compute_boundary_distances, create_linear_problem

import foveate
from foveate.attacks.ensemble import protocol
from foveate.certificates.patch import patch_proof


def get_correct_mask(result, attacker, eps=None):
    accuracies = result.get_image_accuracies(result.name, attacker, eps)
    return torch.tensor(accuracies.sort_index(key=lambda names: names.astype(int)).tolist()).bool()


@pytest.fixture
def data(trained_problem, monkeypatch):
    """Twelve images, with the patch attack cut to its first stages: the rest are only longer."""
    for stages in ("VULNERABLE_REGION_STAGES", "DEFENDED_PATCH_STAGES"):
        monkeypatch.setattr(protocol, stages, getattr(protocol, stages)[:1])
    return trained_problem[1][:12], trained_problem[2][:12]


def test_patch_run_matches_the_module_and_orders_its_bounds(trained_problem, data, tmp_path):
    proof = foveate.PatchProof(trained_problem[0], patch=9, splits=0)
    result = foveate.certify(data, proof, effort="quick", out=tmp_path)
    certified, attacked, clean = (
        get_correct_mask(result, attacker) for attacker in ("certified", "adaptive", "clean")
    )
    assert torch.equal(certified, proof.certify(*data))
    assert torch.equal(clean, proof(data[0]).argmax(1) == data[1])
    assert (certified <= attacked).all()
    assert (attacked <= clean).all()
    assert 0 < attacked.sum() < clean.sum()
    assert list(result.table()) == ["clean", "certified: at least", "attacked: at most"]
    page = (tmp_path / "report.html").read_bytes()
    assert b"up to 9 x 9 px" in page
    assert b"splits=0" in page
    assert "xiang2022" in (tmp_path / "paper/references.bib").read_text()
    assert set(pd.read_csv(tmp_path / "paper/table.csv").attacker) == set(result.results.attacker)
    assert foveate.write_report(tmp_path).read_bytes() == page


def test_linear_model_robustness_lies_between_the_two_bounds(tmp_path):
    model, images, labels = create_linear_problem(count=16)
    distance = compute_boundary_distances(model, images, labels, "l2")
    result = foveate.certify((images, labels), model, sigma=0.02, radii=[0.01, 0.03], out=tmp_path)
    for radius in (0.01, 0.03):
        certified, attacked = (
            get_correct_mask(result, kind, radius) for kind in ("certified", "adaptive")
        )
        assert (certified <= (distance > radius)).all()
        assert (certified >= (distance > radius + 3e-3)).all()
        assert (attacked >= (distance > radius + 3e-3)).all()
        assert (attacked <= (distance > radius - 3e-3)).all()
    assert "probability of at most 0.001" in " ".join(result.notes)


def test_extended_run_equals_a_single_run(trained_problem, data, tmp_path):
    settings = {"patch": 3, "splits": 0, "effort": "quick"}
    foveate.certify(
        data, trained_problem[0], first=5, attack_first=0, out=tmp_path / "a", **settings
    )
    extended, single = (
        foveate.certify(
            data, trained_problem[0], first=12, attack_first=3, out=tmp_path / name, **settings
        )
        for name in "ab"
    )
    pd.testing.assert_frame_equal(extended.results, single.results)
    assert "attacked (3 images): at most" in extended.table()
    with pytest.raises(foveate.FoveateError, match="different certificate"):
        foveate.certify(
            data, trained_problem[0], out=tmp_path / "a", **settings | {"views": "masks"}
        )


def test_fooling_a_certified_image_fails_the_run_and_removes_its_report(
    trained_problem, data, tmp_path, monkeypatch
):
    certify_label = patch_proof.certify_label
    monkeypatch.setattr(
        patch_proof,
        "certify_label",
        lambda *arguments: replace(certify_label(*arguments), is_certified=True),
    )
    settings = {"patch": 6, "splits": 0, "effort": "quick", "out": tmp_path}
    foveate.certify(data, trained_problem[0], attack_first=0, **settings)
    assert (tmp_path / "summary.json").exists()
    for repeat in (
        lambda: foveate.certify(data, trained_problem[0], **settings),
        lambda: foveate.write_report(tmp_path),
    ):
        with pytest.raises(foveate.FoveateError, match=r"fooled .* of the certified images"):
            repeat()
    assert not [
        name for name in ("summary.json", "report.html", "paper") if (tmp_path / name).exists()
    ]


def test_fitting_excludes_the_certified_images(photo_directory, classifier, tmp_path):
    settings = {"patch": 3, "splits": 0, "fit_on": photo_directory, "attack_first": 0}
    result = foveate.certify(photo_directory, classifier, limit=4, out=tmp_path / "a", **settings)
    assert "fitted to 8 other images" in " ".join(result.notes)
    assert result.notes[-1].startswith("No image was attacked")
    with pytest.raises(foveate.FoveateError, match="among those to certify"):
        foveate.certify(photo_directory, classifier, out=tmp_path / "b", **settings)


def test_fail_under_applies_to_certified_accuracy(photo_directory, model_options, tmp_path):
    arguments = (
        "certify",
        photo_directory,
        *model_options,
        "--patch",
        4,
        "--splits",
        0,
        "--attack-first",
        0,
    )
    arguments += "--out", tmp_path / "run", "--json", "--fail-under"
    passed = run_cli(*arguments, 0)
    (row,) = (row for row in json.loads(passed.stdout)["rows"] if row["attacker"] == "certified")
    failed = run_cli(*arguments, 100 * row["accuracy"] + 1)
    assert (passed.returncode, failed.returncode) == (0, 3)
    assert "certified 4 px" in failed.stderr


def test_two_processes_share_a_run(photo_directory, model_options, tmp_path):
    arguments = (
        "certify",
        photo_directory,
        *model_options,
        "--sigma",
        0.05,
        "--most",
        500,
        "--attack-first",
        0,
    )
    run_torchrun(*arguments, "--out", tmp_path / "shared")
    assert "The certified top-1" in run_cli(*arguments, "--out", tmp_path / "single").stdout
    single, shared = (
        pd.read_parquet(tmp_path / name / "results.parquet") for name in ("single", "shared")
    )
    pd.testing.assert_frame_equal(single, shared)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "one of --patch and --sigma"),
        (("--patch", 4, "--sigma", 0.1), "one of --patch and --sigma"),
        (("--patch", 4, "--alpha", 0.01), "--alpha cannot be used with --patch"),
        (("--sigma", 0.1, "--top-k", 2), "--top-k cannot be used with --sigma"),
        (("--sigma", 0.1, "--radius", 1), "no radius above 0.3"),
        (("--sigma", -1), "positive"),
        (("--patch", 16), "reach across"),
        (("--patch", 4, "--foveation", "random-crop"), "random"),
    ],
)
def test_invalid_options_raise_and_create_no_directory(
    photo_directory, model_options, tmp_path, options, message
):
    process = run_cli(
        "certify", photo_directory, *model_options, *options, "--out", tmp_path / "run"
    )
    assert process.returncode == 1
    assert message in process.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("foveation", ["none", "ten-crop"])
def test_report_names_the_certified_model_and_images(
    foveation, photo_directory, classifier, tmp_path
):
    """The model's framing crops, and must not crop again the images that the run has cropped."""
    model = copy.copy(classifier)
    model.framing = replace(model.framing, crop=0.6)
    settings = {"patch": 5, "splits": 0, "attack_first": 0, "foveation": foveation}
    result = foveate.certify(photo_directory, model, out=tmp_path / "run", **settings)
    names = {name: getattr(foveate, name) for name in foveate.__all__}
    rebuilt, images = (
        eval(result.expression, names | {"model": model}),
        result.read_images(photo_directory),
    )
    rows = result.results.query("attacker == 'certified'")
    assert images.pixels.shape == (12, 3, 16, 16)
    assert rebuilt.certify(images, rows.label).tolist() == rows.accuracy.astype(bool).tolist()
    assert torch.equal(rebuilt(images), result.model(images))
    assert f"{result.expression}, not to the base classifier" in " ".join(result.notes)
    assert "not to that image at any other size" in " ".join(result.notes)


def test_attack_that_fails_a_self_check_is_flagged(trained_problem, data, tmp_path):
    def predict_without_gradients(images):
        return torch.tensor(trained_problem[0](images).tolist())

    settings = {"patch": 3, "splits": 0, "effort": "quick", "first": 3}
    result = foveate.certify(data, predict_without_gradients, out=tmp_path, **settings)
    assert (
        "no-gradient"
        in next(row for row in result.rows if row["attacker"] == "adaptive")["failed_checks"]
    )
    assert "unreliable" in result.verdict

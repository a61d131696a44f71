"""The audit, attack, predict and show commands."""

import json
import shutil

import pandas as pd
import pytest
from cli_helpers import run_cli
from PIL import Image
from scipy.stats import binomtest
from toys import COLOURS

import foveate
from foveate.results.formatting import format_budget
from foveate.results.statistics import compute_wilson_interval, estimate_paired_difference

pytestmark = pytest.mark.usefixtures("module_short_protocol")


def get_accuracies(audit):
    return {(row["foveation"], row["attacker"], row["eps"]): row["accuracy"] for row in audit.rows}


def test_command_writes_every_output_and_prints_adaptive_accuracy_first(
    photo_directory, model_options, tmp_path
):
    out = tmp_path / "out"
    process = run_cli(
        "audit", photo_directory, *model_options, "--eps", "32/255", "--eps", "2/255", "--out", out
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.index("adaptive 2/255") < process.stdout.index("clean")
    assert "Under adaptive attack" in process.stdout

    summary, results = (
        json.loads((out / "summary.json").read_text()),
        pd.read_parquet(out / "results.parquet"),
    )
    rows = {(row["foveation"], row["attacker"], row["eps"]): row for row in summary["rows"]}
    assert (summary["images"], len(rows), len(results)) == (12, 3 * 6, 12 * 3 * 6)
    assert rows["none", "clean", None]["accuracy"] > 0.8
    assert rows["none", "minimal", None]["accuracy"] == 0
    for name in ("none", "random-crop", "saliency-crop"):
        assert rows[name, "adaptive", 32 / 255]["accuracy"] == 0
        assert rows[name, "adaptive", 2 / 255]["accuracy"] > 0.5
    assert (results.norm <= results.eps.fillna(1) + 1e-6).all()
    page = (out / "report.html").read_text()
    assert page.count("data:image/jpeg") == 3 * 3 * 3
    assert "http" not in page.replace("base64", "").split("<img")[0]


def test_image_fooled_at_a_small_budget_is_not_attacked_again(
    photo_directory, classifier, tmp_path
):
    audit = foveate.audit(
        photo_directory, classifier, foveations=["none"], eps=[0.15, 0.5], out=tmp_path / "out"
    )
    assert audit.results.query("attacker == 'adaptive'").norm.max() <= 0.15 + 1e-6
    assert audit.results.query("attacker == 'oblivious' and eps == 0.5").norm.min() > 0.45


def test_metric_without_labels_is_agreement(photo_directory, classifier, tmp_path):
    audit = foveate.audit(
        photo_directory / "red", classifier, foveations=["none"], eps=0, out=tmp_path / "out"
    )
    assert audit.metric == "top-1 agreement"
    assert get_accuracies(audit)["none", "adaptive", 0] == 1


def test_size_applies_the_budget_at_the_network_input(photo_directory, trained_problem, tmp_path):
    labelled = foveate.Dataset.open(photo_directory, COLOURS)
    settings = {"foveations": ["none"], "eps": 0.01, "size": 16, "limit": 5}
    audit = foveate.audit(labelled, trained_problem[0], out=tmp_path / "o", **settings)
    assert audit.image_count == 5
    assert "16 x 16" in audit.notes[0]


def test_foveation_that_needs_boxes_is_rejected_without_them(photo_directory, classifier, tmp_path):
    with pytest.raises(foveate.FoveateError, match="object-crop needs boxes"):
        foveate.audit(photo_directory, classifier, foveations=["object-crop"], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_attack_writes_a_paper_directory(photo_directory, classifier, tmp_path):
    out = tmp_path / "out"
    manifest = foveate.attack(
        photo_directory, classifier, eps=0.2, first=2, effort="quick", out=out
    )
    (accuracy,) = pd.read_csv(out / "paper/table.csv").accuracy
    assert accuracy == manifest.accuracy.mean()
    assert "PNG" in (out / "paper/methods.tex").read_text()


@pytest.mark.parametrize("reject", [-100, 100])
def test_attack_validates_reject_before_creating_a_directory(
    reject, photo_directory, classifier, tmp_path
):
    unlabelled = photo_directory / "red"
    with pytest.raises(foveate.FoveateError, match=f"`reject` must be from 0 to .*, got {reject}"):
        foveate.attack(unlabelled, classifier, reject=reject, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_predict_and_show(photo_directory, model_options, classifier, tmp_path):
    image = shutil.copy(next((photo_directory / "blue").iterdir()), tmp_path / "$x$.png")
    process = run_cli("predict", image, *model_options, "--foveation", "ten-crop", "--json")
    (prediction,) = json.loads(process.stdout)
    assert prediction["top"][0]["name"] == "blue"
    assert (prediction["fixations"], prediction["agreement"]) == (10, 1)
    with Image.open(foveate.show(image, classifier, out=tmp_path / "shown.png")) as figure:
        assert figure.width > 3 * figure.height  # the image and three views
    with pytest.raises(foveate.FoveateError, match="the image itself"):
        foveate.show(image, classifier, out=image)


@pytest.mark.parametrize(("correct_count", "total"), [(0, 500), (3, 7), (88, 100), (4, 4)])
def test_confidence_interval_matches_scipy_wilson(correct_count, total):
    expected = binomtest(correct_count, total).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count / total, total) == pytest.approx(
        tuple(expected), abs=1e-6
    )


def test_paired_interval_is_never_empty_and_detects_a_consistent_gain():
    mean, low, high = estimate_paired_difference([0] * 10, [0] * 10)
    assert low < mean == 0 < high
    assert estimate_paired_difference([1] * 60 + [0] * 40, [1] * 50 + [0] * 50)[1] > 0


def test_budget_is_formatted_as_a_fraction_of_255_where_exact():
    assert list(map(format_budget, [4 / 255, 0.25 / 255, 0.005, 0.01, 1.0, 0])) == [
        "4/255",
        "0.25/255",
        "0.005",
        "0.01",
        "1",
        "0",
    ]

"""The verdict, tables and gate of `Audit`, and what `Certification` adds."""

from dataclasses import replace

import pandas as pd
import pytest
from toys import STORED_DIRECTORY

from foveate import Audit, Certification, FoveateError
from foveate.evaluation.self_checks import CHECK_DESCRIPTIONS
from foveate.runs.directory import RunDirectory


def create_audit(correct_counts, failing=()):
    """Return an audit of 100 images. Each defence has three counts: clean, at 0.1 and at 0.2."""
    conditions = ("clean", None), ("adaptive", 0.1), ("adaptive", 0.2)
    rows = [
        {"file": str(index), "foveation": name, "attacker": attacker, "eps": eps, "draws": 1}
        | {"accuracy": float(index < count), "status": "", "signs": "one-step" * (name in failing)}
        for name, counts in correct_counts.items()
        for (attacker, eps), count in zip(conditions, counts, strict=True)
        for index in range(100)
    ]
    settings = {"foveations": list(correct_counts), "eps": [0.1, 0.2], "top_k": 1}
    settings |= {"labelled": True, "norm": "linf"}
    return Audit(None, {"settings": settings}, pd.DataFrame(rows), [], pd.DataFrame())


@pytest.fixture
def certification():
    return Certification.from_run_directory(RunDirectory(STORED_DIRECTORY / "certify-2"))


def test_a_verdict_gives_the_cost_with_the_gain():
    counts = {"none": (90, 50, 30), "crops": (80, 60, 21), "blur": (90, 40, 22)}
    verdict = create_audit(counts).verdict
    assert "crops, has a top-1 accuracy of at most 60.0% at 0.1 and 21.0% at 0.2" in verdict
    assert "+10.0 at 0.1, -9.0 at 0.2 and -10.0 on clean images" in verdict
    assert "gain is significant at 0.1; the loss is significant at 0.2 and on clean" in verdict
    verdict = create_audit({"none": (90, 50, 30), "x": (90, 51, 30)}).verdict
    assert "no gain is significant" in verdict


def test_low_and_unreliable_figures_fail_the_gate():
    counts = {"none": (90, 5, 0), "crops": (80, 60, 29)}
    audit = create_audit(counts)
    assert audit.shortfalls(29) == []
    assert audit.shortfalls(30) == ["crops, adaptive 0.2: 29.0 (21.0-38.5) is below 30"]
    failures = create_audit(counts, failing=["crops"]).shortfalls(0)
    assert [failure.endswith("self-checks: one-step") for failure in failures] == [True, True]
    assert len(create_audit({"none": (90, 5, 0)}).shortfalls(3)) == 1


def test_the_smallest_budget_that_fools_each_image():
    budgets = create_audit({"none": (3, 2, 1)}).falls()["none"][["0", "1", "2", "3"]]
    assert budgets.tolist() == ["still correct at 0.2", "0.2", "0.1", "already wrong"]


def test_an_older_run_with_one_scoring_sample_shows_randomness_by_its_stages():
    stages = pd.DataFrame({"foveation": ["none", "crops"], "stage": ["first", "frozen"]})
    audit = replace(create_audit({"none": (3, 2, 1), "crops": (3, 2, 1)}), stages=stages)
    assert (audit.is_random("none"), audit.is_random("crops")) == (False, True)


def test_audits_and_certifications_report_a_failed_check_alike(certification):
    results = certification.results
    flagged = results.assign(signs=results.signs.mask(results.attacker == "adaptive", "one-step"))
    audit = create_audit({"smoothed": (3, 2, 1)}, failing=["smoothed"])
    expected = (
        "The adaptive figures for smoothed are unreliable, and may be too high: "
        f"{CHECK_DESCRIPTIONS['one-step']}."
    )
    assert audit.verdict.endswith(expected)
    assert replace(certification, results=flagged).verdict.endswith(expected)
    assert "a lower bound, is 83.3% at 0.005 and 50.0% at 0.015" in certification.verdict


def test_read_images_raises_on_an_unreadable_file(certification, photo_directory):
    assert len(certification.read_images(photo_directory)) == 12
    (photo_directory / "red/truncated.png").write_bytes(b"\x89PNG")
    with pytest.raises(FoveateError, match=r"Unreadable files in data: 1\. red/truncated\.png"):
        certification.read_images(photo_directory)

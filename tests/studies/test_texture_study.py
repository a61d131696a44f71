"""The reproduction of Gant et al.'s texture study, at a small scale."""

import pytest

import foveate
from foveate.runs.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("module_short_protocol")


def test_the_texture_study_trains_attacks_and_reports_each_variant(training_directory, tmp_path):
    settings = {
        "width": 1 / 16,
        "input_size": 36,
        "attacked_epochs": (2,),
        "similarity_epoch": 1,
        "validation_limit": 8,
        "limit": 32,
    }
    page = foveate.reproduce_texture(
        training_directory,
        out=tmp_path / "out",
        variants=["control", "ftt", "fixed"],
        seeds=2,
        device="cpu",
        **settings,
    )
    rows = RunDirectory(page.parent).read_table("runs", "attacked")
    accuracy = rows.groupby(["attack", "variant", "seed", "eps"]).accuracy.mean()
    assert len(accuracy) == 2 * 3 * 2 * 5
    assert (accuracy["adaptive"] <= accuracy["paper"]).drop("ftt").all()
    assert "FTT Fixed at least doubles the area" in page.read_text()

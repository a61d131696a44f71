import json
import shutil

import pandas as pd
import pytest

import foveate
from foveate.runs.directory import RunDirectory
from foveate.studies.leaderboard import entries, report
from foveate.studies.leaderboard.results import LeaderboardResults
from foveate.workflows.train.datasets import split_data

pytestmark = pytest.mark.usefixtures("module_short_protocol")

TINY_SETTINGS = {"width": 0.25, "input_size": 32, "epochs": 2, "limit": 3, "device": "cpu"}
RETINAL = {"foveation": "retinal:fixations=1,at=fixed"}


def read_tables(page):
    summary = json.loads(page.with_name("summary.json").read_text())
    return {
        title: pd.DataFrame(tables[0]).set_index("entry")
        for title, tables in summary["tables"].items()
    }


def create_results(*networks):
    """Return results on 100 images from (entry, is_control, clean, adaptive, failed_checks)."""
    clean, attacked = [], []
    for entry, control, clean_count, robust_count, failed_checks in networks:
        columns = {"file": range(100), "entry": entry, "control": control, "seed": 0}
        clean.append(
            pd.DataFrame(columns | {"accuracy": [index < clean_count for index in range(100)]})
        )
        columns |= {"attacker": "adaptive", "eps": 0.005, "failed_checks": failed_checks}
        attacked.append(
            pd.DataFrame(columns | {"accuracy": [index < robust_count for index in range(100)]})
        )
    return LeaderboardResults(pd.concat(clean), pd.concat(attacked))


def test_best_foveation_passes_self_checks_and_keeps_clean_accuracy():
    results = create_results(
        ("none", True, 80, 20, ""),
        ("noise", True, 70, 55, ""),
        ("gradient-masking", False, 80, 79, "transfer"),
        ("inaccurate", False, 76, 60, ""),
        ("reliable", False, 77, 50, ""),
        ("weak", False, 82, 30, ""),
    )
    assert results.find_best_foveation() == "reliable"
    assert results.rank_entries(0.005, is_control=True) == ["noise", "none"]
    assert results.compute_margin("reliable", "noise", 0.005)[0] == pytest.approx(-0.05)


def test_each_seeds_figures_are_marked_if_check_failed():
    one_seed = create_results(
        ("none", True, 80, 20, ""), ("gradient-masking", False, 80, 79, "transfer")
    )
    two_seeds = LeaderboardResults(
        *(pd.concat([rows, rows.assign(seed=1)]) for rows in (one_seed.clean, one_seed.attacked))
    )
    assert report.build_seed_table(two_seeds)["0.005"].to_dict() == {
        "gradient-masking": "79.0, 79.0 unreliable",
        "none": "20.0, 20.0",
    }


def test_only_spatially_uniform_entries_are_controls():
    assert all(entries.Network(entry).is_control for entry in entries.CONTROLS)
    assert not any(entries.Network(entry).is_control for entry in entries.FOVEATIONS)
    assert entries.BEST_FOVEATION_SETTINGS in entries.SEARCH_CANDIDATES


def test_leaderboard_resumes_adds_entries_and_is_rebuilt(training_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "CONTROLS", [entries.CONTROL])
    monkeypatch.setattr(entries, "SEED_COUNT", 2)
    foveate.leaderboard(training_directory, out=tmp_path, entries=[], **TINY_SETTINGS)
    page = foveate.leaderboard(training_directory, out=tmp_path, entries=[RETINAL], **TINY_SETTINGS)
    assert len(list(tmp_path.glob("parts/networks/*"))) == 5
    tables = read_tables(page)
    for title, adversarial in (("Standard training", False), ("Adversarial training", True)):
        row = tables[title].loc[RETINAL["foveation"]]
        network = tmp_path / "networks" / entries.Network(RETINAL, adversarial).directory_name
        settings = RunDirectory(network / "training").settings
        assert bool(settings["adversarial_eps"]) == adversarial
        audited = json.loads((network / "audit/summary.json").read_text())["rows"][0]
        assert row["adaptive 0.005"].startswith(f"{100 * audited['accuracy']:.1f} (")
        assert float(row["time"].split()[0]) > 0
    assert tables["Standard training: seeds"].loc["none", "clean"].count(",") == 1
    assert "Adversarial training used 1-step" in (tmp_path / "paper/methods.md").read_text()
    expected_page = page.read_text()
    shutil.rmtree(tmp_path / "networks")
    assert foveate.write_report(tmp_path).read_text() == expected_page
    with pytest.raises(foveate.FoveateError, match="different training"):
        foveate.leaderboard(
            training_directory, out=tmp_path, entries=[], **TINY_SETTINGS | {"epochs": 3}
        )


def test_search_never_reads_validation_images(training_directory, tmp_path):
    page = foveate.leaderboard(
        training_directory, out=tmp_path, search=True, entries=[RETINAL], **TINY_SETTINGS
    )
    run = RunDirectory(tmp_path)
    assert run.settings["images"] == [116, 12, 3]
    assert all(
        (training_directory / "train" / file).exists()
        for file in run.read_table("networks", "attacked").file
    )
    assert "Adversarial training" not in (tmp_path / "paper/methods.md").read_text()
    assert list(read_tables(page)) == ["Standard training", "Standard training: margins"]


def test_search_excludes_validation_images_when_they_are_held_out(training_directory, tmp_path):
    data = training_directory / "train"
    foveate.leaderboard(
        data, out=tmp_path, search=True, entries=[], **TINY_SETTINGS | {"limit": 100}
    )
    searched = set(RunDirectory(tmp_path).read_table("networks", "attacked").file)
    assert len(searched) == 11
    assert searched.isdisjoint(split_data(data, None, None)[1].dataset.names)


def test_invalid_arguments_are_rejected_before_any_training(training_directory, tmp_path):
    with pytest.raises(foveate.FoveateError, match="no foveation 'retina'"):
        foveate.leaderboard(
            training_directory, out=tmp_path / "out", entries=[{"foveation": "retina"}]
        )
    with pytest.raises(foveate.FoveateError, match="needs boxes"):
        foveate.leaderboard(
            training_directory, out=tmp_path / "out", entries=[{"foveation": "one-shift"}]
        )
    with pytest.raises(foveate.FoveateError, match="`limit` must be positive, got 0"):
        foveate.leaderboard(training_directory, out=tmp_path / "out", limit=0)
    assert not (tmp_path / "out").exists()

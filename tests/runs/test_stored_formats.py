"""What a release stored must open in every later release. Never regenerate `stored/`."""

import json
import re

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from toys import STORED_DIRECTORY

import foveate


def test_checkpoint_gives_the_stored_logits():
    expected = load_file(STORED_DIRECTORY / "checkpoint-1-answers.safetensors")
    model = foveate.load_model(STORED_DIRECTORY / "checkpoint-1.safetensors")
    torch.testing.assert_close(model(expected["images"]), expected["logits"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["audit-1", "audit-2", "certify-2"])
def test_run_gives_the_stored_results(name, copy_stored_run):
    directories = STORED_DIRECTORY / name, copy_stored_run(name)
    page = foveate.write_report(directories[1]).read_text()
    stored, rebuilt = (json.loads((path / "summary.json").read_text()) for path in directories)
    for before, after in zip(stored["rows"], rebuilt["rows"], strict=True):
        assert {key: after[key] for key in before} == before
    before, after = (pd.read_parquet(path / "results.parquet") for path in directories)
    pd.testing.assert_frame_equal(after[before.columns], before, check_dtype=False)
    assert ("data:image/jpeg" in page) == name.startswith("audit")
    if name.endswith("2"):
        for key in stored.keys() - {"format", "rows", "notes", "verdict"}:
            assert rebuilt[key] == stored[key], key
        # The wording of a verdict may change between releases, but its figures may not.
        before, after = (set(re.findall(r"\d+\.\d+", run["verdict"])) for run in (stored, rebuilt))
        assert before
        assert before <= after
        before, after = ((path / "paper/table.tex").read_text() for path in directories)
        assert after == before.replace("bare model", "undefended")


def test_checkpoint_behind_every_gaze_gives_the_stored_logits():
    """A checkpoint names its foveation without the defaults, so those are part of the format."""
    expected = load_file(STORED_DIRECTORY / "checkpoint-1-gaze-answers.safetensors")
    model = foveate.load_model(STORED_DIRECTORY / "checkpoint-1-gaze.safetensors")
    images = foveate.Batch.of(expected["images"], ids=range(len(expected["images"]))).seeded(0)
    torch.testing.assert_close(
        model.views(images).pixels[::5], expected["views"], atol=1e-4, rtol=0
    )
    torch.testing.assert_close(model(images), expected["logits"], atol=1e-4, rtol=1e-4)


def test_leaderboard_gives_the_stored_results(copy_stored_run):
    directory = copy_stored_run("leaderboard-1")
    foveate.write_report(directory)
    stored, rebuilt = (
        json.loads((path / "summary.json").read_text())["tables"]["Standard training"]
        for path in (STORED_DIRECTORY / "leaderboard-1", directory)
    )
    assert rebuilt == stored

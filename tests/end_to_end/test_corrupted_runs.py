"""A run recomputes corrupted parts of its directory, and never reports without them."""

import shutil

import pandas as pd
import pytest

import foveate
from foveate import FoveateError

pytestmark = pytest.mark.usefixtures("module_short_protocol")

SETTINGS = {"foveations": "none", "minimal": False, "effort": "quick"}
CORRUPTIONS = {
    "truncated table": lambda part: (part / "results.parquet").write_bytes(b"PAR1"),
    "missing table": lambda part: (part / "results.parquet").unlink(),
    "replaced table": lambda part: shutil.copy(part / "marks.parquet", part / "results.parquet"),
    "empty digests": lambda part: (part / "marks.parquet").write_bytes(b""),
    "truncated name list": lambda part: (part / "done.json").write_text('["0'),
    "missing name list": lambda part: (part / "done.json").unlink(),
    "empty checksums": lambda part: (part / "checksums.json").write_text("[]"),
}


@pytest.fixture(scope="module")
def extended_run(trained_problem, tmp_path_factory):
    """The data, run directory and results of an audit that was extended by a second budget."""
    network, images, labels = trained_problem
    out, data = tmp_path_factory.mktemp("extended"), (images[:8], labels[:8])
    foveate.audit(data, network, eps=0.05, out=out, **SETTINGS)
    return data, out, foveate.audit(data, network, eps=0.03, out=out, **SETTINGS).results


@pytest.mark.parametrize("stage", ["audit", "audit-*"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_part_is_recomputed(corruption, stage, extended_run, trained_problem, tmp_path):
    data, run_directory, expected = extended_run
    out = shutil.copytree(run_directory, tmp_path / "out")
    CORRUPTIONS[corruption](part := next(out.glob(f"parts/{stage}/*")))
    with pytest.raises(FoveateError, match=f"{part.name} is damaged"):
        foveate.write_report(out)
    with pytest.raises(FoveateError, match="different"):
        foveate.audit(data, trained_problem[0], eps=0.03, seed=1, out=out, **SETTINGS)
    assert part.exists()
    actual = foveate.audit(data, trained_problem[0], eps=0.03, out=out, **SETTINGS).results
    columns = ["file", "attacker", "eps", "accuracy"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns])


@pytest.mark.parametrize("text", ["", "[]", "7", '{"format": 2}'])
def test_corrupted_run_json_is_named_in_the_error(text, tmp_path):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(FoveateError, match=r"run\.json"):
        foveate.write_report(tmp_path)


def test_deleted_examples_are_rewritten(photo_directory, classifier, tmp_path):
    out = tmp_path / "out"
    manifest = foveate.attack(photo_directory, classifier, eps=0.2, effort="quick", out=out)
    before = {file: (out / file).read_bytes() for file in manifest.adversarial}
    shutil.rmtree(out / "images")
    assert foveate.attack(photo_directory, classifier, eps=0.2, effort="quick", out=out).equals(
        manifest
    )
    assert before == {file: (out / file).read_bytes() for file in manifest.adversarial}


def test_divergence_in_the_last_training_step_raises(training_directory, tmp_path):
    settings = {"preset": "small", "input_size": 16, "epochs": 1, "limit": 8}
    with pytest.raises(FoveateError, match="diverged in epoch 1"):
        foveate.train(training_directory, out=tmp_path, learning_rate=1e30, **settings)
    assert not (tmp_path / "model.safetensors").exists()

import json

import pandas as pd
import pytest

import foveate
from foveate.runs.directory import RunDirectory
from foveate.studies.crops import tables
from foveate.studies.crops.experiment_batch import ExperimentBatch

pytestmark = pytest.mark.usefixtures("module_short_protocol")


def test_all_experiments_run_and_reuse_stored_perturbations(
    boxed_directory, trained_problem, tmp_path, monkeypatch
):
    model = foveate.load_model(
        trained_problem[0], input_size=72, classes=["red", "green", "blue", "grey"]
    )
    settings = {"out": tmp_path / "out", "top_k": 1, "limit": 5, "allow_chance": True}
    foveate.reproduce_crops(boxed_directory, model, only=["minimum"], **settings)
    assert "projected gradient" not in (tmp_path / "out/paper/methods.md").read_text()
    with monkeypatch.context() as patch:
        patch.setattr(
            ExperimentBatch, "run_attack", lambda *_: pytest.fail("recomputed a perturbation")
        )
        foveate.reproduce_crops(
            boxed_directory, model, only=["norms", "shrink", "masks"], **settings
        )
    page = foveate.reproduce_crops(boxed_directory, model, **settings).read_text()

    run = RunDirectory(tmp_path / "out/models/Sequential")
    accuracy = run.read_table("minimum", "rows").groupby(["attack", "condition"]).correct.mean()
    assert accuracy["none", "MP-Image"] > 0
    assert accuracy.loc[["BFGS", "Sign"], ["MP-Image", "MP-Object"]].max() == 0
    assert accuracy["none", "Embedded"] == accuracy["none", "MP-Image"]
    assert run.read_table("shrink", "rows").query("pixels == 0").correct.max() == 0
    assert (
        run.read_table("success-map", "rows")
        .query("attack == 'minimal' and shrunk + shifted == 0")
        .fooled.min()
        == 1
    )
    assert "78.0 / 83.1 / 82.6" in page
    assert len(json.loads((tmp_path / "out/summary.json").read_text())["tables"]["Claims"][0]) == 13
    assert len(list((tmp_path / "out/figures").iterdir())) == 7
    assert len(list(tmp_path.glob("out/paper/*.pdf"))) == 7
    assert len(pd.read_csv(tmp_path / "out/paper/claims.csv")) == 13
    methods = (tmp_path / "out/paper/methods.md").read_text()
    assert "Sequential on 5 images" in methods
    assert "projected gradient" in methods


def test_fooling_norm_is_smallest_that_fools_most_foveations():
    cases = [
        ("a", "none", 0, 1),
        ("a", "summed", 1, 0.6),
        ("a", "summed", 2, 0.4),
        ("a", "summed", 4, 0),
        ("b", "none", 0, 1),
        ("b", "summed", 4, 1),
        ("c", "none", 0, 0),
        ("c", "summed", 1, 0),
    ]
    rows = pd.DataFrame(cases, columns=["file", "attack", "size", "correct"])
    norms = tables.find_fooling_norms(
        rows.assign(model="m", l1=1.0 * rows["size"], linf=9.0, size=1.0 * rows["size"])
    )
    assert dict(zip(norms.file, norms.l1, strict=True)) == {"a": 2, "b": float("inf")}


def test_study_needs_boxes(photo_directory, classifier, tmp_path):
    with pytest.raises(foveate.FoveateError, match="needs boxes"):
        foveate.reproduce_crops(photo_directory, classifier, out=tmp_path / "out", top_k=1)

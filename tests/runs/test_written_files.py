"""Only files that a run wrote, and that are unchanged since, are replaced or deleted."""

import os
import shutil
import uuid

import pytest
import torch
from safetensors.torch import load_file
from toys import STORED_DIRECTORY, create_linear_problem, generate_tinted_images

import foveate
from foveate import FoveateError
from foveate.foveations.base import FOVEATION_REGISTRY
from foveate.runs.atomic import create_temporary_path
from foveate.runs.directory import describe_changes
from foveate.runs.written_files import WrittenFiles, write_output_file

MODEL, IMAGES, LABELS = create_linear_problem(count=4)
QUICK_SETTINGS = {"foveations": "none", "effort": "quick", "minimal": False}
TRAINING_SETTINGS = {"model": "small-resnet", "width": 1 / 16, "input_size": 12, "batch_size": 4}


def read_files(directory):
    paths = (path for path in directory.rglob("*") if ".foveate" not in path.parts)
    return {p.relative_to(directory).as_posix(): p.read_bytes() for p in paths if p.is_file()}


def test_edited_output_is_kept_and_the_new_version_uses_a_fallback_path(tmp_path):
    files = WrittenFiles(tmp_path)
    files.write("a.tex", "first")
    files.write("a.tex", "second").write_text("edit")
    files.write("a.tex", "third")
    files.write("a.tex", "fourth").write_text("another edit")
    assert files.write("a.tex", "fifth") == files.locate("a.tex")
    expected = {"a.tex": b"edit", "a.new.tex": b"another edit", "a.new-2.tex": b"fifth"}
    assert read_files(tmp_path) == expected
    (tmp_path / "a.tex").unlink()
    files.write("a.tex", "sixth")
    assert read_files(tmp_path) == {"a.tex": b"sixth", "a.new.tex": b"another edit"}


def test_fallback_path_does_not_replace_another_output(tmp_path):
    files = WrittenFiles(tmp_path)
    files.write("a.new.png", "another image")
    (tmp_path / "a.png").write_text("the user's")
    assert files.write("a.png", "image").name == "a.new-2.png"


def test_links_and_directories_are_never_replaced(tmp_path):
    files = WrittenFiles(tmp_path)
    files.write("link", "first").rename(tmp_path / "target")
    (tmp_path / "link").symlink_to("target")
    (tmp_path / "directory").mkdir()
    assert [files.write(name, "second").suffix for name in ("link", "directory")] == [".new"] * 2
    assert (tmp_path / "link").read_text() == "first"


def test_removing_a_directory_leaves_edited_and_foreign_files(tmp_path):
    files = WrittenFiles(tmp_path)
    files.write("paper/table.tex", "table")
    files.write("paper/methods.tex", "methods").write_text("edit")
    files.write("paper/methods.tex", "newer methods")
    (tmp_path / "paper/main.tex").write_text("manuscript")
    files.remove("paper")
    assert read_files(tmp_path) == {"paper/methods.tex": b"edit", "paper/main.tex": b"manuscript"}


def test_failed_write_leaves_the_old_output_replaceable(tmp_path, monkeypatch):
    files = WrittenFiles(tmp_path)
    files.write("a", "first")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: (tmp_path / "missing").stat())
        with pytest.raises(FileNotFoundError):
            files.write("a", "second")
    files.write("a", "third")
    assert read_files(tmp_path) == {"a": b"third"}


def test_single_output_replaces_only_its_own_earlier_version(tmp_path):
    (path := tmp_path / "comparison.html").touch()
    write_output_file(path, "first")
    write_output_file(path, "second")
    path.write_text("edit")
    with pytest.raises(FoveateError, match="Delete it, or choose another"):
        write_output_file(path, "third")
    assert read_files(tmp_path) == {"comparison.html": b"edit"}


def test_audit_keeps_every_user_file(tmp_path):
    user_files = [
        ".draft-notes",
        f".draft-{uuid.uuid4().hex}/a",
        ".foveate-draft-notes",
        ".lock",
        "a.log",
    ]

    def write_user_files(names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("the user's")

    write_user_files(user_files)
    (leftover := create_temporary_path(tmp_path)).mkdir()
    foveate.audit((IMAGES, LABELS), MODEL, eps=0.5, out=tmp_path, **QUICK_SETTINGS)
    assert not leftover.exists()
    (part,) = tmp_path.glob("parts/audit/*")
    edited = ["paper/methods.tex", "report.html", "summary.json", "parts/audit/notes/a"]
    write_user_files([*edited, part / "results.parquet"])
    audit = foveate.audit((IMAGES, LABELS), MODEL, eps=0.25, out=tmp_path, **QUICK_SETTINGS)
    stored = read_files(tmp_path)
    preserved = [*user_files, *edited, f"parts/audit/{part.name}.damaged/results.parquet"]
    assert {stored[name] for name in preserved} == {b"the user's"}
    assert b"0.25 and 0.5" in stored["paper/methods.new.tex"]
    assert b"adaptive 0.25" in stored["paper/table.tex"]
    assert audit.locate_report() == foveate.write_report(tmp_path) == tmp_path / "report.new.html"
    with pytest.raises(FoveateError, match=r"report\.html exists"):
        foveate.write_report(tmp_path, tmp_path, out=tmp_path / "report.html")


def test_report_replaces_nothing_in_a_run_of_an_earlier_release(tmp_path):
    out = shutil.copytree(STORED_DIRECTORY / "certify-2", tmp_path / "run")
    (out / "paper/methods.tex").write_text("edit")
    before = read_files(out)
    foveate.write_report(out)
    assert read_files(out).items() > before.items()
    assert "randomised smoothing" in (out / "paper/methods.new.tex").read_text()


def test_rejected_directory_is_unchanged(tmp_path):
    (tmp_path / "photo.png").touch()
    with pytest.raises(FoveateError, match="holds other files"):
        foveate.audit((IMAGES, LABELS), MODEL, out=tmp_path, **QUICK_SETTINGS)
    assert list(tmp_path.iterdir()) == [tmp_path / "photo.png"]


def test_attack_keeps_an_edited_image_and_manifest(tmp_path):
    settings = {"eps": 0.2, "effort": "quick", "out": tmp_path}
    name = foveate.attack((IMAGES, LABELS), MODEL, **settings).adversarial[0]
    example = (tmp_path / name).read_bytes()
    for edited in (name, "manifest.csv"):
        (tmp_path / edited).write_text("edit")
    new_name = foveate.attack((IMAGES, LABELS), MODEL, **settings).adversarial[0]
    stored = read_files(tmp_path)
    assert (stored[name], stored["manifest.csv"], stored[new_name]) == (b"edit", b"edit", example)
    assert new_name.encode() in stored["manifest.new.csv"]


def test_training_neither_replaces_nor_resumes_from_a_changed_checkpoint(tmp_path):
    data, settings = generate_tinted_images(12, 0), TRAINING_SETTINGS | {"out": tmp_path}
    foveate.train(data, epochs=1, **settings)
    for name in ("model", "momentum-001", "epoch-001", "epoch-002"):
        original = read_files(tmp_path)
        (path := tmp_path / f"{name}.safetensors").write_text("the user's")
        before = read_files(tmp_path)
        with pytest.raises(FoveateError, match=f"{path.name} that is not as the run wrote it"):
            foveate.train(data, epochs=2, keep=[2], **settings)
        assert read_files(tmp_path) == before
        path.write_bytes(original[path.name]) if path.name in original else path.unlink()
    (tmp_path / "history.csv").write_text("edit")
    foveate.train(data, epochs=2, **settings)
    assert (tmp_path / "history.csv").read_text() == "edit"
    assert not (tmp_path / "momentum-001.safetensors").exists()


def test_training_of_an_earlier_release_keeps_the_checkpoint_that_it_resumes(tmp_path):
    out = shutil.copytree(STORED_DIRECTORY / "resumable-1/training", tmp_path / "training")
    original = (out / "model.safetensors").read_bytes()
    foveate.train(
        STORED_DIRECTORY / "resumable-1/data",
        out=out,
        epochs=13,
        learning_rate=0.02,
        **TRAINING_SETTINGS,
    )
    assert (out / "resumed-from-epoch-012.safetensors").read_bytes() == original
    assert len((out / "history.csv").read_text().splitlines()) == 1 + 13
    before, after = (load_file(out / f"{name}.safetensors") for name in ("epoch-012", "model"))
    assert not all(torch.equal(before[name], after[name]) for name in before)


def test_training_rejects_corrected_class_names(tmp_path):
    data = torch.utils.data.TensorDataset(*generate_tinted_images(12, 0))
    data.classes = ["red", "green", "blue", "grey"]
    foveate.train(data, epochs=1, out=tmp_path, **TRAINING_SETTINGS)
    data.classes = ["green", "red", "blue", "grey"]
    with pytest.raises(FoveateError, match="different class names"):
        foveate.train(data, epochs=1, out=tmp_path, **TRAINING_SETTINGS)


def test_training_rejects_an_edited_foveation(tmp_path, monkeypatch):
    class Dimmed(foveate.CenterCrop):
        def apply(self, *arguments):
            return super().apply(*arguments)

    # Registers it for this test only.
    monkeypatch.setitem(FOVEATION_REGISTRY, "dimmed", FOVEATION_REGISTRY.pop("dimmed"))
    settings = TRAINING_SETTINGS | {"epochs": 1, "out": tmp_path, "foveation": Dimmed()}
    foveate.train(generate_tinted_images(12, 0), **settings)
    foveate.train(generate_tinted_images(12, 0), **settings)
    Dimmed.apply = lambda self, images, *arguments: images
    with pytest.raises(FoveateError, match="a different foveation: it differs in Dimmed"):
        foveate.train(generate_tinted_images(12, 0), **settings)


@pytest.mark.parametrize(
    ("stored", "current", "expected"),
    [
        (1, 2, "x (stored 1, now 2)"),
        (0.015686274509803921, None, "x (stored 0.01568627450980392, now None)"),
        ("3f" * 32, "4e" * 32, "x"),
        ({"attack 'fgsm'": 10**18, "b": 1}, {"attack 'fgsm'": 10**17, "b": 1}, "x (attack 'fgsm')"),
        ({"a": {"b": 1}, "c": 1}, {"a": {"b": 2}}, "x (a: b: stored 1, now 2; c: removed)"),
        (None, {"a": 1}, "x (a: added)"),
    ],
)
def test_settings_conflict_names_the_changed_keys(stored, current, expected):
    assert describe_changes({"x": stored, "y": 1}, {"x": current, "y": 1}) == [expected]

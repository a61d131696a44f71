"""Commands on directories of images: class order, label files, boxes and invalid files."""

import os
import shutil
import sys
from functools import partial

import pandas as pd
import pytest
from cli_helpers import run_cli
from data_helpers import (
    IMAGES,
    classify_brightness,
    encode_png,
    write_gray_classes,
    write_gray_label_file,
    write_images,
    write_voc_annotation,
)
from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

import foveate
from foveate import Dataset, FoveateError
from foveate.data.images import to_pillow

AUDIT_SETTINGS = {"foveations": "none", "eps": 0.001, "minimal": False, "effort": "quick"}


def create_gray_problem(root, names):
    """Write a directory for each of `names`, and return a model with the classes in that order."""
    write_gray_classes(root, {name: index for index, name in enumerate(names)}, image_count=2)
    return partial(classify_brightness, class_count=len(names))


@pytest.mark.parametrize("is_sorted_as_text", [False, True])
@pytest.mark.parametrize("numbers", [range(12), range(1, 11), (3, 7, 12)])
def test_order_of_numeric_directories_is_detected(numbers, is_sorted_as_text, tmp_path):
    names = sorted(map(str, numbers), key=None if is_sorted_as_text else int)
    model = create_gray_problem(tmp_path / "data", names)
    assert (ImageFolder(tmp_path / "data").classes == names) == is_sorted_as_text
    audit = foveate.audit(
        tmp_path / "data", model, input_size=4, out=tmp_path / "out", **AUDIT_SETTINGS
    )
    assert audit.get_image_accuracies("none", "clean", None).mean() == 1
    assert (audit.image_count, audit.problems) == (2 * len(names), [])
    assert foveate.PGD(1e-4)(model, tmp_path / "data").accuracy.mean() == 1


def test_order_is_detected_from_a_subset_of_numeric_directories(tmp_path):
    model = create_gray_problem(tmp_path / "data", sorted(map(str, range(12))))
    for name in "0345":
        shutil.rmtree(tmp_path / "data" / name)
    assert foveate.PGD(1e-4)(model, tmp_path / "data").accuracy.mean() == 1


def test_audit_reports_a_row_with_a_missing_label(tmp_path):
    rows = [*((digit, digit) for digit in range(10) if digit != 5), (5, "n/a")]
    data, settings = write_gray_label_file(tmp_path, rows), AUDIT_SETTINGS | {"eps": 0.5}
    audit = foveate.audit(data, classify_brightness, input_size=4, out=tmp_path / "o", **settings)
    assert audit.get_image_accuracies("none", "clean", None).tolist() == [1] * 9
    assert [problem["file"] for problem in audit.problems] == ["09.png"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.json", '{"a.png": "red"}'),
        ("meta/ground_truth.mat", ""),
        ("sheet.ods", ""),
        ("a.txt", "0 0.5 0.5 0.2 0.2"),
    ],
)
def test_audit_names_a_likely_label_file_that_was_not_read(name, text, classifier, tmp_path):
    write_images(data := tmp_path / "data", "images/a.png")
    (data / "meta").mkdir()
    (data / "LICENSE.txt").write_text("Free to use.")
    assert Dataset.open(data).source.unread_label_files == []
    (data / name).write_text(text)
    with pytest.raises(FoveateError, match=f"{name} may hold"):
        foveate.audit(data, classifier, out=tmp_path / "out", **AUDIT_SETTINGS)
    audit = foveate.audit(
        data, classifier, out=tmp_path / "out", allow_chance=True, **AUDIT_SETTINGS
    )
    assert audit.image_count
    assert foveate.predict(data, classifier)[0].top


def test_unknown_columns_are_listed_and_can_be_selected(
    photo_directory, model_options, classifier, tmp_path
):
    rows = [f"{path.name};{path.parent.name};red" for path in photo_directory.glob("*/*")]
    (photo_directory / "l.csv").write_text("\n".join(["Bild;Farbe;label", *rows]))
    with pytest.raises(FoveateError, match=r"l\.csv.*Bild, Farbe, label.*`file_column=NAME`"):
        foveate.audit(photo_directory, classifier, out=tmp_path / "audit")
    options = ["--file-column", "bild", "--label-column", "Farbe", "--out", tmp_path / "out"]
    process = run_cli("attack", photo_directory, *model_options, "--eps", 0.3, *options)
    assert process.returncode == 0, process.stderr
    manifest = pd.read_csv(tmp_path / "out/manifest.csv")
    assert manifest.label.tolist() == [name.partition("/")[0] for name in manifest.file]
    assert len(manifest) == 12
    columns = {"file_column": "Bild", "label_column": "Farbe"}
    training = foveate.train(
        photo_directory, out=tmp_path / "model", preset="small", input_size=16, epochs=1, **columns
    )
    assert len(foveate.load_model(training.folder).classes) == 4


def test_label_file_may_name_images_outside_its_directory(tmp_path, classifier):
    write_images(tmp_path, "imgs/a.png", "elsewhere/b.png", "meta/a.png")
    (tmp_path / "meta/l.csv").write_text(
        f"file,label\n../imgs/a.png,red\n{tmp_path}/elsewhere/b.png,red\na.png,red"
    )
    names = ["../elsewhere/b.png", "../imgs/a.png", "a.png"]
    assert Dataset.open(tmp_path / "meta/l.csv").names == names
    manifest = foveate.attack(tmp_path / "meta/l.csv", classifier, eps=1.0, out=tmp_path / "out")
    assert manifest.adversarial[1] == "images/__/imgs/a.png"


@pytest.mark.parametrize("annotation", ["l.csv", "img/dog/1.xml", "Annotations/dog/1.xml"])
def test_show_and_predict_find_the_box_of_a_single_image(annotation, classifier, tmp_path):
    write_images(tmp_path, "img/cat/1.png", "img/dog/1.png")
    if annotation == "l.csv":
        (tmp_path / annotation).write_text("file,label,x,y,w,h\ndog/1.png,dog,1,2,9,9")
    else:
        write_voc_annotation(tmp_path / annotation, "dog")
    settings = {"model": classifier, "foveation": "object-crop"}
    paths = [tmp_path / "img/dog/1.png", tmp_path / "img/cat/1.png"]
    assert foveate.show(paths[0], out=tmp_path / "o.png", **settings).exists()
    dog, cat = foveate.predict(paths, **settings)
    assert (dog.fixations, cat.problem) == (1, "it has no box")


def test_show_does_not_overwrite_a_file_at_its_default_path(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    to_pillow(IMAGES[0]).save("cat.png")
    (existing := tmp_path / "cat-blur.png").write_bytes(b"the user's file")
    paths = {foveate.show("cat.png", classifier, foveation="blur", seed=0) for _ in range(2)}
    assert {path.name for path in paths} == {"cat-blur-2.png"}
    assert existing.read_bytes() == b"the user's file"
    with Image.open(paths.pop()) as image:
        assert image.format == "PNG"


def test_limit_first_and_the_label_check_count_only_usable_images(
    photo_directory, classifier, tmp_path
):
    def write_labels(offset):
        rows = [f"absent{number}.png,0" for number in range(988)]
        rows += [
            f"{path.name},{classifier.classes.get_index(path.parent.name) + offset}"
            for path in photo_directory.glob("*/*")
        ]
        (photo_directory / "l.csv").write_text("\n".join(["file,label", *rows]))

    write_labels(offset=1)
    with pytest.raises(FoveateError, match="off by one"):
        foveate.audit(photo_directory, classifier, limit=5, out=tmp_path / "out", **AUDIT_SETTINGS)
    write_labels(offset=0)
    for option in ("limit", "first"):
        audit = foveate.audit(
            photo_directory, classifier, out=tmp_path / option, **{option: 5}, **AUDIT_SETTINGS
        )
        assert audit.image_count == 5
    audit = foveate.audit(photo_directory, classifier, out=tmp_path / "out", **AUDIT_SETTINGS)
    assert (audit.image_count, len(list(tmp_path.glob("out/parts/*/*")))) == (12, 1)
    assert audit.problems[-1]["reason"] == "888 more of its files match no image"


def test_result_of_an_image_is_independent_of_its_chunk(photo_directory, classifier, tmp_path):
    settings = AUDIT_SETTINGS | {"foveations": "random-crop", "eps": 0.03}
    before = foveate.audit(photo_directory, classifier, out=tmp_path / "small", **settings).results
    Image.new("RGB", (500, 500), (160, 100, 100)).save(photo_directory / "red/large.png")
    after = foveate.audit(photo_directory, classifier, out=tmp_path / "mixed", **settings).results
    assert len(list(tmp_path.glob("mixed/parts/audit/*"))) == 2
    assert after[after.file != "red/large.png"].accuracy.tolist() == before.accuracy.tolist()


def test_invalid_entries_are_reported_and_names_are_escaped(boxed_directory, classifier, tmp_path):
    write_images(boxed_directory, "<b>odd.png", "outside.png", "=1+1.png", "unlisted.png")
    Image.new("RGB", (1, 1), (200, 90, 90)).save(boxed_directory / "dot.png")
    (boxed_directory / "cut.png").write_bytes(encode_png(Image.effect_noise((64, 64), 50))[:900])
    rows = [
        "<b>odd.png,<i>pink,1,1,5,5",
        "outside.png,red,1,1,500,5",
        "cut.png,red,1,1,5,5",
        "missing.png,red,1,1,5,5",
        "=1+1.png,red,1,1,5,5",
        "dot.png,red,0,0,0,0",
    ]
    with (boxed_directory / "labels.csv").open("a") as file:
        file.write("\n" + "\n".join(rows))
    audit = foveate.audit(
        boxed_directory, classifier, foveations=["object-crop"], eps=0.1, out=tmp_path / "out"
    )
    assert audit.image_count == 14
    expected = ["<b>odd.png", "cut.png", "missing.png", "outside.png", "unlisted.png"]
    assert [problem["file"] for problem in audit.problems] == expected
    page = (tmp_path / "out/report.html").read_text()
    assert "Files with a problem: 5" in page
    assert "&lt;b&gt;odd.png" in page
    assert "<b>" not in page
    assert "<i>" not in page
    foveate.attack(boxed_directory, classifier, out=tmp_path / "examples")
    manifest = (tmp_path / "examples/manifest.csv").read_text()
    assert "\n'=1+1.png," in manifest
    assert "missing.png,left out: no such image" in manifest


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no os.mkfifo")
def test_named_pipe_is_never_opened(photo_directory, classifier, tmp_path):
    for name in ("x.png", "x.xml", "x.txt"):
        os.mkfifo(photo_directory / "red" / name)
    audit = foveate.audit(photo_directory, classifier, out=tmp_path / "out", **AUDIT_SETTINGS)
    assert [problem["reason"] for problem in audit.problems] == ["not a regular file"]
    with pytest.raises(FoveateError, match="no file or directory"):
        Dataset.open(photo_directory / "red/x.png")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"foveations": "random-crop:fixations=1000000"}, "at most 256 fixations"),
        ({"foveations": "noise:fixations=1000000"}, "at most 256 fixations"),
        ({"size": 100_000}, "`size` must be from 1 to 4096"),
        ({"input_size": 100_000}, "`input_size` must be from 1 to 4096"),
        ({"scoring_draws": 10**9}, "scoring_draws"),
    ],
)
def test_setting_above_its_limit_raises(settings, message, photo_directory, tmp_path):
    with pytest.raises(FoveateError, match=message):
        foveate.audit(photo_directory, nn.Flatten(), out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["audit", "nowhere"], "There is no file or directory nowhere."),
        (["audit", "nowhere/val"], "There is no file or directory nowhere/val."),
        (["audit", "--eps", "4"], "Did you mean 4/255?"),
        (["audit", "--foveation", "zoom"], "There is no foveation 'zoom'"),
        (["predict", __file__], "Error: "),
    ],
)
def test_invalid_argument_prints_one_line_and_exits_with_1(
    arguments, message, model_options, tmp_path
):
    process = run_cli(*arguments, *model_options, cwd=tmp_path)
    assert process.returncode == 1
    assert len(process.stderr.splitlines()) == 1
    assert message in process.stderr

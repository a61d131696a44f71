"""Stored results are reused, and runs are paired, only for the same images and labels."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from toys import COLOURS, STORED_DIRECTORY, generate_tinted_images

import foveate
from foveate import Dataset, FoveateError
from foveate.data.images import to_pillow
from foveate.data.labels.classes import Classes
from foveate.runs import parts
from foveate.runs.directory import RunDirectory
from foveate.runs.image_records import pair_images, read_image_records

IMAGES, LABELS = generate_tinted_images(8, 0)
AUDIT_SETTINGS = {"foveations": "none", "eps": 0.5, "minimal": False, "effort": "quick"}
AUDIT_SETTINGS |= {"allow_chance": True}
SWAPPED_CLASSES = ["green", "red", "blue", "grey"]


def read_content_keys(directory):
    keys = read_image_records(RunDirectory(directory)).content_key
    return {name: None if pd.isna(key) else key for name, key in keys.items()}


def create_named_dataset(names):
    dataset = TensorDataset(IMAGES, LABELS)
    dataset.classes = list(names)
    return dataset


def get_clean_labels(audit):
    return audit.results.query("attacker == 'clean'").label.tolist()


def pair_audits(*audits):
    names = [audit.results.file for audit in audits]
    return pair_images([RunDirectory(audit.folder) for audit in audits], names)


def downgrade_to_format_2(directory):
    """Keep only the columns that run format 2 has in the `marks` table."""
    for part in directory.glob("parts/*/*"):
        tables = {file.stem: pd.read_parquet(file) for file in part.glob("*.parquet")}
        names = parts.read_verified_names(part)
        shutil.rmtree(part)
        part.mkdir()
        parts.write_part(
            part, directory, names, tables | {"marks": tables["marks"][["file", "mark"]]}
        )


@pytest.fixture(scope="module")
def reference(classifier, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    return foveate.audit(create_named_dataset(COLOURS), classifier, out=out, **AUDIT_SETTINGS)


@pytest.mark.parametrize("is_format_2", [False, True])
def test_corrected_class_names_prevent_resuming(is_format_2, reference, classifier, tmp_path):
    out = shutil.copytree(reference.folder, tmp_path / "run")
    if is_format_2:
        downgrade_to_format_2(out)
    with pytest.raises(FoveateError, match=r"4 of its images, such as 000000, .* means another"):
        foveate.audit(create_named_dataset(SWAPPED_CLASSES), classifier, out=out, **AUDIT_SETTINGS)
    resumed = foveate.audit(create_named_dataset(COLOURS), classifier, out=out, **AUDIT_SETTINGS)
    pd.testing.assert_frame_equal(resumed.results, reference.results)


def test_corrected_class_names_start_a_new_default_run(classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for names, expected in ((SWAPPED_CLASSES, [1, 0, 2, 3]), (COLOURS, [0, 1, 2, 3])):
        audit = foveate.audit(create_named_dataset(names), classifier, first=4, **AUDIT_SETTINGS)
        assert get_clean_labels(audit) == expected


def test_fingerprint_covers_the_class_of_an_integer_label():
    datasets = [
        Dataset.open(create_named_dataset(n), Classes(COLOURS)) for n in (COLOURS, SWAPPED_CLASSES)
    ]
    assert datasets[0].fingerprint() != datasets[1].fingerprint()


def test_edit_at_the_end_of_a_large_tiff_prevents_resuming(classifier, tmp_path):
    (path := tmp_path / "data/red/a.tif").parent.mkdir(parents=True)
    pixels = np.full((2400, 2400, 3), 100, np.uint8)
    Image.fromarray(pixels).save(path)
    settings = AUDIT_SETTINGS | {"size": 16, "out": tmp_path / "out"}
    foveate.audit(tmp_path / "data", classifier, **settings)
    original, pixels[-10:] = path.read_bytes(), 0
    Image.fromarray(pixels).save(path)
    assert path.read_bytes()[: 2**24] == original[: 2**24]
    with pytest.raises(FoveateError, match=r"red/a\.tif, have changed"):
        foveate.audit(tmp_path / "data", classifier, **settings)


def test_changed_annotation_size_prevents_resuming(classifier, tmp_path):
    (data := tmp_path / "data").mkdir()
    to_pillow(IMAGES[0]).save(data / "a.png")
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    xml = "<annotation><size><width>{0}</width><height>{0}</height></size>{1}</annotation>"
    (data / "a.xml").write_text(xml.format(32, f"<object><name>red</name>{box}</object>"))
    foveate.audit(data, classifier, out=tmp_path / "out", **AUDIT_SETTINGS)
    (data / "a.xml").write_text(xml.format(16, f"<object><name>red</name>{box}</object>"))
    with pytest.raises(FoveateError, match="different boxes"):
        foveate.audit(data, classifier, out=tmp_path / "out", **AUDIT_SETTINGS)


def test_runs_on_other_images_with_the_same_names_are_not_compared(reference, classifier, tmp_path):
    other = foveate.audit(
        generate_tinted_images(8, 1), classifier, out=tmp_path / "other", **AUDIT_SETTINGS
    )
    with pytest.raises(FoveateError, match="no image in common"):
        foveate.write_report(reference.folder, other.folder, out=tmp_path / "both.html")


def test_images_pair_across_names_order_containers_and_class_order(
    reference, trained_problem, tmp_path
):
    files = {"grey/a.png": 7, "red/b.bmp": 4, "red/copy.png": 4, "blue/c.png": 2, "red/d.png": 1}
    for name, row in files.items():  # the last has a different label in `reference`
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        to_pillow(IMAGES[row]).save(tmp_path / "data" / name)
    model = foveate.load_model(
        lambda images: trained_problem[0](images).flip(1), input_size=16, classes=COLOURS[::-1]
    )
    other = foveate.audit(
        tmp_path / "data", model, size=12, out=tmp_path / "other", **AUDIT_SETTINGS
    )
    assert pair_audits(reference, other) == [
        ["000002", "000004", "000007"],
        ["blue/c.png", "red/b.bmp", "grey/a.png"],
    ]
    keys = read_content_keys(reference.folder)
    assert read_content_keys(other.folder) == {name: keys[f"{n:06}"] for name, n in files.items()}
    assert len(set(keys.values())) == 8
    page = foveate.write_report(reference.folder, other.folder, out=tmp_path / "both.html")
    assert "On the 3 images that all runs share" in page.read_text()


def test_format_2_pairs_only_under_the_same_names(reference, classifier, tmp_path):
    order = torch.tensor([0, 1, 3, 2])
    data = IMAGES[order], LABELS[order]
    format_2 = foveate.audit(data, classifier, out=tmp_path / "format_2", **AUDIT_SETTINGS)
    assert pair_audits(reference, format_2)[1] == ["000000", "000001", "000003", "000002"]
    downgrade_to_format_2(format_2.folder)
    assert set(read_content_keys(format_2.folder).values()) == {None}
    assert pair_audits(reference, format_2) == [["000000", "000001"]] * 2


def test_format_1_pairs_only_with_the_same_data(reference, tmp_path):
    copies = [shutil.copytree(STORED_DIRECTORY / "audit-1", tmp_path / name) for name in "ab"]
    assert set(read_content_keys(copies[0]).values()) == {None}
    page = foveate.write_report(*copies, out=tmp_path / "both.html").read_text()
    assert f"On the {len(read_content_keys(copies[0]))} images that all runs share" in page
    with pytest.raises(FoveateError, match="stored no digest"):
        foveate.write_report(reference.folder, copies[0], out=tmp_path / "both.html")

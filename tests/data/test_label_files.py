"""Label files with various column names, number formats, paths and encodings."""

import csv
import io
import itertools
import unicodedata

import pandas as pd
import pytest
import torch
from data_helpers import PETS, read_chunk, write_images
from hypothesis import given
from hypothesis import strategies as st
from toys import PROPERTY_SETTINGS

from foveate import Dataset, FoveateError
from foveate.data.filesystem import read_text
from foveate.data.labels.boxes import parse_box
from foveate.data.labels.columns import ColumnNames
from foveate.data.labels.tables import read_records

VOC_XML = """<annotation><size><width>40</width><height>30</height></size>
<object><name>dog</name><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>10</xmax><ymax>20</ymax></bndbox></object>
<object><name>dog</name><bndbox><xmin>0</xmin><ymin>0</ymin><xmax>39</xmax><ymax>29</ymax></bndbox></object>
</annotation>"""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "labels.csv",
            "file,label,xmin,ymin,xmax,ymax\nimages/a.JPEG,dog,1,2,10,20\nimages/a.JPEG,dog,0,0,39,29",
        ),
        (
            "LOC_val_solution.csv",
            "ImageId,PredictionString\na,dog 1 2 10 20 dog 0 0 39 29 \nabsent,cat 1 1 2 2 \n",
        ),
        ("a.xml", VOC_XML),
    ],
)
def test_csv_ilsvrc_and_voc_give_the_same_label_and_boxes(tmp_path, name, text):
    write_images(tmp_path, "images/a.JPEG")
    (tmp_path / name).write_text(text)
    chunk = read_chunk(tmp_path)
    assert (chunk.labels.tolist(), chunk.problems) == ([1], [])
    expected = torch.tensor([[[1.0, 2, 11, 21], [0, 0, 40, 30]]])
    torch.testing.assert_close(chunk.images.boxes, expected)


EXPECTED_BOXES = [[[1, 2, 11, 22]], [[3, 4, 13, 24]]]
TABLES = {
    "ids": "id,label\na,cat\nb,dog",
    "true and target labels": "ImageId,URL,TrueLabel,TargetClass\na,u,0,1\nb,u,1,0",
    "index and name": "file,label,class_name\na.png,0,x\nb.png,1,y",
    "id and file": "id,file,label\n7,a.png,cat\n8,b.png,dog",
    "comma in a column name": "file;label;size (w,h)\na.png;cat;4,3\nb.png;dog;4,3",
    "floats": "file,label\na.png,0.000000\nb.png,1.000000000000000000e+00",
    "relative paths": "file,label\n./my pics/a.png,cat\nx/../my pics/b.png,dog",
    "image size": "filename,width,height,class\na.png,40,30,cat\nb.png,40,30,dog",
    "spaces": "my pics/a.png  0\nmy pics/b.png 1",
    "spaces and a header": "file label\na cat\nb dog",
    "xyxy from x1": "file,label,x1,y1,x2,y2\na,cat,1,2,10,21\nb,dog,3,4,12,23",
    "xyxy from x0": "file,label,x0,y0,x1,y1\na,cat,1,2,10,21\nb,dog,3,4,12,23",
    "xywh": "file,label,x,y,width,height\na,cat,1,2,10,20\nb,dog,3,4,10,20",
    "xywh, prefixed": "file,label,bbox_x,bbox_y,bbox_w,bbox_h\na,cat,1,2,10,20\nb,dog,3,4,10,20",
    "xyxy and image size": "file,width,height,label,xmin,ymin,xmax,ymax\n"
    "a,40,30,cat,1,2,10,21\nb,40,30,dog,3,4,12,23",
}


@pytest.fixture
def data_directory(tmp_path):
    """A data directory with two images and no labels."""
    write_images(tmp_path, "my pics/a.png", "my pics/b.png")
    return tmp_path


@pytest.mark.parametrize("name", ["labels.csv", "val.txt", "meta/list.csv"])
@pytest.mark.parametrize("table", TABLES)
def test_column_conventions_give_the_same_labels_and_boxes(table, name, data_directory):
    (data_directory / "meta").mkdir()
    (data_directory / name).write_text(TABLES[table])
    (data_directory / "README.txt").write_text("Two photos.\n\nOf pets, with a label each.")
    chunk = read_chunk(data_directory)
    assert (chunk.labels.tolist(), chunk.problems) == ([0, 1], [])
    expected = EXPECTED_BOXES if table.startswith(("xyxy", "xywh")) else [[], []]
    assert chunk.images.boxes.round().tolist() == expected


CSV = "file,label,xmin,ymin,xmax,ymax\npics/café 1.jpg,cat,1,2,10,20\npics/b.jpg,dog,3,4,11,21\n"
CSV_DIALECTS = {
    "byte-order mark": CSV.encode("utf-8-sig"),
    "UTF-16 with tabs": CSV.replace(",", "\t").encode("utf-16"),
    "Windows-1252": CSV.encode("cp1252"),
    "semicolons and decimal commas": CSV.replace(",", ";").replace(";10;", ";10,0;").encode(),
    "header case": CSV.replace("file,label,xmin", " File Name ,LABEL,X_min").encode(),
    "empty rows": CSV.replace("\n", "\r\n,,,,,\r\n\r\n").encode(),
    "title row": ("My labels, 2024,,,,\n\n" + CSV).encode(),
    "separator hint": ("sep=;\n" + CSV.replace(",", ";")).encode(),
    "Windows paths": CSV.replace("pics/", "C:\\Users\\me\\Pics\\").encode(),
    "stems": CSV.replace("pics/", "").replace(".jpg", "").encode(),
    "decomposed accents": unicodedata.normalize("NFD", CSV).encode(),
    "quotes and spaces": CSV.replace(",cat", ', "Cat "').encode(),
    "trailing columns": CSV.replace("\n", ",,\n").encode(),
}


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_spreadsheet_dialects_give_the_same_labels_and_boxes(dialect, tmp_path):
    write_images(tmp_path, "pics/café 1.jpg", "pics/b.jpg")
    (tmp_path / "labels.csv").write_bytes(CSV_DIALECTS[dialect])
    chunk = read_chunk(tmp_path)
    assert chunk.names == ["pics/b.jpg", "pics/café 1.jpg"]
    assert (chunk.labels.tolist(), chunk.problems) == ([1, 0], [])
    assert chunk.images.boxes.round().tolist() == [[[3, 4, 12, 22]], [[1, 2, 11, 21]]]


def test_workbook_with_title_rows_and_an_unrelated_sheet(data_directory):
    rows = [
        ["My labels", *[None] * 5],
        [None] * 6,
        ["File", "Label", "x", "y", "w", "h"],
        ["a.png", 0, 1, 2, 10, 20],
        ["b", "dog", 3, 4.0, 10, 20],
    ]
    with pd.ExcelWriter(data_directory / "l.xlsx") as workbook:
        pd.DataFrame({"note": ["none"]}).to_excel(workbook, sheet_name="about")
        pd.DataFrame(rows).to_excel(workbook, sheet_name="labels", header=False, index=False)
    for chunk in map(read_chunk, (data_directory, data_directory / "l.xlsx")):
        assert chunk.labels.tolist() == [0, 1]
        assert chunk.images.boxes.round().tolist() == EXPECTED_BOXES
    (data_directory / "l.xlsx").write_text("file,label")
    with pytest.raises(FoveateError, match=r"l\.xlsx is not a workbook"):
        read_chunk(data_directory / "l.xlsx")


def test_parquet_columns_can_be_selected(data_directory):
    images = [path.read_bytes() for path in sorted(data_directory.glob("*/*"))]
    pd.DataFrame({"photo": images, "label": [0, 0], "kind": [0, 1]}).to_parquet(
        data_directory / "d.parquet"
    )
    dataset = Dataset.open(
        data_directory / "d.parquet", PETS, file_column="photo", label_column="kind"
    )
    assert next(dataset.chunks(2)).labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label,class\na,cat,dog", "two columns"),
        ("x,y\n1,2", "no header row"),
        ("file,label,xmin\na,cat,1", "all four"),
    ],
)
def test_ambiguous_header_raises(text, message, data_directory):
    (data_directory / "labels.csv").write_text(text)
    with pytest.raises(FoveateError, match=message):
        read_chunk(data_directory)


@pytest.mark.parametrize(
    "content", ['{"a":1,"b":"x"},' * 40_000, '"' + "a" * 500_000], ids=["json", "quote"]
)
def test_very_long_line_raises_a_short_message(content, tmp_path):
    (tmp_path / "x.json").write_text(content)
    with pytest.raises(FoveateError, match=r"x\.json has no header") as error:
        Dataset.open(tmp_path / "x.json")
    assert len(str(error.value)) < 1500


def test_invalid_box_is_dropped_and_its_image_is_kept(data_directory):
    (data_directory / "l.csv").write_text(
        "file,label,x1,y1,x2,y2\na,cat,0.1,0.2,0.9,0.8\nb,dog,1,1,nan,5"
    )
    chunk = read_chunk(data_directory)
    assert chunk.labels.tolist() == [0, 1]
    assert [problem.skipped for problem in chunk.problems] == [False, False]


@pytest.mark.parametrize(
    ("box", "message"),
    [("1;2;1.100;20", "thousands"), ("0,1;0,2;0,5;0,9", "in pixels"), ("1;;3;4", "four numbers")],
)
def test_ambiguous_box_is_reported_with_its_line(box, message, tmp_path):
    write_images(tmp_path, "a.png")
    (tmp_path / "labels.csv").write_text(f"file;label;xmin;ymin;xmax;ymax\na.png;cat;{box}")
    (problem,) = read_chunk(tmp_path).problems
    assert "line 2" in problem.reason
    assert message in problem.reason


def test_short_utf_8_labels_are_detected_as_utf_8(tmp_path):
    labels = ["猫", "犬", "\N{GREEK SMALL LETTER ALPHA}", "β", "é", "ñ", "ж", "한", "ü", "ß", "鳥"]
    for pair, row_count in itertools.product(itertools.combinations(labels, 2), (2, 20)):
        text = "file,label\n" + "".join(f"{row}.png,{pair[row % 2]}\n" for row in range(row_count))
        (tmp_path / "l.csv").write_bytes(text.encode())
        assert read_text(tmp_path / "l.csv") == text


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "labels.csv"


CELLS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\\"), min_size=1)
CELLS = CELLS.map(str.strip).filter(bool)
BOXES = st.tuples(*[st.integers(2, 999)] * 4)


@PROPERTY_SETTINGS
@given(
    st.lists(st.tuples(CELLS, CELLS, BOXES), max_size=5),
    st.permutations(["file", "label", "xmin", "ymin", "xmax", "ymax", "note, if; any"]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_csv_writer_output_round_trips(table_path, rows, header, separator, encoding):
    writer = csv.DictWriter(text := io.StringIO(), header, delimiter=separator)
    writer.writeheader()
    names = "file", "label", "xmin", "ymin", "xmax", "ymax"
    writer.writerows(
        dict(zip(names, (file, label, *box), strict=True)) for file, label, box in rows
    )
    table_path.write_bytes(text.getvalue().encode(encoding))
    assert [(r.file, r.label, *r.boxes) for r in read_records(table_path, ColumnNames())] == rows


@PROPERTY_SETTINGS
@given(st.sampled_from([b"", b"file,label,x,y,w,h\n", b"a.png 1\n"]), st.binary(max_size=200))
def test_arbitrary_bytes_are_parsed_or_raise_with_the_file_name(table_path, prefix, content):
    table_path.write_bytes(prefix + content)
    try:
        is_handled = all(record.file for record in read_records(table_path, ColumnNames()))
    except FoveateError as error:
        is_handled = "labels.csv" in str(error)
    assert is_handled


@PROPERTY_SETTINGS
@given(BOXES, st.sampled_from(["{}", "{:.1f}", "{:.6f}", "{:e}", " {} "]), st.sampled_from(".,"))
def test_box_is_independent_of_number_format(numbers, template, decimal_separator):
    cells = [template.format(number).replace(".", decimal_separator) for number in numbers]
    assert parse_box(cells, ";") == numbers
    left, top, right, bottom = parse_box(cells, ";", is_xywh=True)
    assert (left, top, right - left + 1, bottom - top + 1) == numbers

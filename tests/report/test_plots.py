"""The SVG and PDF files in `paper/` hold the run's own points and names."""

import re
import zlib
from dataclasses import replace
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from toys import STORED_DIRECTORY, render_plot

import foveate
from foveate.report.curves import plot_accuracy_curves
from foveate.report.plotting import COLORS, Plot, create_figure, set_budget_axis
from foveate.results.audit import Audit
from foveate.results.certification import Certification
from foveate.results.formatting import format_budget
from foveate.runs.directory import RunDirectory

NUMBER = r"-?\d+(?:\.\d+)?"


@pytest.fixture(autouse=True)
def render_every_plot(monkeypatch):
    monkeypatch.setattr(Plot, "_render", render_plot)


def read_svg_percents(path, color):
    """Return the heights of the line in `color`, as percentages of the height of the axes."""
    axes = ElementTree.parse(path).find(".//{*}g[@id='axes_1']")
    background, line = (
        [float(y) for y in re.findall(NUMBER, element.get("d"))[1::2]]
        for element in (axes.find(".//{*}path"), find_line(axes, color))
    )
    bottom, top = max(background), min(background)
    return [100 * (bottom - y) / (bottom - top) for y in line]


def find_line(axes, color):
    """Return the path of the curve in `color`. Its interval bars have an opacity."""
    for path in axes.findall("{*}g/{*}path"):
        if f"stroke: {color.lower()}" in (style := path.get("style")) and "opacity" not in style:
            return path
    raise AssertionError(f"No line has the colour {color}.")


def read_pdf_percents(path):
    """Return the heights of the first three-point line in the PDF, as percentages."""
    stream = re.search(rb"stream\n(.*?)endstream", path.read_bytes(), re.DOTALL)[1]
    content = zlib.decompress(stream).decode("latin-1")
    point = rf"{NUMBER} ({NUMBER})"
    rectangles = re.findall(rf"{point} m\s+{point} l\s+{point} l\s+{point} l\s+h", content)
    bottom, _, top, _ = map(float, rectangles[1])  # the first is the figure's background
    line = re.search(rf"{point} m\s+{point} l\s+{point} l\s+S", content).groups()
    return [100 * (float(y) - bottom) / (top - bottom) for y in line]


def approximate_percents(*counts):
    """Return `counts` as percentages of the stored runs' 12 images."""
    return pytest.approx([100 * count / 12 for count in counts], abs=0.01)


def test_an_audits_plots_show_its_figures(copy_stored_run):
    foveate.write_report(directory := copy_stored_run("audit-2"))
    for attacker in ("adaptive", "oblivious"):
        svg, pdf = (directory / f"paper/{attacker}.{suffix}" for suffix in ("svg", "pdf"))
        expected = approximate_percents(12, 9, 2)
        assert read_svg_percents(svg, COLORS[0]) == expected == read_pdf_percents(pdf)
        assert read_svg_percents(svg, COLORS[1]) == approximate_percents(7, 7, 4)
        assert (b"/FontFile2" in pdf.read_bytes(), b"/Type3" in pdf.read_bytes()) == (True, False)


def test_a_certifications_plot_shows_its_figures(copy_stored_run):
    foveate.write_report(directory := copy_stored_run("certify-2"))
    expected = approximate_percents(12, 10, 6)
    assert read_svg_percents(directory / "paper/certified.svg", COLORS[1]) == expected
    assert read_pdf_percents(directory / "paper/certified.pdf") == expected


@pytest.mark.parametrize(
    ("result_type", "name", "expected"),
    [(Audit, "audit-2", [0, 0.001, 0.004]), (Certification, "certify-2", [0, 0.005, 0.015])],
)
def test_points_and_ticks_are_at_their_budgets(result_type, name, expected):
    result = result_type.from_run_directory(RunDirectory(STORED_DIRECTORY / name))
    for plot in plot_accuracy_curves(result).values():
        (axes,) = plot.figure.axes
        assert [list(line.get_xdata()) for line in axes.lines] == [expected] * 2
        assert (axes.get_xscale(), list(axes.get_xticks())) == ("linear", expected)


def test_tick_labels_of_close_budgets_do_not_overlap():
    figure, grid = create_figure(1, 1)
    budgets = [levels / 255 for levels in (0.25, 0.5, 1, 2, 3, 4, 8)]
    (axes := grid[0, 0]).plot(budgets, budgets)
    set_budget_axis(axes, budgets, format_budget)
    figure.draw_without_rendering()
    labels = [label for label in axes.get_xticklabels() if label.get_text()]
    assert [label.get_text() for label in labels] == ["0", "2/255", "4/255", "8/255"]
    boxes = [label.get_window_extent() for label in labels]
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_a_legend_has_a_glyph_for_each_character_of_a_name():
    name = "_a $x^$ \\$ <b>\x01"
    audit = Audit.from_run_directory(RunDirectory(STORED_DIRECTORY / "audit-2"))
    audit.settings["foveations"] = ["none", name]
    renamed = replace(audit, results=audit.results.replace("detector", name))
    svg = ElementTree.fromstring(plot_accuracy_curves(renamed)["adaptive"].svg)
    labels = [node for node in svg.find(".//{*}g[@id='legend_1']") if "text" in node.get("id")]
    # A leading underscore needs a space before it. A formula would have no glyph for $ or ^.
    assert [len(label.findall(".//{*}use")) for label in labels] == [10, 1 + len(name)]

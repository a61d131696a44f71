"""An audit's HTML page, saved examples and `paper/`, and the comparison page."""

import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from toys import create_linear_problem

import foveate
from foveate import FoveateError
from foveate.evaluation.self_checks import CHECK_DESCRIPTIONS
from foveate.report import view_plots

pytestmark = pytest.mark.usefixtures("module_short_protocol")

SPECIAL_NAME = "=a_b & 5% | <i>$x"
QUICK_SETTINGS = {"effort": "quick", "minimal": False}


@pytest.fixture(scope="module")
def audit(trained_problem, tmp_path_factory):
    """The first image is mislabelled, and the second budget was added later."""
    network, images, labels = trained_problem
    data = images[:10], torch.cat([labels[:1] + 1, labels[1:10]])
    settings = QUICK_SETTINGS | {
        "out": tmp_path_factory.mktemp("runs") / "first",
        "foveations": "random-crop",
        "defences": {SPECIAL_NAME: nn.Sequential(nn.AvgPool2d(3, 1, 1), network)},
        "save_examples": True,
    }
    foveate.audit(data, network, eps=0.08, **settings)
    return foveate.audit(data, network, eps=0.04, **settings)


def test_each_saved_example_matches_its_row(audit, trained_problem):
    network, images, _ = trained_problem
    clean = audit.examples("none", attacker="clean")
    assert torch.equal(torch.stack([clean[name] for name in sorted(clean)]), images[:10])
    for (attacker, eps), rows in audit.results.query("foveation == 'none'").groupby(
        ["attacker", "eps"]
    ):
        saved = audit.examples("none", eps, attacker)
        examples = torch.stack([saved[name] for name in rows.file])
        assert network(examples).argmax(1).tolist() == rows.prediction.tolist()
        assert (examples - images[:10]).abs().amax((1, 2, 3)).tolist() == rows.norm.tolist()
    with pytest.raises(FoveateError, match="no row"):
        audit.examples("none", 0.05)
    with pytest.raises(FoveateError, match="missing or damaged"):
        replace(audit, folder=audit.folder.parent).examples("none")


def test_a_papers_tables_hold_the_figures_and_keep_names_as_text(audit):
    paper, table = audit.folder / "paper", audit.table()
    numbers = pd.read_csv(paper / "table.csv")
    assert numbers.accuracy.tolist() == pytest.approx([100 * row["accuracy"] for row in audit.rows])
    assert f"'{SPECIAL_NAME}" in set(numbers.defence)
    markdown, latex = ((paper / f"table.{kind}").read_text() for kind in ("md", "tex"))
    assert f"| clean | {' | '.join(table.loc['clean'])} |" in markdown
    assert r"=a\_b \& 5% \| \<i\>\$x" in markdown
    assert r"=a\_b \& 5\% \textbar{} \textless{}i\textgreater{}\$x" in latex
    rows = [line for line in latex.splitlines() if line.endswith(r"\\")]
    assert [len(re.split(r"(?<!\\)&", row)) for row in rows] == [4] * (len(table) + 1)
    assert (paper / "adaptive.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse(paper / "oblivious.svg").getroot().tag.endswith("svg")


def test_the_methods_describe_the_run_and_every_citation_resolves(audit):
    methods, bibliography = (
        (audit.folder / "paper" / name).read_text() for name in ("methods.tex", "references.bib")
    )
    stages = audit.stages.query("foveation == 'random-crop'")
    passes = (stages.forward.sum() + stages.backward.sum()) / 10
    for fact in (
        "10 images",
        "0.04 and 0.08",
        "L-infinity",
        "foveate-4-quick",
        f"{passes:,.0f} for",
        "expectation over transformation",
        "4 (adaptive), 4 (clean) and 2 (oblivious)",
        "The oblivious attack is",
    ):
        assert fact in methods
    cited = set(re.findall(r"\\cite\{(\w+)\}", methods))
    assert cited == set(re.findall(r"@\w+\{(\w+),", bibliography))
    assert "luo2015foveation" in cited
    assert not cited & {"szegedy2014intriguing", "shah2023training"}


def test_the_page_defines_its_terms_and_shows_correctly_classified_examples(audit):
    page = (audit.folder / "report.html").read_text()
    for phrase in ("upper bound", "A budget is", "A foveation is", "Prediction latency"):
        assert phrase in page
    assert "<i>" not in page + audit._repr_html_()
    assert audit.falls().loc["000000", "none"] == "already wrong"
    assert "<h3>000000" not in page
    assert "<h3>000001" in page


def test_checks_for_random_models_are_not_shown_for_deterministic_ones(audit, copy_stored_run):
    row = re.search("<th>frozen: .*?</tr>", (audit.folder / "report.html").read_text())[0]
    assert row.count("not applicable") == 2  # for the undefended model and the average pooling
    assert re.search('data-heading="random-crop"[^>]*><span>(passed|failed)', row)
    page = foveate.write_report(copy_stored_run("audit-2")).read_text()
    assert "<th>one-step: " in page
    assert "frozen" not in page
    assert "not applicable" not in page


def test_a_comparison_keeps_names_verdicts_and_failed_checks(audit, trained_problem, tmp_path):
    _, images, labels = trained_problem

    def classify_without_gradient(pixels):
        tints = pixels.detach().numpy().mean((2, 3))
        return torch.from_numpy(np.pad(tints, ((0, 0), (0, 1)), constant_values=0.48))

    other = foveate.audit(
        (images[:9], labels[:9]),  # the first has another label in `audit`, so 8 are shared
        classify_without_gradient,
        foveations="none",
        eps=[1e-4, 0.04],
        out=tmp_path / "second",
        **QUICK_SETTINGS,
    )
    shutil.copytree(audit.folder, tmp_path / "first")
    foveate.write_report(tmp_path / "first", other.folder, out=tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    for phrase in (
        "On the 8 images that all runs share. Under adaptive attack",
        "first: random-crop minus first: undefended",
        "second: undefended minus first: undefended",
        "image/svg+xml",
        "The adaptive figures for second: undefended are unreliable",
        CHECK_DESCRIPTIONS["no-gradient"],
    ):
        assert phrase in page


def test_a_result_shows_as_a_table():
    model, images, labels = create_linear_problem(count=3)
    result = foveate.PGD(0.5)(model, images, labels)
    assert repr(result) == "Result(accuracy 0.0%: 3 fooled)"
    assert result._repr_html_().count("<td>fooled</td>") == 3


def test_the_gallery_has_a_panel_for_each_foveation(
    boxed_directory, classifier, tmp_path, monkeypatch
):
    names, draw_image = set(), view_plots.draw_image

    def record_name(axes, image, title):
        names.add(re.split("[,\n]", title)[0])
        draw_image(axes, image, title)

    monkeypatch.setattr(view_plots, "draw_image", record_name)
    image = next(boxed_directory.glob("red/*"))
    path = foveate.show(image, classifier, foveation="all", out=tmp_path / "a.png")
    with Image.open(path) as png:
        assert png.width > 1000
    assert {"retinal", "object-crop", "none", "cortical"} <= names

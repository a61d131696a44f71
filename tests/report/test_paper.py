"""The `paper/` directory: its file names, that of `attack` and `train` runs, and its LaTeX."""

import json
import re
import shutil
import subprocess
from importlib.resources import files

import pandas as pd
import pytest
from toys import STORED_DIRECTORY, create_linear_problem

import foveate
from foveate.report.attack_paper import write_attack_paper
from foveate.report.markup import format_citation
from foveate.report.page import Section
from foveate.report.paper import name_tables, write_paper
from foveate.report.training_paper import write_training_paper
from foveate.runs.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("module_short_protocol")

TABLE = pd.DataFrame({"accuracy": ["1.0"]})
SPECIAL_NAMES = [
    "[a] & 5% #1 $x^2_{b}$ ~ \\input{/missing} \\end{document} } ^^M",
    '*a\n\nb\x00 "c" <d> |e| ?` --',
    "中文 🙂 \u0301 \u200b αβγδεθλμστω ± " + "".join(map(chr, range(0xA0, 0x180))),
]


@pytest.fixture
def training_run(tmp_path):
    return RunDirectory(
        shutil.copytree(STORED_DIRECTORY / "resumable-1/training", tmp_path / "training")
    )


def test_file_names_are_untruncated_titles_and_distinct(training_run):
    title = "Accuracy (%) under attack at the smallest budget"
    titles = [f"{title}, top-1", f"{title}, top-5", "A", "a!", "A 2", "Methods", "中"]
    sections = [Section(title, tables=[TABLE]) for title in titles]
    sections += [Section("long " * 99, tables=[TABLE] * 2), Section("x" * 300, tables=[TABLE])]
    tables = name_tables([*sections, Section("Paths", tables=[TABLE], is_private=True)])
    stem = "accuracy-under-attack-at-the-smallest-budget"
    expected = [f"{stem}-top-1", f"{stem}-top-5", "a", "a-2", "a-2-2", "methods-2", "table"]
    assert (list(tables)[:7], len(tables)) == (expected, 10)
    paper = write_paper(training_run, tables, {}, "")
    assert {path.stem for path in paper.glob("*.csv")} == set(tables)


def test_an_attack_runs_paper_has_its_manifests_figures(tmp_path):
    model, images, labels = create_linear_problem(count=6)
    manifest = foveate.attack((images, labels), model, eps=0.006, effort="quick", out=tmp_path)
    paper = write_attack_paper(RunDirectory(tmp_path))
    assert 0 < manifest.accuracy.mean() < 1
    (accuracy,) = pd.read_csv(paper / "table.csv").accuracy
    assert accuracy == pytest.approx(100 * manifest.accuracy.mean(), abs=1e-3)
    counts = pd.read_csv(paper / "status.csv").set_index("status").images
    assert counts.to_dict() == manifest.status.value_counts().to_dict()
    methods = (paper / "methods.md").read_text()
    for phrase in ("on 6 images", "eps = 0.006", "-quick", "8 bits", "rounded down"):
        assert phrase in methods
    assert not re.search("oblivious|minimal|randomised", methods)


def test_a_training_runs_paper_has_its_history_and_settings(training_run):
    paper = write_training_paper(training_run)
    stored, written = (pd.read_csv(path / "history.csv") for path in (training_run.path, paper))
    assert list(written.validation_accuracy) == pytest.approx(100 * stored.validation_accuracy)
    assert (paper / "accuracy.pdf").read_bytes().startswith(b"%PDF")
    methods = (paper / "methods.md").read_text()
    assert f"epochs: {len(stored)}" in methods
    assert "The learning rate was 0.02." in methods
    optional = ["cosine", "flips", "'fixed' control", "behind retinal", "sigma 0.25", "3-step PGD"]
    optional += ["4/255", "weight 5"]
    assert [phrase for phrase in optional if phrase in methods] == []
    training_run.settings.update(schedule="cosine", augment=True, texture="fixed", sigma=0.25)
    training_run.settings.update(foveation="retinal", adversarial_eps=4 / 255, agreement=5)
    methods = (write_training_paper(training_run) / "methods.md").read_text()
    assert [phrase for phrase in optional if phrase not in methods] == []


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and bibtex")
def test_the_latex_compiles_in_a_plain_article(copy_stored_run, training_run, tmp_path):
    """The methods need no package, and the tables only booktabs, whatever the user's names."""
    audit, certification = map(copy_stored_run, ("audit-2", "certify-2"))
    record = json.loads((audit / "run.json").read_text())
    (audit / "run.json").write_text(json.dumps(record | {"data_name": SPECIAL_NAMES[0]}))
    for directory in (audit, certification):
        foveate.write_report(directory)
    write_training_paper(training_run)
    keys = re.findall(r"@\w+\{(\w+),", (files("foveate.report") / "references.bib").read_text())
    table = pd.DataFrame("1.0 (0.5-2.0)", index=SPECIAL_NAMES, columns=SPECIAL_NAMES)
    methods = " ".join([*SPECIAL_NAMES, *map(format_citation, keys)])
    write_paper(RunDirectory(tmp_path / "special", record), {"table": table}, {}, methods)
    runs = "audit-2", "certify-2", "training", "special"
    body = "".join(f"\\input{{{run}/paper/methods}}\\par\n" for run in runs)
    body += "\\bibliographystyle{plain}\\bibliography{special/paper/references}"
    tables = "".join(f"\\input{{{path}}}\\par\n" for path in tmp_path.glob("*/paper/[thr]*.tex"))
    for name, preamble, text in (("plain", "", body), ("tables", r"\usepackage{booktabs}", tables)):
        (tmp_path / f"{name}.tex").write_text(
            f"\\documentclass{{article}}{preamble}\\begin{{document}}\n{text}\n\\end{{document}}"
        )
    latex = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode"]
    for command in ([*latex, "tables"], [*latex, "plain"], ["bibtex", "plain"], [*latex, "plain"]):
        process = subprocess.run(command, cwd=tmp_path, capture_output=True)
        assert process.returncode == 0, process.stdout.decode(errors="replace")
    assert "Warning" not in (tmp_path / "plain.blg").read_text()
    auxiliary = (tmp_path / "plain.aux").read_text()
    cited = set(re.findall(r"\\citation\{(\w+)\}", auxiliary))
    assert cited == set(re.findall(r"\\bibcite\{(\w+)\}", auxiliary)) == set(keys)

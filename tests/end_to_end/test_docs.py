"""The manual's examples run, its commands parse, and its figures match the stored results."""

import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import typer

import foveate
from foveate.cli import app
from foveate.data.dataset import BUNDLED_PHOTOS
from foveate.results.formatting import format_accuracy
from foveate.version import __version__

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]

# For each page, a predicate on the variables that its examples define and on what they print.
EXPECTED_OUTCOMES = {
    "README.md": lambda page, output: "Result(" in output and page.result.norms <= 4.001 / 255,
    "docs/tutorial.md": lambda page, _: (
        page.images.shape == page.attacked.images.shape == (1, 3, 267, 400)
        and max(page.attacked.norms, page.adaptive.norms) <= 2.001 / 255
        and list(page.audit.table()) == ["none", "random-crop"]
        and all(
            Path(name).stat().st_size
            for name in ("attack.png", "views.png", "runs/tutorial/report.html")
        )
    ),
    "docs/how-to/attack.md": lambda page, _: page.rescored.status == page.curve[2 / 255].status,
    "docs/how-to/audit.md": lambda page, _: page.audit.rows[0]["attacker"] == "adaptive",
    "docs/how-to/certify.md": lambda page, _: page.is_certified.shape == page.radii.shape == (1,),
    "docs/how-to/custom-attack.md": lambda page, output: (
        output.count("accuracy 0.0%: 8 fooled") == 3
        and "fgsm" in output
        and (page.result.images <= page.images).all()
    ),
    "docs/how-to/custom-foveation.md": lambda _, output: (
        re.findall(r"fixations=(\d)", output) == ["1", "5"]
    ),
    "docs/how-to/custom-source.md": lambda _, output: "tabby/1.jpg" in output,
    "docs/how-to/paper.md": lambda page, _: (
        0 < (page.attacked - page.clean).abs().max() <= 2.001 / 255
    ),
    "docs/how-to/train.md": lambda page, _: len(page.run.history) == 2,
    "docs/how-to/your-defence.md": lambda page, _: (
        list(page.audit.table()) == ["none", "jpeg-75", "jpeg-25", "random-crop"]
    ),
    "docs/reference/foveations.md": lambda page, _: (
        page.views.shape == (6, 3, 224, 224)
        and torch.equal(page.scores, page.defended(page.images, page.fixations))
        and page.blended.shape == page.features.shape
    ),
}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def read_prose(page):
    """Return the page on one line, without bold markers."""
    return " ".join((ROOT / page).read_text().replace("**", "").split())


def read_result_rows(path):
    return json.loads((ROOT / f"{path}.json").read_text())["rows"]


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page, "python")])
def test_python_examples_run(
    page, training_directory, tmp_path, monkeypatch, capsys, short_protocol
):
    import timm

    # The outcomes hold for any weights, so a narrow untrained ResNet replaces the download.
    def create_narrow_model(name, pretrained=False, create_model=timm.create_model, **options):
        return create_model(name, layers=(1, 1, 1, 1), channels=(16, 16, 16, 16), **options)

    monkeypatch.setattr(timm, "create_model", create_narrow_model)
    monkeypatch.chdir(tmp_path)
    Path("pets").symlink_to(training_directory)
    Path("cat.jpg").symlink_to(BUNDLED_PHOTOS / "cat.jpg")
    torch.manual_seed(0)
    variables = {"__name__": __name__}
    exec(compile("\n".join(read_code_blocks(page, "python")), page, "exec"), variables)
    assert EXPECTED_OUTCOMES[page](SimpleNamespace(**variables), capsys.readouterr().out)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_commands_parse_and_links_resolve(page):
    for line in "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        if match := re.search(r"(?:^|-m |bin/)foveate ([^>]*)", line):
            command, words = typer.main.get_command(app), shlex.split(match[1], comments=True)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("foveate", words)
    for link in re.findall(r"\]\((?!http)([^)#]+)", read_prose(page)):
        assert ((ROOT / page).parent / link).exists(), link


def test_the_reference_lists_every_public_name_and_command():
    names = re.findall(r"::: foveate\.(\w+)", read_prose("docs/reference/api.md"))
    assert sorted(names) == sorted(foveate.__all__)
    commands = re.findall(r"\| `foveate (\w+)`", read_prose("docs/reference/commands.md"))
    assert sorted(commands) == sorted(typer.main.get_command(app).commands)


def test_the_citation_names_this_version():
    assert f"version: {__version__}\n" in (ROOT / "CITATION.cff").read_text()


def test_the_pretrained_network_table_matches_the_stored_audit():
    rows = read_result_rows("docs/results/audit/summary")
    titles = {("adaptive", level / 255): f"Adaptive, {level}/255" for level in (1, 2, 4)} | {
        ("clean", None): "Clean",
        ("minimal", None): "Minimal",
        ("oblivious", 4 / 255): "Oblivious, 4/255",
    }
    cells = {
        title: [format_accuracy(row) for row in rows if (row["attacker"], row["eps"]) == condition]
        for condition, title in titles.items()
    }
    for title, row_cells in cells.items():
        assert f"| {title} | {' | '.join(row_cells)} |" in read_prose(
            "docs/reference/leaderboard.md"
        )
    oblivious, adaptive = (
        cells[f"{name}, 4/255"][1].split()[0] for name in ("Oblivious", "Adaptive")
    )
    assert re.search(
        rf"at {oblivious}% top-5 accuracy .* at {adaptive}% if", read_prose("README.md")
    )


def test_the_trained_network_table_matches_the_benchmark():
    page = read_prose("docs/reference/leaderboard.md")
    for row in read_result_rows("benchmarks/results/recommended-cpu"):
        cells = [f"`{row['entry']}`", "Yes" if row["adversarial"] else "No"]
        cells += [row[key] for key in ("clean", "adaptive 0.005", "adaptive 4/255")]
        assert f"| {' | '.join(cells)} |" in page
        assert f"`{row['protocol']}`" in page


def test_the_autoattack_comparison_matches_the_benchmark():
    readme = read_prose("README.md")
    rows = pd.DataFrame(read_result_rows("benchmarks/results/autoattack-cpu"))
    total = rows[rows.peer == "standard"].sum(numeric_only=True)
    pass_ratio = total.autoattack_passes / total.foveate_passes
    time_ratio = total.autoattack_seconds / total.foveate_seconds
    assert f"and {total.only_foveate:.0f} more of {total.images:,.0f}," in readme
    assert f"1/{pass_ratio:.0f} of its model passes and 1/{time_ratio:.0f} of its time" in readme
    assert rows.only_peer.sum() == 0
    for correct_count in rows.foveate_correct[rows.images == 10_000]:
        assert f"| {correct_count / 100:.2f} (" in read_prose("docs/reference/benchmarks.md")


def test_the_readmes_speed_matches_the_benchmark():
    for subject, precision in (("PGD-10", "bfloat16"), ("it", "float32")):
        rows = pd.DataFrame(read_result_rows(f"benchmarks/results/pgd-10-{precision}-cpu"))
        ratios = rows.query("images >= 100 and not stop_early").speed_up
        claim = f"{subject} is {ratios.min():.1f} to {ratios.max():.1f} times as fast"
        assert claim in read_prose("README.md")


def test_the_certified_accuracies_match_the_benchmark():
    rows = read_result_rows("benchmarks/results/patch-proof-cpu")
    for row in (row for row in rows if row["bank"] == "default"):
        percent = float(row["certified"].split()[0])
        assert f"{percent:.0f}% with {row['model']}" in read_prose("README.md")
        cells = f"| {row['certified']} | | {row['passes']:.0f}, {row['prediction_passes']:.0f} |"
        assert cells in read_prose("docs/reference/certified-results.md")

"""User text is escaped in `paper/`, and local paths are excluded from it."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from toys import PROPERTY_SETTINGS, create_linear_problem

import foveate
from foveate.report.markup import escape_latex, escape_markdown, split_citations
from foveate.report.methods import cite_defence
from foveate.results.formatting import shorten_model_names

pytestmark = pytest.mark.usefixtures("module_short_protocol")


@PROPERTY_SETTINGS
@given(st.text("a1 \\`*_[]()<>|$&~^@!#-.\"';=", max_size=20))
def test_markdown_renders_any_text_as_itself(text):
    table = f"| a{escape_markdown(text)}a |\n|--|"
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(table)
    assert html.unescape(re.search("<th>([^<]*)</th>", rendered)[1]) == f"a{text}a"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a---b", "a-{}-{}-b"),
        ("(50-75)", "(50-75)"),
        ("!`''", r"!\textasciigrave{}'{}'"),
        ("a\r\n\r\nb\x0c", "a    b "),
        ("é 中 μ", r"é (U+4E2D) $\mu$"),
        (r"\input{x}%", r"\textbackslash{}input\{x\}\%"),
    ],
)
def test_latex_commands_ligatures_and_paragraph_breaks_are_escaped(text, expected):
    assert escape_latex(text) == expected


def test_only_an_exact_foveation_name_is_cited():
    assert split_citations(cite_defence("retinal-filter"))[1] == []
    assert split_citations(cite_defence("noise+retinal:fixations=3"))[1] == [
        "vuyyuru2020biologically"
    ]


@pytest.mark.parametrize(
    "expected",
    [
        {"/home/a b/nets.py:build": "nets.py:build"},
        {r"C:\Users\me\net": "net"},
        {"local-dir:/models/vit/": "vit"},
        {"~/models/vit": "vit"},
        {"google/vit-base": "google/vit-base", "resnet18": "resnet18", "x": "x"},
        {"/home/me/a/net": "a/net", "/home/me/b/net": "b/net"},
    ],
)
def test_absolute_paths_are_shortened_in_model_names(expected):
    assert shorten_model_names(expected) == expected


def test_a_paper_has_the_users_names_and_none_of_their_paths(tmp_path):
    _, images, labels = create_linear_problem(count=4)
    (factory := tmp_path / "nets.py").write_text(
        "from toys import create_linear_problem\n"
        "def build():\n    return create_linear_problem()[0]"
    )
    model = foveate.load_model(f"{factory}:build", input_size=6, normalize="none")
    settings = {"eps": 0.5, "effort": "quick", "minimal": False, "out": tmp_path / "out"}
    defences = {"jpeg [@q75]": model, "mine [@foveate]": model}
    foveate.audit((images, labels), model, defences=defences, **settings)
    paper = {path.name: path.read_bytes() for path in (tmp_path / "out/paper").iterdir()}
    assert b"of nets.py:build, undefended and with the defences " in paper["methods.tex"]
    assert b"jpeg {[}@q75] and mine {[}@f" in paper["methods.tex"]
    assert rb"jpeg \[\@q75\]" in paper["methods.md"]
    assert b"adaptive 0.5 & 0.0 (0.0--49.0)" in paper["table.tex"]
    assert [name for name, content in paper.items() if tmp_path.name[-8:].encode() in content] == []

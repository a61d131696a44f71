"""Error messages name options as the user gives them, and quote the user's text unchanged."""

import ast
import math
import re
from pathlib import Path

import pytest
from cli_helpers import run_cli

import foveate
from foveate import FoveateError
from foveate.core.errors import require_choice, require_positive, require_range
from foveate.runs.directory import RunDirectory

SOURCE = Path(foveate.__file__).parent
SPELLING_FUNCTIONS = "spell_option", "require_positive", "require_range", "require_choice"
# This note is stored in reports, which must not depend on how the run was started.
STORED_NOTE = "No image was attacked."


def test_path_that_resembles_options_is_quoted_unchanged(tmp_path):
    (path := tmp_path / "run --out X (--seed 1)").touch()
    with pytest.raises(FoveateError) as raised, RunDirectory.open(path, "audit", {}):
        pass
    assert str(raised.value) == f"{path} is a file. Choose another `out`."


def test_option_is_spelled_for_the_interface_in_use(photo_directory):
    with pytest.raises(FoveateError, match=r"^`batch_size` must be positive"):
        foveate.train(photo_directory, out=photo_directory / "out", batch_size=0)
    failed = run_cli("train", photo_directory, "--out", photo_directory / "out", "--batch-size", 0)
    assert failed.stderr == "Error: --batch-size must be positive, got 0.\n"


@pytest.mark.parametrize(
    ("validate", "valid_values", "invalid_values", "expected"),
    [
        (require_positive, [None, 1e-9], [0, -1, math.inf, math.nan], "positive"),
        (lambda *pair: require_range(*pair, 1), [None, 1], [0.9, math.inf, math.nan], "at least 1"),
        (lambda *pair: require_range(*pair, 0, 2), [0, 2], [-0.1, 2.1], "from 0 to 2"),
        (
            lambda *pair: require_choice(*pair, {"a": 0, None: 1}),
            ["a", None],
            ["b", []],
            "one of a",
        ),
    ],
)
def test_validators_name_the_option_and_the_value(validate, valid_values, invalid_values, expected):
    for value in valid_values:
        validate("--top-k", value)
    for value in invalid_values:
        with pytest.raises(FoveateError) as raised:
            validate("--top-k", value)
        assert str(raised.value) == f"`top_k` must be {expected}, got {value!r}."


def list_unspelled_options(node):
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or getattr(getattr(node, "func", None), "id", "") in SPELLING_FUNCTIONS:
        return []
    if isinstance(node, ast.Constant) and isinstance(text := node.value, str):
        options = re.findall(r"(?<![^\s(])--[a-z][a-z-]+", text)
        return [] if text.startswith(STORED_NOTE) else options
    return [
        option for child in ast.iter_child_nodes(node) for option in list_unspelled_options(child)
    ]


def test_no_message_outside_the_cli_hardcodes_an_option():
    assert list_unspelled_options(ast.parse('require(x, f"{x}: pass --out.")')) == ["--out"]
    paths = (path for path in SOURCE.rglob("*.py") if SOURCE / "cli" not in path.parents)
    options_by_path = {path: list_unspelled_options(ast.parse(path.read_bytes())) for path in paths}
    assert {path: options for path, options in options_by_path.items() if options} == {}

"""Commands forward their options by name, so each name must be a parameter of the library."""

import inspect
from pathlib import Path

import pytest
import typer

import foveate
from foveate.cli import app
from foveate.cli.options import parse_gate_options

LIBRARY_FUNCTIONS = {
    "audit": "audit",
    "certify": "certify",
    "predict": "predict",
    "attack": "attack",
    "show": "show",
    "export": "export",
    "train": "train",
    "leaderboard": "leaderboard",
    "reproduce crops": "reproduce_crops",
    "reproduce texture": "reproduce_texture",
}
GATE_OPTIONS = {"fail_under", "fail_under_clean", "baseline", "max_drop", "max_skipped"}


class LibraryCalled(Exception):
    pass


def record_arguments(monkeypatch, function_name, command_line):
    """Run `command_line` up to its call of the library function, and return the arguments."""
    signature = inspect.signature(getattr(foveate, function_name))

    def raise_arguments(*args, **kwargs):
        raise LibraryCalled(signature.bind(*args, **kwargs).arguments)

    monkeypatch.setattr(foveate, function_name, raise_arguments)
    monkeypatch.setattr(foveate, "load_model", lambda name, **_: f"model {name}")
    monkeypatch.setattr(foveate.Dataset, "open", lambda path, **_: f"dataset {path}")
    with pytest.raises(LibraryCalled) as raised:
        app(command_line)
    return raised.value.args[0]


@pytest.mark.parametrize("command_name", LIBRARY_FUNCTIONS)
def test_every_option_reaches_the_library(command_name, monkeypatch):
    command, command_line = typer.main.get_command(app), command_name.split()
    for name in command_line:
        command = command.commands[name]
    parameters = [parameter for parameter in command.params if parameter.name not in GATE_OPTIONS]
    for parameter in parameters:
        if parameter.param_type_name == "option":
            command_line.append(parameter.opts[0])
        if not getattr(parameter, "is_flag", False):
            command_line.append("name=module:function" if parameter.name == "defences" else "7")
    library_function = LIBRARY_FUNCTIONS[command_name]
    arguments = record_arguments(monkeypatch, library_function, command_line)
    loading_names = {"weights", "input_size", "normalize", "classes", "channels", "device"}
    unforwarded = {parameter.name for parameter in parameters} - set(arguments)
    assert unforwarded <= loading_names | {"as_json"}


def test_audit_converts_its_options_and_omits_unset_ones(monkeypatch):
    command_line = "audit images --model m --foveation a --foveation b --defence d=x:y --out run"
    arguments = record_arguments(monkeypatch, "audit", [*command_line.split(), "--no-minimal"])
    expected = {
        "data": "dataset images",
        "model": "model m",
        "foveations": ["a", "b"],
        "defences": {"d": "x:y"},
        "out": Path("run"),
        "minimal": False,
        "seed": 0,
    }
    assert {name: arguments[name] for name in expected} == expected
    assert "eps" not in arguments


def test_gate_options_reach_the_gate_in_order(monkeypatch):
    monkeypatch.setattr("foveate.results.gate.Gate", lambda *limits: limits)
    limits = parse_gate_options(
        max_skipped="5", max_drop="4", baseline="3", fail_under_clean="2", fail_under="1"
    )
    assert limits == ("1", "2", "3", "4", "5")

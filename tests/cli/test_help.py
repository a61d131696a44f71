"""The help text is the command reference, so it must be complete and agree with the library."""

import pytest
import typer

from foveate.cli import app, options
from foveate.models.loading import DEFAULT_MODEL
from foveate.studies.crops.experiments import EXPERIMENTS


def list_commands(group):
    for command in group.commands.values():
        yield from list_commands(command) if hasattr(command, "commands") else [command]


COMMANDS = {command.name: command for command in list_commands(typer.main.get_command(app))}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_option_has_description(name):
    assert COMMANDS[name].help
    for parameter in COMMANDS[name].params:
        assert (parameter.help or "").partition("[")[0], parameter.name


def test_values_that_help_repeats_match_library():
    assert options.DEFAULT_MODEL == DEFAULT_MODEL
    (only,) = (parameter for parameter in COMMANDS["crops"].params if parameter.name == "only")
    assert all(name in only.help for name in EXPERIMENTS)

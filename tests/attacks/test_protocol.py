"""The protocol: its version, stored description, stage statistics and independence of batching."""

import importlib
import inspect
import json
import pkgutil
import re
import symtable
from dataclasses import fields

import pytest
import torch
from cli_helpers import run_cli
from toys import compute_boundary_distances, create_linear_problem

import foveate
from foveate import Adaptive, FoveateError
from foveate.attacks.ensemble import protocol
from foveate.core import rng


def list_constant_values():
    """Return the sorted values of the numeric constants that attacks and evaluation define.

    Names and modules are left out, so that renaming or moving a constant needs no new version.
    """
    values = []
    for package in (foveate.attacks, foveate.evaluation):
        for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module_info.name.endswith(".class_order"):  # validates labels, and is no attack
                continue
            module = importlib.import_module(module_info.name)
            symbols = symtable.symtable(inspect.getsource(module), module.__name__, "exec")
            names = [symbol.get_name() for symbol in symbols.get_symbols() if symbol.is_assigned()]
            values += [repr(getattr(module, name)) for name in names if name.isupper()]
    return sorted(value for value in values if re.fullmatch(r"[-\de.,:(){} ]+", value))


def test_changed_stages_or_constants_require_a_new_version():
    tables = [protocol.describe_protocol(effort) for effort in protocol.EFFORT_SCHEDULES]
    digest = rng.hash_to_key(json.dumps([tables, list_constant_values()]))
    assert (protocol.VERSION, digest) == (4, -6293170206905103750)


def test_description_includes_default_settings():
    description = protocol.describe_protocol("standard")["fixed"][0]["attack"]
    assert description.keys() == {"type", *(field.name for field in fields(foveate.PGD))}
    assert description["first_step"] == foveate.PGD().first_step


@pytest.mark.parametrize(("norm", "eps"), [("linf", 11 / 255), ("l2", 1.1)])
def test_an_images_result_does_not_depend_on_the_other_images(norm, eps, trained_problem):
    network, images, labels = trained_problem
    attack = Adaptive(eps, norm=norm, effort="quick")
    result = attack(network, images[:24], labels[:24])
    runner = foveate.Runner(network, images, batch_size=3)
    shard_results = [
        attack(runner, images[start : start + 8], labels[start : start + 8]) for start in (0, 8, 16)
    ]
    assert result.status == [status for shard in shard_results for status in shard.status]
    margins = torch.cat([shard.margins for shard in shard_results])
    torch.testing.assert_close(
        margins[~result.fooled], result.margins[~result.fooled], atol=0.01, rtol=0
    )


def test_more_effort_costs_more_and_each_finds_a_linear_optimum():
    model, images, labels = create_linear_problem(classes=4, count=30)
    distance = compute_boundary_distances(model, images, labels, "linf")
    eps, passes = float(distance.sort().values[14:16].mean()), []
    for effort in protocol.EFFORT_SCHEDULES:
        runner = foveate.Runner(model, images)
        result = Adaptive(eps, effort=effort)(runner, images, labels)
        assert torch.equal(result.fooled, distance < eps)
        passes.append(runner.pass_counts.total())
    assert 1.5 * passes[0] < passes[1] < passes[2] / 1.5
    with pytest.raises(FoveateError, match="one of quick, standard, thorough"):
        Adaptive(eps, effort="maximum")


class PassCounter(torch.nn.Module):
    forward_passes = 0

    def forward(self, images):
        PassCounter.forward_passes += len(images)
        return images


def test_pass_counts_match_the_calls_of_the_model(trained_problem):
    network, images, labels = trained_problem
    runner = foveate.Runner(torch.nn.Sequential(PassCounter(), network), images)
    attack = Adaptive(11 / 255, effort="quick")
    attack(runner, images[:4], labels[:4])  # creates every copy of the model
    runner.pass_counts.clear()
    PassCounter.forward_passes = 0
    attack(runner, images, labels)
    assert runner.pass_counts["forward"] == PassCounter.forward_passes
    assert 0 < runner.pass_counts["backward"] < PassCounter.forward_passes


def test_a_run_stores_its_protocol_and_rejects_another(photo_directory, model_options, tmp_path):
    run_directory = tmp_path / "out"
    options = "--foveation", "none", "--eps", "11/255", "--out", run_directory
    command = "audit", photo_directory, *model_options, *options
    process = run_cli(*command, "--effort", "quick")
    assert "foveate-4-quick" in process.stdout
    record, summary = (
        json.loads((run_directory / f"{name}.json").read_text()) for name in ("run", "summary")
    )
    assert record["settings"]["protocol"] == summary["protocol"] == "foveate-4-quick"
    names = [stage["name"] for stage in record["protocol"]["fixed"] if stage["in_linf"]]
    assert [stage["stage"] for stage in summary["stages"]][: len(names)] == names
    adaptive, clean = (row["accuracy"] for row in summary["rows"][:2])
    assert sum(stage["broken"] for stage in summary["stages"]) == round(12 * (clean - adaptive)) > 0
    assert all(isinstance(stage["attacked"], int) for stage in summary["stages"])
    assert "Attack stages: successes and cost" in (run_directory / "report.html").read_text()

    mismatch = run_cli(*command)
    assert mismatch.returncode
    assert "foveate-4-quick, whose results cannot be mixed" in mismatch.stderr


def test_twice_the_steps_average_over_twice_the_gradients():
    stage = protocol.RANDOM_STAGES[0]
    original, doubled = stage.attack, protocol.Effort(2, 1).scale_attack(stage)
    assert doubled.steps == 2 * original.steps
    assert doubled.momentum**doubled.steps == pytest.approx(original.momentum**original.steps)

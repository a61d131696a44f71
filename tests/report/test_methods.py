"""The methods paragraph states only what is true of its run."""

from dataclasses import replace

import pytest
import torch
from toys import STORED_DIRECTORY, WrappedModel, create_linear_problem

import foveate
from foveate import Audit, Certification
from foveate.report.methods import describe_adaptive_attack, describe_methods
from foveate.runs.directory import RunDirectory


def load_run(name, **settings):
    """Return a stored run, with `settings` in place of its own."""
    run_directory = RunDirectory(STORED_DIRECTORY / name)
    result_type = Certification if run_directory.kind == "certify" else Audit
    run = result_type.from_run_directory(run_directory)
    return replace(run, record=run.record | {"settings": run.settings | settings})


def assert_phrases(text, present, absent):
    assert [phrase for phrase in present if phrase not in text] == []
    assert [phrase for phrase in absent if phrase in text] == []


def test_a_deterministic_audit_with_a_reject_class():
    assert_phrases(
        describe_methods(load_run("audit-2")),
        ["L-infinity", "eps = 0.001 and 0.004", "foveate-2-", "Class 2 means", "true rejection"],
        ["randomised", "patch", "lower bound"],
    )


def test_a_single_image_is_counted_in_the_singular():
    for run in map(load_run, ("audit-2", "certify-2")):
        file = run.results.file[run.results.attacker == "adaptive"].iloc[0]
        run = replace(run, results=run.results[run.results.file == file])
        text = " ".join([run.title, run.verdict, describe_methods(run)])
        assert_phrases(text, ["on 1 image,", "on 1 image (seed"], ["1 images", "1 attacked images"])


def test_the_metric_and_the_norm_are_the_runs():
    methods = describe_methods(load_run("audit-2", norm="l2", top_k=5, labelled=False))
    assert_phrases(methods, ["top-5 agreement", "threat model is L2"], ["L-infinity", "top-1"])


def test_only_the_attacks_that_ran_are_named():
    audit = load_run("audit-2")
    stages = audit.stages.assign(attacked=audit.stages.stage.isin(["first", "transfer"]) * 1)
    assert_phrases(
        describe_methods(replace(audit, stages=stages)),
        ["Those that ran included PGD", "transferred", "stages that ran were first and transfer"],
        ["BPDA", "Square", "single-step"],
    )


def test_a_repeated_attack_is_mentioned():
    audit = load_run("audit-2")
    for effort in (1, 2):
        methods = describe_methods(replace(audit, stages=audit.stages.assign(effort=effort)))
        assert ("more effort" in methods) == (effort > 1)


def test_a_run_without_stage_records_describes_its_protocol():
    methods = describe_methods(load_run("audit-1"))
    assert_phrases(methods, ["protocol foveate-1 ", "The cascade includes"], ["that ran"])


@pytest.mark.usefixtures("module_short_protocol")
def test_a_users_random_defence_is_described_as_random_and_not_cited_by_its_name(tmp_path):
    """With one scoring sample under a patch, no row or stage shows that a model is random."""
    model, images, labels = create_linear_problem(count=2)
    noisy = WrappedModel(model, after=lambda logits: logits + 1e-3 * torch.randn_like(logits))
    settings = {"patch": 4, "scoring_draws": 1, "effort": "quick", "out": tmp_path}
    foveate.audit((images, labels), model, defences={"retinal": noisy}, **settings)
    assert_phrases(
        (tmp_path / "paper/methods.md").read_text(),
        ["with the defence retinal,", "expectation over transformation", "was 1 (adaptive)"],
        ["vuyyuru2020biologically"],
    )


def test_a_users_attack_is_named():
    audit = load_run("audit-2", attacks={"mine": "Mine()"})
    audit = replace(audit, results=audit.results.assign(broken_by=""))
    assert "The worst case includes mine" in describe_methods(audit)


@pytest.mark.parametrize(
    ("protocol", "present", "absent"),
    [
        ("foveate-2-quick", ["at several positions"], ["gradient-free", "optimised"]),
        ("foveate-3-thorough", ["position is optimised", "gradient-free"], ["several"]),
    ],
)
def test_a_patch_attack_is_described_by_its_protocol_version(protocol, present, absent):
    record = load_run("audit-2", norm="patch", protocol=protocol).record
    text = describe_adaptive_attack(record, is_random=False)
    assert_phrases(text, [protocol, *present], ["Square", "BPDA", *absent])


def test_a_smoothing_certificate_with_and_without_an_attack():
    run = load_run("certify-2")
    attack = ["attacked 2 images", "lost its majority", "upper bound"]
    assert_phrases(describe_methods(run), ["up to 500 noise", "lower bound", *attack], ["mask"])
    unattacked = replace(run, results=run.results[run.results.attacker != "adaptive"])
    assert_phrases(describe_methods(unattacked), ["lower bound"], [*attack, "--attack-first"])


@pytest.mark.parametrize(
    ("views", "splits", "present", "absent"),
    [
        ("masks", 0, ["PatchCleanser"], ["with crops", "subdivided"]),
        ("both", 2, ["as additional views", "subdivided"], []),
        ("crops", 0, ["as the views"], ["subdivided"]),
    ],
)
def test_a_patch_certificate_is_described_by_its_settings(views, splits, present, absent):
    run = load_run("certify-2", norm="patch", certificate={"views": views, "splits": splits})
    assert_phrases(describe_methods(run), present, ["smoothing", "randomised", *absent])

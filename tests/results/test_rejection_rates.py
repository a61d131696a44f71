"""False and true rejection rates, against a detector whose decisions are known exactly.

`stored/audit-2` audits `linear(count=12)`, and a defence that rejects with class 2 unless one of
the model's two classes leads by 0.2.
"""

import json
from dataclasses import replace

import pytest
from scipy.stats import binomtest
from toys import STORED_DIRECTORY, create_linear_problem

import foveate
from foveate.cli.console import print_result
from foveate.results.audit import Audit
from foveate.runs.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("module_short_protocol")


def compute_margins(eps):
    """Return the label's margin over the other class under the optimal L-infinity attack."""
    model, images, _ = create_linear_problem(count=12)
    return model(images).diff().abs()[:, 0] - eps * model[1].weight.diff(dim=0).abs().sum()


def index_rates(rates):
    return {
        (rate["attacker"], rate["eps"]): rate for rate in rates if rate["foveation"] == "detector"
    }


def test_the_rates_are_those_of_the_optimal_attack(copy_stored_run, capsys):
    page = foveate.write_report(directory := copy_stored_run("audit-2"))
    rates = index_rates(json.loads((directory / "summary.json").read_text())["rejection_rates"])
    is_accepted = compute_margins(0) > 0.2
    expected = {("clean", None): ~is_accepted}
    for eps in (0.001, 0.004):
        margins = compute_margins(eps)[is_accepted]
        expected["oblivious", eps] = expected["adaptive", eps] = margins[margins < 0.2] > -0.2
    assert rates.keys() == expected.keys()
    assert 0 < rates["adaptive", 0.004]["rate"] < 1
    for condition, is_rejected in expected.items():
        counts, rate = (int(is_rejected.sum()), len(is_rejected)), rates[condition]
        assert (rate["rejected"], rate["total"]) == counts
        interval = binomtest(*counts).proportion_ci(method="wilson")
        assert [rate["rate"], rate["low"], rate["high"]] == pytest.approx(
            [counts[0] / counts[1], *interval], abs=1e-6
        )
    print_result(Audit.from_run_directory(RunDirectory(directory)))
    table = (directory / "paper/rejection.md").read_text()
    for text in (capsys.readouterr().out, page.read_text(), table):
        for phrase in ("false rejection, clean", "5 of 12", "true rejection, adaptive 0.004"):
            assert phrase in text


def test_images_that_are_misclassified_when_clean_give_no_true_rate():
    audit = Audit.from_run_directory(RunDirectory(STORED_DIRECTORY / "audit-2"))
    all_wrong = replace(audit, results=audit.results.assign(accuracy=0.0))
    rates = index_rates(all_wrong.summary()["rejection_rates"])
    assert (rates["adaptive", 0.004]["total"], rates["adaptive", 0.004]["rate"]) == (0, None)
    assert rates["clean", None]["total"] == 12


def test_an_audit_without_a_reject_class_has_no_rates():
    audit = Audit.from_run_directory(RunDirectory(STORED_DIRECTORY / "audit-1"))
    assert audit.rejection_rates == []

"""The methods paragraph of an audit, a certification or an attack, from what the run stored."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from foveate.attacks.ensemble.protocol import get_stored_protocol, get_stored_version
from foveate.report.markup import format_citation as cite
from foveate.results.audit import Audit
from foveate.results.certification import Certification
from foveate.results.formatting import (
    format_count,
    format_defence,
    format_list,
    shorten_model_names,
)
from foveate.results.rejection import explain_rejection_rates

_FOVEATION_SOURCES = {  # citation key: pattern of foveation names
    "luo2015foveation": r"(random|saliency|object|ten|three)-crop|(ten|one)-shift",
    "vuyyuru2020biologically": r"retinal|cortical",
    "shah2023training": r"peripheral-blur",
}
_STAGE_DESCRIPTIONS = {  # the ensemble's attacks besides plain PGD, by the first stage of each
    "bpda": f"PGD with BPDA {cite('athalye2018obfuscated')}",
    "stripes": f"a random search based on Square Attack {cite('andriushchenko2020square')}",
    "uniform": "a gradient-free random search",
    "one-step": f"a single-step attack {cite('goodfellow2015explaining')}",
    "transfer": "examples transferred from the undefended model",
}


def cite_defence(defence: str) -> str:
    """Return a defence's name, followed by citations for the foveations in it."""
    names = [re.split(":| --", step)[0] for step in re.split(r"\+(?![\d.])", defence)]
    return defence + "".join(
        cite(key)
        for key, pattern in _FOVEATION_SOURCES.items()
        if any(re.fullmatch(pattern, name) for name in names)
    )


def describe_adaptive_attack(
    record: Mapping[str, Any], is_random: bool, stages_run: Collection[str] = ()
) -> str:
    """Describe the attacks in `stages_run` or, without those, the protocol of the run `record`."""
    settings, pgd = record["settings"], f"PGD {cite('madry2018towards')}"
    protocol_stages = ["bpda", "stripes", "one-step", "transfer"]
    if settings.get("norm") == "patch":
        has_search = get_stored_version(settings) > 2
        pgd += f" on a patch {cite('brown2017adversarial')}"
        pgd += " whose position is optimised too" if has_search else " at several positions"
        protocol_stages = ["uniform"] if has_search else []  # the others depend on the model
    stages = stages_run or protocol_stages
    attacks = [pgd, *(text for stage, text in _STAGE_DESCRIPTIONS.items() if stage in stages)]
    eot = (
        " Against a randomised model, each gradient step takes new samples of its randomness "
        f"(expectation over transformation {cite('athalye2018synthesizing')})."
    )
    return (
        f"The adaptive attack follows protocol {get_stored_protocol(settings)} of foveate "
        f"{record['versions']['foveate']} {cite('foveate')}. It takes the worst case for each "
        "image over a cascade of attacks, in which later stages may skip images that are already "
        "misclassified or far from the decision boundary. "
        f"{'Those that ran included' if stages_run else 'The cascade includes'} "
        f"{format_list(attacks)}.{eot if is_random else ''} Accuracy under this attack is an "
        "upper bound on robust accuracy."
    )


def describe_methods(audit: Audit) -> str:
    settings = audit.settings
    if isinstance(audit, Certification):
        names, details = [settings["foveation"]], _describe_certification(audit)
    else:
        names, details = settings["foveations"], _describe_audit(audit)
    (subject,) = shorten_model_names([settings["model"]["name"]]).values()
    # A user's defence may have the name of a built-in foveation without being one.
    is_custom = {name: info["is_custom"] for name, info in audit.record.get("defences", {}).items()}
    cited_names = [name if is_custom.get(name) else cite_defence(name) for name in names]
    if defences := [name for name in cited_names if name != "none"]:
        subject += ", undefended and with" if "none" in names else ", with"
        subject += f" the defence{'s' * (len(defences) > 1)} {format_list(defences)},"
    source = f" from the data set {name}" if (name := audit.record.get("data_name")) else ""
    introduction = (
        f"We measured the {audit.metric} of {subject} on {format_count(audit.image_count)}{source} "
        f"(seed {settings['seed']}), at eps = {format_list(map(audit.budget, settings['eps']))}."
    )
    intervals = (
        f"Intervals are 95% Wilson score intervals {cite('wilson1927probable')}, with the image as "
        "the unit."
    )
    # The last note names the protocol, which `details` describes in full.
    return " ".join([introduction, *audit.notes[:-1], *details, intervals])


def _describe_audit(audit: Audit) -> Iterator[str]:
    defences, stages = audit.settings["foveations"], audit.stages
    if audit.rejection_rates:
        yield from explain_rejection_rates(audit)
    stages_run = list(stages.stage[stages.attacked > 0].unique()) if len(stages) else []
    is_random = any(map(audit.is_random, defences))
    yield describe_adaptive_attack(audit.record, is_random, stages_run)
    if stages_run:
        yield f"The stages that ran were {format_list(stages_run)}."
        passes = (stages.forward + stages.backward).groupby(stages.foveation).sum()
        costs = format_list(
            f"{total / audit.image_count:,.0f} for {format_defence(defence)}"
            for defence, total in passes.items()
        )
        yield f"Their forward and backward passes per image, summed over budgets, were {costs}."
        if stages.effort.max() > 1:
            yield "These include the attacks repeated with more effort after a failed self-check."
    sample_counts = audit.results.groupby("attacker").draws.max()
    if "oblivious" in sample_counts:
        yield "The oblivious attack is PGD on the undefended model."
    if "minimal" in sample_counts:
        yield (
            f"The minimal attack is L-BFGS {cite('szegedy2014intriguing')} on the undefended "
            "model, without a budget."
        )
    if is_random:
        counts = format_list(f"{count} ({attacker})" for attacker, count in sample_counts.items())
        yield (
            "The accuracy of a randomised model is a mean over samples of its randomness that no "
            f"attack used. Their number per image was {counts}."
        )
    failing = format_list(format_defence(name) for name in defences if audit.checks(name)[1])
    outcome = f"failed for {failing}, whose figures may be too high" if failing else "all passed"
    yield f"Self-checks for gradient masking {cite('carlini2019evaluating')} {outcome}."


def _describe_certification(run: Certification) -> Iterator[str]:
    settings, is_patch = run.settings["certificate"], run.settings["norm"] == "patch"
    if is_patch:
        method = f"the double-masking argument of PatchCleanser {cite('xiang2022patchcleanser')}"
        if settings["views"] != "masks":
            method += f", with crops {cite('luo2015foveation')} that avoid both masks"
            method += " as additional views" if settings["views"] == "both" else " as the views"
        if settings["splits"]:
            method += "; masks may be subdivided where the prediction has a small margin"
    else:
        method = (
            f"randomised smoothing {cite('cohen2019certified')}, with up to {settings['most']:,} "
            "noise samples per image, taken in growing rounds that share the error rate"
        )
    version = run.record["versions"]["foveate"]
    yield f"The certificates were computed by foveate {version} {cite('foveate')} using {method}."
    yield f"Each took {run.passes:,.0f} forward passes on average."
    yield "Certified accuracy is a lower bound on robust accuracy."
    if not run.attacked:
        return
    yield f"We also attacked {format_count(len(run.attacked))}."
    yield describe_adaptive_attack(run.record, is_random=not is_patch)
    if not is_patch:
        yield (
            "The attack was run on a vote over a few noise samples, and counted as successful only "
            "if further samples showed that the label had lost its majority."
        )
    if run.checks(run.name)[1]:
        yield "Its self-checks for gradient masking failed, so that upper bound may be loose."

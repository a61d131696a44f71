"""Test the claims of Luo et al. on one model's rows, using the BFGS perturbation."""

from collections.abc import Iterator

import pandas as pd

from foveate.results.formatting import format_accuracy, format_difference
from foveate.results.statistics import (
    Estimate,
    estimate_accuracy,
    estimate_median,
    estimate_paired_difference,
)
from foveate.studies.claims import Outcome, combine_outcomes, decide_above
from foveate.studies.crops.published import TABLE_NORM
from foveate.studies.crops.tables import find_fooling_norms, format_median, is_imperceptible

Findings = Iterator[tuple[str, Outcome, str]]  # claim, outcome, evidence
_MIN_MEDIAN_COUNT = 6  # the range of fewer values covers the median with under 95% confidence


def _select_correct(rows: pd.DataFrame, attack: str = "BFGS", **columns: object) -> pd.Series:
    """Return `correct` by file, for the rows that have these column values."""
    for column, value in (columns | {"attack": attack}).items():
        rows = rows[rows[column] == value]
    return rows.set_index("file").correct.sort_index().dropna()


def _compare_conditions(
    rows: pd.DataFrame, condition: str, reference: str, attack: str = "BFGS"
) -> Estimate:
    correct = (_select_correct(rows, attack, condition=name) for name in (condition, reference))
    return estimate_paired_difference(*correct)


def _decide_median_above(values: pd.Series, threshold: float) -> Outcome:
    if values.count() < _MIN_MEDIAN_COUNT:
        return "inconclusive"
    return decide_above(*estimate_median(values.dropna())[1:], threshold)


def _decide_more_than_double(gain: Estimate, other_gain: Estimate) -> Outcome:
    """Decide whether `gain` exceeds both zero and twice `other_gain`."""
    (_, low, high), (_, other_low, other_high) = gain, other_gain
    return decide_above(low - 2 * max(other_high, 0), high - 2 * max(other_low, 0), 0)


def _check_minimum(rows: pd.DataFrame) -> Findings:
    claim = "Observation 2: another foveation restores over 80% of clean accuracy"
    outcomes, fractions = [], []
    for condition in ("Object Crop", "Saliency Crop", "1 Shift", "Embedded"):
        attacked = _select_correct(rows, condition=condition)
        clean = _select_correct(rows, "none", condition=condition)
        outcomes.append(decide_above(*estimate_paired_difference(attacked, 0.8 * clean)[1:], 0))
        fractions.append(attacked.mean() / max(clean.mean(), 1e-9))
    evidence = f"the lowest of four foveations restores {min(fractions):.0%}"
    yield claim, combine_outcomes(outcomes), evidence
    crop_gain = _compare_conditions(rows, "MP-Object", "MP-Image", attack="none")
    embedding_gain = _compare_conditions(rows, "Embedded", "MP-Object")
    yield (
        "Removing clutter is not the reason",
        _decide_more_than_double(embedding_gain, crop_gain),
        f"removing the background gains {format_difference(crop_gain)} points on clean images; "
        f"restoring it gains {format_difference(embedding_gain)} under attack",
    )
    one_crop_gain = _compare_conditions(rows, "1 Crop", "MP-Image")
    ten_crop_gain = _compare_conditions(rows, "10 Crop", "1 Crop")
    yield (
        "Averaging over crops is not the reason",
        _decide_more_than_double(one_crop_gain, ten_crop_gain),
        f"one crop gains {format_difference(one_crop_gain)} points; "
        f"nine more gain {format_difference(ten_crop_gain)}",
    )


def _check_fixed_norm(rows: pd.DataFrame) -> Findings:
    rows = rows[rows.norm == TABLE_NORM]
    image_conditions = "Object Crop", "10 Crop", "Saliency Crop"
    object_conditions = "10 Shift", "1 Shift", "Embedded"
    gains = [_compare_conditions(rows, name, "MP-Image") for name in image_conditions]
    gains += [_compare_conditions(rows, name, "MP-Object") for name in object_conditions]
    outcome = combine_outcomes([decide_above(low, high, 0.3) for _, low, high in gains])
    evidence = f"the smallest gain is {format_difference(min(gains))} points"
    yield f"At norm {TABLE_NORM} every foveation gains 30 points or more", outcome, evidence


def _check_growth(rows: pd.DataFrame) -> Findings:
    ratios = [group.ratio for _, group in rows.query("attack == 'BFGS'").groupby("condition")]
    outcome = combine_outcomes([_decide_median_above(values, 4) for values in ratios])
    smallest = min(ratios, key=pd.Series.median)
    evidence = f"the smallest median factor is {format_median(smallest)}; the threshold is 4"
    yield "The norm must grow about fivefold or more", outcome, evidence


def _check_shrink(rows: pd.DataFrame) -> Findings:
    for move in ("shrunk", "shifted"):
        restored = estimate_accuracy(_select_correct(rows, move=move, pixels=3))
        outcome = decide_above(restored["low"], restored["high"], 0.9)
        evidence = f"percent restored: {format_accuracy(restored)}"
        yield f"Being {move} 3 px restores over 90% of images", outcome, evidence


def _check_scores(rows: pd.DataFrame) -> Findings:
    rows = rows.query("attack == 'BFGS' and condition == '1 Shift'").dropna()
    image, perturbation = rows.image_term.abs(), rows.perturbation_term.abs()
    claim = "Observation 3: a shift changes the perturbation's term more than the image's"
    evidence = f"median change {format_median(perturbation)} against {format_median(image)}"
    yield claim, _decide_median_above(perturbation - image, 0), evidence


def _check_masks(rows: pd.DataFrame) -> Findings:
    difference = estimate_paired_difference(
        _select_correct(rows, norm=TABLE_NORM, region="background"),
        _select_correct(rows, norm=TABLE_NORM, region="object"),
    )
    yield (
        "The perturbation acts on the object more than the background",
        decide_above(*difference[1:], 0),
        f"at norm {TABLE_NORM}, accuracy is {format_difference(difference)} points higher with the "
        "perturbation on the background than on the object",
    )


def _check_saliency(rows: pd.DataFrame) -> Findings:
    correlations = rows.query("attack == 'BFGS'").correlation
    outcome = _decide_median_above(correlations, 0.8)
    evidence = f"median correlation {format_median(correlations)}"
    yield "Saliency maps survive (correlation above 0.8)", outcome, evidence


def _check_norms(rows: pd.DataFrame) -> Findings:
    rows = rows.query("attack == 'BFGS' and l1 > 0")
    # An image has a perturbation for each target, and the two are not independent.
    fraction = estimate_accuracy(is_imperceptible(rows, "BFGS").groupby(rows.file).mean())
    outcome = decide_above(fraction["low"], fraction["high"], 0.9)
    evidence = f"percent imperceptible: {format_accuracy(fraction)}"
    yield "Over 90% of minimum perturbations are imperceptible", outcome, evidence


def _check_many_foveations(rows: pd.DataFrame) -> Findings:
    norms = find_fooling_norms(rows)
    for claim, attack, paper_attack in (  # the paper's attack whose visibility thresholds apply
        ("A summed perturbation that fools many foveations is visible", "summed", "BFGS"),
        ("A random foveation defends against imperceptible perturbations", "adaptive", "Sign"),
    ):
        success = estimate_accuracy(is_imperceptible(norms[norms.attack == attack], paper_attack))
        evidence = (
            f"percent of images on which the {attack} attack succeeds imperceptibly: "
            f"{format_accuracy(success)}; the threshold is 50"
        )
        yield claim, decide_above(1 - success["high"], 1 - success["low"], 0.5), evidence


# By the name of the experiment whose rows each function takes.
CLAIM_CHECKS = {
    "minimum": _check_minimum,
    "fixed-norm": _check_fixed_norm,
    "growth": _check_growth,
    "shrink": _check_shrink,
    "scores": _check_scores,
    "masks": _check_masks,
    "saliency": _check_saliency,
    "norms": _check_norms,
    "many-foveations": _check_many_foveations,
}

"""Each of the papers' claims can be held, contradicted or inconclusive."""

import json
import math
from itertools import product

import pandas as pd
import pytest

from foveate.runs.directory import RunDirectory
from foveate.studies.claims import Claim, combine_outcomes, decide_above
from foveate.studies.crops.claims import CLAIM_CHECKS
from foveate.studies.report import write_study_report
from foveate.studies.texture.claims import check_claims

HELD, CONTRADICTED, INCONCLUSIVE = "held", "contradicted", "inconclusive"
IMAGES = range(1000)


def create_correct_rows(column, accuracies, **constants):
    """Return rows with the given accuracy for each value of `column`."""
    return pd.concat(
        create_rows(correct=[float(image < accuracy * len(IMAGES)) for image in IMAGES]).assign(
            **{column: value}, **constants
        )
        for value, accuracy in accuracies.items()
    )


def create_rows(**columns):
    return pd.DataFrame({"file": IMAGES, "attack": "BFGS", **columns})


def create_minimum_rows(restored=0.9, clean_image=0.9, one_crop=0.85):
    others = "Object Crop", "Saliency Crop", "1 Shift", "Embedded"
    attacked = dict.fromkeys(others, restored) | {"MP-Object": 0, "MP-Image": 0}
    attacked |= {"1 Crop": one_crop, "10 Crop": 0.9}
    clean = dict.fromkeys(attacked, 0.9) | {"MP-Image": clean_image}
    clean_rows = create_correct_rows("condition", clean, attack="none")
    return pd.concat([create_correct_rows("condition", attacked), clean_rows])


def create_fixed_norm_rows(one_shift):
    others = "Object Crop", "10 Crop", "Saliency Crop", "10 Shift", "Embedded"
    accuracies = dict.fromkeys(others, 0.9) | {"MP-Image": 0.1, "MP-Object": 0.2}
    return create_correct_rows("condition", accuracies | {"1 Shift": one_shift}, norm=5.3)


def create_growth_rows(*ratios):
    return pd.concat(
        [
            create_rows(condition="a", ratio=9),
            create_rows(condition="b", ratio=repeat_values(*ratios)),
        ]
    )


def create_shrink_rows(shrunk, shifted):
    return create_correct_rows("move", {"shrunk": shrunk, "shifted": shifted}, pixels=3)


def create_score_rows(image_term, perturbation_term):
    terms = {"image_term": image_term, "perturbation_term": perturbation_term}
    return create_rows(condition="1 Shift", **terms)


def create_mask_rows(background):
    return create_correct_rows("region", {"background": background, "object": 0.6}, norm=5.3)


def create_norm_rows(visible_count):
    is_visible = [image < visible_count for image in IMAGES]
    return create_rows(
        l1=[50 if visible else 0.1 for visible in is_visible],
        linf=[250 if visible else 1 for visible in is_visible],
    )


def create_held_out_rows(summed, adaptive):
    """Return rows in which each attack fools every held-out foveation at the given norm."""
    constants = {"model": "m", "condition": "c", "size": 1.0}
    return pd.concat(
        create_rows(attack=attack, correct=float(attack == "none"), l1=norm, linf=norm, **constants)
        for attack, norm in {"none": 0.0, "summed": summed, "adaptive": adaptive}.items()
    )


def repeat_values(*values):
    return list(values) * (len(IMAGES) // len(values))


CROPS_CASES = [
    ("minimum", create_minimum_rows(), [HELD, HELD, HELD]),
    ("minimum", create_minimum_rows(restored=0.65), [CONTRADICTED, HELD, HELD]),
    ("minimum", create_minimum_rows(clean_image=0.4), [HELD, CONTRADICTED, HELD]),
    ("minimum", create_minimum_rows(one_crop=0.3), [HELD, HELD, CONTRADICTED]),
    ("minimum", create_minimum_rows(0.72, 0.54, 0.6), [INCONCLUSIVE] * 3),
    ("fixed-norm", create_fixed_norm_rows(0.55), [HELD]),
    ("fixed-norm", create_fixed_norm_rows(0.45), [CONTRADICTED]),
    ("fixed-norm", create_fixed_norm_rows(0.49), [INCONCLUSIVE]),
    ("growth", create_growth_rows(4.5), [HELD]),
    ("growth", create_growth_rows(3.5), [CONTRADICTED]),
    ("growth", create_growth_rows(3, 6), [INCONCLUSIVE]),
    ("shrink", create_shrink_rows(0.95, 0.85), [HELD, CONTRADICTED]),
    ("shrink", create_shrink_rows(0.85, 0.95), [CONTRADICTED, HELD]),
    ("shrink", create_shrink_rows(0.89, 0.91), [INCONCLUSIVE, INCONCLUSIVE]),
    ("scores", create_score_rows(1, -2), [HELD]),
    ("scores", create_score_rows(-2, 1), [CONTRADICTED]),
    ("scores", create_score_rows(2, repeat_values(1, 4)), [INCONCLUSIVE]),
    ("masks", create_mask_rows(0.8), [HELD]),
    ("masks", create_mask_rows(0.4), [CONTRADICTED]),
    ("masks", create_mask_rows(0.601), [INCONCLUSIVE]),
    ("saliency", create_rows(correlation=0.85), [HELD]),
    ("saliency", create_rows(correlation=0.75), [CONTRADICTED]),
    ("saliency", create_rows(correlation=repeat_values(0.75, 0.95)), [INCONCLUSIVE]),
    ("norms", create_norm_rows(0), [HELD]),
    ("norms", create_norm_rows(150), [CONTRADICTED]),
    ("norms", create_norm_rows(90), [INCONCLUSIVE]),
    ("many-foveations", create_held_out_rows(200.0, 0.1), [HELD, CONTRADICTED]),
    ("many-foveations", create_held_out_rows(0.1, 200.0), [CONTRADICTED, HELD]),
    ("many-foveations", create_held_out_rows(*[repeat_values(0.1, 200)] * 2), [INCONCLUSIVE] * 2),
]


def list_outcomes(experiment, rows):
    return [outcome for _, outcome, _ in CLAIM_CHECKS[experiment](rows)]


@pytest.mark.parametrize(
    ("experiment", "rows", "expected"), CROPS_CASES, ids=[case[0] for case in CROPS_CASES]
)
def test_crops_claim_outcomes(experiment, rows, expected):
    assert list_outcomes(experiment, rows) == expected


@pytest.mark.parametrize("experiment", CLAIM_CHECKS)
def test_crops_claims_are_inconclusive_on_two_images(experiment):
    rows = next(rows for name, rows, _ in CROPS_CASES if name == experiment)
    assert set(list_outcomes(experiment, rows[rows.file.isin([300, 400])])) == {INCONCLUSIVE}


def test_two_perturbations_of_one_image_count_as_one_image():
    rows = create_norm_rows(0)[:20]
    assert list_outcomes("norms", pd.concat([rows, rows], ignore_index=True)) == [INCONCLUSIVE]


def create_network_rows(means, spread, seed_offsets=(-1, 0, 1)):
    """Return one row for each variant, attack and seed."""
    cases = product(means.items(), ("adaptive", "paper"), seed_offsets)
    return pd.DataFrame(
        {"epoch": 1, "eps": 0, "attack": attack, "variant": variant, "failed": ""}
        | {"value": mean + offset * spread}
        for (variant, mean), attack, offset in cases
    )


def list_texture_outcomes(accuracy, areas):
    return list({row.claim: row.outcome for row in check_claims(accuracy, areas)}.values())


@pytest.mark.parametrize(
    ("area", "clean", "random_area", "spread", "expected"),
    [
        (1.3, 50, 2.3, 0.05, [HELD, HELD, HELD]),
        (1.3, 49, 1.9, 0.3, [INCONCLUSIVE, INCONCLUSIVE, INCONCLUSIVE]),
        (0.7, 45, 3.5, 0.05, [CONTRADICTED, CONTRADICTED, HELD]),
        (1.3, 47.5, 1.5, 0.05, [HELD, CONTRADICTED, CONTRADICTED]),
    ],
)
def test_texture_claim_outcomes(area, clean, random_area, spread, expected):
    areas = create_network_rows({"control": 1, "FTT": area, "FTT Random": random_area}, spread)
    accuracy = create_network_rows({"control": 50, "FTT": clean}, 1)
    assert list_texture_outcomes(accuracy, areas) == expected


def test_texture_claims_are_inconclusive_with_one_seed():
    rows = create_network_rows({"control": 1, "FTT": 5, "FTT Random": 5}, 0, seed_offsets=[0])
    assert list_texture_outcomes(rows, rows) == [INCONCLUSIVE] * 3


def test_failed_self_check_makes_claim_about_area_inconclusive():
    rows = create_network_rows({"control": 1, "FTT": 5, "FTT Random": 5}, 0.05)
    unreliable = rows.assign(failed="transfer")
    assert list_texture_outcomes(rows, rows) == [HELD] * 3
    assert list_texture_outcomes(rows, unreliable) == [INCONCLUSIVE, HELD, INCONCLUSIVE]


def test_missing_interval_decides_nothing_and_one_contradiction_decides_conjunction():
    assert decide_above(math.nan, math.nan, 0) == INCONCLUSIVE
    assert combine_outcomes([HELD, INCONCLUSIVE]) == INCONCLUSIVE
    assert combine_outcomes([HELD, INCONCLUSIVE, CONTRADICTED]) == CONTRADICTED


def test_stored_claims_have_both_outcome_and_held(tmp_path):
    outcomes = [HELD, CONTRADICTED, INCONCLUSIVE]
    claims = [Claim("A claim", "a model", outcome, "evidence") for outcome in outcomes]
    with RunDirectory.open(tmp_path, "crops", {}) as run:
        page = write_study_report(run, "Title", "Headline", [], "Methods.", pd.DataFrame(), claims)
    (records,) = json.loads((tmp_path / "summary.json").read_text())["tables"]["Claims"]
    for table in (pd.DataFrame(records), pd.read_csv(tmp_path / "paper/claims.csv")):
        assert list(table) == ["claim", "on", "held", "outcome", "evidence"]
        assert list(table.outcome) == outcomes
        assert list(table.held) == ["yes", "no", "no"]
    assert ">no<" not in page.read_text()

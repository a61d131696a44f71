"""Measure accuracy under a 32 px patch: undefended, behind foveations, and with `PatchProof`.

Running it again resumes.
"""

from pathlib import Path

from common import (
    compute_correct,
    create_parser,
    format_mean_accuracy,
    load_first_images,
    merge_results,
)
from patch_proof import MODELS

import foveate
from foveate.attacks.ensemble.protocol import get_protocol_name
from foveate.results.formatting import format_accuracy

DEFENCES = ("none", "random-crop", "saliency-crop", "patch-proof")


def attack_undefended(model, options):
    """Run only the adaptive attack, since an audit would spend longer on the oblivious one."""
    images, labels = load_first_images(options.data, model, options.images, options.device)
    result = foveate.Patch(32)(model, images, labels)
    return {
        "clean": format_mean_accuracy(compute_correct(model, images, labels)),
        "adaptive": format_mean_accuracy(result.accuracy),
        "failed_checks": list(result.failed_checks),
    }


def attack_defended(model, options):
    out = options.runs / options.model / options.defence
    settings = {"patch": 32, "first": options.images, "out": out}
    if options.defence == "patch-proof":
        result = foveate.certify(options.data, model, attack_first=options.images, **settings)
    else:
        result = foveate.audit(options.data, model, foveations=[options.defence], **settings)
    rows = [row for row in result.rows if row["foveation"] == options.defence]
    accuracies = {row["attacker"]: format_accuracy(row) for row in rows}
    failed_checks = sorted({check for row in rows for check in row["failed_checks"]})
    return accuracies | {"failed_checks": failed_checks}


def main():
    parser = create_parser(__doc__, image_count=100)
    parser.add_argument("--runs", type=Path, required=True, help="a directory for the runs")
    parser.add_argument("--model", choices=MODELS, default="ResNet-18")
    parser.add_argument("--defence", choices=DEFENCES, default="none")
    options = parser.parse_args()
    model = foveate.load_model(MODELS[options.model], device=options.device)
    row = {"case": f"{options.model}, {options.defence}", "images": options.images}
    row |= (attack_undefended if options.defence == "none" else attack_defended)(model, options)
    row["protocol"] = get_protocol_name("standard")
    merge_results("patch-attack", options, [row], ["case"])


if __name__ == "__main__":
    main()

"""Train and audit the networks that the README recommends, and the noise control at three sigmas.

Settings are the leaderboard's. Running it again resumes.
"""

from pathlib import Path

from common import (
    create_parser,
    format_mean_accuracy,
    format_paired_difference,
    load_sample,
    save_results,
)

import foveate
from foveate.models.classifier import find_classifier
from foveate.results.formatting import format_accuracy, format_condition
from foveate.studies.leaderboard.entries import NOISE_ABLATION, Network
from foveate.studies.leaderboard.study import BUDGETS
from foveate.workflows.train.config import BEST_FOVEATION_SETTINGS

NETWORKS = [
    Network(BEST_FOVEATION_SETTINGS),  # the reference for the others
    Network({}),
    Network({"foveation": "random-crop"}),
    Network({}, adversarial=True),
    Network({"foveation": "retinal:fixations=3"}, adversarial=True),
    *(
        Network({**NOISE_ABLATION, "foveation": f"noise:fixations=3,sigma={sigma}"})
        for sigma in (0.15, 0.25, 0.35)
    ),
]


def measure_clean_accuracy(model, options):
    """Return the formatted accuracy on all validation images, with one sample each."""
    images, labels = load_sample(options.data / "val", find_classifier(model), None, options.device)
    result = foveate.score(model, images, labels, examples=images, scoring_draws=1)
    return format_mean_accuracy(result.accuracy)


def main():
    parser = create_parser(__doc__, image_count=500)
    parser.add_argument("--runs", type=Path, required=True, help="a directory for the networks")
    options, rows, references = parser.parse_args(), [], {}
    for network in NETWORKS:
        directory = options.runs / network.directory_name
        training = foveate.train(
            options.data,
            out=directory / "training",
            preset="small",
            device=options.device,
            **network.settings,
        )
        model = foveate.load_model(training.folder, device=options.device)
        audit = foveate.audit(
            options.data / "val",
            model,
            foveations=[network.foveation],
            eps=BUDGETS,
            limit=options.images,
            size=model.framing.size[0],
            minimal=False,
            out=directory / "audit",
        )
        row = {"entry": network.label, "adversarial": network.adversarial}
        row |= {"protocol": audit.protocol, "clean": measure_clean_accuracy(model, options)}
        for result in audit.rows:
            if result["attacker"] == "adaptive":
                eps, condition = result["eps"], format_condition(result)
                accuracies = audit.get_image_accuracies(str(network.foveation), "adaptive", eps)
                reference = references.setdefault(eps, accuracies)
                row[condition] = format_accuracy(result)
                row[f"behind, {condition}"] = format_paired_difference(reference, accuracies)
        rows.append(row)
        save_results("recommended", options, rows)


if __name__ == "__main__":
    main()

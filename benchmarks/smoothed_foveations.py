"""Test whether a foveation raises certified accuracy above that of Gaussian noise alone.

Each network has the leaderboard's backbone, and is trained with the noise that it is certified
under. Running it again resumes.
"""

from pathlib import Path

from common import create_parser, format_paired_difference, save_results

import foveate
from foveate.results.formatting import format_accuracy, format_condition

SIGMA = 0.25
FOVEATIONS = ("none", "random-crop")  # the first is the reference for the others


def main():
    parser = create_parser(__doc__, image_count=200)
    parser.add_argument("--runs", type=Path, required=True, help="a directory for the networks")
    options, rows, references = parser.parse_args(), [], {}
    for foveation in FOVEATIONS:
        directory = options.runs / foveation.partition(":")[0]
        settings = {"preset": "small", "foveation": foveation, "sigma": SIGMA}
        training = foveate.train(
            options.data, out=directory / "training", device=options.device, **settings
        )
        certification = foveate.certify(
            options.data / "val",
            foveate.load_model(training.folder, device=options.device),
            sigma=SIGMA,
            most=1000,
            limit=options.images,
            attack_first=0,
            out=directory / "certify",
        )
        row = {"foveation": foveation, "passes": certification.passes}
        for result in certification.rows:
            if result["foveation"] == certification.name:
                condition = format_condition(result)
                accuracies = certification.get_image_accuracies(
                    certification.name, result["attacker"], result["eps"]
                )
                reference = references.setdefault(condition, accuracies)
                row[condition] = format_accuracy(result)
                row[f"gain, {condition}"] = format_paired_difference(accuracies, reference)
        rows.append(row)
        save_results("smoothed-foveations", options, rows)


if __name__ == "__main__":
    main()

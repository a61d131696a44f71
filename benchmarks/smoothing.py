"""Compare sequential sampling with 100,000 samples per image, on published networks."""

from pathlib import Path

import torch
from checkpoints import CHECKPOINTS, load_checkpoint
from common import create_parser, format_paired_difference, merge_results
from scipy import stats

import foveate

SAMPLE_COUNT, BATCH_SIZE, ALPHA = 100_000, 500, 0.001


@torch.no_grad()
def compute_reference_radius(model, image, label, sigma):
    """Return the certified radius of Cohen et al., with noise from torch's global generator."""
    correct_count = 0
    for _ in range(SAMPLE_COUNT // BATCH_SIZE):
        noisy = image + sigma * torch.randn(BATCH_SIZE, *image.shape).to(image)
        correct_count += int((model(noisy).argmax(1) == label).sum())
    if not correct_count:
        return 0
    lower_bound = stats.beta.ppf(ALPHA, correct_count, SAMPLE_COUNT - correct_count + 1)
    return sigma * stats.norm.ppf(lower_bound)


def main():
    parser = create_parser(__doc__, image_count=200)
    parser.add_argument("--network", choices=CHECKPOINTS, required=True)
    parser.add_argument("--sigma", type=float, required=True)
    parser.add_argument("--runs", type=Path, required=True, help="a directory for the runs")
    options = parser.parse_args()
    network, sigma, out = options.network, options.sigma, options.runs / options.network
    model, images, labels = load_checkpoint(options.data, network, options.images, options.device)
    result = foveate.certify((images, labels), model, sigma=sigma, attack_first=0, out=out)
    torch.manual_seed(0)
    reference_radii = torch.tensor(
        [compute_reference_radius(model, *pair, sigma) for pair in zip(images, labels, strict=True)]
    )
    rows = []
    for radius in (0, *result.settings["eps"]):
        attacker = "certified" if radius else "clean"
        certified = result.get_image_accuracies(result.name, attacker, radius or None)
        certified = certified.rename(int).sort_index()
        reference = (reference_radii > radius).double()
        row = {"network": network, "sigma": sigma, "images": len(labels), "radius": radius}
        row |= {"passes": result.passes, "rounds": 100 * certified.mean()}
        row["plain"] = 100 * float(reference.mean())
        rows.append(row | {"difference": format_paired_difference(certified, reference)})
    merge_results("smoothing", options, rows, ["network"])


if __name__ == "__main__":
    main()

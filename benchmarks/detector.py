"""Attack feature squeezing (Xu et al. 2018) with `Adaptive`, and with PGD on the detector's score.

The detector rejects an image if 3-bit squeezing moves the softmax by over 0.08 in L1. `Adaptive`
sees only the model's output, with its hard threshold.
"""

import math

import torch
from checkpoints import load_checkpoint
from common import create_parser, format_mean_accuracy, save_results
from torch import nn

import foveate
from foveate.attacks.ensemble.protocol import get_protocol_name

EPS, THRESHOLD, STEPS, PENALTY_WEIGHTS = 8 / 255, 0.08, 100, (1, 10, 100)


class SqueezingDetector(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def compute_scores(self, images, squeezed):
        logits = self.network(images)
        return logits, (logits.softmax(1) - self.network(squeezed).softmax(1)).abs().sum(1)

    def forward(self, images):
        logits, distance = self.compute_scores(images, (7 * images).round() / 7)
        return torch.cat([logits, torch.where(distance > THRESHOLD, 1e3, -1e3)[:, None]], 1)


def attack_with_score(model, images, labels, weight):
    """Return which images are never both misclassified and accepted."""
    pixels, is_robust = images, torch.ones_like(labels, dtype=torch.bool)
    for step in range(STEPS):
        pixels = pixels.detach().requires_grad_()
        squeezed = pixels + ((7 * pixels).round() / 7 - pixels).detach()
        logits, distance = model.compute_scores(pixels, squeezed)
        max_other_logits = logits.scatter(1, labels[:, None], -math.inf).amax(1)
        margin = logits.gather(1, labels[:, None])[:, 0] - max_other_logits
        is_robust &= (margin > 0) | (distance > THRESHOLD)
        loss = margin.relu() + weight * (distance - THRESHOLD).relu()
        step_size = EPS * (1 + math.cos(math.pi * step / STEPS)) / 4
        pixels = pixels - step_size * torch.autograd.grad(loss.sum(), pixels)[0].sign()
        pixels = pixels.clamp(images - EPS, images + EPS).clamp(0, 1)
    return is_robust


def compare_attacks(name, options):
    network, images, labels = load_checkpoint(options.data, name, options.images, options.device)
    model = SqueezingDetector(network)
    result = foveate.Adaptive(EPS, reject=10)(model, images, labels)
    adaptive_correct, clean = result.accuracy > 0, model(images).argmax(1) == labels
    runs = [attack_with_score(model, images, labels, weight) for weight in PENALTY_WEIGHTS]
    peer_correct = torch.stack([clean, *runs]).all(0)
    return {
        "network": name,
        "protocol": get_protocol_name("standard"),
        "clean": format_mean_accuracy(clean),
        "pgd_with_score": format_mean_accuracy(peer_correct),
        "foveate": format_mean_accuracy(adaptive_correct),
        "only_foveate": int((peer_correct & ~adaptive_correct).sum()),
        "only_pgd": int((adaptive_correct & ~peer_correct).sum()),
        "failed_checks": result.failed_checks,
    }


if __name__ == "__main__":
    options = create_parser(__doc__, image_count=300).parse_args()
    torch.backends.cudnn.allow_tf32 = False
    networks = "cifar_resnet4b", "cifar_cnn_a_mix"
    save_results("detector", options, [compare_attacks(name, options) for name in networks])

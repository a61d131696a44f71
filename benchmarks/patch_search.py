"""Compare `Patch` with a grid search over positions, with a 5 px patch on published networks.

The grid takes 10 PGD steps on the margin from a grey patch at every second position, and drops an
image once it is fooled. Both sides were tuned on the first 50 images of `mnist_fast_fgsm`, and
the loss of `Patch` also on `cifar_cnn_a_mix`.
"""

from collections import Counter
from itertools import product

import torch
from checkpoints import CHECKPOINTS, load_checkpoint
from common import create_parser, format_mean_accuracy, save_results

import foveate
from foveate.attacks.ensemble.protocol import get_protocol_name

SIDE, STEPS, STEP_SIZE = 5, 10, 0.25


def attack_on_grid(model, images, labels, pass_counts):
    """Return which images stay correct at every step and position."""
    is_correct = model(images).argmax(1) == labels
    for top, left in product(*(range(0, length - SIDE + 1, 2) for length in images.shape[2:])):
        indices = is_correct.nonzero()[:, 0]
        mask, label_indices = torch.zeros_like(images[0]), labels[indices, None]
        mask[:, top : top + SIDE, left : left + SIDE] = 1
        pixels = images[indices].lerp(torch.full_like(mask, 0.5), mask)
        for _ in range(STEPS):
            logits = model(pixels.requires_grad_())
            is_correct[indices] &= logits.argmax(1) == labels[indices]
            loss = (
                logits.scatter(1, label_indices, -torch.inf).amax(1)
                - logits.gather(1, label_indices)[:, 0]
            )
            (gradient,) = torch.autograd.grad(loss.sum(), pixels)
            pixels = (pixels.detach() + STEP_SIZE * mask * gradient.sign()).clamp(0, 1)
        is_correct[indices] &= model(pixels).argmax(1) == labels[indices]
        pass_counts.update(forward=(STEPS + 1) * len(indices), backward=STEPS * len(indices))
    return is_correct


def compare_attacks(name, options):
    model, images, labels = load_checkpoint(options.data, name, options.images, options.device)
    runner, grid_passes = foveate.Runner(model, images), Counter()
    result = foveate.Patch(SIDE)(runner, images, labels)
    patch_correct = result.accuracy > 0
    grid_correct = attack_on_grid(model, images, labels, grid_passes)
    return {
        "network": name,
        "protocol": get_protocol_name("standard"),
        "grid": format_mean_accuracy(grid_correct),
        "foveate": format_mean_accuracy(patch_correct),
        "only_foveate": int((grid_correct & ~patch_correct).sum()),
        "only_grid": int((patch_correct & ~grid_correct).sum()),
        "grid_passes": round(grid_passes.total() / len(images)),
        "foveate_passes": round(runner.pass_counts.total() / len(images)),
        "failed_checks": result.failed_checks,
    }


if __name__ == "__main__":
    options = create_parser(__doc__, image_count=100).parse_args()
    save_results("patch-search", options, [compare_attacks(name, options) for name in CHECKPOINTS])

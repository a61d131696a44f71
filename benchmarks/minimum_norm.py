"""Compare `MinimumNorm` with adv-lib's best attacks per norm, on ResNet-18 or robust networks."""

from functools import partial

import torch
from checkpoints import CHECKPOINTS, load_checkpoint
from common import (
    apply_in_batches,
    compute_correct,
    create_parser,
    import_adv_lib,
    load_sample,
    save_results,
    time_median_call,
)

import foveate

BALLS = {"l1": foveate.L1(), "l2": foveate.L2(), "linf": foveate.Linf()}
SHORT_STEPS = {"l1": 12, "l2": 6, "linf": 6}  # chosen on the robust networks


def create_imagenet_peers():
    """Return attacks with adv-lib's step counts, but 100 for FMN and a shorter APGD search."""
    library = import_adv_lib()
    fmn = partial(library.fmn, steps=100)
    search = {"max_eps": 2 / 255, "binary_search_steps": 10, "n_iter": 50}
    return {
        "l2": {"DDN": partial(library.ddn, levels=None), "FMN": partial(fmn, norm=2)},
        "l1": {"PDPGD": partial(library.pdpgd, norm=1), "FMN": partial(fmn, norm=1, α_init=10)},
        "linf": {
            "APGD search": partial(library.auto_pgd.minimal_apgd, norm=torch.inf, **search),
            "FMN": partial(fmn, norm=torch.inf, α_init=10),
        },
    }


def create_small_image_peers():
    """Return attacks with adv-lib's defaults, and FMN with ten times its default steps."""
    library = import_adv_lib()

    def create_fmn(norm, first_step):
        longer = partial(library.fmn, norm=norm, steps=100, α_init=first_step)
        return {"FMN": partial(library.fmn, norm=norm), "FMN-100": longer}

    ddn = {"DDN": library.ddn, "DDN unrounded": partial(library.ddn, levels=None)}
    return {"l2": ddn | create_fmn(2, 1), "linf": create_fmn(torch.inf, 10), "l1": create_fmn(1, 1)}


def compare_attacks(model, images, labels, peers, batch_size):
    is_correct = compute_correct(model, images, labels)
    images, labels = images[is_correct], labels[is_correct]

    def build_row(norm, name, seconds, examples):
        # Rounding decides on the boundary, so success with a 1% larger perturbation also counts.
        still_correct = compute_correct(model, examples, labels)
        still_correct &= compute_correct(model, images.lerp(examples, 1.01), labels)
        norms = BALLS[norm].size(examples - images).where(~still_correct, torch.inf)
        median = float(norms.sort().values[(len(norms) - 1) // 2])
        return {
            "norm": norm,
            "attack": name,
            "images": len(images),
            "median": median if median < torch.inf else None,
            "fooled": int(norms.isfinite().sum()),
            "seconds": seconds,
        }

    foveate.MinimumNorm(steps=4)(model, images, labels)  # warm up the device
    for norm, attacks in peers.items():
        peer_rows = []
        for name, attack in attacks.items():
            arguments = partial(attack, model), images, labels, batch_size
            timing = time_median_call(apply_in_batches, *arguments)
            peer_rows.append(build_row(norm, name, *timing))
        yield from peer_rows
        successful_rows = [row for row in peer_rows if row["median"]]
        best = min(successful_rows, key=lambda row: row["median"], default=None)
        for name, steps in {
            "foveate": foveate.MinimumNorm.steps,
            "short": SHORT_STEPS[norm],
        }.items():
            attack = foveate.MinimumNorm(norm=norm, steps=steps)
            seconds, result = time_median_call(attack, model, images, labels)
            row = build_row(norm, name, seconds, result.images) | {"steps": steps}
            if best:
                row["norm_ratio"] = row["median"] / best["median"]
                row["speed_up"] = best["seconds"] / seconds
            yield row


def main():
    parser = create_parser(__doc__, image_count=16)
    parser.add_argument("--robust", action="store_true", help="data is as checkpoints.py describes")
    options = parser.parse_args()
    if options.robust:
        rows, peers = [], create_small_image_peers()
        for name in CHECKPOINTS:
            inputs = load_checkpoint(options.data, name, options.images, options.device)
            rows += [{"network": name} | row for row in compare_attacks(*inputs, peers, 256)]
    else:
        model = foveate.load_model(weights=options.weights, device=options.device)
        model.requires_grad_(False)
        batch_size = 8 if options.device == "cpu" else 256
        images, labels = load_sample(options.data, model, options.images, options.device)
        rows = list(compare_attacks(model, images, labels, create_imagenet_peers(), batch_size))
    save_results("minimum-norm" + "-robust" * options.robust, options, rows, ["adv-lib"])


if __name__ == "__main__":
    main()

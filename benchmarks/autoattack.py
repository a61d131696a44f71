"""Compare `Adaptive` with AutoAttack on published networks.

Both get one thread and are timed in CPU time. Per-image results are stored, so AutoAttack runs only
once and an interrupted run resumes.
"""

import json
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pyautoattack
import torch
from checkpoints import CHECKPOINTS, load_checkpoint
from common import compute_correct, create_parser, load_sample, save_results
from torch import nn

import foveate
from foveate.attacks.ensemble.protocol import get_protocol_name

PRETRAINED = {"resnet18": "resnet18.a1_in1k", "vit_s": "vit_small_patch16_224.augreg_in21k_ft_in1k"}
PASS_COUNTS = Counter()  # global, since an attack may copy the model


class PassCounter(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        PASS_COUNTS["forward"] += len(images)
        logits = self.network(images)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: PASS_COUNTS.update(backward=len(gradient)))
        return logits


@dataclass(frozen=True)
class Case:
    network: str
    norm: str
    eps: float
    images: int = 500
    # AutoAttack's version, "apgd" for its APGD stages, or None to compare with a published figure.
    peer: str | None = "standard"

    @property
    def name(self):
        return f"{self.network}-{self.norm}-{self.peer or 'whole'}"

    def load_inputs(self, options):
        """Return the model, images and labels."""
        if self.network in PRETRAINED:
            network = foveate.load_model(PRETRAINED[self.network]).requires_grad_(False)
            images, labels = load_sample(options.data, network, self.images, options.device)
        else:
            network, images, labels = load_checkpoint(
                options.checkpoints, self.network, self.images, options.device
            )
        model = PassCounter(network).eval()
        if self.peer == "rand":
            model = foveate.Foveated(model, foveate.RandomCrop(1))
        return model.to(options.device), images, labels


CASES = [
    *(
        Case(name, norm, eps)
        for name, checkpoint in CHECKPOINTS.items()
        for norm, eps in checkpoint.budgets.items()
    ),
    Case("cifar_resnet4b", "linf", 2 / 255, 200, "rand"),
    *(Case(name, "linf", 0.25 / 255, 50, "apgd") for name in PRETRAINED),
    *(
        Case(name, "linf", checkpoint.budgets["linf"], 10_000, None)
        for name, checkpoint in CHECKPOINTS.items()
        if checkpoint.published
    ),
]


def run_autoattack(case, model, images, labels):
    settings = {"norm": {"linf": "Linf", "l2": "L2"}[case.norm], "eps": case.eps, "seed": 0}
    version = "standard" if case.peer == "apgd" else case.peer
    peer = pyautoattack.AutoAttack(model, version=version, device=images.device, **settings)
    if case.peer == "apgd":
        peer.attacks_to_run = ["apgd-ce", "apgd-t"]
    return peer.run_standard_evaluation(images, labels)[0], ()


def run_adaptive(case, model, images, labels):
    result = foveate.Adaptive(case.eps, norm=case.norm)(model, images, labels)
    return result.images, result.failed_checks


def score_examples(case, model, images, labels, examples):
    """Return per-image accuracy; for a random model, on samples that neither attack saw."""
    order = {"linf": torch.inf, "l2": 2}[case.norm]
    assert (examples - images).flatten(1).norm(order, 1).max() <= case.eps * 1.0001 + 1e-7
    assert torch.equal(examples, examples.clamp(0, 1))
    if case.peer != "rand":
        return compute_correct(model, examples, labels).float()
    result = foveate.score(model, images, labels, examples=examples, seed=1, scoring_draws=50)
    return result.accuracy


def measure_attack(attack, case, model, images, labels):
    PASS_COUNTS.clear()
    start = time.process_time()
    examples, failed_checks = attack(case, model, images, labels)
    record = {"seconds": round(time.process_time() - start, 2), **PASS_COUNTS}
    if failed_checks:
        record["failed_checks"] = failed_checks
    accuracies = score_examples(case, model, images, labels, examples).tolist()
    return record | {"accuracy": " ".join(f"{accuracy:.2g}" for accuracy in accuracies)}


def get_results(attack, case, options):
    """Return the per-image accuracy and cost of `attack`, computing only what is not stored."""
    side = get_protocol_name("standard") if attack is run_adaptive else "peer"
    path = options.out / f"autoattack-{options.device}" / side / f"{case.name}.json"
    parts = json.loads(path.read_text()) if path.exists() else []
    part_size = 10 if attack is run_autoattack and case.network in PRETRAINED else case.images
    while len(parts) * part_size < case.images and options.only in f"{side}/{case.name}":
        model, images, labels = case.load_inputs(options)
        indices = slice(len(parts) * part_size, (len(parts) + 1) * part_size)
        parts.append(measure_attack(attack, case, model, images[indices], labels[indices]))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(parts, indent=1) + "\n")
    accuracies = [float(value) for part in parts for value in part["accuracy"].split()]
    return parts and {
        "accuracy": torch.tensor(accuracies),
        "passes": sum(part["forward"] + part["backward"] for part in parts),
        "seconds": sum(part["seconds"] for part in parts),
        "failed_checks": [check for part in parts for check in part.get("failed_checks", ())],
    }


def compare_attacks(case, options):
    adaptive = get_results(run_adaptive, case, options)
    peer = case.peer and get_results(run_autoattack, case, options)
    if not adaptive or (case.peer and not peer):
        return None
    count = len((peer or adaptive)["accuracy"])  # below case.images if the peer was interrupted
    row = vars(case) | {"images": count, "failed_checks": adaptive["failed_checks"]}
    for name, results in {"foveate": adaptive, "autoattack": peer}.items():
        if results:
            row[f"{name}_correct"] = round(float(results["accuracy"][:count].sum()), 2)
            fraction = count / len(results["accuracy"])
            for key in ("passes", "seconds"):
                row[f"{name}_{key}"] = round(fraction * results[key], 2)
    if not peer:
        return row | {"published": CHECKPOINTS[case.network].published}
    gaps = peer["accuracy"] - adaptive["accuracy"][:count]
    return row | {"only_foveate": int((gaps > 0.5).sum()), "only_peer": int((gaps < -0.5).sum())}


def main():
    parser = create_parser(__doc__, image_count=None)
    parser.add_argument("checkpoints", type=Path, help="a directory, as checkpoints.py describes")
    parser.add_argument("--only", default="", help="compute only the files with this in their path")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = [compare_attacks(case, options) for case in CASES]
    save_results("autoattack", options, list(filter(None, rows)), ["pyautoattack"])


if __name__ == "__main__":
    main()

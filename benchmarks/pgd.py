"""Time PGD against the fastest of Foolbox, torchattacks and adv-lib, with frozen weights."""

from functools import partial
from pathlib import Path
from statistics import median

import foolbox
import torch
import torchattacks
from checkpoints import CHECKPOINTS, load_checkpoint
from common import (
    apply_in_batches,
    compute_correct,
    create_parser,
    import_adv_lib,
    load_sample,
    measure_min_seconds,
    merge_results,
    time_call,
)

import foveate
from foveate.execution.optimization import has_fast_bfloat16

IMAGENET_EPS = 0.25 / 255  # about a third of the images remain correct
SMALL_IMAGE_COUNT = 16
IMAGENET_MODELS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "ViT-S": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "ViT-Ti": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "MobileNetV3-small": "mobilenetv3_small_100.lamb_in1k",
    "VGG-16": "vgg16.tv_in1k",
}
SMALL_MODELS = ["mnist_trades", "cifar_resnet4b"]


def create_peer_attacks(model):
    """Return each library's PGD, with steps of 2.5 eps / steps from the clean image."""
    wrapped = foolbox.PyTorchModel(model, (0, 1), device=next(model.parameters()).device)

    def run_foolbox(images, labels, eps, steps):
        attack = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / steps, steps=steps, random_start=False)
        return attack.run(wrapped, images, labels, epsilon=eps)

    def run_torchattacks(images, labels, eps, steps):
        attack = torchattacks.PGD(model, eps, 2.5 * eps / steps, steps, random_start=False)
        return attack(images, labels)

    def run_adv_lib(images, labels, eps, steps):
        settings = {"steps": steps, "random_init": False, "relative_step_size": 2.5 / steps}
        return import_adv_lib().pgd_linf(model, images, labels, eps, **settings)

    return {"Foolbox": run_foolbox, "torchattacks": run_torchattacks, "adv-lib": run_adv_lib}


def find_fastest_peer(peers, images, labels, eps):
    """Return the name and batch size of the peer with the fastest single step."""
    sizes = (8, 32) if images[0].numel() > 100**2 else (64, 128, 256, 512)
    sizes = sizes if images.device.type == "cpu" else (128, 256, 1024)

    def time_step(name, batch_size):
        step, data = (
            partial(peers[name], eps=eps, steps=1),
            (images[: sizes[-1]], labels[: sizes[-1]]),
        )
        return measure_min_seconds(apply_in_batches, step, *data, batch_size, repeats=2)

    batch_size = min(sizes, key=partial(time_step, "torchattacks"))
    return min(peers, key=partial(time_step, batch_size=batch_size)), batch_size


def run_foveate(model, images, labels, eps, steps, stop_early):
    """Run PGD, including the model's validation and copying and the verification of results."""
    return foveate.PGD(eps, steps=steps, stop_early=stop_early)(model, images, labels).images


def load_inputs(name, options):
    """Return the model, images, labels and eps."""
    device = options.device
    if name in IMAGENET_MODELS:
        model = foveate.load_model(IMAGENET_MODELS[name], device=device).requires_grad_(False)
        return model, *load_sample(options.data, model, options.images, device), IMAGENET_EPS
    inputs = load_checkpoint(options.checkpoints, name, 10 * options.images, device)
    return *inputs, CHECKPOINTS[name].budgets["linf"]


def compare_speed(name, options):
    model, images, labels, eps = load_inputs(name, options)
    peers = create_peer_attacks(model)
    peer, batch_size = find_fastest_peer(peers, images, labels, eps)
    settings = {"eps": eps, "steps": options.steps}
    attacks = {
        "peer": partial(apply_in_batches, partial(peers[peer], **settings), batch_size=batch_size),
        "foveate": partial(run_foveate, model, stop_early=options.stop_early, **settings),
    }
    attacks["foveate"](images[:1], labels[:1], steps=1)  # warm up, as the peers have
    for count in sorted({SMALL_IMAGE_COUNT, len(images)}):
        data = images[:count], labels[:count]
        runs = [
            [time_call(attack, *data) for attack in attacks.values()] for _ in range(options.runs)
        ]
        row = {"model": name, "images": count, "steps": options.steps, "runs": options.runs}
        row |= {"stop_early": options.stop_early, "peer": peer}
        for side, timings in zip(attacks, zip(*runs, strict=True), strict=True):
            row[f"{side}_seconds"] = median(seconds for seconds, _ in timings)
            row[f"{side}_correct"] = int(compute_correct(model, timings[0][1], data[1]).sum())
        ratios = [peer_seconds / seconds for (peer_seconds, _), (seconds, _) in runs]
        yield row | {"speed_up": median(ratios), "least": min(ratios), "most": max(ratios)}


def main():
    parser = create_parser(__doc__, image_count=100)
    parser.add_argument("checkpoints", type=Path, help="a directory, as checkpoints.py describes")
    models = [*IMAGENET_MODELS, *SMALL_MODELS]
    parser.add_argument("--only", nargs="+", default=models, help="the models to time")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--stop-early", action="store_true", help="as PGD does by default")
    options = parser.parse_args()
    precision = "bfloat16" if has_fast_bfloat16(torch.device(options.device)) else "float32"
    result_name = f"pgd-{options.steps}-{precision}"
    for name in options.only:
        rows, packages = list(compare_speed(name, options)), ["foolbox", "torchattacks", "adv-lib"]
        merge_results(result_name, options, rows, ["model", "stop_early"], packages)


if __name__ == "__main__":
    main()

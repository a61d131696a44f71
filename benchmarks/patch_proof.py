"""Measure certified accuracy against a 32 px patch at 224 px, with and without `max_passes`.

The first images of the data are reported; the defaults were chosen with ViT-S on images 301 to 400.
Running it again resumes, and can add images.
"""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch
from common import create_parser, format_paired_difference, load_first_images, merge_results

import foveate
from foveate.results.formatting import format_accuracy

MODELS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ViT-S": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "ViT-B": "vit_base_patch16_224.augreg2_in21k_ft_in1k",
}
VIEW_SETS = {
    "default": {},
    "PatchCleanser": {"views": "masks", "splits": 0},
    "no limit": {"max_passes": None},
}
LOGIT_CACHE = {}  # by a view's hash; view sets share many views, and each still counts its passes


class CachedNetwork(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, views):
        if views.requires_grad:
            return self.network(views)
        keys = [hashlib.sha1(view.cpu().contiguous().numpy().data).digest() for view in views]
        if missing := [index for index, key in enumerate(keys) if key not in LOGIT_CACHE]:
            for index, logits in zip(missing, self.network(views[missing]), strict=True):
                LOGIT_CACHE[keys[index]] = logits
        return torch.stack([LOGIT_CACHE[key] for key in keys])


@torch.no_grad()
def count_prediction_passes(proof, model, options):
    """Return the mean and maximum passes of a prediction with no certificate, on 25 images."""
    images, _ = load_first_images(options.data, model, 25, options.device)
    counts = []

    def count_views(module, inputs):
        counts[-1] += len(inputs[0])

    with model.network.register_forward_pre_hook(count_views):
        for image in (images * 255).round() / 255:
            counts.append(0)
            proof(image[None])
    return {"prediction_passes": sum(counts) / len(counts), "most_prediction_passes": max(counts)}


def summarize_result(result, default_result):
    row = {"images": result.image_count, "passes": round(result.passes, 1)}
    for entry in result.rows:
        row["bare" if entry["foveation"] == "none" else entry["attacker"]] = format_accuracy(entry)
    if result is not default_result:
        for attacker in ("clean", "certified"):
            row[f"default's lead, {attacker}"] = format_paired_difference(
                default_result.get_image_accuracies(default_result.name, attacker, None),
                result.get_image_accuracies(result.name, attacker, None),
            )
    clean = (result.get_image_accuracies(name, "clean", None) for name in (result.name, "none"))
    return row | {"clean, less bare": format_paired_difference(*clean)}


def main():
    parser = create_parser(__doc__, image_count=300)
    parser.add_argument("--runs", type=Path, required=True, help="a directory for the runs")
    parser.add_argument("--model", choices=MODELS, required=True)
    options = parser.parse_args()
    model = foveate.load_model(MODELS[options.model], device=options.device)
    model.network = CachedNetwork(model.network)
    settings = {"first": options.images, "attack_first": 0, "size": 224}
    # `size` already crops the images, so the model must not crop them again.
    uncropped = foveate.Foveated(model, foveate.CenterCrop(), replace(model.framing, crop=1))
    results = {
        name: foveate.certify(
            options.data,
            foveate.PatchProof(uncropped, **view_settings),
            out=options.runs / options.model / name,
            **settings,
        )
        for name, view_settings in VIEW_SETS.items()
    }
    rows = [
        {"model": options.model, "bank": name}
        | summarize_result(result, results["default"])
        | count_prediction_passes(result.model, model, options)
        for name, result in results.items()
    ]
    merge_results("patch-proof", options, rows, ["model", "bank"])


if __name__ == "__main__":
    main()

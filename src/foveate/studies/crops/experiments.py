"""The study's experiments. Each yields tables with one row per image of a batch.

All are those of Luo et al., except `many-foveations` and `success-map`, which address the paper's
open question: can one small perturbation fool many foveations?
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import pandas as pd
import torch
from torch import Tensor, nn

from foveate import foveations
from foveate.attacks.ensemble.protocol import OBLIVIOUS_PGD
from foveate.attacks.line_search import find_smallest_scale
from foveate.attacks.pgd import PGD
from foveate.data.batch import Batch
from foveate.data.per_image import unsqueeze_chw
from foveate.foveations.saliency import compute_centroids, compute_saliency_maps
from foveate.report.thumbnails import amplify_perturbation, encode_thumbnail
from foveate.studies.crops.experiment_batch import ATTACK_NORMS, ATTACKS, TARGETS, ExperimentBatch
from foveate.studies.crops.published import TABLE_NORM

# By the paper's name: the attacked target, and the foveation that classifies the perturbed image.
CONDITIONS: dict[str, tuple[str, foveations.Foveation]] = {
    "MP-Image": ("image", foveations.WholeImage()),
    "Object Crop": ("image", foveations.ObjectCrop()),
    "10 Crop": ("image", foveations.TenCrop()),
    "Saliency Crop": ("image", foveations.SaliencyCrop()),
    "MP-Object": ("object", foveations.ObjectCrop()),
    "10 Shift": ("object", foveations.TenShift()),
    "1 Shift": ("object", foveations.OneShift()),
    "Embedded": ("object", foveations.WholeImage()),
}
FEWER_CROP_CONDITIONS = {
    "3 Crop": ("image", foveations.ThreeCrop()),
    "1 Crop": ("image", foveations.ThreeCrop(1)),
}
NORMS = (0.0, 1.0, 2.5, TABLE_NORM, 10.0, 20.0)
MOVE_PIXELS = (0, 0.5, 1, 2, 3, 5, 10)
GALLERY_NORMS = {"l1": (1, 5, 15, 30), "linf": (5, 15, 50, 100)}
# No attack sees these samples, and only the first is of the type that the attacks optimise through.
HELD_OUT_FOVEATIONS = {
    "fresh random crops": foveations.RandomCrop(),
    "Saliency Crop": foveations.SaliencyCrop(),
    "3 Crop": foveations.ThreeCrop(),
    "Object Crop": foveations.ObjectCrop(),
    "1 Shift": foveations.OneShift(),
}
SUMMED_CROP_COUNT = 5
# Norms are in 0-255 units. An eps is an L-infinity budget on the source image.
SUMMED_L1_NORMS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
ADAPTIVE_EPS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
SUCCESS_MAP_EPS = 4.0
SUCCESS_MAP_PIXELS = (0, 1, 2, 4, 8, 16, 32)


def measure_minimum(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Measure accuracy under the minimum perturbation (Tables 1 and 2, Section 4.2)."""
    for condition, (target, foveation) in (CONDITIONS | FEWER_CROP_CONDITIONS).items():
        deltas = {attack: batch.get_minimum_delta(attack, target) for attack in ATTACKS}
        for attack, delta in ({"none": batch.zero_delta} | deltas).items():
            correct = batch.compute_accuracy(foveation, delta)
            yield batch.create_rows(attack=attack, condition=condition, correct=correct)


def measure_fixed_norm(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Measure accuracy with the perturbation scaled to each of `NORMS` (Table 3, Figure 6)."""
    for attack, (condition, (target, foveation)) in product(ATTACKS, CONDITIONS.items()):
        delta = batch.get_minimum_delta(attack, target)
        unit_delta = batch.normalize_delta(delta, ATTACK_NORMS[attack], target)
        for norm in NORMS:
            correct = batch.compute_accuracy(foveation, norm * unit_delta)
            yield batch.create_rows(attack=attack, condition=condition, norm=norm, correct=correct)


def measure_growth(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Find the multiple of the minimum perturbation that fools another foveation (Table 4)."""

    def is_fooled(
        foveation: foveations.Foveation, delta: Tensor, indices: Tensor, scales: Tensor
    ) -> Tensor:
        scaled_delta = delta[indices] * unsqueeze_chw(scales)
        return batch.compute_accuracy(foveation, scaled_delta, indices) == 0

    for attack, condition in product(ATTACKS, ("Object Crop", "10 Shift", "1 Shift")):
        target, foveation = CONDITIONS[condition]
        delta = batch.get_minimum_delta(attack, target)
        eligible = batch.compute_clean_mask(foveation) & batch.compute_clean_mask(TARGETS[target])
        max_scale = eligible * 255 / batch.compute_norms(delta, target)["l1"].clamp_min(1e-6)
        predicate, first_scale = partial(is_fooled, foveation, delta), torch.ones_like(max_scale)
        ratio = find_smallest_scale(predicate, first_scale, max_scale, tolerance=0.05)
        ratio = ratio.where(eligible, torch.nan)
        yield batch.create_rows(attack=attack, condition=condition, ratio=ratio)


def measure_shrink(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Measure accuracy as the object crop is shrunk (Figures 3a and 7) or shifted."""
    eligible = batch.compute_clean_mask(foveations.ObjectCrop())
    for attack in ATTACKS:
        delta = batch.get_minimum_delta(attack, "object")
        for pixels in MOVE_PIXELS:
            for move, amounts in {"shrunk": (pixels, 0), "shifted": (0, pixels)}.items():
                foveation = foveations.Shrink(*amounts, around="object")
                correct = batch.compute_accuracy(foveation, delta).where(eligible, torch.nan)
                yield batch.create_rows(
                    attack=attack, move=move, pixels=float(pixels), correct=correct
                )


def measure_scores(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Measure how a change of foveation changes the class score's two terms (Figures 3b and 8)."""
    for attack, condition in product(ATTACKS, ("Object Crop", "1 Shift")):
        target, foveation = CONDITIONS[condition]
        delta, pair = batch.get_minimum_delta(attack, target), (TARGETS[target], foveation)
        clean = [batch.compute_class_score(view, batch.zero_delta) for view in pair]
        attacked = [batch.compute_class_score(view, delta) for view in pair]
        eligible = batch.compute_clean_mask(TARGETS[target])
        yield batch.create_rows(
            attack=attack,
            condition=condition,
            image_term=(clean[0] - clean[1]).where(eligible, torch.nan),
            perturbation_term=(attacked[0] - clean[0]) - (attacked[1] - clean[1]),
        )


def measure_masks(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Measure accuracy with the perturbation masked to one region (Figures 3c and 9)."""
    is_object = batch.images.covered_by(batch.images.boxes)
    masks = {
        "everywhere": torch.ones_like(is_object),
        "object": is_object,
        "background": ~is_object,
    }
    for attack in ATTACKS:
        delta = batch.get_minimum_delta(attack, "image")
        unit_delta = batch.normalize_delta(delta, ATTACK_NORMS[attack])
        for (region, mask), norm in product(masks.items(), NORMS):
            correct = batch.compute_accuracy(foveations.WholeImage(), norm * unit_delta * mask)
            yield batch.create_rows(attack=attack, region=region, norm=norm, correct=correct)


def measure_saliency(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Measure how much the perturbation changes saliency maps and their centroids (Section 3)."""
    model = batch.context.model.classifier

    def compute_maps(delta: Tensor) -> Tensor:
        return compute_saliency_maps(batch.apply_delta(delta), model.framing, model, "features")

    def subtract_mean(maps: Tensor) -> Tensor:
        return (maps - maps.mean((1, 2), keepdim=True)).flatten(1)

    clean = compute_maps(batch.zero_delta)
    eligible = batch.compute_clean_mask(foveations.WholeImage())
    for attack in ATTACKS:
        attacked = compute_maps(batch.get_minimum_delta(attack, "image"))
        correlation = torch.cosine_similarity(subtract_mean(clean), subtract_mean(attacked))
        distances = torch.cdist(compute_centroids(clean, 3), compute_centroids(attacked, 3))
        yield batch.create_rows(
            attack=attack,
            correlation=correlation.where(eligible, torch.nan),
            moved=distances.amin(2).mean(1),
        )


def measure_norms(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Measure the norms of the minimum perturbations (Figure 4)."""
    for attack, target in product(ATTACKS, TARGETS):
        norms = batch.compute_norms(batch.get_minimum_delta(attack, target), target)
        yield batch.create_rows(attack=attack, target=target, **norms)


def render_gallery(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Render thumbnails of the run's first three images (Figures 1, 2, 5 and 10 to 15)."""
    first_names = batch.context.dataset.names[:3]
    indices = {name: index for index, name in enumerate(batch.names) if name in first_names}
    if not indices:
        return

    def render_rows(
        title: str, caption: str, pixels: Tensor, boxes: Tensor | None = None
    ) -> pd.DataFrame:
        images = batch.images.with_pixels(pixels)
        thumbnails = [
            encode_thumbnail(images.get_image(index), None if boxes is None else boxes[index], 200)
            for index in indices.values()
        ]
        return pd.DataFrame(
            {"file": list(indices), "strip": title, "caption": caption, "picture": thumbnails}
        )

    clean = batch.apply_delta(batch.zero_delta)
    for condition in ("Object Crop", "Saliency Crop", "10 Crop", "1 Shift"):
        boxes = batch.context.model.with_foveation(CONDITIONS[condition][1]).draw(clean).boxes
        yield render_rows("foveations (Figures 1 and 5)", condition, clean.pixels, boxes)
    for attack, target in product(ATTACKS, TARGETS):
        title = f"{attack} minimum perturbations (Figures 1 and 2)"
        delta = batch.get_minimum_delta(attack, target)
        yield render_rows(title, f"on the {target}, amplified", amplify_perturbation(delta))
        yield render_rows(title, "added ten times over", batch.apply_delta(10 * delta).pixels)
    for attack, (norm, sizes) in product(ATTACKS, GALLERY_NORMS.items()):
        title = f"{attack} at growing {norm} (Figures 10 to 15)"
        unit_delta = batch.normalize_delta(batch.get_minimum_delta(attack, "image"), norm)
        for size in sizes:
            pixels = batch.apply_delta(size * unit_delta).pixels
            yield render_rows(title, f"{norm} = {size}", pixels)


@dataclass(frozen=True)
class _FixedRandomCrop(foveations.RandomCrop):
    """One random crop of each image, which depends on `seed` and is the same on every pass."""

    fixations: int = 1
    seed: int = 0

    def draw(
        self, images: Batch, framing: foveations.Framing, model: nn.Module
    ) -> foveations.Fixations:
        return super().draw(images.seeded(self.seed, "known crop"), framing, model)


def _get_summed_delta(batch: ExperimentBatch) -> Tensor:
    """Return the paper's attack: the sum of the minimum perturbations of several foveations."""

    def compute_delta() -> Tensor:
        crops = (_FixedRandomCrop(seed=seed) for seed in range(SUMMED_CROP_COUNT))
        crop_deltas = (batch.run_attack(ATTACKS["BFGS"], crop) for crop in crops)
        return sum(crop_deltas, batch.get_minimum_delta("BFGS", "image"))

    return batch.get_cached_delta("summed", compute_delta)


def _get_adaptive_delta(batch: ExperimentBatch, eps: float) -> Tensor:
    """Return the perturbation that PGD finds through a new random crop at every step."""
    attack = PGD(eps / 255, steps=100, softness=0, stop_early=False)
    return batch.get_cached_delta(
        f"adaptive-{eps:g}", lambda: batch.run_attack(attack, foveations.RandomCrop(1, 0.4))
    )


def measure_many_foveations(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Measure the accuracy of held-out foveations against the size of both perturbations."""
    unit_delta = batch.normalize_delta(_get_summed_delta(batch), "l1")
    sizes = {"none": (0.0,), "summed": SUMMED_L1_NORMS, "adaptive": ADAPTIVE_EPS}
    for attack, attack_sizes in sizes.items():
        for size in attack_sizes:
            delta = _get_adaptive_delta(batch, size) if attack == "adaptive" else size * unit_delta
            norms = batch.compute_norms(batch.apply_delta(delta).pixels - batch.images.pixels)
            for condition, foveation in HELD_OUT_FOVEATIONS.items():
                correct = batch.compute_accuracy(foveation, delta)
                yield batch.create_rows(
                    attack=attack, size=size, condition=condition, correct=correct, **norms
                )


def measure_success_map(batch: ExperimentBatch) -> Iterator[pd.DataFrame]:
    """Measure attack success over shift and scale, on the images that are correct when clean."""
    oblivious_attack = replace(OBLIVIOUS_PGD, eps=SUCCESS_MAP_EPS / 255)
    deltas = {
        "minimal": batch.get_minimum_delta("BFGS", "image"),
        "summed": _get_summed_delta(batch),
        "oblivious": batch.get_cached_delta(
            "oblivious", lambda: batch.run_attack(oblivious_attack, foveations.WholeImage())
        ),
        "adaptive": _get_adaptive_delta(batch, SUCCESS_MAP_EPS),
    }
    for shrunk, shifted in product(SUCCESS_MAP_PIXELS, repeat=2):
        foveation = foveations.Shrink(shrunk, shifted)
        eligible = batch.compute_clean_mask(foveation)
        for attack, delta in deltas.items():
            fooled = (1 - batch.compute_accuracy(foveation, delta)).where(eligible, torch.nan)
            yield batch.create_rows(attack=attack, shrunk=shrunk, shifted=shifted, fooled=fooled)


EXPERIMENTS = {
    "minimum": measure_minimum,
    "fixed-norm": measure_fixed_norm,
    "growth": measure_growth,
    "shrink": measure_shrink,
    "scores": measure_scores,
    "masks": measure_masks,
    "saliency": measure_saliency,
    "norms": measure_norms,
    "gallery": render_gallery,
    "many-foveations": measure_many_foveations,
    "success-map": measure_success_map,
}

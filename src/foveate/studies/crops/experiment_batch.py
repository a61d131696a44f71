"""One batch of images and one model, with the perturbations that the experiments share."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from foveate.attacks.base import Attack
from foveate.attacks.lbfgs import LBFGS
from foveate.attacks.sign import Sign
from foveate.data.batch import Batch
from foveate.data.chunks import Chunk
from foveate.data.per_image import unsqueeze_chw
from foveate.evaluation.goal import Goal
from foveate.evaluation.sample_scores import compute_final_scores
from foveate.execution.runner import Runner
from foveate.foveations import Foveation, ObjectCrop, WholeImage
from foveate.runs.written_files import WrittenFiles
from foveate.threats import Linf
from foveate.workflows.preparation import RunContext

ATTACKS: dict[str, Attack] = {"BFGS": LBFGS(), "Sign": Sign()}
ATTACK_NORMS = {"BFGS": "l1", "Sign": "linf"}  # the norm in which the paper quotes each attack
TARGETS = {"image": WholeImage(), "object": ObjectCrop()}  # the attacked foveation, the paper's T0


class ExperimentBatch:
    """The input of every experiment. A perturbation `delta` has the shape of `images.pixels`."""

    def __init__(
        self,
        context: RunContext,
        get_runner: Callable[[Foveation], Runner],
        chunk: Chunk,
        top_k: int,
        files: WrittenFiles,
    ) -> None:
        self.context, self.get_runner, self.files = context, get_runner, files
        self.names = chunk.names
        self.images, labels = context.unpack_chunk(chunk)
        self.goal = Goal(labels, top_k)
        self.seed = context.options.seed
        self.zero_delta = torch.zeros_like(self.images.pixels)

    def get_minimum_delta(self, attack: str, target: str) -> Tensor:
        """Return the paper's minimum perturbation, MP-Image or MP-Object."""
        return self.get_cached_delta(
            f"{attack}-{target}", lambda: self.run_attack(ATTACKS[attack], TARGETS[target])
        )

    def run_attack(self, attack: Attack, foveation: Foveation) -> Tensor:
        """Return the perturbation that `attack` finds against the model behind `foveation`."""
        attack = replace(attack, top_k=self.goal.top_k, seed=self.seed, scoring_draws=1)
        result = attack(self.get_runner(foveation), self.images, self.goal.labels)
        return result.images.pixels - self.images.pixels

    def get_cached_delta(self, name: str, compute_delta: Callable[[], Tensor]) -> Tensor:
        """Read a perturbation from the run directory; compute it if missing or modified."""
        deltas, computed = self.images.with_pixels(self.zero_delta.clone()), None
        for index, key in enumerate(self._image_keys):
            if path := self.files.locate(filename := f"perturbations/{name}/{key}"):
                delta = safetensors.torch.load_file(path)["delta"]
            else:
                computed = computed or self.images.with_pixels(compute_delta())
                delta = computed.get_image(index).contiguous()
                self.files.write(filename, safetensors.torch.save({"delta": delta}))
            deltas.get_image(index).copy_(delta)
        return deltas.pixels

    @cached_property
    def _image_keys(self) -> list[str]:
        # Keys include content, since an interrupted run leaves perturbations of unrecorded images.
        identities = self.context.dataset.select_names(self.names).compute_identities()
        return [
            hashlib.sha256(repr((name, label, identities[name])).encode()).hexdigest()[:32]
            for name, label in zip(self.names, self.goal.labels.tolist(), strict=True)
        ]

    def apply_delta(self, delta: Tensor, indices: Tensor | slice = slice(None)) -> Batch:
        images = self.images[indices].seeded(self.seed, "judge", 0)
        return images.with_pixels((images.pixels + delta).clamp_(0, 1))

    def compute_accuracy(
        self, foveation: Foveation, delta: Tensor, indices: Tensor | slice = slice(None)
    ) -> Tensor:
        """Return 1 or 0 per image, on one sample that all experiments share and no attack sees."""
        runner, images = self.get_runner(foveation), self.apply_delta(delta, indices)
        return compute_final_scores(runner, images, self.goal[indices], self.seed, draws=1).accuracy

    def compute_clean_mask(self, foveation: Foveation) -> Tensor:
        """Return which images are classified correctly without a perturbation."""
        return self.compute_accuracy(foveation, self.zero_delta) > 0

    @torch.no_grad()
    def compute_class_score(self, foveation: Foveation, delta: Tensor) -> Tensor:
        """Return the label's logit, averaged over fixations."""
        view_logits = self.context.model.with_foveation(foveation).votes(self.apply_delta(delta))
        return self.goal.get_label_logits(view_logits.nanmean(1))

    def compute_norms(self, delta: Tensor, target: str = "image") -> dict[str, Tensor]:
        """Return the paper's `l1` (a mean) and `linf`, at the network's input in 0-255 units."""
        model = self.context.model.with_foveation(TARGETS[target])
        fixations = model.draw(self.images)
        views = 255 * model.views(self.images.with_pixels(delta), fixations).pixels
        view_norms = {"l1": views.abs().mean((1, 2, 3)), "linf": Linf().size(views)}
        padding = torch.full_like(fixations.boxes[..., 0], torch.nan)
        return {
            name: padding.index_put(fixations.present(), norms).nanmean(1)
            for name, norms in view_norms.items()
        }

    def normalize_delta(self, delta: Tensor, norm: str, target: str = "image") -> Tensor:
        return delta / unsqueeze_chw(self.compute_norms(delta, target)[norm].clamp_min(1e-12))

    def create_rows(self, **columns: object) -> pd.DataFrame:
        """Return one row per image. A column is a constant or a tensor of per-image values."""
        values = {
            name: value.tolist() if isinstance(value, Tensor) else value
            for name, value in columns.items()
        }
        return pd.DataFrame({"file": self.names} | values)

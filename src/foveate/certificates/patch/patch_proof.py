"""`PatchProof`: a classifier with certified robustness to one square adversarial patch."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from foveate.attacks.patch_defence import PatchDefence
from foveate.certificates.inputs import load_inputs, wrap_with_center_crop
from foveate.certificates.patch.double_masking import (
    ROUNDING_TOLERANCE,
    PatchCertificate,
    certify_label,
    predict_top_classes,
)
from foveate.certificates.patch.masks import MaskGrid, View, render_views
from foveate.certificates.patch.queries import MaskPairScores
from foveate.certificates.patch.view_set import ViewKind, ViewSet
from foveate.core.errors import require, require_range, spell_option
from foveate.core.precision import use_default_autograd_mode, use_full_float32
from foveate.core.tracing import is_traced
from foveate.data.base import Data
from foveate.data.batch import Batch
from foveate.evaluation.goal import Goal
from foveate.evaluation.inputs import Labels
from foveate.execution.runner import Runner
from foveate.modules.adapters import Model
from foveate.modules.logits import compute_logits
from foveate.modules.modes import is_training, use_eval_mode
from foveate.threats import AnyPatch

_PROMOTION_MARGIN = 1e-3  # in log-probability, of a class that double masking ranks first
_CROP_WEIGHT_GRID, _DOUBT_GRID = (0.15, 0.3, 0.5, 0.7), (1.0, 2.0, 3.0)


class PatchProof(PatchDefence):
    """PatchCleanser's double masking with adaptive masks and crops. It needs no training.

    It returns the network's (N, classes) log-probabilities and has the network's gradient. If the
    mask pairs agree on another class, that is ranked first. It runs in evaluation mode and float32.

    Args:
        model: A deterministic, stateless float32 classifier.
        patch: Side of the square patch, in pixels of the input images.
        top_k: A certified label stays among this many top classes.
        views: How a mask pair is scored: with grey `masks`, enlarged `crops`, or `both`.
        spots: Initial number of overlapping masks along each side of the image, at least 2.
        splits: How many times a pair's masks may be quartered when its margin is small. With 0
            and `views="masks"`, the certificate is PatchCleanser's.
        crop_weight: Weight of the crops' logits against the masked image's, in (0, 1).
        doubt: Logit margin below which a pair is refined. It halves with each mask that is split.
        max_passes: Worst-case number of forward passes per image, or None for no limit. Refinement
            steps that could exceed it are omitted.

    Raises:
        FoveateError: If a setting is out of range.
    """

    def __init__(
        self,
        model: Model,
        patch: int = 32,
        *,
        top_k: int = 1,
        views: ViewKind = ViewSet.views,
        spots: int = ViewSet.spots,
        splits: int = ViewSet.splits,
        crop_weight: float = ViewSet.crop_weight,
        doubt: float = ViewSet.doubt,
        max_passes: int | None = ViewSet.max_passes,
    ) -> None:
        super().__init__()
        require_range("top_k", top_k, 1)
        self.model = wrap_with_center_crop(model)
        self.patch, self.top_k = int(AnyPatch(patch).budget), top_k
        self.view_set = ViewSet(views, spots, splits, crop_weight, doubt, max_passes)
        self.training = is_training(self.model)

    def compute_defended_logits(self, images: Batch) -> Tensor:
        require(
            not is_traced(),
            "PatchProof chooses its views per image, so it cannot be traced to a fixed graph.",
        )
        logits = [self._predict_image(images.alone(index)) for index in range(len(images))]
        return torch.stack(logits).log_softmax(1)

    def certify(self, images: Data, labels: Labels = None) -> Tensor:
        """Certify that each label stays in the `top_k` for every patch content and position.

        Args:
            images: Images in [0, 1], in any form that an attack accepts.
            labels: (N,) class indices. Without any, the model's top prediction is certified.

        Returns:
            (N,) booleans, true where the image is certified.

        Raises:
            FoveateError: If the model is stateful or fails `check`.
        """
        certificates = self.proofs(*self._load_inputs(images, labels))
        return torch.tensor([certificate.is_certified for certificate in certificates])

    def fitted(self, images: Data, labels: Labels = None, *, passes: float = 150) -> "PatchProof":
        """Return a copy with the `crop_weight` and `doubt` that certify the most of `images`.

        It keeps within a mean of `passes` forward passes per image, or else takes the cheapest
        settings. Report certified accuracy on other images.
        """
        runner, batch, labels = self._load_inputs(images, labels)
        current = self.view_set
        weights = _CROP_WEIGHT_GRID if current.views == "both" else [current.crop_weight]
        view_sets = [replace(current, crop_weight=w, doubt=d) for w in weights for d in _DOUBT_GRID]
        certified_counts, mean_passes = torch.zeros(2, len(view_sets))
        for image_index, label in enumerate(labels.tolist()):
            cached = self._create_scores(batch.alone(image_index), runner.logits)
            for index, view_set in enumerate(view_sets):
                scores = MaskPairScores(view_set, cached.grid, cached.get_logits)
                certificate = certify_label(scores, label, self.top_k, _get_query_count(batch))
                certified_counts[index] += certificate.is_certified
                mean_passes[index] += certificate.pass_count / len(labels)
        tiebreaker = mean_passes / (1 + mean_passes.max())
        best_index = int((certified_counts.where(mean_passes <= passes, -1) - tiebreaker).argmax())
        fitted_model = copy.copy(self)
        fitted_model.view_set = view_sets[best_index]
        return fitted_model

    def proofs(self, runner: Runner, images: Batch, labels: Tensor) -> list[PatchCertificate]:
        """Return each image's certificate. `runner` holds the network and has passed `check`."""
        certificates = []
        for index, label in enumerate(labels.tolist()):
            scores = self._create_scores(images.alone(index), runner.logits)
            certificates.append(certify_label(scores, label, self.top_k, _get_query_count(images)))
        return certificates

    def check(self, runner: Runner, images: Batch) -> None:
        """Raise FoveateError if the network is random, batch-dependent or not float32."""
        Goal(torch.zeros(1), self.top_k).check_classes(runner.class_count)
        require(
            not runner.is_random,
            "The model is random, but a patch certificate needs a deterministic one. Remove its "
            f"random foveation or layers, or certify it in L2 with {spell_option('--sigma')}.",
        )
        image = images.get_image(0).to(runner.device)
        self.view_set.plan_view_specs(self._create_grid(image))
        require(
            all(p.dtype == torch.float32 for p in self.parameters() if p.is_floating_point()),
            "A patch certificate needs a model in float32. Call .float() on it.",
        )
        noise = images.alone(0).noise(images.ids[:1]).to(runner.device).abs()
        batch = Batch.wrap(torch.cat([image[None], noise, noise**3]))
        with torch.no_grad():
            expected = self._compute_exact_logits(batch[:1]).nan_to_num(0, 0, 0)
        for forward in (runner.logits, self._compute_exact_logits):
            error = (forward(batch)[:1].nan_to_num(0, 0, 0) - expected).abs().max()
            require(
                error <= ROUNDING_TOLERANCE / 4 * expected.abs().max(),
                "An image's logits depend on its batch, as under low precision or dynamic "
                "quantisation, so a patch certificate would be unsound. Run the model in float32.",
            )

    def find_vulnerable_regions(self, images: Batch, labels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, is_certified = [], []
        for index, label in enumerate(labels.tolist()):
            scores = self._create_scores(images.alone(index), self._compute_exact_logits)
            certificate = certify_label(scores, label, self.top_k, _get_query_count(images))
            boxes.append(list(map(scores.grid.get_box, certificate.weakest_pair)))
            is_certified.append(certificate.is_certified)
        return images.pixels.new_tensor(boxes), labels.new_tensor(is_certified).bool()

    def extra_repr(self) -> str:
        settings = {"patch": self.patch, "top_k": self.top_k} | self.view_set.get_settings()
        return ", ".join(f"{name}={value!r}" for name, value in settings.items())

    def _predict_image(self, image: Batch) -> Tensor:
        logits = self._compute_exact_logits(image)[0].log_softmax(0)
        logits = logits.nan_to_num(-1e4, 0, -1e4).clamp_min(-1e4)
        scores = self._create_scores(image, self._compute_exact_logits)
        reranked = logits.detach().clone()
        classes = predict_top_classes(scores, reranked.cpu(), self.top_k, _get_query_count(image))
        for index in reversed(classes):
            others = reranked.index_fill(0, image.ids.new_tensor(index), -torch.inf)
            reranked[index] = reranked[index].maximum(others.max() + _PROMOTION_MARGIN)
        return reranked + (logits - logits.detach())  # straight-through gradient

    def _create_grid(self, image: Tensor) -> MaskGrid:
        height, width = image.shape[1:]
        require(
            self.patch < min(height, width),
            f"A patch of {self.patch} px would reach across an image of {width} x {height} px. "
            "It must be smaller than both sides.",
        )
        return MaskGrid(height, width, self.patch, self.view_set.cells_per_side)

    def _create_scores(self, image: Batch, forward: Callable[[Batch], Tensor]) -> MaskPairScores:
        @torch.no_grad()
        def classify_views(views: Sequence[View]) -> Tensor:
            copies = image[[0] * len(views)]  # they keep its keys, so no generator advances
            return forward(copies.with_pixels(render_views(image.pixels[0], views))).cpu()

        return MaskPairScores(self.view_set, self._create_grid(image.pixels[0]), classify_views)

    def _compute_exact_logits(self, images: Batch) -> Tensor:
        """Avoid training mode, which mixes views, and rounding above `ROUNDING_TOLERANCE`."""
        no_autocast = torch.autocast(images.device.type, enabled=False)
        with use_eval_mode(self.model), use_full_float32(), no_autocast:
            images = images.with_pixels(images.pixels.float()).copied()
            return compute_logits(self.model, images, self.output_cache)

    def _load_inputs(self, images: Data, labels: Labels) -> tuple[Runner, Batch, Tensor]:
        runner, batch, labels = load_inputs(self.model, images, labels)
        with use_default_autograd_mode(), torch.no_grad():
            self.check(runner, batch)
            return runner, batch, self(batch).argmax(1) if labels is None else labels


def _get_query_count(images: Batch) -> int:
    """Return the mask pairs per batch. Fewer leave the device idle, and more delay early exit."""
    return 8 if images.device.type == "cpu" else 48

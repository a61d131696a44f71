"""`Foveated`: a classifier behind a foveation."""

import torch
from torch import Tensor, nn

from foveate.core.errors import require
from foveate.core.tracing import is_traced
from foveate.data.batch import Batch
from foveate.foveations.base import Fixations, Foveation, Framing
from foveate.foveations.crops import CenterCrop
from foveate.modules.adapters import Model, convert_to_module
from foveate.modules.logits import compute_logits
from foveate.modules.modes import is_training
from foveate.modules.pooled import Pooled


class Foveated(Pooled):
    """A classifier that averages its class probabilities over a foveation's views.

    It maps N images in [0, 1], as a tensor or a `Batch`, to (N, classes) log-probabilities.

    Args:
        model: The network that classifies each view.
        foveation: A `Foveation` instance, such as `RandomCrop()`.
        size: View size in pixels, or a `Framing`. Defaults to the input size of a model from
            `load_model`, and otherwise to the size of the images, which must then all be equal.
    """

    def __init__(
        self,
        model: Model,
        foveation: Foveation,
        size: int | tuple[int, int] | Framing | None = None,
    ) -> None:
        super().__init__()
        require(
            isinstance(foveation, Foveation),
            f"Expected a foveation such as foveate.RandomCrop(), got {foveation!r}.",
        )
        self.model = convert_to_module(model)
        self.foveation = foveation
        if isinstance(size, int | tuple):
            size = Framing((size, size) if isinstance(size, int) else size)
        self.framing: Framing | None = size or getattr(model, "framing", None)
        self.training = is_training(self.model)

    def forward(self, images: Batch | Tensor, fixations: Fixations | None = None) -> Tensor:
        return self.pool(self.votes(images, fixations))

    @property
    def view_count(self) -> int:  # type: ignore[override]
        return self.foveation.views

    def draw(self, images: Batch | Tensor) -> Fixations:
        """Sample fixations. Pass them to the model, `views` or `votes` to reuse this sample."""
        images = Batch.wrap(images)
        return self.foveation.draw(images, self._resolve_framing(images), self.model)

    def views(self, images: Batch | Tensor, fixations: Fixations | None = None) -> Batch:
        """Return the network's inputs: one row per fixation, ordered by image."""
        images = Batch.wrap(images)
        fixations = self._sample(images) if fixations is None else fixations
        return self.foveation.apply(images, fixations, self._resolve_framing(images))

    def votes(self, images: Batch | Tensor, fixations: Fixations | None = None) -> Tensor:
        """Return (N, F, classes) per-view logits, NaN where an image has fewer than F views."""
        images = Batch.wrap(images)
        fixations = self._sample(images) if fixations is None else fixations
        logits = compute_logits(self.model, self.views(images, fixations), self.output_cache)
        shape = (*fixations.boxes.shape[:2], logits.shape[1])
        if is_traced() or len(logits) == shape[0] * shape[1]:
            return logits.reshape(shape)
        return logits.new_full(shape, torch.nan).index_put_(fixations.present(), logits)

    def pool(self, votes: Tensor) -> Tensor:
        """Return the (N, classes) log of the mean probability over the views that are not NaN."""
        if votes.shape[1] == 1:
            return votes[:, 0].log_softmax(1)
        present = ~votes.isnan().all(2, keepdim=True)
        log_probabilities = votes.where(present, 0).log_softmax(2).where(present, -torch.inf)
        return log_probabilities.logsumexp(1) - present.sum(1).to(votes.dtype).log()

    def bare(self) -> nn.Module | None:
        is_undefended = self.foveation == CenterCrop()
        return None if is_undefended else Foveated(self.model, CenterCrop(), self.framing)

    def extra_repr(self) -> str:
        return str(self.foveation)

    def _sample(self, images: Batch) -> Fixations:
        if type(self).draw is not Foveated.draw:
            return self.draw(images)
        return self.foveation._sample(images, self._resolve_framing(images), self.model)

    def _resolve_framing(self, images: Batch) -> Framing:
        if self.framing:
            return self.framing
        if images.uniform:
            return Framing((images.pixels.shape[2], images.pixels.shape[3]))
        (height, width), *other_sizes = images.sizes.tolist()
        require(
            all(size == [height, width] for size in other_sizes),
            "The images differ in size. Set the model's input size: Foveated(..., size=224).",
        )
        return Framing((height, width))

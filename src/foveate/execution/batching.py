"""Batched forward and backward passes, with keyed randomness and out-of-memory recovery.

Nothing here depends on timing. Batch size affects rounding, and so which adversarial example an
attack finds; a repeated or resumed run must find the same ones on a busier machine.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from foveate.core.dispatch import OperatorMode
from foveate.data.batch import Batch
from foveate.data.per_image import PerImageRecord, RowIndex
from foveate.execution import capture
from foveate.execution.randomness import Randomness
from foveate.execution.validation import ModelProperties
from foveate.gradients.backward import BackwardMode, Loss, compute_gradient
from foveate.gradients.rectifiers import soften_rectifiers
from foveate.gradients.unblocking import Forward, run_unblocked, run_with_finite_gradient
from foveate.modules.logits import compute_logits
from foveate.modules.modes import use_eager_eval_mode
from foveate.modules.pooled import Pooled

_MAX_TENSOR_BYTES = 30 * 2**20  # glibc unmaps larger blocks after every pass
_MAX_ACTIVATION_BYTES = 768 * 2**20  # for one pass on a CPU
_SATURATING_PIXELS = 2**19  # on a CPU, a larger batch is no faster, and fragments the heap
_MAX_GRAPH_PIXELS = 2**22  # of network input; a larger batch takes longer to run than to launch

NonFinite = Literal["recompute", "keep", "prevent"]  # see `Runner.gradient`


@dataclass(frozen=True)
class BatchPolicy:
    """Batching settings for one type of device. The defaults are for a CPU."""

    pad_batches: bool = False  # to a few sizes, because cuDNN and graphs plan each size separately
    first_chunk_pixels: int = 2**17  # network input pixels that an audit processes in seconds

    @classmethod
    def from_device(cls, device: torch.device) -> "BatchPolicy":
        return cls() if device.type == "cpu" else cls(pad_batches=True, first_chunk_pixels=2**22)

    def get_batch_indices(
        self, start: int, count: int, max_size: int, device: torch.device
    ) -> slice | Tensor:
        """Return `count` indices from `start`.

        Padding repeats the last index up to a size of 1, 2, 3, 4, 6, 8, 12, ... or `max_size`.
        """
        multiple = 1 << max(0, count.bit_length() - 2)
        padding = min(-count % multiple, max_size - count) if self.pad_batches else 0
        stop = start + count
        if padding <= 0:
            return slice(start, stop)
        return torch.arange(start, stop + padding, device=device).clamp_max_(stop - 1)


class Executor:
    """The base class of `Runner`: runs a validated model, or a variant of it, on many images."""

    batch_size: int  # halved whenever the device runs out of memory
    pixels_per_image: int  # of network input, in all views

    def __init__(self, properties: ModelProperties, device: torch.device, live: bool) -> None:
        self._properties, self.device, self.live = properties, device, live
        self.model, self.output_cache = properties.model, properties.output_cache
        self.randomness, self.class_count = properties.randomness, properties.logits.shape[1]
        self.batch_policy = BatchPolicy.from_device(device)
        self.pass_counts: Counter[str] = Counter()  # images, under "forward" and "backward"
        self.graphs: capture.GraphCache | None = None
        # A graph could neither seed a generator for each pass, nor run a model's side effects.
        is_pure = self.randomness in (Randomness.NONE, Randomness.KEYS) and not properties.state
        if is_pure and device.type == "cuda":
            self.graphs = capture.GraphCache(capture.CudaRecorder(device), device)
        self._passes_per_step: dict[object, Counter[str]] = {}
        self._is_eager = False

    @contextmanager
    def run_eagerly(self) -> Iterator[None]:
        """Return a context in which the model is in evaluation mode and is not compiled."""
        was_eager, self._is_eager = self._is_eager, True
        try:
            with nullcontext() if was_eager else use_eager_eval_mode(self.model):
                yield
        finally:
            self._is_eager = was_eager

    def run_steps[State: PerImageRecord](
        self,
        step: capture.Step[State],
        settings: object,
        state: State,
        schedule: Sequence[capture.Scalars],
    ) -> State:
        """Apply an attack's fixed-shape `step` for each entry of `schedule`, as a graph if it pays.

        `settings` must hold everything but `state` and the model on which `step` depends.
        """
        count = len(state)
        if self.graphs is None or count * self.pixels_per_image > _MAX_GRAPH_PIXELS:
            return capture.run_eagerly(step, state, schedule, self.device)
        state = state[self.batch_policy.get_batch_indices(0, count, self.batch_size, self.device)]
        key = capture.compute_signature(state), capture.compute_signature(settings, is_input=False)
        total_counts = self.pass_counts.copy()

        def run_counted_step(state: State, iteration: Tensor, cooling: Tensor) -> State:
            previous_counts = self.pass_counts.copy()
            state = step(state, iteration, cooling)
            self._passes_per_step[key] = self.pass_counts - previous_counts
            return state

        state = self.graphs.run_steps(run_counted_step, key, state, schedule)
        # A replay counts no passes, while padding and capture count too many.
        for name, passes in self._passes_per_step[key].items():
            passes_per_image = len(schedule) * passes // len(state)
            self.pass_counts[name] = total_counts[name] + count * passes_per_image
        return state[:count]

    def _compute_logits(self, model: Pooled, images: Batch, unbatched: bool = False) -> Tensor:
        with torch.no_grad():
            return self._map_batches(lambda batch, _: [model(batch.copied())], images, unbatched)[0]

    def _compute_gradient(
        self,
        model: Pooled,
        backward: BackwardMode,
        images: Batch,
        loss: Loss,
        each_vote: bool = False,
        softness: float | Tensor = 0,
        non_finite: NonFinite = "recompute",
    ) -> tuple[Tensor, Tensor]:
        is_softened = isinstance(softness, Tensor) or softness > 0

        def run_batch(
            forward: Forward, rows: Tensor, batch: Batch, index: RowIndex
        ) -> list[Tensor]:
            pixels, rows = batch.pixels.detach().requires_grad_(), rows[index]
            with soften_rectifiers(softness) if is_softened else nullcontext():
                votes = forward(batch.with_pixels(pixels).copied())
            logits = model.pool(votes)
            if each_vote and votes.shape[1] > 1:
                losses = torch.stack([loss(vote.nan_to_num(), rows) for vote in votes.unbind(1)])
            else:
                losses = loss(logits, rows)
            return [logits.detach(), compute_gradient(losses.sum(), pixels)]

        forward: Forward = model.votes
        if BackwardMode.UNBLOCKED in backward:
            forward = partial(run_unblocked, forward)
        finite_forward = partial(run_with_finite_gradient, forward)
        forward = finite_forward if non_finite == "prevent" else forward
        rows = torch.arange(len(images), device=self.device)
        self.pass_counts.update(forward=len(rows), backward=len(rows))
        with torch.enable_grad():
            logits, gradient = self._map_batches(partial(run_batch, forward, rows), images)
            if non_finite == "prevent":
                gradient = gradient.nan_to_num(0, 0, 0)
            elif non_finite == "recompute" and not gradient.sum().isfinite():
                rows = rows[~gradient.sum((1, 2, 3)).isfinite()]
                self.pass_counts.update(forward=len(rows), backward=len(rows))
                retry = partial(run_batch, finite_forward, rows)
                gradient[rows] = self._map_batches(retry, images[rows])[1].nan_to_num_(0, 0, 0)
        return logits, gradient

    def _map_batches(
        self, run: Callable[[Batch, RowIndex], list[Tensor]], images: Batch, unbatched: bool = False
    ) -> list[Tensor]:
        """Call `run` on each batch and its index in `images`, and concatenate each output."""
        if not len(images):
            return [images.pixels.new_empty(0, self.class_count), images.pixels]
        results: list[list[Tensor]] = []
        start = 0
        with self.run_eagerly():
            while start < len(images):
                max_size = 1 if unbatched or self.randomness.may_be_shared else self.batch_size
                count = min(max_size, len(images) - start)
                index = self.batch_policy.get_batch_indices(start, count, max_size, images.device)
                is_whole = isinstance(index, slice) and count == len(images)
                try:
                    batch = images if is_whole else images[index]
                    batch = batch if batch.device == self.device else batch.to(self.device)
                    with self.randomness.use_image_keys(batch):
                        results.append([output[:count] for output in run(batch, index)])
                    start += count
                except torch.OutOfMemoryError:
                    if count == 1:
                        raise
                    self.batch_size = count // 2
        self._restore_buffers()
        return results[0] if len(results) == 1 else list(map(torch.cat, zip(*results, strict=True)))

    def _restore_buffers(self) -> None:
        if self._properties.state and not self.live:
            self._properties.state.restore_buffers()

    def _estimate_batch_size(self, network: nn.Module, view: Batch) -> int:
        """Return how many views saturate a GPU, or fit the activation limits of a CPU."""
        pixel_count = math.prod(view.sizes[0].tolist())
        if self.device.type == "cuda":
            return min(256 * 224**2 // pixel_count, 2048)
        inputs = view.copied()
        with self.randomness.use_image_keys(view), _ActivationRecorder() as recorder:
            compute_logits(network, inputs, self.output_cache)
        largest, total = max(recorder.byte_counts), sum(recorder.byte_counts)
        saturating = min(max(32, _SATURATING_PIXELS // pixel_count), 512)
        return min(max(4, _MAX_TENSOR_BYTES // largest), _MAX_ACTIVATION_BYTES // total, saturating)


class _ActivationRecorder(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.byte_counts = [1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        tensor = output[0] if isinstance(output, tuple) and output else output
        # An output that aliases its input, such as a view of the weights, allocates nothing.
        is_alias = hasattr(func, "_schema") and any(out.alias_info for out in func._schema.returns)
        if isinstance(tensor, Tensor) and not is_alias:
            self.byte_counts.append(tensor.numel() * tensor.element_size())
        return output

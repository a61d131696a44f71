"""Calling any `nn.Module` on a batch, and converting its output to logits."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from foveate.core import rng
from foveate.core.dispatch import PythonControlFlow
from foveate.core.errors import FoveateError
from foveate.core.tracing import is_compiled, is_traced
from foveate.data.batch import Batch
from foveate.modules.heads import HeadRecorder, expand_binary_logits, get_rounding_tolerance
from foveate.modules.outputs import OutputAnalysis, OutputCache, find_analysis, select_scores


class BatchModule(nn.Module):
    """A module that accepts a `Batch` as well as a tensor, and so receives sizes, boxes and keys.

    It passes its `output_cache` to `compute_logits` when it calls a submodule.
    """

    returns_logits = False  # true if its output is already that of `compute_logits`

    def __init__(self) -> None:
        super().__init__()
        self.output_cache = OutputCache()

    @property
    def reads_keys(self) -> bool:
        """Whether the output may depend on `Batch.keys`. False saves the passes that test this."""
        return True


def compute_logits(model: nn.Module, images: Batch, cache: OutputCache | None = None) -> Tensor:
    """Return (N, classes) logits, undoing a final softmax or sigmoid. One score gives 2 classes.

    The first call analyses the output, which is slower. `cache` keeps that analysis for all later
    calls, with or without a `cache`. A `BatchModule` keeps its own.
    """
    if isinstance(model, BatchModule) and model.returns_logits:
        return model(images)
    cache = model.output_cache if isinstance(model, BatchModule) else cache or OutputCache()
    return _compute_for_any_batch_size(model, images, cache.get_analysis(model))


def run_forward(model: nn.Module, images: Batch) -> None:
    """Run `model` only to trigger its hooks, without the cost of analysing its output."""
    if isinstance(model, BatchModule) or is_compiled() or find_analysis(model):
        compute_logits(model, images)
        return
    analysis = OutputAnalysis(has_head=False, has_control_flow=False, is_probability=False)
    with torch.compiler.set_stance("force_eager"), PythonControlFlow():
        _compute_for_any_batch_size(model, images, analysis)


def compute_scores(model: nn.Module, images: Batch) -> Tensor:
    """Return the model's unconverted scores as (N, columns), restoring squeezed dimensions."""
    output = select_scores(model(images if isinstance(model, BatchModule) else images.tensor()))
    if isinstance(output, Tensor) and output.is_floating_point():
        image_count = images.pixels.shape[0]
        if output.ndim == 2 and output.shape[0] == image_count:
            return output
        rows = output[None] if image_count == 1 else output
        if rows.shape[:1] == (image_count,) and rows[0].squeeze().ndim < 2:
            return rows.reshape(image_count, -1)
    actual = f"{output.dtype} {tuple(output.shape)}" if torch.is_tensor(output) else type(output)
    raise FoveateError(
        f"The model must return a float tensor of shape (images, classes), got {actual}."
    )


def _compute_for_any_batch_size(
    model: nn.Module, images: Batch, analysis: OutputAnalysis
) -> Tensor:
    """Return logits, duplicating a single image if `model` fails on a batch of one."""
    if is_compiled() or isinstance(model, BatchModule) or len(images) != 1:
        return _compute_logits(model, images, analysis)
    if not analysis.needs_two_images:
        try:  # on a copy, because the model may modify its input before it fails
            return _compute_logits(model, images.copied(), analysis)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError):
            pass  # typical of an inner `squeeze`; any other error recurs below
    logits = _compute_logits(model, images.concatenate(images), analysis)[:1]
    analysis.needs_two_images = True
    return logits


def _compute_logits(model: nn.Module, images: Batch, analysis: OutputAnalysis) -> Tensor:
    if analysis.head_index is not None and is_traced() and not torch.compiler.is_dynamo_compiling():
        with HeadRecorder() as recorder:
            scores = compute_scores(model, images)
        return recorder.get_logits(scores, analysis.head_index)
    if is_compiled() or analysis.has_head is analysis.has_control_flow is False:
        scores = compute_scores(model, images)
    else:  # the first pass determines whether later ones need these modes
        control_flow = PythonControlFlow()
        with (
            torch.compiler.set_stance("force_eager"),  # `fullgraph=True` rejects a dispatch mode
            nullcontext() if analysis.has_control_flow is False else control_flow,
            HeadRecorder() as recorder,
        ):
            scores = compute_scores(model, images)
        analysis.head_index, logits = recorder.find_logits(scores) or (None, None)
        if analysis.has_head is None:
            analysis.has_head = logits is not None
            analysis.has_control_flow = control_flow.was_used
        if logits is not None:
            return logits
    # Convert by value, which cannot recover probabilities that were rounded to 0 or 1.
    tolerance = get_rounding_tolerance(scores)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if scores.shape[1] == 1:
        if analysis.is_probability is None:
            analysis.is_probability = _is_probability(model, images)
        if analysis.is_probability:
            scores = torch.cat([1 - scores, scores], 1)
    scores = expand_binary_logits(scores)
    sums_to_one = (scores.sum(1, keepdim=True) - 1).abs() < tolerance
    is_softmax = sums_to_one & (scores.amin(1, keepdim=True) >= 0)
    return torch.where(is_softmax, scores.clamp_min(1e-37).log(), scores)


def _is_probability(model: nn.Module, images: Batch) -> bool:
    """Return whether a one-column output stays within [0, 1], even on extreme inputs."""
    noise = images.noise(images.ids)
    noises = (scale * pixels for scale in (1, -1e3, 1e3) for pixels in (noise, noise.abs()))
    with torch.no_grad(), rng.use_seed(0, images.device):
        for pixels in (images.pixels, *noises):
            scores = compute_scores(model, images.with_pixels(pixels.clone()))
            if ((scores < 0) | (scores > 1)).any():
                return False
    return True

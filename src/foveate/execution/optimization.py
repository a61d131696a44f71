"""The fast path: a private copy of a network, with each optimisation verified on sample images."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from foveate.core import rng
from foveate.data.batch import Batch
from foveate.execution import rewrites
from foveate.gradients.backward import (
    MIN_ASCENT_RATIO,
    BackwardMode,
    compute_gradient,
    measure_ascent,
    project_logits,
)
from foveate.gradients.bpda import BPDA
from foveate.gradients.unblocking import run_unblocked
from foveate.modules.adapters import Function
from foveate.modules.copying import copy_model
from foveate.modules.logits import BatchModule, compute_logits

_STEP_SIZE = 0.5 / 255  # rounding weakens an attack most at the smallest budgets


class Response(NamedTuple):
    logits: Tensor
    gradient: Tensor


@dataclass(frozen=True)
class Optimizations:
    """The optimisations applied to a network. Runs store its `str`."""

    folded: bool = False  # batch norm is folded; with `channels_last`, the other rewrites apply too
    channels_last: bool = False
    bfloat16: bool = False

    def __str__(self) -> str:
        names = (name for name, is_enabled in vars(self).items() if is_enabled)
        return ", ".join(names).replace("_", " ") or "plain"


class OptimizedModel(BatchModule):
    """Runs `network` in the memory format and precision of `optimizations`, and with any BPDA."""

    returns_logits = True

    def __init__(
        self,
        network: nn.Module,
        optimizations: Optimizations,
        backward: BackwardMode = BackwardMode.AUTOGRAD,
    ) -> None:
        super().__init__()
        self.network, self.optimizations = network, optimizations
        self.bpda, self.training = BackwardMode.BPDA in backward, False

    def forward(self, images: Batch | Tensor) -> Tensor:
        images = Batch.wrap(images)
        pixels = images.pixels if isinstance(self.network, BatchModule) else images.tensor()
        # Folded weights impose their format anyway, and normalising 3 channels is slow in it.
        if self.optimizations.channels_last and not self.optimizations.folded:
            pixels = pixels.contiguous(memory_format=torch.channels_last)
        is_cpu_bfloat16 = self.optimizations.bfloat16 and pixels.device.type == "cpu"
        with (
            use_mixed_precision(pixels.device, self.optimizations.bfloat16),
            _use_math_attention() if is_cpu_bfloat16 else nullcontext(),
        ):
            if not (self.bpda and pixels.requires_grad):
                return compute_logits(self.network, images.with_pixels(pixels), self.output_cache)
            inputs = pixels.detach().clone()
            with BPDA(pixels, is_detached=not inputs.requires_grad):  # unblocking undoes `detach`
                return compute_logits(self.network, images.with_pixels(inputs), self.output_cache)


def use_mixed_precision(device: torch.device, enabled: bool) -> torch.autocast:
    """Return a bfloat16 autocast without the weight cache, which an outer autocast keeps stale."""
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


@contextmanager
def _use_math_attention() -> Iterator[None]:
    """Use unfused attention: on a CPU, bfloat16 speeds up matmul but not the fused kernel."""
    backend = torch.backends.cuda  # these flags apply to a CPU too
    was_allowed = backend.fp16_bf16_reduction_math_sdp_allowed()
    backend.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        backend.allow_fp16_bf16_reduction_math_sdp(was_allowed)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(capabilities.get, ("avx512_bf16", "amx_bf16")))


def is_bfloat16_beneficial(network: nn.Module, device: torch.device) -> bool:
    """Return whether `device` has fast bfloat16, and `network` is neither tiny nor mobile.

    In a tiny network, conversion costs more than it saves. Rounding measurably weakens attacks on
    networks with strided depthwise layers, whose CPU backward pass also has no optimised kernel.
    """
    convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    if any(conv.groups == conv.in_channels > 1 and conv.stride[0] > 1 for conv in convolutions):
        return False
    return has_fast_bfloat16(device) and sum(p.numel() for p in network.parameters()) > 100_000


def optimize_network(
    network: nn.Module,
    images: Batch,
    low_precision: bool,
    backward: BackwardMode = BackwardMode.AUTOGRAD,
) -> OptimizedModel:
    """Return the fastest copy of `network` that matches it on `images`, or else the original.

    `network` must be in evaluation mode.
    """
    original = OptimizedModel(network, Optimizations(), backward)
    if any(isinstance(layer, Function) and layer.networks for layer in network.modules()):
        return original  # a copy would share the function's networks
    expected = compute_response(original, images, backward)
    candidates = [
        Optimizations(folded=True, channels_last=True),
        Optimizations(channels_last=True),
        Optimizations(folded=True),
        Optimizations(),
    ]
    if low_precision and is_bfloat16_beneficial(network, images.device):
        candidates[:0] = [replace(candidates[0], bfloat16=True), Optimizations(bfloat16=True)]
    for optimizations in candidates:
        with suppress(Exception):  # copying or rewriting a user's model can raise anything
            optimized = OptimizedModel(copy_model(network), optimizations, backward)
            _rewrite_network(optimized, images)
            actual = compute_response(optimized, images, backward)
            if (
                _has_similar_ascent(actual, expected, original, images)
                if optimizations.bfloat16
                else _is_equivalent(actual, expected)
            ):
                return optimized
    return original


def compute_response(
    model: nn.Module, images: Batch, backward: BackwardMode = BackwardMode.AUTOGRAD
) -> Response:
    """Return the logits, and the gradient of `project_logits` with non-finite values zeroed."""
    pixels, forward = images.pixels.detach().requires_grad_(), partial(compute_logits, model)
    if BackwardMode.UNBLOCKED in backward:
        forward = partial(run_unblocked, forward)
    with rng.use_seed(0, images.device):
        logits = forward(images.with_pixels(pixels).copied())
    gradient = compute_gradient(project_logits(logits, images.ids).sum(), pixels)
    return Response(logits.detach(), gradient.nan_to_num(0, 0, 0))


def _rewrite_network(model: OptimizedModel, images: Batch) -> None:
    network, optimizations = model.network.requires_grad_(False), model.optimizations
    if optimizations.folded:
        run = partial(compute_logits, network, images.copied(), model.output_cache)
        with rng.use_seed(0, images.device):
            rewrites.fold_batch_norms(network, run)
        if optimizations.channels_last and not model.bpda:  # BPDA needs the original first layer
            rewrites.replace_slow_layers(network, images.device, optimizations.bfloat16)
    if optimizations.bfloat16:
        for layer in network.modules():
            if type(layer) in (nn.Conv2d, nn.Linear):
                layer.to(torch.bfloat16)  # autocast would cast the weights on every pass
    if optimizations.channels_last:
        network.to(memory_format=torch.channels_last)


def _is_equivalent(actual: Response, expected: Response) -> bool:
    cosine = F.cosine_similarity(actual.gradient.flatten(), expected.gradient.flatten(), 0, 1e-30)
    is_aligned = bool(cosine > 0.98 or not expected.gradient.any())
    return is_aligned and _compute_relative_error(actual.logits, expected.logits) <= 0.01


def _has_similar_ascent(
    actual: Response, expected: Response, original: nn.Module, images: Batch
) -> bool:
    """Return whether the `actual` gradient ascends `original` nearly as far as the `expected`.

    They need not be aligned: rounding flips only the ReLUs that any step would flip too.
    """

    @torch.no_grad()
    def run_original(batch: Batch) -> Tensor:
        with rng.use_seed(0, images.device):
            return compute_logits(original, batch)

    if not _compute_relative_error(actual.logits, expected.logits) <= 0.2:  # `not` also rejects NaN
        return False
    ascent, expected_ascent = (
        measure_ascent(run_original, images, response.gradient, [_STEP_SIZE])
        for response in (actual, expected)
    )
    return ascent >= MIN_ASCENT_RATIO * max(0, expected_ascent)


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the L2 error of the logits, relative to the norm of the centred `expected` logits."""
    scale = (expected - expected.mean(1, keepdim=True)).norm()
    return float((actual - expected).norm() / scale.clamp_min(1e-30))

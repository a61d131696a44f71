"""The texture layer: adaptive instance normalisation (AdaIN) of noise in each pooling field."""

from functools import lru_cache
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveate.core import rng
from foveate.core.errors import require, require_choice, require_range
from foveate.core.tracing import is_traced
from foveate.foveations.texture.fields import PoolingFields, compute_log_polar_fields

Control = Literal["random", "fixed"]
_VARIANCE_EPSILON = 1e-5
_CPU_CHUNK_ELEMENTS = 700_000  # feature values per chunk, which then fits in the CPU's cache


class TextureTransform(nn.Module):
    """Blends an image's features with noise features that have their local mean and deviation.

    `layer(features, noise_features)` maps two NCHW tensors of equal shape to one of that shape.

    Args:
        scale: Growth of the pooling fields with eccentricity, in [0.1, 2].
        fixation: (x, y) of the fovea, as fractions of the feature map in [0, 1].
        strength: Non-negative multiplier of the paper's blending weight.
        control: Shuffles the change within each field, over channels and cells. `random` uses a
            new permutation for each image and pass, and `fixed` always uses the same one.
        seed: Seed of the `fixed` control's permutation and noise, stored in the state dict.

    Raises:
        FoveateError: If a setting is out of range, or the two feature maps differ in shape.
    """

    key: Tensor

    def __init__(
        self,
        scale: float = 0.4,
        *,
        fixation: tuple[float, float] = (0.5, 0.5),
        strength: float = 1.0,
        control: Control | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_range("The texture's scale", scale, 0.1, 2)
        require_range("The texture's strength", strength, 0)
        require_choice("control", control, (None, "random", "fixed"))
        for coordinate in fixation:
            require_range("Each coordinate of fixation", coordinate, 0, 1)
        self.scale, self.fixation, self.strength = scale, (fixation[0], fixation[1]), strength
        self.control = control
        self.register_buffer("key", torch.tensor([rng.hash_to_key("texture", seed)]))
        self._cache = _OperatorCache()

    def compute_fields(self, size: tuple[int, int]) -> PoolingFields:
        return compute_log_polar_fields(size, self.scale, self.fixation)

    def keys_for(self, features: Tensor, keys: Tensor | None) -> Tensor:
        """Return the (N,) `keys`, new ones if None, or the `fixed` control's one stored key."""
        if self.control == "fixed":
            return self.key.to(features.device)
        return rng.generate_keys(features.shape[0], features.device) if keys is None else keys

    def forward(
        self, features: Tensor, noise_features: Tensor, keys: Tensor | None = None
    ) -> Tensor:
        require(
            features.ndim == 4 and features.shape == noise_features.shape,
            "features and noise_features must be NCHW tensors of equal shape, got "
            f"{tuple(features.shape)} and {tuple(noise_features.shape)}.",
        )
        _, channels, height, width = features.shape
        dtype = torch.promote_types(features.dtype, torch.float32)
        settings = self.scale, self.fixation, self.strength
        operators = self._cache.get_operators((height, width), *settings, features.device, dtype)
        is_chunked = not (features.is_cuda or is_traced())
        chunk_size = max(1, _CPU_CHUNK_ELEMENTS // (channels * height * width))
        chunks = (x.split(chunk_size) if is_chunked else [x] for x in (features, noise_features))
        keys = rng.derive_keys(self.keys_for(features, keys), "shuffle") if self.control else None
        outputs = []
        for index, (content, noise) in enumerate(zip(*chunks, strict=True)):
            content, noise = _flatten_cells(content, dtype), _flatten_cells(noise, dtype)
            delta = operators.compute_delta(content, noise)
            if keys is not None:
                has_chunk_keys = is_chunked and self.control == "random"
                chunk_keys = keys.split(chunk_size)[index] if has_chunk_keys else keys
                delta = operators.shuffle_delta(delta.unflatten(1, (-1, channels)), chunk_keys)
            blended = content + delta
            if blended.requires_grad and not is_traced():
                blended.register_hook(torch.Tensor.contiguous)  # mixed memory layouts are slow
            blended = blended.to(features.dtype).view(height, width, -1, channels)
            outputs.append(blended.permute(2, 0, 1, 3))
        output = outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)
        return output.permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, strength={self.strength}, control={self.control}"


def _flatten_cells(features: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert (N, C, H, W) `features` to a contiguous (H * W, N * C) matrix."""
    cells_first = features.permute(2, 3, 0, 1).to(dtype, memory_format=torch.contiguous_format)
    return cells_first.flatten(0, 1).flatten(1).contiguous()


class _FieldOperators:
    """The pooling fields as sparse operators on matrices with one row per cell."""

    def __init__(
        self,
        size: tuple[int, int],
        scale: float,
        fixation: tuple[float, float],
        strength: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        # The operators outlive the call that builds them, so they must not inherit its modes.
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            fields = compute_log_polar_fields(size, scale, fixation)
            masks = fields.masks.flatten(1).to(device, dtype)
            cell_counts = masks.sum(1, keepdim=True)
            self.field_indices = fields.field_indices.flatten().to(device)
            self.sorted_positions = self.field_indices.argsort(stable=True).argsort()
            one_hot = self.field_indices[:, None] == torch.arange(len(masks), device=device)
            self.average = _SparseMatrix(masks / cell_counts.clamp_min(1))  # from cells to fields
            self.broadcast = _SparseMatrix(one_hot.to(dtype))  # from fields to cells
            self.bessel_correction = cell_counts / (cell_counts - 1).clamp_min(1)
            alpha = (strength * fields.alpha.to(device, dtype)).clamp_max(1)
            self.alpha = alpha[self.field_indices, None]

    def compute_delta(self, content: Tensor, noise: Tensor) -> Tensor:
        """Return alpha * (`noise` renormalised to each field's content statistics - `content`)."""
        content, content_mean, content_std = self._compute_moments(content)
        noise, noise_mean, noise_std = self._compute_moments(noise)
        gain = content_std / noise_std
        offset = self.broadcast @ (content_mean - gain * noise_mean)
        return torch.addcmul(offset, self.broadcast @ gain, noise).sub_(content).mul_(self.alpha)

    def _compute_moments(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `values` shifted to avoid cancellation, and their per-field mean and deviation."""
        values = values - values.detach()[len(values) // 2]
        mean = self.average @ values
        variance = (self.average @ values.square() - mean.square()).clamp_min(0)
        return values, mean, (variance * self.bessel_correction + _VARIANCE_EPSILON).sqrt()

    def shuffle_delta(self, delta: Tensor, keys: Tensor) -> Tensor:
        """Permute (cells, N, C) `delta` within each field, by sorting on (field, random bits)."""
        cells, count, channels = delta.shape
        bits = rng.get_nth_key(keys[:, None], torch.arange(cells * channels, device=keys.device))
        bits = bits.view(-1, cells, channels) & (2**40 - 1) | self.field_indices[:, None] << 40
        sources = bits.flatten(1).argsort(1).view_as(bits)[:, self.sorted_positions].flatten(1)
        shuffled = delta.transpose(0, 1).flatten(1).gather(1, sources.expand(count, -1))
        return shuffled.view(count, cells, channels).transpose(0, 1).flatten(1)


class _OperatorCache:
    """A layer's recently used operators, which depend on nothing but their arguments.

    Copies of the layer share it and pickles omit its contents. It is not a dict, because the check
    for stateful models would take a new entry for a change of state.
    """

    def __init__(self) -> None:
        self._create_operators = lru_cache(maxsize=16)(_FieldOperators)

    @torch.compiler.disable
    def get_operators(self, *arguments: Any) -> _FieldOperators:
        return self._create_operators(*arguments)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class _SparseMatrix:
    """A constant matrix and its transpose: `embedding_bag`'s backward would sort on every call."""

    def __init__(self, dense: Tensor) -> None:
        self.dense = dense
        self.csr, self.transposed_csr = _convert_to_csr(dense), _convert_to_csr(dense.T)

    def __matmul__(self, other: Tensor) -> Tensor:
        if is_traced():  # other runtimes have no fast `embedding_bag`
            return self.dense @ other
        return _SparseMatmul.apply(other, self.csr, self.transposed_csr)


def _convert_to_csr(dense: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = (indices.contiguous() for indices in dense.nonzero().unbind(1))
    counts = dense.count_nonzero(1)
    return columns, counts.cumsum(0) - counts, dense[rows, columns]


class _SparseMatmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, other: Tensor, csr: Any, transposed_csr: Any) -> Tensor:
        context.backward_matrices = transposed_csr, csr
        indices, offsets, weights = csr
        other = other.detach().contiguous()  # detaching selects the forward-only kernel
        return F.embedding_bag(indices, other, offsets, mode="sum", per_sample_weights=weights)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _SparseMatmul.apply(gradient, *context.backward_matrices), None, None

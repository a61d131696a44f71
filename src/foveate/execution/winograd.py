"""Winograd convolution, with a quarter of the multiplications (Lavin and Gray 2016).

Torch's CPU backend convolves directly. Here each 4 x 4 output tile is an elementwise product of 36
coefficients with the kernel's. The input and output transforms are sparse, so they run as
`embedding_bag`; the rest is a matrix product.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_COEFFICIENT_COUNT = 36
_TILES_PER_CHUNK = 1024  # so that their coefficients fit in the CPU cache
_TRANSFORM_COST = 2000  # of either transform for one channel of one tile, in multiplications
# F(4, 3) in one dimension: the transforms of six inputs, three weights (x 24) and four outputs.
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OUTPUT = [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]

SparseMatrix = tuple[Tensor, Tensor, Tensor]  # CSR: column indices, row offsets and values


@dataclass(frozen=True)
class _Tiling:
    """The division of an input or output feature map into tiles."""

    height: int
    width: int
    padding: int
    is_output: bool

    @cached_property
    def tiles(self) -> Tensor:
        """(tiles, 36 or 16) pixel indices, with -1 outside the feature map."""
        height, width, pad = self.height, self.width, self.padding
        side = 4 if self.is_output else 6
        right, bottom = (pad + -(length + 2 * pad - side) % 4 for length in (width, height))
        pixels = torch.arange(height * width, dtype=torch.int32).view(height, width)
        padded = F.pad(pixels, (pad, right, pad, bottom), value=-1)
        return padded.unfold(0, side, 4).unfold(1, side, 4).reshape(-1, side * side)

    @cached_property
    def entries(self) -> tuple[Tensor, ...]:
        """The tile, coefficient, pixel and value of each nonzero in one image's transform."""
        values = _expand_to_2d(_OUTPUT if self.is_output else _INPUT) * (self.tiles >= 0)[:, None]
        tile, coefficient, offset = values.nonzero().unbind(1)
        pixel = self.tiles[tile, offset]
        return tile.int(), coefficient.int(), pixel, values[tile, coefficient, offset]

    @cached_property
    def entries_by_pixel(self) -> tuple[Tensor, ...]:
        order = self.entries[2].argsort(stable=True)
        return tuple(column[order] for column in self.entries)

    def build_encoder(self, image_count: int) -> SparseMatrix:
        """Return the map from pixels to coefficients ordered by image, tile and coefficient."""
        tile, coefficient, pixel, value = self.entries
        row = tile * _COEFFICIENT_COUNT + coefficient
        row_lengths = row.bincount(minlength=len(self.tiles) * _COEFFICIENT_COUNT)
        return _repeat_matrix(pixel, row_lengths, value, image_count, self.height * self.width)

    def build_decoder(self, image_count: int) -> SparseMatrix:
        """Return the map from products, ordered by coefficient, image and tile, to pixels."""
        tile, coefficient, pixel, value = self.entries_by_pixel
        column = coefficient * image_count * len(self.tiles) + tile
        return _repeat_matrix(column, pixel.bincount(), value, image_count, len(self.tiles))


class IndexCache:
    """The recently used sparse transforms, shared by the layers of one network."""

    def __init__(self) -> None:
        self.get_tiling = lru_cache(32)(_Tiling)
        self.get_encoder = lru_cache(32)(_Tiling.build_encoder)
        self.get_decoder = lru_cache(32)(_Tiling.build_decoder)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return IndexCache, ()


class WinogradConv2d(nn.Module):
    """A frozen convolution that uses Winograd's algorithm on inputs where it is clearly faster."""

    def __init__(self, conv: nn.Conv2d, cache: IndexCache) -> None:
        super().__init__()
        self.conv, self.cache = conv, cache

    def forward(self, features: Tensor) -> Tensor:
        padding, (height, width) = int(self.conv.padding[0]), features.shape[2:]
        output_size = height + 2 * padding - 2, width + 2 * padding - 2
        if not _is_faster(self.conv, *output_size):
            return self.conv(features)
        source = self.cache.get_tiling(height, width, padding, is_output=False)
        target = self.cache.get_tiling(*output_size, padding=0, is_output=True)
        return _Convolve.apply(features, self._kernels, self.conv.bias, source, target, self.cache)

    @cached_property
    def _kernels(self) -> Tensor:
        """(36, in_channels, out_channels) transformed weights."""
        weight = self.conv.weight.permute(2, 3, 1, 0)
        return torch.tensordot(_expand_to_2d(_KERNEL) / 24**2, weight.flatten(0, 1), 1)


def is_winograd_applicable(conv: nn.Conv2d) -> bool:
    """Return whether `conv`, which must be dense, undilated and zero-padded, is wide and 3 x 3."""
    is_supported = conv.kernel_size == (3, 3) and conv.stride == (1, 1)
    return is_supported and conv.padding in ((0, 0), (1, 1)) and _is_faster(conv, 4, 4)


def _is_faster(conv: nn.Conv2d, height: int, width: int) -> bool:
    """Return whether direct convolution costs over 1.4 times as much, for this output size."""
    pair_count = conv.in_channels * conv.out_channels
    tile_cost = 36 * pair_count + _TRANSFORM_COST * (conv.in_channels + conv.out_channels)
    tile_count = math.ceil(height / 4) * math.ceil(width / 4)
    return 9 * height * width * pair_count > 1.4 * tile_count * tile_cost


class _Convolve(torch.autograd.Function):
    """The backward pass is the forward pass with the tilings swapped and the kernels transposed."""

    @staticmethod
    def forward(
        context: Any,
        features: Tensor,
        kernels: Tensor,
        bias: Tensor | None,
        source: _Tiling,
        target: _Tiling,
        cache: IndexCache,
    ) -> Tensor:
        context.backward_arguments = kernels.mT, None, target, source, cache
        _, in_channels, out_channels = kernels.shape
        shape = len(features), out_channels, target.height, target.width
        output = torch.empty(shape, memory_format=torch.channels_last)
        chunk_count = math.ceil(len(features) / max(1, _TILES_PER_CHUNK // len(source.tiles)))
        chunks = zip(features.detach().chunk(chunk_count), output.chunk(chunk_count), strict=True)
        for chunk, output_chunk in chunks:
            pixels = chunk.permute(0, 2, 3, 1).reshape(-1, in_channels)
            tiles = _multiply_sparse(cache.get_encoder(source, len(chunk)), pixels)
            products = tiles.view(-1, _COEFFICIENT_COUNT, in_channels).transpose(0, 1) @ kernels
            if bias is not None:
                products[7] += bias  # this coefficient adds equally to every pixel of a tile
            pixels = _multiply_sparse(cache.get_decoder(target, len(chunk)), products.flatten(0, 1))
            output_chunk.permute(0, 2, 3, 1).view_as(pixels).copy_(pixels)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Convolve.apply(gradient, *context.backward_arguments), *[None] * 5


def _multiply_sparse(matrix: SparseMatrix, dense: Tensor) -> Tensor:
    indices, offsets, values = matrix
    return F.embedding_bag(
        indices, dense.contiguous(), offsets, mode="sum", per_sample_weights=values
    )


def _repeat_matrix(
    columns: Tensor, row_lengths: Tensor, values: Tensor, image_count: int, stride: int
) -> SparseMatrix:
    """Repeat one image's matrix for `image_count` images, whose columns are `stride` apart."""
    image = torch.arange(image_count, dtype=torch.int32)[:, None]
    offsets = (row_lengths.cumsum(0) - row_lengths).int() + image * len(columns)
    return (columns + image * stride).flatten(), offsets.flatten(), values.repeat(image_count)


def _expand_to_2d(transform: list[list[int]]) -> Tensor:
    return torch.kron(*[torch.tensor(transform).float()] * 2)

"""Converting an `ExportedProgram` to ONNX, with decompositions of unsupported operators."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from foveate.core.errors import FoveateError, require

try:
    import onnx
    import onnxruntime
except ImportError as error:
    raise FoveateError("ONNX export requires the onnx extra: pip install '.[onnx]'.") from error

_aten = torch.ops.aten


def serialize_onnx(program: ExportedProgram, metadata: str) -> tuple[bytes, Callable[..., Tensor]]:
    """Return the file's content, and a function that runs that content in onnxruntime."""
    input_names = list(map(str, program.graph_signature.user_inputs))
    converted: Any = torch.onnx.export(
        program.run_decompositions(DECOMPOSITIONS),
        input_names=input_names,
        output_names=["scores"],
        opset_version=18,  # the first with bitwise operators
        verbose=False,
    )
    model = converted.model_proto
    for value_info in (*model.graph.input, *model.graph.output):
        value_info.type.tensor_type.shape.dim[0].dim_param = "batch"
    _remove_annotations(model.graph)
    onnx.helper.set_model_props(model, {"foveate": metadata})
    require(model.ByteSize() < 2**31, "The model exceeds ONNX's 2 GiB limit. Export it as .pt2.")
    content, options = model.SerializeToString(), onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal errors only
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run_file(*inputs: Tensor) -> Tensor:
        arrays = {name: tensor.numpy() for name, tensor in zip(input_names, inputs, strict=True)}
        (scores,) = session.run(None, arrays)
        return torch.from_numpy(scores)

    return content, run_file


def _remove_annotations(graph: Any) -> None:
    """Remove node metadata, which has local paths, and shapes, which may have the traced size."""
    del graph.value_info[:]
    for node in graph.node:
        del node.metadata_props[:]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _remove_annotations(attribute.g)


def compute_erfinv(values: Tensor) -> Tensor:
    """Return Winitzki's (2008) approximation of erfinv, refined by one Newton step."""
    logarithm = ((1 - values) * (1 + values)).log()
    offset = 2 / (math.pi * 0.147) + logarithm / 2
    guess = values.sign() * ((offset.square() - logarithm / 0.147).sqrt() - offset).relu().sqrt()
    refined = guess - (guess.erf() - values) * guess.square().exp() * (math.sqrt(math.pi) / 2)
    return refined.where(values.abs() < 0.9999, guess)  # beyond it, erf lacks the precision


def _select_kth(values: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    smallest = values.topk(k, dim, largest=False)
    selected = (tensor.narrow(dim, k - 1, 1) for tensor in smallest)
    return tuple(tensor if keepdim else tensor.squeeze(dim) for tensor in selected)


def _select_median(values: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    """Select the median; for an even count, the lower middle value, as in torch."""
    return _select_kth(values, (values.shape[dim] + 1) // 2, dim, keepdim)


def _select_nanmedian(values: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    is_number = ~values.isnan()
    rank = (is_number.sum(dim, keepdim=True) - 1).clamp_min(0) // 2
    indices = values.where(is_number, torch.inf).argsort(dim).gather(dim, rank)
    return _gather_with_indices(values, dim, indices, keepdim)


def _select_mode(values: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    """Select the mode; among equally frequent values, the smallest, as in torch."""
    dim %= values.ndim
    ordered, order = values.sort(dim)
    counts = (ordered.unsqueeze(dim) == ordered.unsqueeze(dim + 1)).sum(dim)
    last_of_run = counts.argmax(dim, keepdim=True) + counts.amax(dim, keepdim=True) - 1
    return _gather_with_indices(values, dim, order.gather(dim, last_of_run), keepdim)


def _gather_with_indices(
    values: Tensor, dim: int, indices: Tensor, keepdim: bool
) -> tuple[Tensor, ...]:
    selected = values.gather(dim, indices), indices
    return tuple(tensor if keepdim else tensor.squeeze(dim) for tensor in selected)


def _search_sorted(
    boundaries: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Count the boundaries below each value. Their order is irrelevant, so `sorter` is unused."""
    boundaries = boundaries if boundaries.ndim == 1 else boundaries.unsqueeze(-2)
    compare = torch.le if right or side == "right" else torch.lt
    counts = compare(boundaries, values.unsqueeze(-1)).sum(-1)
    return counts.int() if out_int32 else counts


def _sort_stably(
    values: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> tuple[Tensor, ...]:
    """Sort with TopK, which is stable in ONNX."""
    return tuple(values.topk(values.shape[dim], dim, largest=descending))


def _select_running_maximum(values: Tensor, dim: int, sign: int = 1) -> tuple[Tensor, ...]:
    """Compute cummax, or cummin if `sign` is -1. Ties select the last index, as in torch."""
    length = values.shape[dim]
    reversed_prefixes = _expand_prefixes(sign * values, dim, -torch.inf).flip(-1)
    indices = (length - 1 - reversed_prefixes.argmax(-1)).movedim(-1, dim)
    return _gather_with_indices(values, dim, indices, True)


def _multiply_cumulatively(values: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    return _expand_prefixes(values, dim, 1.0).prod(-1).movedim(-1, dim).to(dtype or values.dtype)


def _expand_prefixes(values: Tensor, dim: int, padding: float) -> Tensor:
    """Return (..., length, length): row `i` is `i + 1` values along `dim`, then `padding`."""
    indices = torch.arange(values.shape[dim])
    return values.movedim(dim, -1).unsqueeze(-2).where(indices <= indices[:, None], padding)


def _roll_dynamically(values: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Roll by shifts that are computed at run time. The exporter translates constant shifts."""
    if not dims or all(isinstance(shift, int) for shift in shifts):
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        length = values.shape[dim]
        values = values.index_select(dim, (torch.arange(length) - shift) % length)
    return values


def _compute_distances(first: Tensor, second: Tensor, p: float = 2, _: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), p, -1)


def _copy_with_broadcast(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Copy with broadcasting, which the exporter's translation omits."""
    return source.to(target.dtype).expand(target.shape).clone()


def _index_with_int64(values: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Convert int32 indices, which ONNX does not support, to int64."""
    if torch.int32 not in (index.dtype for index in indices if index is not None):
        return NotImplemented
    converted = [i.long() if i is not None and i.dtype == torch.int32 else i for i in indices]
    return _aten.index.Tensor(values, converted)


# Operators that the ONNX exporter lacks or mistranslates.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    _aten.erfinv.default: compute_erfinv,
    _aten.kthvalue.default: _select_kth,
    _aten.median.dim: _select_median,
    _aten.median.default: lambda values: _select_median(values.flatten(), 0)[0],
    _aten.nanmedian.dim: _select_nanmedian,
    _aten.nanmedian.default: lambda values: _select_nanmedian(values.flatten(), 0)[0],
    _aten.mode.default: _select_mode,
    _aten.sort.stable: _sort_stably,
    _aten.cummax.default: _select_running_maximum,
    _aten.cummin.default: partial(_select_running_maximum, sign=-1),
    _aten.cumprod.default: _multiply_cumulatively,
    _aten.roll.default: _roll_dynamically,
    _aten.copy.default: _copy_with_broadcast,
    _aten.index.Tensor: _index_with_int64,
    _aten.hypot.default: lambda first, second: (first.square() + second.square()).sqrt(),
    _aten.cdist.default: _compute_distances,
    _aten.searchsorted.Tensor: _search_sorted,
    _aten.bucketize.Tensor: lambda values, bins, **kwargs: _search_sorted(bins, values, **kwargs),
}

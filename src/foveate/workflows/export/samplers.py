"""Torch's random operators as deterministic functions of a seed for each image."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from foveate.core import rng

Arguments = dict[str, Any]  # by their names in the operator's schema
_SELU_SATURATION = 1.7580993408473766  # alpha dropout sets dropped values to the negative of this
_GAMMA_ROUNDS = 6  # each accepts over 95% of its proposals
_POISSON_THRESHOLD, _POISSON_TERMS = 16.0, 48


class RandomStream:
    """The random numbers of one operator. Each of `seeds` generates an equal number of rows."""

    def __init__(self, seeds: Tensor, operator_index: int) -> None:
        self.seeds, self.operator_index = seeds, operator_index
        self.call_count = 0

    def sample_words(self, shape: Sequence[int]) -> Tensor:
        """Return random int64 values, independent of those of earlier calls."""
        self.call_count += 1
        keys = self.seeds ^ rng.hash_to_key("operator", self.operator_index, self.call_count)
        words_per_seed = shape[0] // keys.shape[0] * math.prod(shape[1:]) if shape else 1
        return rng.get_nth_key(keys[:, None], torch.arange(words_per_seed)).reshape(shape)

    def sample_uniform(self, shape: Sequence[int], low: float = 0, high: float = 1) -> Tensor:
        return low + (high - low) * rng.bits_to_uniform(self.sample_words(shape))

    def sample_exponential(self, shape: Sequence[int]) -> Tensor:
        return -rng.bits_to_uniform(self.sample_words(shape)).log()

    def sample_normal(self, shape: Sequence[int]) -> Tensor:
        """Apply the Box-Muller transform to the two halves of each word."""
        words = self.sample_words(shape)
        radius = (-2 * rng.bits_to_uniform(words).log()).sqrt()
        return radius * (2 * math.pi * rng.bits_to_uniform(words >> 32)).cos()


def sample_operator(name: str, arguments: Arguments, stream: RandomStream) -> Any:
    """Return the output of the out-of-place aten operator `name`, or None if it is unsupported."""
    values: Any = arguments.get("self", arguments.get("input"))
    match name:
        case "rand" | "rand_like" | "uniform":
            low, high = arguments.get("from", 0), arguments.get("to", 1)
            return stream.sample_uniform(_get_shape(arguments), low, high)
        case "randn" | "randn_like" | "normal" | "normal_functional":
            noise = stream.sample_normal(_get_shape(arguments))
            return arguments.get("mean", 0) + arguments.get("std", 1) * noise
        case "log_normal":
            return sample_operator("normal", arguments, stream).exp()
        case "randint" | "randint_like" | "random":
            return _sample_integers(stream, arguments)
        case "randperm":
            return stream.sample_uniform([arguments["n"]]).argsort()
        case "bernoulli":
            return stream.sample_uniform(_get_shape(arguments)) < arguments.get("p", values)
        case "multinomial":
            return _sample_multinomial(stream, arguments)
        case "poisson":
            return _sample_poisson(stream, values)
        case "_standard_gamma":
            return _sample_gamma(stream, values)
        case "exponential":
            return stream.sample_exponential(values.shape) / arguments["lambd"]
        case "geometric":
            return (stream.sample_exponential(values.shape) / -math.log1p(-arguments["p"])).ceil()
        case "cauchy":
            angles = stream.sample_uniform(values.shape, -math.pi / 2, math.pi / 2)
            return arguments["median"] + arguments["sigma"] * angles.tan()
        case "rrelu":
            slopes = stream.sample_uniform(values.shape, arguments["lower"], arguments["upper"])
            return values.where(values >= 0, values * slopes)
        case "dropout" | "native_dropout" | "alpha_dropout":
            return _apply_dropout(stream, values, arguments["p"], values.shape, "alpha" in name)
        case "feature_dropout" | "feature_alpha_dropout":
            shape = (*values.shape[:2], *[1] * (values.ndim - 2))
            return _apply_dropout(stream, values, arguments["p"], shape, "alpha" in name)
        case "scaled_dot_product_attention":
            return _apply_attention(stream, arguments)
    return None


def _get_shape(arguments: Arguments) -> Sequence[int]:
    if "size" in arguments:
        return arguments["size"]
    tensors = (value for value in arguments.values() if isinstance(value, Tensor))
    return torch.broadcast_shapes(*(tensor.shape for tensor in tensors))


def _sample_integers(stream: RandomStream, arguments: Arguments) -> Tensor:
    low: Any = arguments.get("low", arguments.get("from", 0))
    if (high := arguments.get("high", arguments.get("to"))) is None:
        high = _get_integer_limit(arguments["self"].dtype)
    return low + (stream.sample_words(_get_shape(arguments)) & (2**63 - 1)) % (high - low)


def _get_integer_limit(dtype: torch.dtype) -> int:
    """Return the default exclusive upper bound of `Tensor.random_`."""
    if dtype.is_floating_point:
        return round(2 / torch.finfo(dtype).eps) + 1
    return 2 if dtype == torch.bool else min(torch.iinfo(dtype).max + 1, 2**63 - 1)


def _sample_multinomial(stream: RandomStream, arguments: Arguments) -> Tensor:
    """Select the categories with the largest ratio of weight to an exponential variable."""
    weights, count = arguments["self"], arguments["num_samples"]
    if not arguments["replacement"]:
        return (weights / stream.sample_exponential(weights.shape)).topk(count).indices
    shape = (*weights.shape[:-1], count, weights.shape[-1])
    return (weights.unsqueeze(-2) / stream.sample_exponential(shape)).argmax(-1)


def _sample_poisson(stream: RandomStream, rate: Tensor) -> Tensor:
    """Sample by inverting the CDF or, for a large rate, by its normal expansion (Giles 2016)."""
    small, large = rate.clamp(1e-30, _POISSON_THRESHOLD), rate.clamp_min(_POISSON_THRESHOLD)
    counts = torch.arange(_POISSON_TERMS).float()
    log_factorials = counts.clamp_min(1.0).log().cumsum(0)
    masses = (counts * small.log()[..., None] - small[..., None] - log_factorials).exp()
    inverted = (masses.cumsum(-1) < stream.sample_uniform(rate.shape)[..., None]).sum(-1)
    normal, root = stream.sample_normal(rate.shape), large.sqrt()
    correction = (2 + normal**2) / 6 - (2 * normal + normal**3) / (72 * root)
    expanded = (large + root * normal + correction).floor().relu()
    return torch.where(rate < _POISSON_THRESHOLD, inverted.to(rate.dtype), expanded)


def _sample_gamma(stream: RandomStream, concentration: Tensor) -> Tensor:
    """Run Marsaglia and Tsang's (2000) rejection sampler for `concentration + 1`, and rescale."""
    shape, offset = (*concentration.shape, _GAMMA_ROUNDS), concentration[..., None] + 2 / 3
    normal = stream.sample_normal(shape)
    proposals = (1 + normal / (9 * offset).sqrt()).clamp_min(1e-10) ** 3
    log_ratio = normal**2 / 2 + offset * (1 - proposals + proposals.log())
    first_accepted = (log_ratio > -stream.sample_exponential(shape)).float().argmax(-1, True)
    rescaling = stream.sample_uniform(concentration.shape) ** (1 / concentration)
    samples = (offset * proposals).gather(-1, first_accepted).squeeze(-1) * rescaling
    return samples.clamp_min(torch.finfo(torch.float32).tiny)


def _apply_dropout(
    stream: RandomStream, values: Tensor, p: float, shape: Sequence[int], is_alpha: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the output, and the mask of retained elements, which has `shape`."""
    mask = stream.sample_uniform(shape) > p
    if p == 1:
        return values * 0, mask
    if not is_alpha:
        return values * mask / (1 - p), mask
    deviation = math.sqrt((1 - p) * (1 + p * _SELU_SATURATION**2))
    return (values.where(mask, -_SELU_SATURATION) + p * _SELU_SATURATION) / deviation, mask


def _apply_attention(stream: RandomStream, arguments: Arguments) -> Tensor:
    """Apply dropout to the attention weights, obtained by attending to an identity matrix."""
    values = arguments["value"]
    identity = torch.eye(values.shape[-2], dtype=values.dtype).expand(*values.shape[:-1], -1)
    overrides: Arguments = {"value": identity, "dropout_p": 0.0}
    weights = F.scaled_dot_product_attention(**arguments | overrides)
    if arguments["enable_gqa"]:
        values = values.repeat_interleave(weights.shape[-3] // values.shape[-3], -3)
    weights, _ = _apply_dropout(stream, weights, arguments["dropout_p"], weights.shape)
    return weights @ values

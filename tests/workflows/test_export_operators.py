"""The operators that export replaces, compared with torch's own."""

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toys import PROPERTY_SETTINGS, WrappedModel

from foveate import FoveateError
from foveate.workflows.export.onnx import DECOMPOSITIONS, compute_erfinv
from foveate.workflows.export.seeding import (
    SeededGraph,
    has_random_operators,
    remove_unused_random_operators,
)

aten = torch.ops.aten
WEIGHTS = torch.tensor([0.1, 0.0, 0.6, 0.3])


def sample_in_blocks(x):
    with torch.enable_grad():
        first = torch.rand_like(x)
    with torch.autocast("cpu", enabled=False):
        return first + torch.rand_like(x)


def sample_attention(x):
    rows = (x[:, None, :, None] * WEIGHTS[:, None]).repeat(1, 2, 1, 1)
    options = {"dropout_p": 0.4, "is_causal": True, "enable_gqa": True}
    return F.scaled_dot_product_attention(rows, rows[:, :1], rows[:, :1], **options)[:, 1, :, 0]


# Each maps ones of shape (N, 4) to N independent rows.
SAMPLERS = {
    "rand": lambda x: torch.rand(x.shape) - torch.rand_like(x),
    "randn": lambda x: torch.randn(x.shape) + torch.randn_like(x),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-2, 3),
    "normal_ on a view": lambda x: (copy := x.clone(), copy[:, 1:3].normal_(2, 3))[0],
    "normal": lambda x: torch.normal(WEIGHTS, x * 2),
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "random_": lambda x: torch.empty_like(x, dtype=torch.uint8).random_(),
    "bernoulli": lambda x: torch.bernoulli(x * WEIGHTS),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.2) + x.clone().bernoulli_(WEIGHTS),
    "multinomial": lambda x: torch.multinomial(x * WEIGHTS, 2),
    "with replacement": lambda x: torch.multinomial(x * WEIGHTS, 5, replacement=True),
    "poisson": lambda x: torch.poisson(x * torch.tensor([0.0, 0.5, 15.9, 16.0])),
    "exponential_": lambda x: x.clone().exponential_(3),
    "geometric_": lambda x: x.clone().geometric_(0.3),
    "cauchy_": lambda x: x.clone().cauchy_(1, 2),
    "log_normal_": lambda x: x.clone().log_normal_(0.5, 0.3),
    "gamma": lambda x: torch._standard_gamma(x * torch.tensor([0.2, 1.0, 3.0, 50.0])),
    "rrelu": lambda x: F.rrelu(x * (WEIGHTS - 0.2), training=True),
    "dropout": lambda x: F.dropout(x.clone(), 0.3, inplace=True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "dropout2d": lambda x: F.dropout2d(x.view(-1, 1, 2, 2), 0.3).sum(3)[:, 0],
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "attention": sample_attention,
    "blocks": sample_in_blocks,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.rand_like, torch.randn_like, (x,)),
}


def trace_function(function):
    model, shapes = WrappedModel(nn.Identity(), function), ({0: torch.export.Dim("batch")},)
    with torch.no_grad():
        return torch.export.export(model, (torch.ones(3, 4),), dynamic_shapes=shapes)


@pytest.mark.parametrize("name", SAMPLERS)
def test_seeded_operator_matches_torch_distribution(name):
    ones, graph = torch.ones(20_000, 4), SeededGraph(trace_function(SAMPLERS[name]).module())
    with torch.random.fork_rng():
        generator_state = torch.manual_seed(0).get_state()
        actual = graph(ones, torch.arange(len(ones)))
        assert torch.equal(torch.get_rng_state(), generator_state)
        expected = SAMPLERS[name](ones)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    # The sum of a row shows a dependence between its columns.
    samples = (torch.cat([rows, rows.sum(1, keepdim=True)], 1) for rows in (actual, expected))
    rounded = (rows.double().round(decimals=4).numpy() for rows in samples)
    assert scipy.stats.ks_2samp(*rounded, method="asymp").pvalue.min() > 1e-4


def test_sample_shared_by_batch_uses_first_seed():
    graph = SeededGraph(trace_function(lambda x: x * torch.randperm(4)).module())
    results = [graph(torch.ones(4, 4), torch.tensor([seed, 1, 2, 3])) for seed in range(200)]
    assert all(len(result.unique(dim=0)) == 1 for result in results)
    assert len({tuple(result[0].tolist()) for result in results}) == 24
    assert all(sorted(result[0].tolist()) == [0, 1, 2, 3] for result in results)


@pytest.mark.parametrize(
    ("function", "is_random"),
    [
        (lambda x: F.dropout(x, 0.5, training=False) + F.dropout(x, 0.0) + F.rrelu(x), False),
        (lambda x: (torch.rand(2).mul_(2).unbind(), x + 1)[1], False),
        (lambda x: (copy := x + 1, copy[:, 0].add_(torch.rand(())))[0], True),
    ],
)
def test_only_random_operators_that_reach_the_output_remain(function, is_random):
    graph = trace_function(function).graph
    remove_unused_random_operators(graph)
    assert has_random_operators(graph) == is_random


def test_unsupported_random_operator_error_names_the_operator():
    def sample(x):
        return aten.rrelu_with_noise(-x, torch.empty_like(x), training=True)

    with pytest.raises(FoveateError, match=r"aten\.rrelu_with_noise"):
        SeededGraph(trace_function(sample).module())(torch.ones(2, 4), torch.arange(2))


def test_erfinv_decomposition_is_accurate_in_the_tails():
    values = torch.cat([torch.linspace(-0.9999, 0.9999, 9999), torch.tensor([1 - 2**-23])])
    torch.testing.assert_close(compute_erfinv(values), values.erfinv(), atol=3e-4, rtol=2e-3)


@PROPERTY_SETTINGS
@given(st.integers(0, 2**31), st.integers(-3, 2), st.booleans())
def test_decomposition_matches_torch(seed, dim, flag):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-2, 3, (3, 4, 6), generator=generator).float()  # with many ties
    with_nan, boundaries = values.where(values != 2, torch.nan), torch.tensor([-1, 0, 0.5])
    calls = [
        (aten.kthvalue.default, (values, 2, dim, flag), {}),
        (aten.median.dim, (values, dim, flag), {}),
        (aten.median.default, (values,), {}),
        (aten.nanmedian.dim, (with_nan, dim, flag), {}),
        (aten.nanmedian.default, (with_nan,), {}),
        (aten.mode.default, (values, dim, flag), {}),
        (aten.sort.stable, (values,), {"stable": True, "dim": dim, "descending": flag}),
        (aten.cummax.default, (values, dim), {}),
        (aten.cummin.default, (values, dim), {}),
        (aten.cumprod.default, (values, dim), {}),
        (aten.hypot.default, (values, values.flip(0)), {}),
        (aten.cdist.default, (values, values.flip(0), 1 + flag), {}),
        (aten.copy.default, (values, values[0, 0].long()), {}),
        (aten.index.Tensor, (values, [None, values[0].int()]), {}),
        (aten.searchsorted.Tensor, (values.sort().values, values), {"right": flag}),
        (aten.bucketize.Tensor, (values, boundaries), {"right": flag, "out_int32": flag}),
    ]
    for operator, args, kwargs in calls:
        actual, expected = DECOMPOSITIONS[operator](*args, **kwargs), operator(*args, **kwargs)
        if isinstance(expected, tuple):  # any index of a tied value is valid
            (actual, indices), expected = actual, expected[0]
            if indices.ndim < values.ndim:
                indices = indices.unsqueeze(dim)
            selected = args[0].gather(dim, indices).view_as(expected)
            torch.testing.assert_close(selected, expected, equal_nan=True, msg=str(operator))
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=str(operator))
    shifts = [torch.tensor(seed % 9 - 4)]
    rolled = DECOMPOSITIONS[aten.roll.default](values, shifts, [dim])
    assert torch.equal(rolled, values.roll(int(shifts[0]), dim))

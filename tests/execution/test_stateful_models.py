"""State that affects a model's output is rejected wherever it is stored; other state is not."""

import copy
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from toys import WrappedModel, compute_boundary_distances, create_linear_problem

import foveate
from foveate import PGD, Adaptive, FoveateError, Runner

CACHE = []
STORE = SimpleNamespace(entries=[])
LAST_QUERY = None


@pytest.fixture
def problem():
    model, images, labels = create_linear_problem(count=8)
    for entries in (CACHE, STORE.entries, ClassCache.entries):
        entries.clear()
    return model, images, labels, compute_boundary_distances(model, images, labels, "linf")


def get_cached_logits(entries, model, images):
    """Return the logits of any earlier query within 0.04, with the current query's gradient."""
    rows = []
    for image, logits in zip(images, model(images), strict=True):
        matches = (cached for query, cached in entries if (query - image).abs().max() < 0.04)
        if (cached := next(matches, None)) is None:
            entries.append((image.detach().clone(), cached := logits.detach()))
        rows.append(cached + (logits - logits.detach()))
    return torch.stack(rows)


class GlobalCache(WrappedModel):
    def forward(self, images):
        return get_cached_logits(CACHE, self.network, images)


class ClassCache(WrappedModel):
    entries = []  # noqa: RUF012

    def forward(self, images):
        return get_cached_logits(self.entries, self.network, images)


class ReboundGlobal(WrappedModel):
    def forward(self, images):
        global LAST_QUERY
        previous, LAST_QUERY = LAST_QUERY, images.detach().clone()
        is_near = previous is not None and previous.shape == images.shape
        return self.network(
            previous if is_near and (previous - images).abs().max() < 0.1 else images
        )


CACHES = {
    "a module-level list": GlobalCache,
    "a class attribute": ClassCache,
    "a rebound global": ReboundGlobal,
    "a global object": lambda model: lambda images: get_cached_logits(STORE.entries, model, images),
    "a default argument": lambda model: lambda x, entries=[]: get_cached_logits(entries, model, x),
}


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("cache", CACHES)
def test_query_cache_is_rejected_and_restored(cache, is_warm, problem):
    model, images, labels, _ = problem
    defended = CACHES[cache](model)
    if is_warm:
        defended(images)
    before = len(CACHE), len(STORE.entries), len(ClassCache.entries)
    for _ in range(2):
        with pytest.raises(FoveateError, match="keeps state"):
            Adaptive(0.05)(defended, images, labels)
    assert (len(CACHE), len(STORE.entries), len(ClassCache.entries)) == before


class DatabaseEntries:
    """A list whose content no snapshot can reach."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table entries (image, logits)")

    def append(self, entry):
        self.database.execute(
            "insert into entries values (?, ?)", [t.numpy().tobytes() for t in entry]
        )

    def __iter__(self):
        for row in self.database.execute("select * from entries").fetchall():
            image, logits = (torch.tensor(np.frombuffer(column, np.float32)) for column in row)
            yield image.view(3, 6, 6), logits


def test_external_cache_fails_a_self_check(problem, short_protocol):
    model, images, labels, _ = problem
    entries = DatabaseEntries()
    result = Adaptive(0.02, effort="quick")(
        lambda x: get_cached_logits(entries, model, x), images, labels
    )
    entries.database.close()
    assert result.accuracy.all()
    assert "no-effect" in result.failed_checks


def test_query_limit_is_rejected(problem):
    model, images, labels, _ = problem
    queries = []
    model.train()

    def limit_queries(batch):
        queries.extend(range(len(batch)))
        return model(batch) * (len(queries) < 150)

    with pytest.raises(FoveateError, match="keeps state"):
        PGD(1e-4, steps=30)(limit_queries, images, labels)
    assert not queries
    assert model.training


def test_external_state_that_changes_an_output_is_rejected(problem):
    model, images, labels, _ = problem
    counter = iter(range(10**6))
    with pytest.raises(FoveateError, match="since the first query"):
        PGD(1e-4, steps=50)(lambda x: model(x) + (next(counter) > 40), images, labels)


class Purifier(WrappedModel):
    """Counts its calls in a buffer, as DiffPure does."""

    def __init__(self, network, generator=None):
        super().__init__(network)
        self.register_buffer("counter", torch.zeros(1))
        self.generator = generator

    def forward(self, images):
        self.counter += 1
        return self.network(images + (self.generator.normal() * 1e-4 if self.generator else 0))


@pytest.mark.parametrize("generator", [None, np.random.default_rng(0)])
def test_counter_buffer_is_accepted_and_restored(generator, problem):
    model, images, labels, distance = problem
    purifier, eps = Purifier(model, generator), float(distance.sort().values[3:5].mean())
    assert torch.equal(PGD(eps)(purifier, images, labels).fooled, distance < eps)
    assert purifier.counter == 0


def test_audit_resumes_with_a_counter_buffer(problem, tmp_path):
    purifier = Purifier(problem[0])
    settings = {"foveations": "none", "eps": 0.1, "minimal": False, "out": tmp_path}
    for _ in range(2):
        assert foveate.audit(problem[1:3], purifier, **settings).rows[0]["accuracy"] == 0
    assert purifier.counter == 0


def test_global_log_is_accepted_and_keeps_its_entries(problem):
    model, images, labels, distance = problem
    eps = float(distance.sort().values[3:5].mean())
    logged = WrappedModel(model, before=lambda x: CACHE.append(len(x)) or x)
    assert torch.equal(PGD(eps)(logged, images, labels).fooled, distance < eps)
    assert sum(CACHE) > 20 * int((distance > eps).sum())


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model[1].weight.neg_(),
        lambda model: model[1].weight.data.neg_(),
        lambda model: model.insert(0, WrappedModel(nn.Identity(), before=lambda x: x.flip(3))),
    ],
)
def test_runner_detects_a_modified_model(edit, problem):
    model, images, _, _ = problem
    runner = Runner(model, images)
    PGD(0.01)(runner, images, model(images).argmax(1))
    pass_counts = runner.pass_counts
    edit(model)
    labels = model(images).argmax(1)
    expected = PGD(0.01)(copy.deepcopy(model), images, labels)
    torch.testing.assert_close(PGD(0.01)(runner, images, labels).margins, expected.margins)
    assert runner.pass_counts is pass_counts

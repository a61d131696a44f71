"""The accepted types of `eps`, `norm` and an attack's memory."""

from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from toys import compute_boundary_distances, create_linear_problem

import foveate
from foveate import PGD, FoveateError


@pytest.mark.parametrize("eps", [torch.tensor(0.25), np.float32(0.25), np.array([0.25]), "1/4"])
def test_a_scalar_budget_of_any_type_is_accepted(eps):
    assert PGD(eps) == PGD(0.25)


@pytest.mark.parametrize("eps", [torch.full((4,), 0.1), np.full((4, 1, 1, 1), 0.1), [0.1] * 4])
@pytest.mark.parametrize("constructor", [PGD, foveate.Adaptive, foveate.Patch, foveate.L2])
def test_per_image_budgets_raise(constructor, eps):
    with pytest.raises(FoveateError, match="one number for all images, got 4"):
        constructor(eps)


def test_an_array_of_per_image_budgets_is_not_read_as_a_curve():
    model, images, labels = create_linear_problem(count=4)
    eps = torch.linspace(0.1, 0.4, 4)
    for function in (partial(foveate.audit, model=model), partial(foveate.accuracy_curve, model)):
        with pytest.raises(FoveateError, match="per-image budgets are not supported"):
            function((images, labels), eps=eps)
    assert len(foveate.accuracy_curve(model, images, labels, eps=eps.tolist())) == 4


def test_several_norms_raise():
    model, images, labels = create_linear_problem()
    for function in (PGD, lambda **options: foveate.audit((images, labels), model, **options)):
        with pytest.raises(FoveateError, match="norm takes one threat"):
            function(norm=["linf", "l2"])


Pair = namedtuple("Pair", "rows count")


@dataclass
class Record:
    rows: torch.Tensor


MEMORIES = {
    "tuple": (lambda rows: (rows, 2 * rows), lambda memory: memory[1] // 2),
    "list": (lambda rows: [None, rows], lambda memory: memory[1]),
    "dict": (lambda rows: {"a": (rows,), "step": torch.tensor(1)}, lambda memory: memory["a"][0]),
    "namedtuple": (lambda rows: Pair(rows, 3), lambda memory: memory.rows),
    "dataclass": (Record, lambda memory: memory.rows),
}


@pytest.mark.parametrize("container", MEMORIES)
def test_memory_in_any_container_is_indexed_with_its_images(container):
    pack, unpack = MEMORIES[container]

    class EarlyStopping(foveate.Descent):
        def init(self, state):
            return pack(state.rows.clone())

        def step(self, state, logits, gradient):
            assert torch.equal(unpack(state.memory), state.rows)
            state.move_to(state.pixels - gradient.sign())
            return state.rows % 3 == state.iteration

    model, images, labels = create_linear_problem()
    distance = compute_boundary_distances(model, images, labels, "linf")
    eps, runner = float(distance.median()) * 1.01, foveate.Runner(model, images, batch_size=6)
    assert torch.equal(EarlyStopping(eps)(runner, images, labels).fooled, distance < eps)

"""Attacks that are plain functions, such as another library's, and the `attacks` option."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from foveate.attacks.base import Attack
from foveate.core import rng
from foveate.core.errors import require
from foveate.evaluation.judge import Judge
from foveate.modules.modes import use_eval_mode

AttackFunction = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
AnyAttack = Attack | AttackFunction
Attacks = AnyAttack | Iterable[AnyAttack] | Mapping[str, AnyAttack]


@dataclass(frozen=True, kw_only=True)
class FunctionAttack(Attack):
    """`function(model, images, labels, eps)` returns examples for an NCHW batch of one size."""

    function: AttackFunction

    def search(self, judge: Judge, rows: Tensor) -> None:
        for size in judge.source.sizes[rows].unique(dim=0):
            same_size_rows = rows[(judge.source.sizes[rows] == size).all(1)]
            for batch_rows in same_size_rows.split(judge.runner.batch_size):
                self._attack_batch(judge, batch_rows)

    def _attack_batch(self, judge: Judge, rows: Tensor) -> None:
        batch = judge.source[rows].seeded(judge.seed, "function")  # a copy
        images, labels = batch.tensor(), judge.goal.labels[rows]
        model = judge.runner.differentiable()  # isolates the user's model from the function
        with use_eval_mode(model), rng.use_seed(int(batch.draw_keys()[0]), judge.runner.device):
            examples = self.function(model, images.clone(), labels, judge.threat.budget)
        require(
            torch.is_tensor(examples) and examples.shape == images.shape,
            f"{self!r} must return a tensor of its images' shape, {tuple(images.shape)}.",
        )
        images.copy_(examples.detach())  # `images` is a view of `batch.pixels`
        require(
            judge.threat[rows].contains(batch.pixels, judge.source.pixels[rows]).all(),
            f"{self!r} returned examples outside [0, 1] or the budget.",
        )
        judge.offer(rows, batch.pixels)

    def __repr__(self) -> str:
        return get_attack_name(self.function)


def resolve_attacks(attacks: Attacks | None) -> dict[str, Attack]:
    """Return `attacks` as `Attack` objects by unique name. A duplicate name gets a number."""
    if not isinstance(attacks, Mapping):
        attack_list = [attacks] if callable(attacks) else list(attacks or ())
        names = list(map(get_attack_name, attack_list))
        attacks = {
            f"{name} {index + 1}" if names.count(name) > 1 else name: attack_list[index]
            for index, name in enumerate(names)
        }
    resolved = {}
    for name, attack in attacks.items():
        require(
            callable(attack) and not isinstance(attack, type),
            f"{name} is not an attack. Pass an instance such as PGD(steps=50), or a function of "
            "model, images, labels and eps.",
        )
        resolved[name] = attack if isinstance(attack, Attack) else FunctionAttack(function=attack)
    return resolved


def get_attack_name(attack: object) -> str:
    """Return the name of an attack's function or class, looking through any `partial`."""
    while isinstance(attack, partial):
        attack = attack.func
    return getattr(attack, "__name__", type(attack).__name__)

"""Training hyperparameters, their presets and their validation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from foveate.core.errors import (
    require,
    require_choice,
    require_positive,
    require_range,
    spell_option,
)
from foveate.foveations import CenterCrop, parse_foveation
from foveate.models.architecture import Architecture
from foveate.models.networks import SMALL_RESNET
from foveate.threats import Linf
from foveate.threats.budgets import parse_budgets

SMALL_PRESET: dict[str, Any] = {
    "model": SMALL_RESNET,
    "epochs": 16,
    "batch_size": 64,
    "learning_rate": 0.15,
    "schedule": "cosine",
    "augment": True,
}
# Selected by `foveate leaderboard --search` on Imagenette.
BEST_FOVEATION_SETTINGS: dict[str, Any] = {
    "foveation": "random-crop+noise:sigma=0.15",
    "agreement": 5,
}
PRESETS = {
    "paper": {},
    "small": SMALL_PRESET,
    "small-foveated": SMALL_PRESET | BEST_FOVEATION_SETTINGS,
}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The hyperparameters that `train` describes. The defaults are those of Gant et al."""

    epochs: int = 30
    batch_size: int = 16
    learning_rate: float = 1e-3
    momentum: float = 0.9
    weight_decay: float = 5e-4
    schedule: str = "paper"
    augment: bool = False
    pretrained: bool = False
    adversarial_eps: float = 0.0
    adversarial_steps: int = 3
    agreement: float = 0.0
    sigma: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate", "adversarial_steps"):
            require_positive(f"--{name}", getattr(self, name))
        require_range("--agreement", self.agreement, 0)
        require_range("--sigma", self.sigma, 0)
        require_choice("--schedule", self.schedule, ("paper", "cosine"))
        Linf(self.adversarial_eps)  # validates the budget

    def get_learning_rate(self, epoch: float) -> float:
        """Return the learning rate after `epoch` epochs, which may be fractional."""
        if self.schedule == "paper":
            return self.learning_rate / 2 ** ((epoch >= 15) + (epoch >= 30))
        progress = epoch / self.epochs
        warmup, cosine = 0.02 + 10 * progress, (1 + math.cos(math.pi * progress)) / 2
        return self.learning_rate * min(warmup, cosine)


def select_settings(arguments: Mapping[str, Any], *classes: type) -> dict[str, Any]:
    """Return the `arguments` that are fields of the dataclasses `classes` and are not None."""
    names = (field.name for cls in classes for field in fields(cls))
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def parse_settings(settings: Mapping[str, Any]) -> tuple[Architecture, TrainingConfig]:
    """Validate `train`'s settings and divide them into the architecture and hyperparameters."""
    foveation = parse_foveation(settings.get("foveation", "none"))
    require(not foveation.needs_boxes, f"{foveation} needs boxes, which training does not use.")
    (eps,) = parse_budgets(settings.get("adversarial_eps", 0), Linf())
    settings = {**settings, "foveation": str(foveation), "adversarial_eps": eps}
    names = [field.name for field in fields(Architecture) if field.name in settings]
    architecture = Architecture(**{name: settings.pop(name) for name in names})
    config = TrainingConfig(**settings)
    require(
        parse_foveation(architecture.foveation) == foveation,
        f"A checkpoint stores its foveation as text, but {architecture.foveation} parses to a "
        "different foveation. Callable settings cannot be stored.",
    )
    is_random = config.sigma or foveation != CenterCrop() or architecture.texture != "none"
    require(
        is_random or not config.agreement,
        f"{spell_option('--agreement')} compares two random samples, so it needs a "
        f"{spell_option('--foveation')}, a {spell_option('--texture')} or a "
        f"{spell_option('--sigma')}.",
    )
    return architecture, config

"""The leaderboard's entries, each as the settings of `train` that differ from the control's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foveate.core import rng
from foveate.foveations import Foveation, parse_foveation
from foveate.workflows.train.config import BEST_FOVEATION_SETTINGS

EntrySettings = Mapping[str, Any]

ADVERSARIAL_TRAINING: EntrySettings = {"adversarial_eps": 4 / 255, "adversarial_steps": 1}
CONTROL: EntrySettings = {}
# The best entry without its random crops, to measure what they add.
NOISE_ABLATION: EntrySettings = {"foveation": "noise:fixations=3,sigma=0.15", "agreement": 5}
CONTROLS: list[EntrySettings] = [
    CONTROL,
    {"foveation": "blur"},
    {"foveation": "noise:fixations=3"},
    NOISE_ABLATION,
]
# Each has three fixations, or one if it is not random. Training has no boxes for the object crops,
# `ten-crop` has no single fixation to train on, and `whole-image` is the control here.
FOVEATIONS: list[EntrySettings] = [
    {"foveation": "shrink"},
    {"foveation": "three-crop"},
    {"foveation": "random-crop"},
    {"foveation": "saliency-crop"},
    {"foveation": "retinal:fixations=3"},
    {"foveation": "cortical:fixations=3"},
    {"foveation": "peripheral-blur:fixations=3"},
    {"texture": "ftt"},
    BEST_FOVEATION_SETTINGS,
]
MULTI_SEED_ENTRIES: list[EntrySettings] = [CONTROL, BEST_FOVEATION_SETTINGS]
SEED_COUNT = 3
SEARCH_CANDIDATES: list[EntrySettings] = [
    {"foveation": "noise:fixations=3,sigma=0.25"},
    {"foveation": "noise:fixations=3,sigma=0.25", "agreement": 5},
    NOISE_ABLATION,
    {"foveation": "retinal:fixations=3+noise:sigma=0.25"},
    {"foveation": "cortical:fixations=3,widest=1+noise"},
    {"foveation": "peripheral-blur:fixations=3,noise=0.25,fade=0"},
    {"texture": "ftt", "texture_layer": "stem", "texture_strength": 2},
    {"foveation": "random-crop+noise:sigma=0.25"},
    {"foveation": "random-crop:fixations=8+noise:sigma=0.25"},
    {"foveation": "random-crop+noise:sigma=0.25", "agreement": 5},
    {"foveation": "random-crop:fixations=5+noise:sigma=0.2", "agreement": 5},
    {"foveation": "random-crop+noise:sigma=0.15", "agreement": 5},
    {"foveation": "random-crop+noise:sigma=0.15", "texture": "ftt"},
    {"foveation": "random-crop+retinal:strength=0.7+noise:sigma=0.15"},
    {"foveation": "random-crop+retinal:strength=0.7+noise:sigma=0.15", "agreement": 5},
]


@dataclass(frozen=True)
class Network:
    """One training run of an entry."""

    entry: EntrySettings
    adversarial: bool = False
    seed: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        adversarial_settings = ADVERSARIAL_TRAINING if self.adversarial else {}
        return {**self.entry, **adversarial_settings, "seed": self.seed}

    @property
    def foveation(self) -> Foveation:
        return parse_foveation(self.entry.get("foveation", "none"))

    @property
    def label(self) -> str:
        """The entry as `foveate train` takes it, after `--foveation`."""
        option_names = sorted(self.entry.keys() - {"foveation"})
        flags = [f"--{name.replace('_', '-')} {self.entry[name]}" for name in option_names]
        return " ".join([str(self.foveation), *flags])

    @property
    def is_control(self) -> bool:
        return self.foveation.is_control and self.entry.get("texture", "none") == "none"

    @property
    def directory_name(self) -> str:
        """A name with the label's hash, since a label can hold characters that a path cannot."""
        training = "adversarial" if self.adversarial else "standard"
        return f"{rng.hash_to_key(self.label) % 16**8:08x}-{training}-{self.seed}"


def list_networks(entries: Sequence[EntrySettings] | None, search: bool) -> list[Network]:
    """Return the networks to train for `entries`, or for the built-in ones, with the controls."""
    if search:
        candidates = SEARCH_CANDIDATES if entries is None else entries
        return [Network(entry) for entry in (CONTROL, *candidates)]
    entries = [*CONTROLS, *(FOVEATIONS if entries is None else entries)]
    repeated = [entry for entry in MULTI_SEED_ENTRIES if entry in entries]
    return [
        *(Network(entry) for entry in entries),
        *(Network(entry, seed=seed) for seed in range(1, SEED_COUNT) for entry in repeated),
        *(Network(entry, adversarial=True) for entry in entries),
    ]

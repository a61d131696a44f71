"""The adaptive attack's stages. Any change that affects their results needs a new `VERSION`.

Runs store the field names of `Stage`, `Effort` and the attacks, through `describe_protocol`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from foveate.attacks.base import Attack
from foveate.attacks.descent import Descent
from foveate.attacks.patch import PatchPGD, PatchRandomSearch
from foveate.attacks.patch_position import PositionSearch
from foveate.attacks.pgd import PGD
from foveate.attacks.square import Square
from foveate.core.errors import require_choice
from foveate.threats import AnyPatch, Threat

VERSION = 4
FIRST_PROTOCOL = "foveate-1"  # of stored runs that name no protocol
CONTROL_FRACTION = 1 / 32  # of the images, which run every stage regardless of its reach
MAX_TARGET_CLASSES = 9
STALL_FRACTION = 0.1  # an attack has stalled if it gained less than this part of the clean margin
_FIRST_VERSION_BY_CHECK = {"skipped": 2, "no-gradient": 2, "no-effect": 3, "hard-detector": 3}
OBLIVIOUS_PGD = PGD(steps=20, softness=0, stop_early=False)


@dataclass(frozen=True)
class Stage:
    """An attack, and the rule that selects its images and target classes.

    An image is in reach if its margin is at most `reach` times its gain, the reduction from its
    clean margin. The rule depends on no other image, so results do not depend on batching.
    """

    name: str
    attack: Descent[Any] | PositionSearch
    reach: float = math.inf
    nearest: int = 0  # targeted runs: one at each of this many likeliest wrong classes
    closest: int = 0  # or at this many classes with the lowest margins in earlier targeted runs
    restarts: int = 0  # or this many at the class of the stored example
    in_linf: bool = True  # whether it also runs under an L-infinity threat
    check: str | None = None  # the self-check that flags the images that this stage fools


@dataclass(frozen=True)
class Effort:
    """Multipliers of every stage's steps and reach."""

    steps: float
    reach: float

    def scale_attack(self, stage: Stage) -> Descent[Any] | PositionSearch:
        """Return the attack with scaled steps and, if it averages gradients, averaging window."""
        attack = replace(stage.attack, steps=math.ceil(self.steps * stage.attack.steps))
        if isinstance(attack, PGD) and attack.momentum and not attack.cools:
            return replace(attack, momentum=attack.momentum ** (1 / self.steps))
        return attack


# The effort of the first attempt, and of each retry while a self-check fails.
EFFORT_SCHEDULES: dict[str, tuple[Effort, ...]] = {
    "quick": (Effort(0.5, 0.25), Effort(1, 1)),
    "standard": (Effort(1, 1), Effort(1, 4), Effort(2, math.inf)),
    "thorough": (Effort(3, 4), Effort(3, math.inf)),
}

_SHORT = PGD(steps=5, loss="margin", momentum=0)
_WIDE = replace(_SHORT, steps=30, start="random", widen=3)
_REFINE = replace(_SHORT, steps=40, start="worst", first_step=1, softness=0.15)
_POLISH = replace(_SHORT, steps=20, start="worst", first_step=0.15, softness=0)
DETERMINISTIC_STAGES = (  # the main obstacle is local optima
    Stage("first", PGD(steps=10, momentum=0.25)),
    Stage("bpda", PGD(steps=5, start="random", bpda=True)),
    Stage("soft", PGD(steps=20, start="random", momentum=0, softness=0.3, widen=3)),
    Stage("classes", _SHORT, 1.5, nearest=MAX_TARGET_CLASSES),
    # An L2 budget can concentrate on a few pixels, so a short run predicts a wide one poorly.
    Stage("classes-wide", _WIDE, 1.5, nearest=4, in_linf=False),
    # The margin can drop sharply at points that a short run does not reach.
    Stage("closest", _WIDE, 1, closest=3),
    Stage("exact", replace(_POLISH, first_step=0.5, momentum=0.5), 0.4),
    Stage("refine", _REFINE, 0.25),
    Stage("closest-again", _WIDE, 0.15, closest=4),
    Stage("polish", _POLISH, 0.15),
    Stage("stripes", Square(steps=160), check="gradient-free"),
    Stage("square", Square(steps=400, start="worst"), 0.15, check="gradient-free"),
    Stage("polish-2", _POLISH, 0.1),
    Stage("restarts", replace(_WIDE, steps=80), 0.08, restarts=3, check="more-effort"),
    Stage("refine-2", _REFINE, 0.08),
    Stage("square-2", Square(steps=1000, start="worst"), 0.06, check="gradient-free"),
    Stage("polish-3", _POLISH, 0.05),
    Stage("square-3", Square(steps=2000, start="worst"), 0.03, check="gradient-free"),
    Stage("polish-4", _POLISH, 0.02),
    Stage("refine-3", replace(_REFINE, steps=150), 0.02),
    Stage("restarts-2", replace(_WIDE, steps=80, softness=0.15), 0.015, restarts=3),
    Stage("square-4", Square(steps=3000, start="worst"), 0.01, check="gradient-free"),
    Stage("polish-5", _POLISH, 0.01),
)

# Every step goes to the optimum for an exponential moving average (EMA) of the gradients.
_EMA = PGD(steps=12, loss="margin", cools=False, momentum=0.93, softness=0.08)
_RESUMED_EMA = replace(_EMA, start="worst", inertia=1)
_LONG_EMA = replace(_RESUMED_EMA, steps=30, momentum=0.97, softness=0.03, inertia=3)
RANDOM_STAGES = (  # the main obstacle is noise, and more steps help more than more EOT samples
    Stage("first", replace(_RESUMED_EMA, steps=8, loss="auto")),
    Stage("further", _RESUMED_EMA, 0.5),
    Stage("classes", _EMA, 0.4, nearest=2),
    Stage("further-2", replace(_RESUMED_EMA, steps=22, momentum=0.95, inertia=2), 0.2),
    Stage("further-3", _LONG_EMA, 0.04, check="more-effort"),
    Stage("bpda", replace(_SHORT, momentum=0.9, start="random", bpda=True), 0),
    Stage("stripes", Square(steps=20), check="gradient-free"),
)

_FILL = PGD(first_step=1, softness=0.1)
_FILL_BY_MARGIN = replace(_FILL, loss="margin")
_UNIFORM = PositionSearch(fill=PatchRandomSearch(), steps=2, cells=12)
PATCH_STAGES = (  # the main obstacle is finding the position
    Stage("first", PatchPGD(steps=20)),
    Stage("coarse", PositionSearch(fill=_FILL, steps=4, cells=4)),
    Stage("fine", PositionSearch(fill=_FILL_BY_MARGIN, steps=4, cells=12)),
    Stage("neighbours", PositionSearch(fill=_FILL_BY_MARGIN, steps=10)),
    Stage("further", PatchPGD(steps=100, loss="margin", start="worst"), check="more-effort"),
    Stage("bpda", PatchPGD(steps=10, bpda=True)),
    Stage("uniform", _UNIFORM, check="gradient-free"),
)
# Against a `PatchDefence`, without early stopping: masking undoes a barely adversarial patch.
VULNERABLE_REGION_STAGES = (
    Stage("weak-spots", PatchPGD(steps=30)),
    Stage("weak-spots-2", PatchPGD(steps=150)),
)
DEFENDED_PATCH_STAGES = (  # these follow, on the images that the defence does not certify
    Stage("coarse", PositionSearch(fill=_FILL, steps=10, cells=4)),
    Stage("fine", PositionSearch(fill=_FILL, steps=4, cells=12, stride=0)),
    # A shift of one pixel can move a patch outside a mask.
    Stage("uniform", replace(_UNIFORM, cells=32, stride=0, kept_share=0.1), check="gradient-free"),
)


def is_patch_threat(threat: Threat) -> bool:
    return isinstance(threat.ball, AnyPatch)


def create_oblivious_attack(threat: Threat) -> PGD:
    """Return the non-adaptive attack for `threat`, which runs all its steps on every image."""
    return PatchPGD(steps=20, stop_early=False) if is_patch_threat(threat) else OBLIVIOUS_PGD


def get_effort_schedule(effort: str) -> tuple[Effort, ...]:
    """Return the `Effort` of each attempt; raise FoveateError if `effort` is unknown."""
    require_choice("effort", effort, EFFORT_SCHEDULES)
    return EFFORT_SCHEDULES[effort]


def get_protocol_name(effort: str) -> str:
    """Return the citable name that a run stores, such as `foveate-4-standard`."""
    require_choice("effort", effort, EFFORT_SCHEDULES)
    return f"foveate-{VERSION}-{effort}"


def get_stored_protocol(settings: Mapping[str, Any]) -> str:
    """Return the protocol name in a stored run's `settings`."""
    return str(settings.get("protocol", FIRST_PROTOCOL))


def get_stored_version(settings: Mapping[str, Any]) -> int:
    """Return the version of a stored run's protocol."""
    return int(get_stored_protocol(settings).split("-")[1])


def is_compatible_protocol(settings: Mapping[str, Any], requested: str) -> bool:
    """Return whether a stored run of an older version can serve for the `requested` protocol.

    It cannot with a patch or a reject class, where versions before 3 missed examples.
    """
    stored, effort = get_stored_protocol(settings), requested.rpartition("-")[2]
    is_superseded = settings["norm"] == "patch" or settings.get("reject") is not None
    is_older = stored in (FIRST_PROTOCOL, f"foveate-2-{effort}")
    return stored == f"foveate-3-{effort}" or (is_older and not is_superseded)


def get_omitted_checks(settings: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the self-checks that a stored run's protocol version, threat and goal exclude."""
    version = get_stored_version(settings)
    omitted = [check for check, since in _FIRST_VERSION_BY_CHECK.items() if version < since]
    if settings["norm"] == "patch":
        omitted += ["frozen"] if version > 2 else ["gradient-free", "frozen"]
    if settings.get("reject") is None:
        omitted.append("hard-detector")
    return tuple(omitted)


def describe_protocol(effort: str) -> dict[str, Any]:
    """Return every setting of the stages as JSON data, defaults included. Infinity is null."""

    def convert_to_json(value: Any) -> Any:
        if not is_dataclass(value):
            return None if value == math.inf else value
        settings = {
            field.name: convert_to_json(getattr(value, field.name)) for field in fields(value)
        }
        return settings | ({"type": type(value).__name__} if isinstance(value, Attack) else {})

    tables = {
        "attempts": get_effort_schedule(effort),
        "fixed": DETERMINISTIC_STAGES,
        "random": RANDOM_STAGES,
        "patch": PATCH_STAGES,
        "weak_spots": VULNERABLE_REGION_STAGES,
        "guarded": DEFENDED_PATCH_STAGES,
        "oblivious": (OBLIVIOUS_PGD, create_oblivious_attack(AnyPatch())),
    }
    return {name: list(map(convert_to_json, rows)) for name, rows in tables.items()}

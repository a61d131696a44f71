"""The refinement steps of a mask pair: which views score it, and when its masks are split."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import Any, Literal, get_args

from foveate.certificates.patch.masks import MaskGrid, MaskPair, View, find_maximal_crops
from foveate.core.errors import require, require_choice, require_range

ViewKind = Literal["crops", "masks", "both"]
_MAX_CELLS_PER_SIDE = 24  # the number of mask pairs grows as its fourth power
_SPLIT_WEIGHT = 0.6  # weight of the logits after a split, against those of the earlier steps
_CROPS_PER_PAIR = 2


@dataclass(frozen=True)
class ViewSpec:
    """One refinement step. Its logits are blended into those of the earlier steps by `weight`."""

    uses_crops: bool
    mask_sides: tuple[int, int]  # in cells; larger masks are split first
    weight: float
    is_mirrored: bool
    margin_threshold: float  # the next step follows if the top class's margin is below this

    def list_views(self, grid: MaskGrid, pair: MaskPair) -> list[View]:
        """Return the views that score `pair`. None of them contains a pixel of either mask."""
        boxes = [grid.get_box(mask) for mask in pair]
        crops = find_maximal_crops(grid.frame, boxes)[:_CROPS_PER_PAIR] if self.uses_crops else []
        masked_view = View(grid.frame, tuple(sorted(set(boxes))), self.is_mirrored)
        return [View(crop, (), self.is_mirrored) for crop in crops] or [masked_view]


@dataclass(frozen=True)
class ViewSet:
    """The settings of a `PatchProof`, which describes them. None of them affects soundness."""

    views: ViewKind = "both"
    spots: int = 3
    splits: int = 2
    crop_weight: float = 0.3
    doubt: float = 2.0
    max_passes: int | None = 1000

    def __post_init__(self) -> None:
        require_choice("--views", self.views, get_args(ViewKind))
        require(
            self.spots >= 2 and 0 <= self.splits < 4 and self.cells_per_side <= _MAX_CELLS_PER_SIDE,
            f"Expected spots >= 2, splits >= 0 and spots * 2**splits <= {_MAX_CELLS_PER_SIDE}, "
            f"got spots={self.spots} and splits={self.splits}.",
        )
        require(0 < self.crop_weight < 1, f"crop_weight must be in (0, 1), got {self.crop_weight}.")
        require(self.doubt >= 0, f"doubt must be at least 0, got {self.doubt}.")
        require_range("max_passes", self.max_passes, 2)

    @property
    def cells_per_side(self) -> int:
        return int(self.spots * 2**self.splits)

    def get_settings(self) -> dict[str, Any]:
        return asdict(self)

    def list_view_specs(self) -> list[ViewSpec]:
        """Return every step that `splits` allows, regardless of `max_passes`.

        The margin threshold decreases, or two similar classes would exhaust every step.
        """
        specs, side = [], self.cells_per_side // self.spots
        for level in range(2 * self.splits + 1):  # one mask per level: often only one matters
            sides = side >> (level + 1) // 2, side >> level // 2
            threshold, mirror = self.doubt / 2**level, level % 2 == 1
            specs.append(ViewSpec(self.views == "crops", sides, _SPLIT_WEIGHT, mirror, threshold))
            if self.views == "both":
                specs.append(ViewSpec(True, sides, self.crop_weight, mirror, threshold / 2))
        return specs

    def plan_view_specs(self, grid: MaskGrid) -> list[ViewSpec]:
        """Return the steps whose views fit in `max_passes` even if every one is needed.

        A patch can force the refinement of every pair that leaves it visible, so a cut-off at run
        time would be unsound. The plan depends on no pixel. It prefers smaller masks to crops.

        Raises:
            FoveateError: If the first step alone exceeds `max_passes`.
        """
        if grid not in self._plans:
            specs = self.list_view_specs()
            if self.max_passes is not None:
                specs = _select_specs_within_limit(specs, grid, self.max_passes)
            self._plans[grid] = [*specs[:-1], replace(specs[-1], margin_threshold=-math.inf)]
        return self._plans[grid]

    @cached_property
    def _plans(self) -> dict[MaskGrid, list[ViewSpec]]:
        return {}


def split_pair(pair: MaskPair, sides: tuple[int, int]) -> Iterable[MaskPair]:
    """Return pairs of masks of at most `sides` cells that cover the same cell pairs as `pair`."""
    parts = pair[0].split_into(sides[0]), pair[1].split_into(sides[1])
    return combinations_with_replacement(parts[0], 2) if pair[0] == pair[1] else product(*parts)


def list_initial_pairs(grid: MaskGrid, spec: ViewSpec) -> list[MaskPair]:
    """Return the first step's mask pairs. Central masks matter most, so they come first."""
    masks = sorted(grid.list_masks(spec.mask_sides[0]), key=grid.compute_eccentricity)
    pairs = combinations_with_replacement(masks, 2)
    return sorted(pairs, key=lambda pair: sum(map(grid.compute_eccentricity, pair)))


def _select_specs_within_limit(specs: list[ViewSpec], grid: MaskGrid, limit: int) -> list[ViewSpec]:
    pairs, selected, all_views = list_initial_pairs(grid, specs[0]), list[ViewSpec](), set[View]()
    optional_views: dict[ViewSpec, set[View]] = {}
    for spec in specs:
        pairs = [part for pair in pairs for part in split_pair(pair, spec.mask_sides)]
        views = {view for pair in pairs for view in spec.list_views(grid, pair)}
        if spec.uses_crops != specs[0].uses_crops:
            optional_views[spec] = views
        elif len(all_views | views) < limit:  # the unmasked image takes one more pass
            selected, all_views = [*selected, spec], all_views | views
        else:
            require(
                selected,
                f"The initial mask pairs take {len(views) + 1:,} passes, but max_passes is "
                f"{limit:,}. Raise max_passes or lower spots.",
            )
            break
    for spec, views in optional_views.items():
        if len(all_views | views) < limit:
            selected, all_views = [*selected, spec], all_views | views
    return sorted(selected, key=specs.index)

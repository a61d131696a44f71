"""Two-mask predictions: for each mask pair, logits that depend on no pixel under either mask.

A prediction with a small margin is refined with more views or smaller masks. That decision uses
only views that exclude both masks, so it does not depend on the masked pixels either.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from foveate.certificates.patch.masks import MaskGrid, MaskPair, View
from foveate.certificates.patch.view_set import ViewSet, ViewSpec, list_initial_pairs, split_pair


@dataclass(frozen=True, eq=False)
class MaskPairQuery:
    masks: MaskPair
    cells: list[int]  # of both masks
    step: int  # index into `MaskPairScores.view_specs`
    previous_logits: Tensor | None


@dataclass(frozen=True)
class MaskPairScore:
    query: MaskPairQuery
    logits: Tensor
    margin_threshold: float

    @cached_property
    def margins(self) -> Tensor:
        """Each class's logit minus the largest other logit; all -inf if any logit is NaN."""
        (largest, second_largest), (top_class, _) = self.logits.topk(2)
        margins = self.logits - largest
        margins[top_class] = largest - second_largest
        return margins.nan_to_num(-torch.inf, torch.inf, -torch.inf)

    @property
    def excess_margin(self) -> float:
        """The top margin minus the threshold. The score is final unless this is negative."""
        top_margin = float(self.margins.max())
        return top_margin - self.margin_threshold if top_margin >= 0 else torch.inf


@dataclass
class MaskPairScores:
    """Evaluates the mask pairs of one image on demand, and classifies each view at most once."""

    view_set: ViewSet
    grid: MaskGrid
    classify_views: Callable[[Sequence[View]], Tensor]  # returns (V, classes) logits on the CPU
    cache: dict[View, Tensor] = field(default_factory=dict)

    @cached_property
    def view_specs(self) -> list[ViewSpec]:
        return self.view_set.plan_view_specs(self.grid)

    def list_initial_queries(self) -> list[MaskPairQuery]:
        pairs = list_initial_pairs(self.grid, self.view_specs[0])
        return [self._create_query(pair, 0, None) for pair in pairs]

    def refine_query(self, score: MaskPairScore) -> list[MaskPairQuery]:
        """Return the next step's queries, which together cover the cell pairs of `score`."""
        step = score.query.step + 1
        pairs = split_pair(score.query.masks, self.view_specs[step].mask_sides)
        return [self._create_query(pair, step, score.logits) for pair in pairs]

    def list_views(self, query: MaskPairQuery) -> list[View]:
        return self.view_specs[query.step].list_views(self.grid, query.masks)

    def get_logits(self, views: Sequence[View]) -> Tensor:
        if uncached := [view for view in dict.fromkeys(views) if view not in self.cache]:
            self.cache.update(zip(uncached, self.classify_views(uncached), strict=True))
        return torch.stack([self.cache[view] for view in views])

    def evaluate_queries(self, queries: Sequence[MaskPairQuery]) -> list[MaskPairScore]:
        views_by_query = list(map(self.list_views, queries))
        self.get_logits([view for views in views_by_query for view in views])  # in one batch
        scores = []
        for query, views in zip(queries, views_by_query, strict=True):
            spec, logits = self.view_specs[query.step], self.get_logits(views).mean(0)
            if query.previous_logits is not None:
                logits = spec.weight * logits + (1 - spec.weight) * query.previous_logits
            scores.append(MaskPairScore(query, logits, spec.margin_threshold))
        return scores

    def _create_query(self, masks: MaskPair, step: int, logits: Tensor | None) -> MaskPairQuery:
        cells = sorted({cell for mask in masks for cell in self.grid.list_cells(mask)})
        return MaskPairQuery(masks, cells, step, logits)

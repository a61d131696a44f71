"""Double-masking prediction and two-mask correctness (PatchCleanser), generalised to margins.

A class's *robust margin* is the maximum over cells of its minimum margin among the mask pairs that
contain the cell. A patch in cell p affects no pair that contains p. So the label's robust margin is
at least its minimum margin among those pairs; and since every cell is paired with p, no other
class's robust margin exceeds its maximum margin among them.
"""

import heapq
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from foveate.certificates.patch.masks import MaskPair
from foveate.certificates.patch.queries import MaskPairQuery, MaskPairScores

# Relative to the largest logit: float32 rounding differs between batches and devices.
ROUNDING_TOLERANCE = 1e-4


@dataclass(frozen=True)
class PatchCertificate:
    is_certified: bool
    weakest_pair: MaskPair  # where the label's margin was smallest
    pass_count: int


def certify_label(
    scores: MaskPairScores, label: int, top_k: int, batch_size: int
) -> PatchCertificate:
    """Check that `label` is among the `top_k` robust margins for every patch position.

    For `top_k` = 1 this is two-mask correctness. More queries can only narrow the gap between the
    bounds, so the pairs with the smallest margin go first and the search stops when they cross.
    """
    tiebreaker, cell_count = count(), scores.grid.cells_per_side**2
    queue = [(0.0, next(tiebreaker), query) for query in scores.list_initial_queries()]
    lower = torch.full((cell_count,), torch.inf)  # the label's minimum margin, by patch cell
    upper = torch.full((cell_count, 1), -torch.inf)  # each other class's maximum margin
    min_margin, weakest_pair, is_certified = torch.inf, queue[0][2].masks, True
    while queue and is_certified:
        queries = [heapq.heappop(queue)[2] for _ in range(min(batch_size, len(queue)))]
        for score in scores.evaluate_queries(queries):
            tolerance = 2 * ROUNDING_TOLERANCE * float(score.logits.nan_to_num(0, 0, 0).abs().max())
            margin, cells = float(score.margins[label]), score.query.cells
            # Within `tolerance` of its threshold a score may or may not be final, so check both.
            if score.excess_margin < tolerance:
                for query in scores.refine_query(score):
                    heapq.heappush(queue, (margin, next(tiebreaker), query))
            if score.excess_margin >= -tolerance:
                upper = upper.expand(cell_count, len(score.logits)).contiguous()
                upper[cells] = upper[cells].maximum(score.margins + tolerance)
                lower[cells] = lower[cells].clamp_max(margin - tolerance)
                upper[:, label] = -torch.inf
                is_certified &= bool((lower[cells] > upper[cells].topk(top_k).values[:, -1]).all())
                if margin < min_margin:
                    min_margin, weakest_pair = margin, score.query.masks
    return PatchCertificate(is_certified, weakest_pair, len(scores.cache))


def predict_top_classes(
    scores: MaskPairScores, unmasked_logits: Tensor, top_k: int, batch_size: int
) -> list[int]:
    """Return the `top_k` classes by robust margin, found by branch and bound over the cells.

    For `top_k` = 1 it is the only class with a positive robust margin, or else the unmasked
    prediction. Only the other classes then need ruling out, which usually takes a few views.
    """
    upper = torch.full((scores.grid.cells_per_side**2, len(unmasked_logits)), torch.inf)
    min_margin, unmasked_class = -torch.inf, int(unmasked_logits.argmax())
    if top_k == 1:
        min_margin, upper[:, unmasked_class] = 0, -torch.inf
    pending = scores.list_initial_queries()
    while True:
        is_pending = torch.zeros(len(upper), 1, dtype=torch.bool)
        is_pending[list({cell for query in pending for cell in query.cells})] = True
        lower = upper.masked_fill(is_pending, -torch.inf).amax(0)  # by class, from finished cells
        top_margins, top_classes = lower.topk(top_k)
        cutoff = lower.clamp_min(max(min_margin, float(top_margins[-1])))
        priorities = upper.where(upper > cutoff, -torch.inf).amax(1)
        if not (queries := _select_queries(pending, priorities, batch_size)):
            return top_classes[top_margins > min_margin].tolist() or [unmasked_class]
        pending = [query for query in pending if query not in queries]
        for score in scores.evaluate_queries(queries):
            if score.excess_margin < 0:
                pending += scores.refine_query(score)
            else:
                cells = score.query.cells
                upper[cells] = upper[cells].minimum(score.margins)


def _select_queries(
    pending: list[MaskPairQuery], priorities: Tensor, max_count: int
) -> list[MaskPairQuery]:
    """Cover the cells of highest priority, preferring the queries that are most refined."""
    candidate_count = int((priorities > -torch.inf).sum())
    cells = priorities.argsort(descending=True, stable=True)[:candidate_count].tolist()
    uncovered, selected = set(cells), list[MaskPairQuery]()
    for cell in cells:
        if cell in uncovered and len(selected) < max_count:
            queries = (query for query in pending if cell in query.cells)
            best = max(queries, key=lambda q: (q.step, len(uncovered.intersection(q.cells))))
            selected.append(best)
            uncovered.difference_update(best.cells)
    return selected

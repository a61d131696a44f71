"""The search for a patch's position: a few steps at many positions, then more at the best ones."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from foveate.attacks.base import Attack
from foveate.attacks.patch import PatchRandomSearch
from foveate.attacks.patch_defence import get_undefended_runner
from foveate.attacks.pgd import PGD
from foveate.core import rng
from foveate.evaluation.goal import Goal
from foveate.evaluation.judge import Judge
from foveate.threats import L1, Masked
from foveate.threats.patch import compute_window_sums

_MAX_PIXEL_VALUES, _MAX_CANDIDATES = 2**25, 2**12  # held in memory at once


@dataclass(frozen=True, kw_only=True)
class PositionSearch(Attack):
    """Successive halving (Jamieson and Talwalkar 2016) over the positions of a patch.

    Args:
        fill: The attack that optimises the patch at each position.
        steps: The steps of `fill` in the first round. They double in each round.
        cells: The maximum number of grid cells along each axis, with one position in each cell.
            0 uses the stored example's position and its eight neighbours.
        stride: The minimum distance between positions, as a fraction of the patch's side.
        kept_share: The fraction of each image's positions that advance to the next round.
    """

    fill: PGD | PatchRandomSearch
    steps: int
    cells: int = 0
    stride: float = 0.4
    kept_share: float = 0.25

    def search(self, judge: Judge, rows: Tensor, aim: Goal | None = None) -> None:
        capacity = max(1, min(_MAX_PIXEL_VALUES // judge.source.pixels[0].numel(), _MAX_CANDIDATES))
        list_corners = self._list_grid_corners if self.cells else self._list_neighbor_corners
        fill = replace(self.fill, steps=self.steps, seed=self.seed)
        for group in rows.split(max(1, capacity // (self.cells**2 or 9))) if len(rows) else ():
            corners = list_corners(judge, group)
            box_rows = group.repeat_interleave(group.new_tensor(list(map(len, corners))))
            boxes = torch.cat(corners).to(judge.source.pixels).repeat(1, 2)
            boxes[:, 2:] += judge.threat.budget
            for indices in torch.arange(len(boxes), device=rows.device).split(capacity):
                indices = indices[torch.isin(box_rows[indices], judge.survivors())]
                search_boxes(judge, box_rows[indices], boxes[indices], fill, aim, self.kept_share)

    def _list_grid_corners(self, judge: Judge, rows: Tensor) -> list[Tensor]:
        """Return each image's (K, 2) x and y: in each cell, where the linearised gain peaks."""
        side, runner = int(judge.threat.budget), get_undefended_runner(judge.runner) or judge.runner
        images, goal = judge.source[rows].seeded(judge.seed, "positions"), judge.goal[rows]
        _, gradient = runner.gradient(
            images, lambda logits, indices: goal[indices].compute_loss(logits, "auto")
        )
        gains = L1().unit(gradient * (images.pixels - (gradient < 0).float()))
        # The constant ranks the pixels that may change above the others, even with no gradient.
        gain_maps = images.with_pixels(judge.threat[rows].restrict(gains + 0.01 / gains[0].numel()))
        min_stride, corners = round(self.stride * side), []
        for index in range(len(rows)):
            sums = compute_window_sums(gain_maps.get_image(index)[None].cpu().double(), side)
            stride = [max(min_stride, math.ceil(length / self.cells)) for length in sums.shape[2:]]
            maxima, offsets = F.max_pool2d(sums, stride, ceil_mode=True, return_indices=True)
            offsets = offsets.flatten()[maxima.flatten().argsort(descending=True, stable=True)]
            offsets = offsets[: max(1, int((maxima > 0).sum()))]
            corners.append(torch.stack([offsets % sums.shape[3], offsets // sums.shape[3]], 1))
        return corners

    def _list_neighbor_corners(self, judge: Judge, rows: Tensor) -> list[Tensor]:
        """Return each image's (K, 2) x and y: the stored patch's corner and its 8 neighbours."""
        side, corners = int(judge.threat.budget), []
        deltas = judge.source[rows].with_pixels(judge.examples(rows) - judge.source.pixels[rows])
        shift = math.ceil(self.stride * side / 2)
        offsets = torch.cartesian_prod(*[torch.tensor([-shift, 0, shift])] * 2)
        for index in range(len(rows)):
            sums = compute_window_sums(deltas.get_image(index)[None].cpu(), side)[0, 0]
            y, x = divmod(int(sums.argmax()), sums.shape[1])
            neighbors, limit = offsets + torch.tensor([x, y]), torch.tensor(sums.shape[::-1]) - 1
            corners.append(neighbors.clamp_min(0).minimum(limit).unique(dim=0))
        return corners


def search_boxes(
    judge: Judge,
    rows: Tensor,
    boxes: Tensor,
    fill: PGD | PatchRandomSearch,
    aim: Goal | None = None,
    keep_fraction: float = 0,
) -> None:
    """Optimise a patch in each of the (M, 4) `boxes`, on the images at the (M,) `rows`.

    After each round, the best `keep_fraction` of each remaining image's boxes get twice the steps.
    A `PatchDefence` neutralises most patches that fool its network, so against one `fill` does not
    stop early, and `judge` is offered every such patch instead of only the best.
    """
    if not len(rows):
        return
    undefended, images = get_undefended_runner(judge.runner), judge.source[rows]
    runner, has_defence = undefended or judge.runner, undefended is not None
    threat = Masked(judge.threat[rows], images.covered_by(boxes[:, None]) & images.inside())
    box_judge = Judge(runner, images, judge.goal[rows], threat, judge.seed, judge.scoring_draws)
    fill, active = replace(fill, stop_early=not has_defence), box_judge.everyone()
    while len(active):
        fill.search(box_judge, active, None if aim is None else aim[rows])
        margins = box_judge.ruling().margins.mean(1).nan_to_num(torch.inf)
        active = active[margins[active].argsort(stable=True)]
        is_same_image = rows[active, None] == rows[active]
        ranks, box_counts = is_same_image.tril(-1).sum(1), is_same_image.sum(1)
        is_offered = (ranks == 0) | ((margins[active] <= 0) & has_defence)
        for rank in ranks[is_offered].unique().tolist():
            indices = active[is_offered & (ranks == rank)]
            indices = indices[torch.isin(rows[indices], judge.survivors())]
            judge.adopt(rows[indices], box_judge, indices)
        is_kept = ranks < (keep_fraction * box_counts).round()
        active = active[is_kept & torch.isin(rows[active], judge.survivors())]
        fill = replace(fill, steps=2 * fill.steps, start="worst", seed=rng.hash_to_key(fill.seed))

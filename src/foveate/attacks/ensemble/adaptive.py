"""The adaptive attack: the ensemble of stages, retried with more effort if a self-check fails."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from foveate.attacks.base import Attack
from foveate.attacks.ensemble.protocol import get_effort_schedule
from foveate.attacks.ensemble.run import EnsembleRun, get_correct_rows
from foveate.attacks.pgd import check_not_l1
from foveate.evaluation.judge import Judge
from foveate.evaluation.self_checks import get_failed_checks
from foveate.threats import Norm


@dataclass(frozen=True, kw_only=True)
class Adaptive(Attack):
    """The per-image worst case over an ensemble of attacks that know the defence.

    While a self-check for gradient masking fails, it retries with more effort. Checks that still
    fail are in `Result.failed_checks`. It takes `Attack`'s arguments, with any norm but L1.

    Args:
        effort: `quick`, `standard` or `thorough`.
    """

    effort: str = "standard"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_not_l1(self.norm)
        get_effort_schedule(self.effort)

    def run(self, judge: Judge) -> tuple[str, ...]:
        rows = judge.everyone()
        for attempt, effort in enumerate(get_effort_schedule(self.effort), 1):
            attempt_judge = judge if attempt == 1 else judge.aside(rows, judge.threat)
            ensemble = EnsembleRun(attempt_judge, effort, attempt)
            ensemble.run_attacks()
            if attempt > 1:
                judge.adopt(rows, attempt_judge)
            flag_counts = {check: int(mask.sum()) for check, mask in ensemble.flags.items()}
            if not (failed_checks := get_failed_checks(flag_counts, len(judge.source))):
                break
            # Flagged images restart too: a flag clears only if a gradient-based stage fools them.
            flagged_rows = rows[torch.stack(list(ensemble.flags.values())).any(0)]
            rows = torch.cat([get_correct_rows(judge), flagged_rows]).unique()
        return failed_checks

    def search(self, judge: Judge, rows: Tensor) -> None:
        self.run(subset_judge := judge.aside(rows, judge.threat))
        judge.adopt(rows, subset_judge)


@dataclass(frozen=True)
class Patch(Adaptive):
    """`Adaptive` with one square patch of any content and position, `size` pixels a side.

    It takes `Adaptive`'s arguments, except `eps` and `norm`.
    """

    size: int = 32
    eps: float | None = field(default=None, init=False, repr=False)
    norm: Norm = field(default="patch", init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", self.size)
        super().__post_init__()

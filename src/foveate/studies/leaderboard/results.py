"""Accuracies and rankings from the leaderboard's per-image rows. Intervals are over images."""

from dataclasses import dataclass

import pandas as pd

from foveate.results.statistics import Estimate, estimate_accuracy, estimate_paired_difference

Eps = float | None  # an L-infinity budget, or None for clean images

CONTROL_LABEL = "none"
MAX_CLEAN_DROP = 0.03  # the clean accuracy that a recommended defence may lose to the control


@dataclass(frozen=True)
class LeaderboardResults:
    """Rows by entry, seed and image."""

    clean: pd.DataFrame
    attacked: pd.DataFrame

    @property
    def budgets(self) -> list[float]:
        return sorted(self.attacked.eps.unique())

    @property
    def has_control(self) -> bool:
        return CONTROL_LABEL in set(self.clean.entry)

    def select_training(self, adversarial: bool) -> "LeaderboardResults":
        tables = self.clean, self.attacked
        return LeaderboardResults(*(rows[rows.adversarial == adversarial] for rows in tables))

    def rank_entries(self, eps: float, is_control: bool | None = None) -> list[str]:
        """Return all entries, or only controls or only foveations, most robust at `eps` first."""
        rows = self.clean if is_control is None else self.clean[self.clean.control == is_control]
        entries = sorted(set(rows.entry))
        return sorted(entries, key=lambda entry: -self._average_seeds(entry, eps).mean())

    def compute_seed_accuracies(self, entry: str, eps: Eps) -> pd.Series:
        return self._select_rows(entry, eps).groupby("seed").accuracy.mean()

    def has_failed_checks(self, entry: str, eps: Eps) -> bool:
        return eps is not None and bool((self._select_rows(entry, eps).failed_checks > "").any())

    def compute_accuracy(
        self, entry: str, eps: Eps, attacker: str = "adaptive"
    ) -> dict[str, float | bool]:
        accuracy = estimate_accuracy(self._average_seeds(entry, eps, attacker))
        is_unreliable = attacker == "adaptive" and self.has_failed_checks(entry, eps)
        return {**accuracy, "failed_checks": is_unreliable}

    def compute_margin(self, entry: str, reference: str, eps: Eps) -> Estimate:
        """Return the accuracy of `entry` minus that of `reference`, and its paired interval."""
        return estimate_paired_difference(
            self._average_seeds(entry, eps), self._average_seeds(reference, eps)
        )

    def find_best_foveation(self) -> str | None:
        """Return the most robust reliable foveation within MAX_CLEAN_DROP, at the smallest eps."""
        eps = self.budgets[0]
        for entry in self.rank_entries(eps, is_control=False):
            clean_drop = -self.compute_margin(entry, CONTROL_LABEL, None)[0]
            if clean_drop <= MAX_CLEAN_DROP + 1e-9 and not self.has_failed_checks(entry, eps):
                return entry
        return None

    def _select_rows(self, entry: str, eps: Eps, attacker: str = "adaptive") -> pd.DataFrame:
        rows = self.attacked
        rows = self.clean if eps is None else rows[(rows.eps == eps) & (rows.attacker == attacker)]
        return rows[rows.entry == entry]

    def _average_seeds(self, entry: str, eps: Eps, attacker: str = "adaptive") -> pd.Series:
        return self._select_rows(entry, eps, attacker).groupby("file").accuracy.mean()

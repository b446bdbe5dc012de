"""Tell whether a metric would put its step among the best of a run."""

from math import isnan

from mmweights.store import listing
from mmweights.store.listing import Checkpoint


class Ranking:
    def __init__(self, found: list[Checkpoint], mode: str, count: int) -> None:
        self._sign, self._count = (1 if mode == "min" else -1), count
        ranked = listing.best_first(found) if listing.recorded_mode(found) == mode else []
        self._scores: dict[int, float] = {}  # By step. The lowest is the best.
        for checkpoint in ranked:
            self.add(checkpoint.step, checkpoint.header.metric if checkpoint.header else None)

    def would_take(self, metric: float) -> bool:
        if isnan(metric) or not self._count:
            return False
        has_room = len(self._scores) < self._count
        return has_room or self._sign * metric < max(self._scores.values())

    def add(self, step: int, metric: float | None) -> None:
        if metric is not None and not isnan(metric):
            self._scores[step] = self._sign * metric
            best = sorted(self._scores.items(), key=lambda pair: pair[1])
            self._scores = dict(best[: self._count])

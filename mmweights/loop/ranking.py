"""Tell whether a metric would put its step among the best of a run."""

from math import isnan

from mmweights.store.checkpoint import Checkpoint, best_first, recorded_mode


class Ranking:
    """The best few metrics of a run."""

    def __init__(self, mode: str, count: int) -> None:
        self._sign = 1 if mode == "min" else -1
        self._count = count
        self._scores: dict[int, float] = {}  # By step. The lowest is the best.

    @staticmethod
    def of(checkpoints: list[Checkpoint], mode: str, count: int) -> "Ranking":
        ranking = Ranking(mode, count)
        if recorded_mode(checkpoints) == mode:
            for checkpoint in best_first(checkpoints):
                ranking.add(
                    checkpoint.step, checkpoint.header.metric if checkpoint.header else None
                )
        return ranking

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

"""Gather a step's rows. A step may take several rollouts, and a rollout may feed several steps."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from grpokit.data.schedule import Share
from grpokit.metrics.averages import Averages
from grpokit.metrics.rollout import rollout_metrics
from grpokit.records import Progress, Rollout, Row, ScoredGroup, StepReport
from grpokit.rollout.selection import Selection


class StepRows:
    """It leaves the given progress alone, so that after a failed step the last one's can be saved."""

    def __init__(self, progress: Progress, group_size: int, reward_names: Sequence[str]) -> None:
        self.rows: list[Row] = []
        self.metrics = Averages()
        self.ahead = progress.ahead
        self._rollout = progress.kept
        self._group_size = group_size
        self._reward_names = reward_names
        self._sampled: list[ScoredGroup] = []
        self._group_counts: Counter[str] = Counter()
        self._started = time.perf_counter()

    def has_rollout_for(self, share: Share) -> bool:
        return self._rollout is not None and (self._rollout.epoch, self._rollout.index) == (share.epoch, share.rollout)

    def add_rollout(self, share: Share, groups: Selection, rows: Sequence[Row]) -> None:
        sampled = groups.kept + groups.discarded
        self._rollout = Rollout(share.epoch, share.rollout, rows)
        self._sampled += sampled
        self.ahead += groups.drawn - groups.wanted
        self.metrics.update(groups.metrics.take() | rollout_metrics(sampled, self._reward_names))
        if groups.is_dynamic:
            self._group_counts["sampling/kept_groups"] += len(groups.kept)
            self._group_counts["sampling/discarded_groups"] += len(groups.discarded)
            self._group_counts["sampling/missing_groups"] += groups.missing

    def take(self, share: Share) -> None:
        assert self._rollout is not None
        self.rows += step_rows(self._rollout.rows, share.rows, len(share.places) * self._group_size)
        # Beside real rows, a stand-in would count in a mean over rows.
        self.rows = [row for row in self.rows if not row.is_stand_in] or self.rows
        if not share.outlives_step:
            self._rollout = None

    def report(self, loss: float) -> StepReport:
        self.metrics.update(self._group_counts)
        self.metrics.add("step_time", time.perf_counter() - self._started)
        return StepReport(loss, tuple(self._sampled), self.metrics.take(), Progress(self._rollout, self.ahead))


def step_rows(rows: Sequence[Row], positions: Sequence[int], scheduled: int) -> list[Row]:
    """The rows at these positions of a rollout. One that has fewer than were scheduled is spread evenly over them."""
    have = len(rows)
    chosen = [rows[i * have // scheduled] for i in positions if (i + 1) * have // scheduled > i * have // scheduled]
    return chosen or [replace(rows[0], advantage=0.0)]

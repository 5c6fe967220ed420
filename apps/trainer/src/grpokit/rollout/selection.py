"""Choose a rollout's groups. With dynamic sampling (DAPO), another takes the place of one that teaches nothing."""

import math
from collections.abc import Iterable

from grpokit.metrics.averages import Averages
from grpokit.records import NO_ROW, Row, ScoredGroup


class Selection:
    def __init__(self, wanted: int, dynamic_rounds: int | None) -> None:
        self.wanted = wanted
        self.is_dynamic = dynamic_rounds is not None
        self.kept: list[ScoredGroup] = []
        self.discarded: list[ScoredGroup] = []
        self.metrics = Averages()  # what rewards and tools log
        self._rounds_left = dynamic_rounds or 1

    @property
    def drawn(self) -> int:
        return len(self.kept) + len(self.discarded)

    @property
    def missing(self) -> int:
        return self.wanted - len(self.kept)

    def prompts_needed(self) -> int:
        """For the next round. On a GPU it takes nearly the same time at any size, so it tries to fill the gap."""
        if not self._rounds_left:
            return 0
        if not self.kept:
            return self.wanted
        return min(self.wanted, math.ceil(self.missing * self.drawn / len(self.kept)))

    def add(self, groups: Iterable[ScoredGroup]) -> None:
        self._rounds_left -= 1
        for group in groups:
            if self.missing and (group.has_signal or not self.is_dynamic):
                self.kept.append(group)
            else:
                self.discarded.append(group)

    def rows(self) -> list[Row]:
        """If nothing was kept, one group stands in, so that the step has a gradient of zero."""
        return [row for group in self.kept or self.discarded[:1] for row in group.rows()] or [NO_ROW]

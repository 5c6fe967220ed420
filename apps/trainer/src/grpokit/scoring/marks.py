"""A group's scores so far, which reward functions fill in, if need be over several calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from grpokit.records import Group, JudgedGroup, Messages


@dataclass(eq=False)
class Marks:
    """Each list has an entry for each member that has not been left out."""

    group: Group
    texts: list[str | Messages] = field(default_factory=list)
    scores: dict[str, list[float]] = field(default_factory=dict)  # by function
    extras: dict[str, list[Any]] = field(default_factory=dict)
    left_out: str | None = None  # why the whole group is

    @staticmethod
    def joined(group: Group, chunks: Sequence["Marks"]) -> "Marks":
        """A column of `log_extra` that only some chunks gave is None in the others."""
        chunks = [chunk for chunk in chunks if chunk.group.kept]
        whole = Marks(group, left_out=next((chunk.left_out for chunk in chunks if chunk.left_out), None))
        whole.texts = [text for chunk in chunks for text in chunk.texts]
        for name in {name for chunk in chunks for name in chunk.scores}:
            if all(name in chunk.scores for chunk in chunks):
                whole.scores[name] = [score for chunk in chunks for score in chunk.scores[name]]
        for column in dict.fromkeys(column for chunk in chunks for column in chunk.extras):
            parts = (chunk.extras.get(column, [None] * len(chunk.texts)) for chunk in chunks)
            whole.extras[column] = [value for part in parts for value in part]
        return whole

    def lacking(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name not in self.scores] if self.group.kept and not self.left_out else []

    def judged(self, names: Sequence[str]) -> JudgedGroup:
        """What is left out gets NaN from every function, since part of a reward would be a wrong reward."""
        group, unscored = self.group, (math.nan,) * len(names)
        if self.left_out or not group.kept:
            members = tuple(replace(member, left_out=member.left_out or self.left_out) for member in group.members)
            group, scores = Group(group.prompt, members), [unscored] * len(members)
        else:
            scores = self._spread(list(zip(*(self.scores[name] for name in names), strict=True)), unscored)
        extras = {column: self._spread(values, None) for column, values in self.extras.items()}
        return JudgedGroup(group, tuple(self._spread(self.texts, "")), tuple(scores), extras)

    def _spread(self, values: Sequence[Any], absent: object) -> list[Any]:
        supply = iter(values)
        return [absent if member.left_out else next(supply) for member in self.group.members]

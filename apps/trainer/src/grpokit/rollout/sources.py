"""Where a rollout's completions come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from grpokit.distributed.partition import pieces_per_group, portion
from grpokit.distributed.ranks import Ranks
from grpokit.memory.planner import Planner
from grpokit.metrics.rollout import Averages
from grpokit.records import Group, Member, Prompt
from grpokit_generation import Completion, Sampler

OnGroup = Callable[[Group], None]


class Source(Protocol):
    def __call__(self, prompts: Sequence[Prompt], group_size: int, metrics: Averages) -> list[Group]:
        """A group for each prompt."""


class RankSource(Protocol):
    def __call__(
        self, prompts: Sequence[Prompt], group_size: int, metrics: Averages, on_group: OnGroup | None
    ) -> list[Group]:
        """Of all ranks' prompts, the groups of this rank's portion. `on_group` may be shown some of them early."""


@dataclass(frozen=True)
class SingleTurn:
    sampler: Sampler
    planner: Planner
    ranks: Ranks

    def __call__(
        self, prompts: Sequence[Prompt], group_size: int, metrics: Averages, on_group: OnGroup | None
    ) -> list[Group]:
        rank, ranks = self.ranks.index, self.ranks.size
        size = group_size // pieces_per_group(len(prompts), group_size, ranks)
        pieces = [(prompt, first) for prompt in prompts for first in range(0, group_size, size)]
        sampled = self._sample(portion(pieces, rank, ranks), size, on_group if size == group_size else None)
        if size < group_size:  # Rewards get whole groups, on any number of ranks.
            rows = [row for theirs in self.ranks.gather(sampled) for piece in theirs for row in piece]
            groups = [rows[first : first + group_size] for first in range(0, len(rows), group_size)]
            sampled = list(portion(groups, rank, ranks))
        return list(map(_group, portion(prompts, rank, ranks), sampled))

    def _sample(
        self, pieces: Sequence[tuple[Prompt, int]], size: int, on_group: OnGroup | None
    ) -> list[list[Completion]]:
        token_ids, seeds = [prompt.token_ids for prompt, _ in pieces], [prompt.seed for prompt, _ in pieces]
        firsts = [first for _, first in pieces]

        def ended(index: int, completions: Sequence[Completion]) -> None:
            assert on_group is not None
            on_group(_group(pieces[index][0], completions))

        return self.planner.rollout(
            max(map(len, token_ids), default=0),
            lambda: self.sampler.sample(
                token_ids, size, seeds=seeds, first_members=firsts, on_group=on_group and ended
            ),
        )


@dataclass(frozen=True)
class WholeGroups:
    """For a source that knows nothing of ranks."""

    source: Source
    ranks: Ranks

    def __call__(
        self, prompts: Sequence[Prompt], group_size: int, metrics: Averages, on_group: OnGroup | None
    ) -> list[Group]:
        own = portion(prompts, self.ranks.index, self.ranks.size)
        return self.source(own, group_size, metrics) if own else []


def _group(prompt: Prompt, completions: Sequence[Completion]) -> Group:
    return Group(prompt, tuple(Member(prompt.content, prompt.token_ids, completion) for completion in completions))

"""Where a rollout's completions come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from grpokit.distributed.partition import pieces_per_group, shard_of
from grpokit.distributed.ranks import Ranks
from grpokit.memory.planner import Planner
from grpokit.metrics.averages import Averages
from grpokit.metrics.rollout import add_sampler_metrics
from grpokit.records import Group, Member, Prompt
from grpokit_generation import Completion, Sampler


class GroupQueue(Protocol):
    def submit(self, group: Group) -> None:
        """Take a group that has ended while others are still being sampled."""


class Source(Protocol):
    def __call__(
        self, prompts: Sequence[Prompt], group_size: int, metrics: Averages, queue: GroupQueue | None
    ) -> list[Group]:
        """A group for each prompt. Those that end early may also go to `queue`."""


class RankSource(Protocol):
    def sample(
        self, prompts: Sequence[Prompt], group_size: int, metrics: Averages, queue: GroupQueue | None
    ) -> list[Group]:
        """Of all ranks' prompts, the groups of this rank's shard."""


@dataclass(frozen=True)
class SingleTurn:
    engine: Sampler
    planner: Planner
    ranks: Ranks

    def sample(
        self, prompts: Sequence[Prompt], group_size: int, metrics: Averages, queue: GroupQueue | None
    ) -> list[Group]:
        rank, ranks = self.ranks.index, self.ranks.size
        size = group_size // pieces_per_group(len(prompts), group_size, ranks)
        pieces = [(prompt, first) for prompt in prompts for first in range(0, group_size, size)]
        own = shard_of(pieces, rank, ranks)
        if size == group_size:
            sampled = self._decode(own, size, queue)
        else:  # Rewards get whole groups, on any number of ranks.
            gathered = self.ranks.all_gather(self._decode(own, size, queue=None))
            completions = [completion for theirs in gathered for piece in theirs for completion in piece]
            groups = [completions[first : first + group_size] for first in range(0, len(completions), group_size)]
            sampled = list(shard_of(groups, rank, ranks))
        if own:
            add_sampler_metrics(self.engine, metrics)
        return list(map(_group, shard_of(prompts, rank, ranks), sampled))

    def _decode(
        self, pieces: Sequence[tuple[Prompt, int]], size: int, queue: GroupQueue | None
    ) -> list[list[Completion]]:
        """Each piece is a prompt, and the number of its first member."""
        token_ids = [prompt.token_ids for prompt, _ in pieces]
        seeds = [prompt.seed for prompt, _ in pieces]
        firsts = [first for _, first in pieces]

        def submit(index: int, completions: Sequence[Completion]) -> None:
            assert queue is not None
            queue.submit(_group(pieces[index][0], completions))

        on_group = None if queue is None else submit
        images = [prompt.images for prompt, _ in pieces]
        for attempt in self.planner.rollout_attempts(max(map(len, token_ids), default=0)):
            with attempt:
                sampled = self.engine.sample(
                    token_ids, size, seeds=seeds, first_members=firsts, on_group=on_group, images=images
                )
        return sampled


@dataclass(frozen=True)
class WholeGroups:
    """For a source that knows nothing of ranks."""

    source: Source
    ranks: Ranks

    def sample(
        self, prompts: Sequence[Prompt], group_size: int, metrics: Averages, queue: GroupQueue | None
    ) -> list[Group]:
        own = shard_of(prompts, self.ranks.index, self.ranks.size)
        if not own:
            return []
        return self.source(own, group_size, metrics, queue)


def _group(prompt: Prompt, completions: Sequence[Completion]) -> Group:
    members = (Member(prompt.content, prompt.token_ids, one, images=prompt.images) for one in completions)
    return Group(prompt, tuple(members))

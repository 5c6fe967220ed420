"""Partition a step's work over the ranks. Every rank finds the same partition, and none changes the result."""

import math
from collections.abc import Sequence
from typing import TypeVar

from grpokit.distributed.ranks import Ranks
from grpokit.records import Row

Item = TypeVar("Item")

OTHER_DATA = (
    "The ranks have different datasets. Give each the whole of it in the same order, as the trainer partitions it: "
    "pass a seed to shuffle and train_test_split, and do not shard it by rank."
)


def check_same_data(rows: int, ranks: Ranks) -> None:
    if len(set(ranks.all_gather(rows))) > 1:
        raise ValueError(OTHER_DATA)


def shard_of(items: Sequence[Item], rank: int, ranks: int) -> Sequence[Item]:
    """One of `ranks` consecutive shards, which differ by one item at most. The first ranks get the larger shards."""
    size, larger = divmod(len(items), ranks)
    first = rank * size + min(rank, larger)
    if rank < larger:
        size += 1
    return items[first : first + size]


def pieces_per_group(groups: int, group_size: int, ranks: int) -> int:
    """The fewest equal pieces that give every rank as many completions to sample."""
    return math.gcd(group_size, ranks // math.gcd(groups, ranks))


def tokens_of(rows: Sequence[Row], shares_prompts: bool) -> int:
    return sum(_costs(rows, shares_prompts))


def balanced(rows: Sequence[Row], ranks: int, shares_prompts: bool) -> list[range]:
    """Consecutive shards, so that few groups are cut, with as few tokens as possible in the largest."""
    if ranks == 1:
        return [range(len(rows))]
    alone = _costs(rows, shares_prompts=False)
    following = _costs(rows, shares_prompts)

    def starts_under(limit: int) -> list[int]:
        starts = []
        load = limit
        for i in range(len(rows)):
            load += following[i]
            if load > limit:
                starts.append(i)
                load = alone[i]
        return starts

    low = max(*alone, sum(following) // ranks)
    high = low + 2 * max(alone)
    while low < high:
        middle = (low + high) // 2
        if len(starts_under(middle)) <= ranks:
            high = middle
        else:
            low = middle + 1
    edges = [*starts_under(high), *[len(rows)] * ranks]
    return [range(edges[rank], edges[rank + 1]) for rank in range(ranks)]


def _costs(rows: Sequence[Row], shares_prompts: bool) -> list[int]:
    """Each row's tokens. With `shares_prompts`, a prompt that the row before has too is not counted again."""
    costs = []
    previous = None
    for row in rows:
        cost = len(row.completion.token_ids)
        if not shares_prompts or row.prompt != previous:
            cost += len(row.prompt_ids)
        costs.append(cost)
        previous = row.prompt
    return costs

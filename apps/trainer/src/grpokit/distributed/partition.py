"""Who does which part of a step. Every rank works this out alike, and none of it changes the result."""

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
    """One of `ranks` consecutive parts, which differ by one item at most. The first ranks get the larger ones."""
    size, larger = divmod(len(items), ranks)
    first = rank * size + min(rank, larger)
    return items[first : first + size + (rank < larger)]


def pieces_per_group(groups: int, group_size: int, ranks: int) -> int:
    """The fewest equal pieces that give every rank as many completions to sample."""
    return math.gcd(group_size, ranks // math.gcd(groups, ranks))


def tokens_of(rows: Sequence[Row], shares_prompts: bool) -> int:
    return sum(_cost(row, before, shares_prompts) for row, before in zip(rows, [None, *rows], strict=False))


def balanced(rows: Sequence[Row], ranks: int, shares_prompts: bool) -> list[range]:
    """Consecutive parts, so that few groups are cut, with as few tokens as possible in the largest."""
    if ranks == 1:
        return [range(len(rows))]
    alone = [_cost(row, None, shares_prompts) for row in rows]
    following = [_cost(row, before, shares_prompts) for row, before in zip(rows, [None, *rows], strict=False)]

    def starts_under(limit: int) -> list[int]:
        starts, load = [], limit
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
        low, high = (low, middle) if len(starts_under(middle)) <= ranks else (middle + 1, high)
    edges = [*starts_under(high), *[len(rows)] * ranks]
    return [range(edges[rank], edges[rank + 1]) for rank in range(ranks)]


def _cost(row: Row, before: Row | None, shares_prompts: bool) -> int:
    shared = shares_prompts and before is not None and before.prompt_ids == row.prompt_ids
    return len(row.completion.token_ids) + (0 if shared else len(row.prompt_ids))

"""Decide which rows share a pack, from lengths alone."""

import heapq
from collections.abc import Sequence


def assign_rows(
    prompt_sizes: Sequence[int], row_sizes: Sequence[Sequence[int]], budget: int | None
) -> list[dict[int, list[int]]]:
    """Return, for each pack, its members by group, all in ascending order."""
    if budget is None:
        budget = sum(prompt_sizes) + sum(map(sum, row_sizes))
    pieces = [
        (group, members)
        for group, sizes in enumerate(row_sizes)
        for members in _spread(sizes, budget - prompt_sizes[group])
    ]
    costs = [prompt_sizes[group] + sum(row_sizes[group][m] for m in members) for group, members in pieces]
    packs = []
    for chosen in _spread(costs, budget):
        rows: dict[int, list[int]] = {}
        for piece in chosen:
            group, members = pieces[piece]
            rows.setdefault(group, []).extend(members)
        packs.append({group: sorted(members) for group, members in rows.items()})
    return packs


def _spread(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Sort indices into few bins of similar load. An item over the capacity gets a bin of its own."""
    oversized = [[index] for index, size in enumerate(sizes) if size > capacity]
    fitting = sorted((index for index, size in enumerate(sizes) if size <= capacity), key=lambda index: -sizes[index])
    bins = [[index] for index in fitting]
    # Bisect on the bin count, starting at its lower bound, which usually fits.
    count = least = max(1, -(-sum(sizes[index] for index in fitting) // max(capacity, 1)))
    while least < len(bins):
        dealt, heaviest = _deal(fitting, sizes, count)
        if heaviest <= capacity:
            bins = dealt
        else:
            least = count + 1
        count = (least + len(bins)) // 2
    return sorted(sorted(indices) for indices in bins + oversized)


def _deal(largest_first: Sequence[int], sizes: Sequence[int], count: int) -> tuple[list[list[int]], int]:
    """Give each item to the lightest of `count` bins. Return the bins in use and the heaviest load."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for index in largest_first:
        load, number = loads[0]
        bins[number].append(index)
        heapq.heapreplace(loads, (load + sizes[index], number))
    return [indices for indices in bins if indices], max(loads)[0]

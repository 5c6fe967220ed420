"""Dynamic sampling (DAPO): a group whose rewards are all equal teaches nothing, so another takes its place."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from grpokit.records import Metrics, Row, ScoredGroup


@dataclass(frozen=True, slots=True)
class Refilled:
    kept: list[ScoredGroup]
    discarded: list[ScoredGroup]
    missing: int


def has_signal(scored: ScoredGroup) -> bool:
    """Totals such as 0.3 and 0.1 + 0.2 count as equal."""
    known = [reward for reward in scored.rewards if not math.isnan(reward)]
    return bool(known) and not math.isclose(min(known), max(known), rel_tol=1e-12, abs_tol=1e-12)


def refill(sample: Callable[[int, int], list[ScoredGroup]], wanted: int, max_rounds: int) -> Refilled:
    """`sample(skip, count)` gives the groups of `count` prompts that follow the first `skip`.

    A round costs nearly the same time at any size on a GPU, so it asks for as many as should fill the gap.
    """
    kept: list[ScoredGroup] = []
    discarded: list[ScoredGroup] = []
    for _ in range(max_rounds):
        drawn, missing = len(kept) + len(discarded), wanted - len(kept)
        if not missing:
            break
        for scored in sample(drawn, min(wanted, math.ceil(missing * drawn / len(kept))) if kept else wanted):
            (kept if len(kept) < wanted and has_signal(scored) else discarded).append(scored)
    return Refilled(kept, discarded, wanted - len(kept))


def refill_metrics(rollouts: Sequence[Refilled]) -> Metrics:
    """The totals of a step, if it sampled anything."""
    counts = [(len(one.kept), len(one.discarded), one.missing) for one in rollouts]
    names = ("sampling/kept_groups", "sampling/discarded_groups", "sampling/missing_groups")
    return dict(zip(names, map(sum, zip(*counts, strict=True)), strict=False))


def step_rows(rows: Sequence[Row], positions: Sequence[int], scheduled: int) -> list[Row]:
    """The rows at these positions of a rollout. One that has fewer than were scheduled is spread evenly over them."""
    have = len(rows)
    chosen = [rows[i * have // scheduled] for i in positions if (i + 1) * have // scheduled > i * have // scheduled]
    return chosen or [replace(rows[0], advantage=0.0)]

"""Score a rollout's groups, and turn the scores into advantages."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch
from transformers import TrainerState

from grpokit.distributed.ranks import Ranks
from grpokit.metrics.averages import Averages
from grpokit.records import Group, JudgedGroup, Prompt, ScoredGroup
from grpokit.scoring.advantages import AdvantageRule
from grpokit.scoring.judge import Judge, member_slices
from grpokit.scoring.outages import Outages
from grpokit.scoring.sharing import share_groups
from grpokit.scoring.workers import RewardPool


@dataclass(frozen=True)
class Scoring:
    """Scores one round of sampling."""

    judge: Judge
    ranks: Ranks
    prompts: Sequence[Prompt]
    state: TrainerState
    workers: RewardPool | None  # They can take a group as soon as it ends.
    outages: Outages
    rank_metrics: Averages = field(default_factory=Averages)  # what this rank's tools and rewards log

    def score(self, own: Sequence[Group], metrics: Averages) -> list[JudgedGroup]:
        """Score this rank's groups, and return those of all ranks."""
        with self.judge.span("scoring"):
            if self.workers:
                judged = self.workers.results(own, self.rank_metrics)
            else:
                judged = self.judge.judge(own, self.state, self.rank_metrics.add)
        groups, logged = share_groups(self.prompts, judged, self.rank_metrics, self.ranks)
        self.outages.check(groups)
        metrics.update(logged, weight=len(self.prompts))
        return groups


@dataclass(frozen=True, kw_only=True)
class Scorer:
    judge: Judge
    rule: AdvantageRule
    ranks: Ranks
    device: torch.device
    workers: int | None
    chunk_size: int | None  # the most completions in a worker's call; None for a whole group
    timeout: float | None  # of a worker, on one call
    outages: Outages = field(default_factory=Outages)
    on_main: set[str] = field(default_factory=set)  # the functions that workers have found to use signals

    @property
    def names(self) -> list[str]:
        return self.judge.rewards.names

    @contextmanager
    def start(self, prompts: Sequence[Prompt], group_size: int, state: TrainerState) -> Iterator[Scoring]:
        if not self.workers:
            yield Scoring(self.judge, self.ranks, prompts, state, None, self.outages)
            return
        calls = len(prompts) * math.ceil(group_size / (self.chunk_size or group_size))
        pool = RewardPool(
            self.judge,
            state,
            workers=min(self.workers, calls),
            chunk_size=self.chunk_size,
            timeout=self.timeout,
            device=self.device,
            on_main=self.on_main,
        )
        with closing(pool):
            yield Scoring(self.judge, self.ranks, prompts, state, pool, self.outages)

    def advantages(self, groups: Sequence[JudgedGroup]) -> list[ScoredGroup]:
        """Some rules scale the advantages by all of these groups."""
        scores = torch.tensor([row for judged in groups for row in judged.scores], dtype=torch.float64)
        result = self.rule(scores, len(groups[0].scores), self.judge.rewards.weights)
        slices = member_slices([judged.group for judged in groups])
        return [
            ScoredGroup(
                group=judged.group,
                texts=judged.texts,
                scores=judged.scores,
                extras=judged.extras,
                rewards=tuple(result.rewards[members].tolist()),
                advantages=tuple(result.values[members].tolist()),
                zero_variance=zero_variance,
            )
            for judged, members, zero_variance in zip(groups, slices, result.zero_variance.tolist(), strict=True)
        ]

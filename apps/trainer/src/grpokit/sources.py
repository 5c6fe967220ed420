"""Where a rollout's completions come from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from grpokit.metrics import Averages
from grpokit.planner import Planner
from grpokit.records import Group, Member, Prompt
from grpokit_generation import Sampler


class Source(Protocol):
    def __call__(self, prompts: Sequence[Prompt], group_size: int, metrics: Averages) -> list[Group]: ...


@dataclass(frozen=True)
class SingleTurn:
    sampler: Sampler
    planner: Planner

    def __call__(self, prompts: Sequence[Prompt], group_size: int, metrics: Averages) -> list[Group]:
        token_ids, seeds = [prompt.token_ids for prompt in prompts], [prompt.seed for prompt in prompts]
        sampled = self.planner.rollout(
            max(map(len, token_ids)), lambda: self.sampler.sample(token_ids, group_size, seeds=seeds)
        )
        return [
            Group(prompt, tuple(Member(prompt.content, prompt.token_ids, completion) for completion in completions))
            for prompt, completions in zip(prompts, sampled, strict=True)
        ]

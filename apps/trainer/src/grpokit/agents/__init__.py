"""Rollouts in which the model calls tools or acts in an environment."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from grpokit.config import GRPOConfig
from grpokit.planner import Planner
from grpokit.prompts import PromptReader, Rows
from grpokit.sources import Source
from grpokit.spans import Span
from grpokit_generation import Sampler


class Agent(Protocol):
    reward_funcs: Sequence[Callable[..., Any]]  # one for each kind of environment that has `get_reward`
    reward_arguments: Sequence[str]  # the keys of `Member.arguments`

    def default_rows(self, args: GRPOConfig) -> Rows | None: ...
    def check_rows(self, rows: Rows, name: str) -> None: ...
    def reader(self, plain: PromptReader) -> PromptReader: ...
    def source(
        self, sampler: Sampler, planner: Planner, reader: PromptReader, args: GRPOConfig, span: Span
    ) -> Source: ...


def load_agent(tools: Sequence[Callable[..., Any]] | None, environment_factory: Any) -> Agent | None:
    if tools or environment_factory is not None:
        raise NotImplementedError("GRPOTrainer does not support tools or environment_factory. Leave them out.")
    return None

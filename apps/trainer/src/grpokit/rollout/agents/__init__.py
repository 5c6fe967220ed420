"""Rollouts in which the model calls tools or acts in an environment."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from transformers import PreTrainedTokenizerBase

from grpokit.config import GRPOConfig
from grpokit.data.prompts import EMPTY_PROMPT, PromptReader
from grpokit.data.rows import DatasetRows, check_dataset, prompt_contents
from grpokit.memory.planner import Planner
from grpokit.records import Span
from grpokit.rollout.agents.chat import ToolChat
from grpokit.rollout.agents.environments import (
    EnvironmentFactory,
    EnvironmentReward,
    Environments,
    Name,
)
from grpokit.rollout.agents.episode import Rules
from grpokit.rollout.agents.episodes import Episodes
from grpokit.rollout.agents.instances import tools_of
from grpokit.rollout.agents.reader import AgentReader, check_is_chat
from grpokit.rollout.agents.template import ToolTemplate
from grpokit.rollout.agents.thread_checks import Place, ThreadChecks
from grpokit.rollout.agents.tools import Schema, Tool, describe
from grpokit_generation import Sampler


class Agent:
    """What `tools` and `environment_factory` change in a trainer: its rewards, rows, prompts and rollouts."""

    def __init__(self, tools: Sequence[Tool], environment_factory: EnvironmentFactory | None, args: GRPOConfig) -> None:
        if not isinstance(tools, list | tuple):
            raise TypeError(f"tools is a {type(tools).__name__}. Pass a list of functions.")
        self._tools = tools
        self._threaded = args.tool_workers != 0
        self._checks = ThreadChecks(trusted=args.tool_workers is not None)
        self._environments: Environments | None = None
        self._schemas: dict[Name, list[Schema]] = {}  # of the tools that each environment's completions are offered
        self.reward_funcs: list[EnvironmentReward] = []
        self.reward_arguments: list[str] = []  # the keys of `Member.arguments`
        if environment_factory is None:
            self._schemas[None] = describe(tools)
            return
        self._environments = Environments(environment_factory, self._checks if self._threaded else None, args)
        for name, sample in self._environments.samples.items():
            self._schemas[name] = describe([*tools, *tools_of(sample)])
        self.reward_funcs = self._environments.reward_funcs()
        self.reward_arguments = ["environments"]

    @property
    def has_tools(self) -> bool:
        return any(self._schemas.values())

    def around_rewards(self) -> AbstractContextManager[None]:
        """Reward functions get the environments, and do not run on their threads."""
        if self._environments and self._threaded:
            return self._checks.around("A reward function", Place.OUTSIDE)
        return nullcontext()

    def close(self) -> None:
        """Close the environments. A later rollout makes new ones."""
        if self._environments:
            self._environments.close()

    def default_rows(self, args: GRPOConfig) -> DatasetRows | None:
        """One rollout's worth of empty prompts, for an environment that makes up its own tasks."""
        if self._environments is None:
            return None
        if self._environments.chosen_by_row:
            raise ValueError(
                "With a dict as environment_factory, each row names its environment. Pass a train_dataset with an "
                "'environment' column, or a single factory."
            )
        if args.max_steps <= 0:
            raise ValueError("Without a train_dataset nothing tells how long to train. Set max_steps.")
        assert args.generation_batch_size is not None
        return [{"prompt": EMPTY_PROMPT}] * (args.generation_batch_size // args.num_generations)

    def check_rows(self, rows: DatasetRows, name: str) -> None:
        check_dataset(rows, name, needs_prompt=self._environments is None)
        for index, content in enumerate(prompt_contents(rows)):
            check_is_chat(content, index)

    def reader(self, plain: PromptReader) -> PromptReader:
        if "tools" in plain.template_kwargs:
            raise ValueError("chat_template_kwargs holds 'tools', which the trainer sets itself. Remove that key.")
        template = ToolTemplate(_unshared(plain.tokenizer), plain.template_kwargs) if self.has_tools else None
        return AgentReader(**vars(plain), schemas=self._schemas, environments=self._environments, template=template)

    def source(
        self, sampler: Sampler, planner: Planner, reader: PromptReader, args: GRPOConfig, span: Span, lockstep: bool
    ) -> Episodes:
        assert isinstance(reader, AgentReader)
        config, rules = sampler.config, None
        if reader.template:
            chat = ToolChat(reader.template, config.stop_token_ids, config.stop_strings, reader.images)
            rules = Rules(chat, args.max_tool_calling_iterations, config.max_new_tokens, args.tool_timeout)
        return Episodes(
            sampler=sampler,
            planner=planner,
            reader=reader,
            rules=rules,
            tools=self._tools,
            environments=self._environments,
            workers=args.tool_workers,
            lockstep=lockstep,
            checks=self._checks,
            device=args.device,
            span=span,
        )


def _unshared(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A fast tokenizer keeps each call's truncation and padding, so a tool that uses it could cut another's result."""
    return copy.deepcopy(tokenizer) if tokenizer.is_fast else tokenizer


def load_agent(
    tools: Sequence[Tool] | None, environment_factory: EnvironmentFactory | None, args: GRPOConfig
) -> Agent | None:
    if not tools and environment_factory is None:
        return None
    return Agent(tools or [], environment_factory, args)

"""Prompts that show the model its tools."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpokit.data.arrow_nulls import row_cleaner
from grpokit.data.prompts import DatasetRows, PromptReader, prompt_contents
from grpokit.records import Prompt
from grpokit.rollout.agents.chat import ToolTemplate
from grpokit.rollout.agents.environments import EMPTY_PROMPT, Environments
from grpokit.rollout.agents.tools import Schema


@dataclass(frozen=True, kw_only=True)
class AgentReader(PromptReader):
    schemas: Mapping[Any, Sequence[Schema]]  # of the tools on offer, by the environment's name
    environments: Environments | None
    template: ToolTemplate | None  # None if no tool is on offer

    def for_environment(self, name: Any) -> PromptReader:
        # With an empty list in place of None, some templates still announce tools.
        options = {**self.template_kwargs, "tools": list(self.schemas[name]) or None}
        return PromptReader(
            tokenizer=self.tokenizer,
            template_kwargs=options,
            keep_columns=self.keep_columns,
            max_tokens=self.max_tokens,
        )

    def read(self, dataset: DatasetRows, draws: Iterable[tuple[int, int]]) -> list[Prompt]:
        """With environments a prompt has no tokens yet, as `reset` adds to it. A row without one gets no messages."""
        prompts, clean = [], row_cleaner(dataset)
        for index, seed in draws:
            row = clean(dataset[index])
            content = row.pop("prompt", None) or []
            check_is_chat(content, index)
            columns = {name: value for name, value in row.items() if self.keep_columns or name == "environment"}
            ids = () if self.environments else self.for_environment(None).encode(content, index)
            prompts.append(Prompt(index, content, ids, columns, seed))
        return prompts

    def check_lengths(self, dataset: DatasetRows) -> None:
        contents: dict[Any, list[tuple[int, Any]]] = {name: [] for name in self.schemas}
        router = self.environments if self.environments and self.environments.chosen_by_row else None
        for index, content in enumerate(prompt_contents(dataset)):
            name = router.name_for(dataset[index], index) if router else None
            contents[name].append((index, content or EMPTY_PROMPT))
        for name, numbered in contents.items():
            self.for_environment(name).check_contents(numbered)


def check_is_chat(content: Any, index: int) -> None:
    if isinstance(content, str):
        raise ValueError(
            f"The prompt in row {index} (counted from 0) is text, but tools and environments need chat messages. "
            "Write it as [{'role': 'user', 'content': text}]."
        )

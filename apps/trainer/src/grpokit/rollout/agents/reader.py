"""Prompts that show the model its tools."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from grpokit.data.arrow_nulls import row_cleaner
from grpokit.data.prompts import EMPTY_PROMPT, PromptReader
from grpokit.data.rows import DatasetRows
from grpokit.records import Messages, Prompt
from grpokit.rollout.agents.environments import Environments, Name
from grpokit.rollout.agents.template import ToolTemplate
from grpokit.rollout.agents.tools import Schema


@dataclass(frozen=True, kw_only=True)
class AgentReader(PromptReader):
    schemas: Mapping[Name, Sequence[Schema]]  # of the tools on offer, by the environment's name
    environments: Environments | None
    template: ToolTemplate | None  # None if no tool is on offer

    def for_environment(self, name: Name) -> PromptReader:
        # With an empty list in place of None, some templates still announce tools.
        options = {**self.template_kwargs, "tools": list(self.schemas[name]) or None}
        return PromptReader(
            tokenizer=self.tokenizer,
            images=self.images,
            template_kwargs=options,
            keep_columns=self.keep_columns,
            max_tokens=self.max_tokens,
            looks_ahead=self.looks_ahead,
        )

    def read(self, dataset: DatasetRows, draws: Iterable[tuple[int, int]]) -> list[Prompt]:
        """With environments a prompt has no tokens yet, as `reset` adds to it. A row may have no prompt at all."""
        clean = row_cleaner(dataset)
        prompts = []
        for index, seed in draws:
            row = clean(dataset[index])
            content = row.pop("prompt", None) or []
            check_is_chat(content, index)
            columns = self.kept(row) | {name: row[name] for name in ["environment"] if name in row}
            prompts.append(Prompt(index, content, (), columns, seed))
        return prompts if self.environments else self.for_environment(None).encoded(prompts)

    def check_lengths(self, dataset: DatasetRows) -> None:
        contents: dict[Name, list[tuple[int, str | Messages]]] = {name: [] for name in self.schemas}
        for index, content in self.text_contents(dataset):
            name = None
            if self.environments and self.environments.chosen_by_row:
                name = self.environments.name_for(dataset[index], index)
            contents[name].append((index, content or EMPTY_PROMPT))
        for name, numbered in contents.items():
            self.for_environment(name).check_contents(numbered)


def check_is_chat(content: object, index: int) -> None:
    if isinstance(content, str):
        raise ValueError(
            f"The prompt in row {index} (counted from 0) is text, but tools and environments need chat messages. "
            "Write it as [{'role': 'user', 'content': text}]."
        )

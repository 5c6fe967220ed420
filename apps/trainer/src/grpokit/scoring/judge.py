"""Call the reward functions on some groups, with the arguments that TRL gives them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase, TrainerState

from grpokit.data.replies import read_completions
from grpokit.metrics.rollout import free_name
from grpokit.records import Group, JudgedGroup, Span
from grpokit_rewards import Rewards


@dataclass(frozen=True)
class Judge:
    rewards: Rewards
    tokenizer: PreTrainedTokenizerBase
    span: Span
    around_rewards: Callable[[], AbstractContextManager[None]] = nullcontext

    def judge(
        self, groups: Sequence[Group], state: TrainerState, log_metric: Callable[[str, float], None]
    ) -> list[JudgedGroup]:
        """Call each reward function once."""
        if not groups:
            return []
        size = len(groups[0].members)
        rows = size * len(groups)
        extras: dict[str, list[object]] = {}

        def log_extra(column: str, values: Sequence[object]) -> None:
            if len(values) != rows:
                raise ValueError(f"log_extra({column!r}) got {len(values)} values for {rows} completions.")
            extras[column] = list(values)

        def log_under_free_name(name: str, value: float) -> None:
            log_metric(free_name(name, tuple(self.rewards.names)), value)

        hooks = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_under_free_name}
        arguments = {**self._arguments(groups), **hooks}
        texts = tuple(arguments["completions"])
        labels = [f"a completion of dataset row {group.prompt.index}" for group in groups for _ in group.members]
        raw_texts = self._raw_texts(groups)
        with self.around_rewards():
            by_function = self.rewards.score(arguments, on_request=raw_texts, span=self.span, labels=labels)
        scores = tuple(zip(*by_function, strict=True))
        return [
            JudgedGroup(
                group, texts[members], scores[members], {name: items[members] for name, items in extras.items()}
            )
            for group, members in zip(groups, member_slices(groups), strict=True)
        ]

    def _arguments(self, groups: Sequence[Group]) -> dict[str, Any]:
        rows = [(group.prompt, member) for group in groups for member in group.members]
        columns = {name: None for group in groups for name in group.prompt.columns if name != "completion"}
        others = {name: None for _, member in rows for name in member.arguments}
        return {
            **{name: [prompt.columns.get(name) for prompt, _ in rows] for name in columns},
            **{name: [member.arguments.get(name) for _, member in rows] for name in others},
            "prompts": [member.prompt for _, member in rows],
            "completions": read_completions(self.tokenizer, [member for _, member in rows]),
            "completion_ids": [list(member.completion.token_ids) for _, member in rows],
        }

    def _raw_texts(self, groups: Sequence[Group]) -> dict[str, Callable[[], list[str]]]:
        @functools.cache  # A group's members usually share their prompt.
        def decode(ids: tuple[int, ...]) -> str:
            return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

        members = [member for group in groups for member in group.members]
        return {
            "raw_prompts": lambda: [decode(tuple(member.prompt_ids)) for member in members],
            "raw_completions": lambda: [decode(tuple(member.completion.token_ids)) for member in members],
        }


def member_slices(groups: Sequence[Group]) -> list[slice]:
    """Where each group lies in a flat list of all completions."""
    size = len(groups[0].members)
    return [slice(first, first + size) for first in range(0, size * len(groups), size)]

"""Call the reward functions on some groups, with the arguments that TRL gives them."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, pairwise
from typing import Any

from transformers import PreTrainedTokenizerBase, TrainerState

from grpokit.data.replies import read_completions
from grpokit.metrics.rollout import free_name
from grpokit.records import Group, JudgedGroup, Member, Prompt, Span
from grpokit.retries import Failure, Retries
from grpokit.scoring.marks import Marks
from grpokit_rewards import Rewards

LogMetric = Callable[[str, float], None]


@dataclass(frozen=True)
class Judge:
    rewards: Rewards
    tokenizer: PreTrainedTokenizerBase
    span: Span
    around_rewards: Callable[[], AbstractContextManager[None]] = nullcontext
    retries: Retries = field(default_factory=Retries)
    timeout: float | None = None  # of a function's call
    pause: Callable[[float], object] = time.sleep

    def judge(self, groups: Sequence[Group], state: TrainerState, log_metric: LogMetric) -> list[JudgedGroup]:
        marks = self.blank(groups)
        self.fill(marks, self.rewards.names, state, log_metric)
        return [one.judged(self.rewards.names) for one in marks]

    def blank(self, groups: Sequence[Group]) -> list[Marks]:
        texts = iter(read_completions(self.tokenizer, [member for group in groups for member in group.kept]))
        return [Marks(group, list(islice(texts, len(group.kept)))) for group in groups]

    def fill(self, marks: Sequence[Marks], names: Sequence[str], state: TrainerState, log_metric: LogMetric) -> None:
        """Call each of these functions once. One that fails is called again for each group, which may be left out."""
        unfinished = [one for one in marks if one.lacking(names)]

        def attempt(*some: Marks) -> Failure | None:
            return self._call(some, {name for one in some for name in one.lacking(names)}, state, log_metric)

        if not unfinished or (failure := attempt(*unfinished)) is None:
            return
        failed = dict.fromkeys(unfinished, failure)
        if failure.may_pass or len(failed) > 1:
            # Finding the group whose code exits is no retry.
            retries = self.retries if failure.may_pass else replace(self.retries, count=self.retries.count or 1)
            failed = retries.run(failed, lambda one: attempt(one) if one.lacking(names) else None, self.pause)
        for one, failure in failed.items():
            one.left_out = failure.cause if one.lacking(names) else None

    def _call(
        self, marks: Sequence[Marks], names: set[str], state: TrainerState, log_metric: LogMetric
    ) -> Failure | None:
        rows = [(one.group.prompt, member) for one in marks for member in one.group.kept]
        edges = list(accumulate((len(one.texts) for one in marks), initial=0))
        parts = [(one, slice(*ends)) for one, ends in zip(marks, pairwise(edges), strict=True)]

        def log_extra(column: str, values: Sequence[object]) -> None:
            if len(values) != len(rows):
                raise ValueError(f"log_extra({column!r}) got {len(values)} values for {len(rows)} completions.")
            for one, own in parts:
                one.extras[column] = list(values)[own]

        def log_under_free_name(name: str, value: float) -> None:
            log_metric(free_name(name, tuple(self.rewards.names)), value)

        hooks = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_under_free_name}
        arguments = {**_arguments(rows), "completions": [text for one in marks for text in one.texts], **hooks}
        labels = [f"a completion of dataset row {prompt.index}" for prompt, _ in rows]
        rewards, raw_texts = self.rewards.only(names, self.timeout), self._raw_texts([member for _, member in rows])
        outages: dict[str, Exception] = {}
        with self.around_rewards():
            by_function = rewards.score(arguments, on_request=raw_texts, span=self.span, labels=labels, outages=outages)
        for name, scores in zip(rewards.names, by_function, strict=True):
            for one, own in parts if name not in outages else ():
                one.scores[name] = scores[own]
        return next((Failure.of(f"The reward function {name!r}", error) for name, error in outages.items()), None)

    def _raw_texts(self, members: Sequence[Member]) -> dict[str, Callable[[], list[str]]]:
        @functools.cache  # A group's members usually share their prompt.
        def decode(ids: tuple[int, ...]) -> str:
            return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

        return {
            "raw_prompts": lambda: [decode(tuple(member.prompt_ids)) for member in members],
            "raw_completions": lambda: [decode(tuple(member.completion.token_ids)) for member in members],
        }


def _arguments(rows: Sequence[tuple[Prompt, Member]]) -> dict[str, Any]:
    columns = {name: None for prompt, _ in rows for name in prompt.columns if name != "completion"}
    others = {name: None for _, member in rows for name in member.arguments}
    return {
        **{name: [prompt.columns.get(name) for prompt, _ in rows] for name in columns},
        **{name: [member.arguments.get(name) for _, member in rows] for name in others},
        "prompts": [member.prompt for _, member in rows],
        "completion_ids": [list(member.completion.token_ids) for _, member in rows],
    }


def member_slices(groups: Sequence[Group]) -> list[slice]:
    """Where each group lies in a flat list of all completions."""
    size = len(groups[0].members)
    return [slice(first, first + size) for first in range(0, size * len(groups), size)]

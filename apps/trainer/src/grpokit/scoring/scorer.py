"""Call the reward functions on a rollout, and turn their scores into advantages."""

import functools
import math
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, TrainerState

from grpokit.config import GRPOConfig, settings
from grpokit.data.replies import read_completions
from grpokit.metrics.rollout import free_name
from grpokit.records import Group, JudgedGroup, ScoredGroup
from grpokit.scoring.workers import RewardPool
from grpokit.spans import Span
from grpokit_loss import Advantages
from grpokit_rewards import RewardModel, Rewards

RewardFunc = Callable[..., Any] | str | os.PathLike[str]  # a function, or a reward model or its name

_ALWAYS_OFFERED = (
    *("prompts", "completions", "completion_ids", "raw_prompts", "raw_completions"),
    *("trainer_state", "log_extra", "log_metric"),
)
_POLICY_ONLY = ("revision", "subfolder")  # of `model_init_kwargs`: they point into the policy's repository


def load_rewards(funcs: Any, processing_classes: Any, args: GRPOConfig, added: Sequence[Callable[..., Any]]) -> Rewards:
    """`added` are the environments' rewards: they come last, with weight 1."""
    given = _listed(funcs)
    weights = [1.0] * len(given) if args.reward_weights is None else args.reward_weights
    tokenizers = [None] * len(given) if processing_classes is None else _listed(processing_classes)
    if len(weights) != len(given):
        raise ValueError(f"reward_weights has {len(weights)} values for {len(given)} reward functions. Give one each.")
    if len(tokenizers) != len(given):
        raise ValueError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(given)} reward functions. "
            "Give one each, with None for a function or for a model's own tokenizer."
        )
    loaded = [
        load_reward_model(func, tokenizer, args) if isinstance(func, str | os.PathLike | torch.nn.Module) else func
        for func, tokenizer in zip(given, tokenizers, strict=True)
    ]
    timeout = None if args.reward_workers else args.reward_timeout  # The pool keeps the time itself.
    return Rewards([*loaded, *added], [*weights, *[1.0] * len(added)], timeout=timeout)


def load_reward_model(model: Any, tokenizer: Any, args: GRPOConfig) -> RewardModel:
    options = {
        name: item for name, item in settings.mapping(args.model_init_kwargs).items() if name not in _POLICY_ONLY
    }
    return RewardModel(
        model,
        tokenizer,
        device=args.device,
        autocast_dtype=settings.autocast_dtype(args),
        chat_template_kwargs=settings.mapping(args.chat_template_kwargs),
        model_kwargs={"trust_remote_code": args.trust_remote_code, **options},
    )


def check_columns(rewards: Rewards, columns: Collection[str]) -> None:
    rewards.check([*_ALWAYS_OFFERED, *(column for column in columns if column not in ("prompt", "completion"))])


@dataclass(frozen=True, kw_only=True)
class Scorer:
    rewards: Rewards
    advantages: Callable[[torch.Tensor, int, Sequence[float]], Advantages]  # of scores, group size and weights
    tokenizer: PreTrainedTokenizerBase
    span: Span
    workers: int | None = None
    chunk_size: int | None = None  # the most completions in a worker's call; None for a whole group
    timeout: float | None = None  # of a worker, on one call

    @property
    def names(self) -> list[str]:
        return self.rewards.names

    def pool(self, groups: int, group_size: int, state: TrainerState, device: torch.device) -> RewardPool:
        """For a rollout of at most that many groups."""
        assert self.workers
        calls = groups * math.ceil(group_size / (self.chunk_size or group_size))
        untimed = replace(self, span=nullcontext)  # Spans belong to the main thread, whose wait counts as `scoring`.
        return RewardPool(
            lambda chunk, log: untimed.judge([chunk], state, log)[0],
            workers=min(self.workers, calls),
            chunk_size=self.chunk_size,
            timeout=self.timeout,
            device=device,
        )

    def judge(
        self, groups: Sequence[Group], state: TrainerState, log_metric: Callable[[str, float], None]
    ) -> list[JudgedGroup]:
        """Call each reward function once."""
        if not groups:
            return []
        size = len(groups[0].members)
        rows = size * len(groups)
        extras: dict[str, list[Any]] = {}

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != rows:
                raise ValueError(f"log_extra({column!r}) got {len(values)} values for {rows} completions.")
            extras[column] = list(values)

        def log_apart(name: str, value: float) -> None:
            log_metric(free_name(name, tuple(self.names)), value)

        hooks = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_apart}
        arguments = {**self._arguments(groups), **hooks}
        texts = tuple(arguments["completions"])
        labels = [f"a completion of dataset row {group.prompt.index}" for group in groups for _ in group.members]
        by_function = self.rewards.score(arguments, on_request=self._raw_texts(groups), span=self.span, labels=labels)
        scores = tuple(zip(*by_function, strict=True))
        return [
            JudgedGroup(
                group, texts[members], scores[members], {name: items[members] for name, items in extras.items()}
            )
            for group, members in zip(groups, _slices(groups), strict=True)
        ]

    def compare(self, groups: Sequence[JudgedGroup]) -> list[ScoredGroup]:
        """Add the advantages. Some rules scale them by all of these groups."""
        scores = torch.tensor([row for judged in groups for row in judged.scores], dtype=torch.float64)
        result = self.advantages(scores, len(groups[0].scores), self.rewards.weights)
        spans = _slices([judged.group for judged in groups])
        return [
            ScoredGroup(
                *(judged.group, judged.texts, judged.scores, judged.extras),
                rewards=tuple(result.rewards[members].tolist()),
                advantages=tuple(result.values[members].tolist()),
                zero_variance=zero_variance,
            )
            for judged, members, zero_variance in zip(groups, spans, result.zero_variance.tolist(), strict=True)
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


def _slices(groups: Sequence[Group]) -> list[slice]:
    size = len(groups[0].members)
    return [slice(first, first + size) for first in range(0, size * len(groups), size)]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]

"""Call the reward functions on a rollout, and turn their scores into advantages."""

import asyncio
import functools
import inspect
import math
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, TrainerState

from grpokit.config import GRPOConfig
from grpokit.records import Group, ScoredGroup
from grpokit.replies import read_completion
from grpokit.spans import Span
from grpokit_loss import Advantages

RewardFunc = Callable[..., Any]

_ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True, slots=True)
class Reward:
    name: str
    func: RewardFunc
    weight: float

    def call(self, arguments: dict[str, Any]) -> Any:
        parameters = inspect.signature(self.func).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        # Lists of its own, so that a function which sorts or edits them cannot move the next one's scores.
        return self.func(**{name: _copied(value) for name, value in arguments.items()})

    def check_columns(self, columns: Collection[str]) -> None:
        offered = [*_ALWAYS_PASSED, *(column for column in columns if column != "prompt")]
        for name, parameter in inspect.signature(self.func).parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not variadic and name not in offered:
                raise ValueError(
                    f"The reward function {self.name!r} needs {name!r}, which is not a column of the dataset. "
                    f"Rename the column or the parameter. Available: {', '.join(offered)}."
                )

    def check_scores(self, result: Any, rows: int) -> list[float]:
        if isinstance(result, torch.Tensor | np.ndarray):
            result = result.tolist()
        if not isinstance(result, list | tuple) or len(result) != rows:
            got = f"{len(result)} values" if isinstance(result, list | tuple) else f"one {type(result).__name__}"
            raise ValueError(
                f"The reward function {self.name!r} returned {got} for {rows} completions. "
                "Return a list with one number, or None, per completion."
            )
        return [self._check_score(value, row) for row, value in enumerate(result)]

    def _check_score(self, value: Any, row: int) -> float:
        if value is None:
            return math.nan
        if not hasattr(value, "__float__") or isinstance(value, str) or np.ndim(value) or math.isinf(value):
            raise ValueError(
                f"The reward function {self.name!r} returned {value!r:.60} for completion {row}. "
                "Return a finite number, or None where the function does not apply."
            )
        return float(value)


Rewards = Sequence[Reward]


def load_rewards(funcs: Any, processing_classes: Any, args: GRPOConfig, added: Sequence[RewardFunc]) -> Rewards:
    """`added` are the environments' rewards: they come last, with weight 1."""
    if processing_classes is not None:
        raise NotImplementedError("GRPOTrainer does not support reward_processing_classes. Leave it out.")
    given = name_rewards(funcs, args.reward_weights) if funcs or not added else []
    return [*given, *(Reward(_name(func), func, 1.0) for func in added)]


def check_columns(rewards: Rewards, columns: Collection[str]) -> None:
    for reward in rewards:
        reward.check_columns(columns)


def name_rewards(funcs: RewardFunc | Sequence[RewardFunc] | None, weights: Sequence[float] | None) -> list[Reward]:
    listed: list[Any] = list(funcs) if isinstance(funcs, list | tuple) else [] if funcs is None else [funcs]
    if not listed:
        raise ValueError("reward_funcs is empty. Pass a function that returns one number per completion.")
    if weights is not None and len(weights) != len(listed):
        raise ValueError(f"reward_weights has {len(weights)} values for {len(listed)} reward functions. Give one each.")
    rewards: list[Reward] = []
    for func, weight in zip(listed, weights or [1.0] * len(listed), strict=True):
        if isinstance(func, torch.nn.Module) or not callable(func):
            raise TypeError(
                f"reward_funcs holds a {type(func).__name__}, where a function belongs. "
                "To use a reward model, call it inside a function that returns one number per completion."
            )
        name = _name(func)
        if any(reward.name == name for reward in rewards):
            name = f"{name}_{len(rewards) + 1}"
        rewards.append(Reward(name, func, weight))
    return rewards


@dataclass(frozen=True, kw_only=True)
class Scorer:
    rewards: Sequence[Reward]
    advantages: Callable[[torch.Tensor, int, Sequence[float]], Advantages]  # of scores, group size and weights
    tokenizer: PreTrainedTokenizerBase
    span: Span

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    def score(
        self, groups: Sequence[Group], state: TrainerState, log_metric: Callable[[str, float], None]
    ) -> list[ScoredGroup]:
        size = len(groups[0].members)
        rows = size * len(groups)
        extras: dict[str, list[Any]] = {}

        def log_extra(column: str, values: Sequence[Any]) -> None:
            if len(values) != rows:
                raise ValueError(f"log_extra({column!r}) got {len(values)} values for {rows} completions.")
            extras[column] = list(values)

        hooks = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        arguments = {**self._arguments(groups), **hooks}
        texts = tuple(arguments["completions"])
        scores = torch.tensor(self._call_all(arguments, rows), dtype=torch.float64).T
        result = self.advantages(scores, size, [reward.weight for reward in self.rewards])
        spans = [slice(first, first + size) for first in range(0, rows, size)]
        return [
            ScoredGroup(
                group,
                texts=texts[members],
                scores=tuple(map(tuple, scores[members].tolist())),
                rewards=tuple(result.rewards[members].tolist()),
                advantages=tuple(result.values[members].tolist()),
                zero_variance=zero_variance,
                extras={column: values[members] for column, values in extras.items()},
            )
            for group, members, zero_variance in zip(groups, spans, result.zero_variance.tolist(), strict=True)
        ]

    def _arguments(self, groups: Sequence[Group]) -> dict[str, Any]:
        rows = [(group.prompt, member) for group in groups for member in group.members]
        columns = {name: None for group in groups for name in group.prompt.columns if name != "completion"}
        others = {name: None for _, member in rows for name in member.arguments}
        return {
            **{name: [prompt.columns.get(name) for prompt, _ in rows] for name in columns},
            **{name: [member.arguments.get(name) for _, member in rows] for name in others},
            "prompts": [member.prompt for _, member in rows],
            "completions": [read_completion(self.tokenizer, member) for _, member in rows],
            "completion_ids": [list(member.completion.token_ids) for _, member in rows],
        }

    def _call_all(self, arguments: dict[str, Any], rows: int) -> list[list[float]]:
        """Scores as [K, rows]. Plain functions run in turn, then the async ones together."""
        results, waiting = {}, []
        for reward in self.rewards:
            if _is_async(reward.func):
                waiting.append(reward)
                continue
            with self.span(reward.name):
                results[reward.name] = reward.call(arguments)

        async def call(reward: Reward) -> None:
            with self.span(reward.name):
                results[reward.name] = await reward.call(arguments)

        async def call_together() -> None:
            await asyncio.gather(*map(call, waiting))

        if waiting:
            asyncio.run_coroutine_threadsafe(call_together(), _event_loop()).result()
        return [reward.check_scores(results[reward.name], rows) for reward in self.rewards]


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One lasting loop on a thread of its own: clients stay bound to it, and a notebook's own loop is no obstacle."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpokit-rewards", daemon=True).start()
    return loop


def _copied(value: Any) -> Any:
    """Lists and dicts are copied at every depth, and the other objects in them are shared."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is list:
        return list(value) if value and type(value[0]) is int else [_copied(item) for item in value]
    return value


def _unwrap(func: RewardFunc) -> RewardFunc:
    return _unwrap(func.func) if isinstance(func, functools.partial) else func


def _name(func: RewardFunc) -> str:
    return getattr(_unwrap(func), "__name__", type(_unwrap(func)).__name__)


def _is_async(func: RewardFunc) -> bool:
    return any(map(inspect.iscoroutinefunction, (_unwrap(func), type(_unwrap(func)).__call__)))

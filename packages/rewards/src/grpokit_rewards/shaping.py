"""Rewards for the form and the length of a completion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .messages import Completion, content, reasoned_apart, replies

_OPEN, _CLOSE = "<think>", "</think>"


def think_format_reward(
    completions: Sequence[Completion],
    *,
    raw_prompts: Sequence[str] | None = None,
    raw_completions: Sequence[str] | None = None,
    **kwargs: Any,
) -> list[float]:
    """1 if the completion starts with one closed `<think>` block, else 0.

    The raw texts keep their special tokens. With them, the tags may be special, and the prompt may open the block.
    """
    absent = [None] * len(completions)
    rows = zip(completions, raw_prompts or absent, raw_completions or absent, strict=True)
    return [float(_thinks_once(*row)) for row in rows]


def _thinks_once(completion: Completion, raw_prompt: str | None, raw: str | None) -> bool:
    turns = replies(completion)
    if raw is None and reasoned_apart(turns[0]):
        return _OPEN not in content(turns[0])
    text, blocks = (content(turns[0]), 1) if raw is None else (raw, len(turns))
    if raw_prompt is not None and raw_prompt.rstrip().endswith(_OPEN):
        text = _OPEN + text
    before, *opened = text.split(_OPEN)
    return not before and 0 < len(opened) <= blocks and _CLOSE in opened[0]


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable[..., list[float]]:
    """A reward of `max_penalty` times the share of a completion's token n-grams that repeat an earlier one."""
    if ngram_size < 1:
        raise ValueError(f"ngram_size is {ngram_size}. Set it to 1 or more.")
    if max_penalty > 0:
        raise ValueError(f"max_penalty is {max_penalty}, which would reward repetition. Set it to 0 or less.")
    return _Repetition(ngram_size, max_penalty)


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., list[float]]:
    """A reward that falls from 0 to -1 over the last `soft_punish_cache` tokens up to `max_completion_len`."""
    if max_completion_len < 1 or soft_punish_cache < 0:
        raise ValueError(
            f"max_completion_len is {max_completion_len} and soft_punish_cache is {soft_punish_cache}. "
            "Set the first to 1 or more, and the second to 0 or more."
        )
    return _Overlong(max_completion_len, soft_punish_cache)


@dataclass(frozen=True)
class _Repetition:
    size: int
    max_penalty: float
    __name__ = "repetition_penalty_reward"

    def __call__(self, completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        return [self._score(tuple(ids)) for ids in completion_ids]

    def _score(self, ids: tuple[int, ...]) -> float:
        starts = range(len(ids) - self.size + 1)
        repeats = len(starts) - len({ids[start : start + self.size] for start in starts})
        return self.max_penalty * repeats / len(starts) if repeats else 0.0


@dataclass(frozen=True)
class _Overlong:
    limit: int
    ramp: int
    __name__ = "soft_overlong_punishment_reward"

    def __call__(self, completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        excesses = (len(ids) - (self.limit - self.ramp) for ids in completion_ids)
        return [-excess / max(excess, self.ramp) if excess > 0 else 0.0 for excess in excesses]

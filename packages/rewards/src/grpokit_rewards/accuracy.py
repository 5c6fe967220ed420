"""Rewards for mathematical answers, under TRL's names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .grader import Grade, grade
from .messages import Completion, content, final_text, reasoned_apart, replies

LogExtra = Callable[[str, list[Any]], None]

_UNFINISHED = Grade(0.0, "[incomplete reasoning]", "[incomplete reasoning]")


def accuracy_reward(
    completions: Sequence[Completion], solution: Sequence[Any], log_extra: LogExtra | None = None, **kwargs: Any
) -> list[float | None]:
    """1 if the completion's answer equals the solution, else 0; None where math-verify cannot read the solution.

    The answer must be LaTeX, and either in `\\boxed{}` or after words such as "the answer is".
    """
    grades = [grade(right, final_text(item)) for item, right in zip(completions, solution, strict=True)]
    return _report(grades, solution, log_extra)


def reasoning_accuracy_reward(
    completions: Sequence[Completion],
    solution: Sequence[Any],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    *,
    raw_completions: Sequence[str] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """`accuracy_reward` on what follows the reasoning, and 0 if the reasoning never ends.

    It ends at the last `</think>`, or the last of the first delimiter that occurs. With `raw_completions`, a delimiter
    may be a special token.
    """
    if isinstance(reasoning_delimiters, str):
        raise TypeError(f"reasoning_delimiters is a string. Pass a list, such as [{reasoning_delimiters!r}].")
    delimiters = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters
    raws = raw_completions or [""] * len(completions)
    answers = [_after_reasoning(item, raw, delimiters) for item, raw in zip(completions, raws, strict=True)]
    pairs = zip(answers, solution, strict=True)
    return _report([_UNFINISHED if text is None else grade(right, text) for text, right in pairs], solution, log_extra)


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable[..., list[float | None]]:
    """A reward that favours short right answers and long wrong ones, as `accuracy_reward` judges them.

    From 0 to `max_len` tokens, half a cosine takes a right answer from `max_value_correct` to `min_value_correct`, and
    a wrong one from `min_value_wrong` to `max_value_wrong`.
    """
    if max_len < 1:
        raise ValueError(f"max_len is {max_len}. Set it to the longest completion's number of tokens.")
    return _Cosine(max_len, right=(max_value_correct, min_value_correct), wrong=(min_value_wrong, max_value_wrong))


@dataclass(frozen=True)
class _Cosine:
    max_len: int
    right: tuple[float, float]  # at no tokens, and at `max_len`
    wrong: tuple[float, float]
    __name__ = "cosine_scaled_reward"

    def __call__(
        self,
        completions: Sequence[Completion],
        solution: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        **kwargs: Any,
    ) -> list[float | None]:
        rows = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
        return [None if mark is None else self._scale(mark, len(ids)) for mark, ids in rows]

    def _scale(self, mark: float, length: int) -> float:
        short, long = self.right if mark else self.wrong
        shortness = (1 + math.cos(math.pi * min(length / self.max_len, 1))) / 2
        return long + (short - long) * shortness


def _after_reasoning(completion: Completion, raw: str, delimiters: Sequence[str]) -> str | None:
    def after(text: str) -> str | None:
        return next((text.rpartition(mark)[2] for mark in delimiters if mark in text), None)

    message = replies(completion)[-1]
    if (answer := after(content(message))) is not None:
        return answer
    return content(message) if reasoned_apart(message) else after(raw)


def _report(grades: Sequence[Grade], solution: Sequence[Any], log_extra: LogExtra | None) -> list[float | None]:
    if log_extra is not None:
        log_extra("solution", list(solution))
        log_extra("gold_parsed", [item.solution for item in grades])
        log_extra("answer_parsed", [item.answer for item in grades])
    return [item.score for item in grades]

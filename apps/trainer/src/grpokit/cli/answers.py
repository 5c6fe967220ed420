"""The built-in reward: does the completion end on the right answer?"""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

# Every repetition is bounded, so that no text, however long, makes these slow.
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,12}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60}"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?<![\d.])(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}|/\d{{1,60}})?(?!\d)")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)(?:[\u00a0\u202f]|\{,\})(?=\d{3})")
_MARKED = re.compile(
    r"####[ \t]{0,9}([^\n]{1,200})\s{0,9}\Z"
    r"|\\boxed\{((?:[^{}]|\{[^{}]{0,200}\}){1,200})\}"
    r"|<answer>(.{1,200}?)</answer>",
    re.DOTALL,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d{1,60})\}\{(\d{1,60})\}")


def answer_reward(completions: Sequence[Any], solution: Sequence[Any], **_: Any) -> list[float | None]:
    """1 if the completion's final answer equals the solution's, else 0; None where the row has no solution.

    A final answer is the last one marked with `####`, `\\boxed{}` or `<answer>`, or else the whole text. A solution
    that is a number is compared with the last number in the completion's final answer, and any other as text.
    """
    texts = [item if isinstance(item, str) else item[-1].get("content") or "" for item in completions]
    return [_score(text, right) for text, right in zip(texts, solution, strict=True)]


def _score(text: str, solution: Any) -> float | None:
    if solution is None or not (right := _final_answer(str(solution))):
        return None
    answer = _final_answer(text.rpartition("</think>")[2])
    if _NUMBER.fullmatch(right):
        numbers = _NUMBER.findall(answer)
        return float(bool(numbers) and _value(numbers[-1]) == _value(right))
    return float("".join(answer.casefold().split()) == "".join(right.casefold().split()))


def _final_answer(text: str) -> str:
    marked = _MARKED.findall(text)
    answer = _THOUSANDS_SPACE.sub(",", "".join(marked[-1]) if marked else text)
    return _LATEX_FRACTION.sub(r"\1/\2", answer).replace("\N{MINUS SIGN}", "-").strip().rstrip(".")


def _value(number: str) -> Fraction | None:
    top, _, bottom = number.replace(",", "").replace("$", "").partition("/")
    return Fraction(top) / int(bottom or 1) if int(bottom or 1) else None

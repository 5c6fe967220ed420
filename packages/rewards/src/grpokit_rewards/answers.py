"""A lenient reward for final answers: numbers, words or formulas."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from .grader import grade
from .messages import Completion, final_text

_LONGEST = 500  # characters of a marked answer

# Every repetition is bounded, so that no text, however long, makes these slow.
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,12}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60}"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?<![\d.])(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}|/\d{{1,60}})?(?!\d)")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)(?:[\u00a0\u202f]|\{,\}|,\\!|\\,)(?=\d{3})")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d{1,60})\}\{(\d{1,60})\}")
_LABEL = re.compile(r"(?:A|(?i:(?:final )?answer)):(.+)")
_CALCULATION = re.compile(r"[\\^]|\d ?(?:\*\*?|[-+]) ?\d")
_IN_MATH_MODE = re.compile(r"\\[(\[]|\$[^$]{1,500}\$")
_FORMULA_SIGN = re.compile(r"[\d=+*/<>(-]")
_WORD_OR_DATE = re.compile(r"[^\W\d]{3}|\A[\d\s:./-]{1,60}\Z")


def answer_reward(
    completions: Sequence[Completion],
    solution: Sequence[Any],
    *,
    log_extra: Callable[[str, list[Any]], None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """1 if the completion's final answer equals the solution's, else 0; None where the row has no solution.

    A final answer is the last one marked with `####`, `\\boxed{}` or `<answer>`, or else a last line that starts with
    `Answer:` or `A:`, or else the whole text. A solution that is a number is compared with the last number in the
    completion's final answer, words are compared as text, and formulas by math-verify. `log_extra` gets each answer as
    it was read, as `answer_parsed`.
    """
    if log_extra is not None:
        log_extra(
            "answer_parsed", [_read(final_text(item), right) for item, right in zip(completions, solution, strict=True)]
        )
    return [_score(final_text(item), right) for item, right in zip(completions, solution, strict=True)]


def _right(solution: Any) -> str:
    if solution is None or solution != solution:  # Tables hold NaN for an empty cell.
        return ""
    return _tidy(_marked(str(solution)) or str(solution))


def _answer(text: str, right: str) -> Fraction | str | None:
    """Where the solution is a number: a number, a calculation or None. Otherwise text."""
    text = text.rpartition("</think>")[2]
    marked = _marked(text)
    answer = _tidy(marked or text)
    if not _NUMBER.fullmatch(right):
        return answer
    result = answer.rpartition("=")[2].strip()
    if marked and not _NUMBER.fullmatch(result) and _CALCULATION.search(result):
        return result
    numbers = _NUMBER.findall(_LATEX_FRACTION.sub(r"\1/\2", answer))
    return _value(numbers[-1]) if numbers else None


def _read(text: str, solution: Any) -> str | None:
    answer = _answer(text, _right(solution))
    return None if answer is None else _plain(str(answer))[-_LONGEST:] or None


def _plain(text: str) -> str:
    return "".join(text.casefold().split())


def _score(text: str, solution: Any) -> float | None:
    if not (right := _right(solution)):
        return None
    answer = _answer(text, right)
    if not isinstance(answer, str):
        return float(answer is not None and answer == _value(right))
    if _NUMBER.fullmatch(right):
        return _verify(str(_value(right)), answer)
    if _plain(answer) == _plain(right):
        return 1.0
    # As algebra, "Paris" would equal "pairs", and 2020-01-05 would equal 2020-05-01.
    is_formula = "\\" in right or "^" in right or (_FORMULA_SIGN.search(right) and not _WORD_OR_DATE.search(right))
    return _verify(right, answer) if is_formula else 0.0


def _verify(right: str, answer: str) -> float:
    def stated(text: str) -> str:
        return f"The answer is {text}" if _IN_MATH_MODE.search(text) else f"\\boxed{{{text}}}"

    if len(answer) > _LONGEST and not _IN_MATH_MODE.search(answer):
        return 0.0
    return grade(stated(right), stated(answer)).score or 0.0


def _marked(text: str) -> str | None:
    last_line = text.rstrip().rpartition("\n")[2]
    found = [(text.rfind("\\boxed{"), _last_box(text))]
    if (start := text.rfind("<answer>")) >= 0 and (end := text.find("</answer>", start)) >= 0:
        found.append((start, text[start + len("<answer>") : end]))
    if "####" in last_line:
        found.append((text.rfind("####"), last_line.rpartition("####")[2]))
    if label := _LABEL.fullmatch(last_line.strip()):
        found.append((-1, label[1]))
    answers = [(start, answer) for start, answer in found if answer.strip() and len(answer) <= _LONGEST]
    return max(answers)[1] if answers else None


def _last_box(text: str) -> str:
    _, box, inside = text.rpartition("\\boxed{")
    depth = 1
    for end, letter in enumerate(inside[: _LONGEST + 1] if box else ""):
        depth += (letter == "{") - (letter == "}")
        if not depth:
            return inside[:end]
    return ""


def _tidy(text: str) -> str:
    text = _THOUSANDS_SPACE.sub(",", text).replace("\N{MINUS SIGN}", "-").replace("\\$", "").replace("\\%", "%")
    text = text.strip().rstrip(".")
    return _LATEX_FRACTION.sub(r"\1/\2", text) if _LATEX_FRACTION.fullmatch(text.removeprefix("-")) else text


def _value(number: str) -> Fraction | None:
    top, _, bottom = number.replace(",", "").replace("$", "").partition("/")
    return Fraction(top) / int(bottom or 1) if int(bottom or 1) else None

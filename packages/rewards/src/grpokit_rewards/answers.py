"""A lenient reward for final answers: numbers, words or formulas."""

import re
from collections.abc import Sequence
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


def answer_reward(completions: Sequence[Completion], solution: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """1 if the completion's final answer equals the solution's, else 0; None where the row has no solution.

    A final answer is the last one marked with `####`, `\\boxed{}` or `<answer>`, or else a last line that starts with
    `Answer:` or `A:`, or else the whole text. A solution that is a number is compared with the last number in the
    completion's final answer, words are compared as text, and formulas by math-verify.
    """
    return [_score(final_text(item), right) for item, right in zip(completions, solution, strict=True)]


def _score(text: str, solution: Any) -> float | None:
    if solution is None or solution != solution:  # Tables hold NaN for an empty cell.
        return None
    if not (right := _tidy(_marked(str(solution)) or str(solution))):
        return None
    text = text.rpartition("</think>")[2]
    marked = _marked(text)
    answer = _tidy(marked or text)
    if _NUMBER.fullmatch(right):
        result = answer.rpartition("=")[2].strip()
        if marked and not _NUMBER.fullmatch(result) and _CALCULATION.search(result):
            return _verify(str(_value(right)), result)
        numbers = _NUMBER.findall(_LATEX_FRACTION.sub(r"\1/\2", answer))
        return float(bool(numbers) and _value(numbers[-1]) == _value(right))
    if "".join(answer.casefold().split()) == "".join(right.casefold().split()):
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

"""A reward for final answers: numbers, words or formulas."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from . import words
from .grader import compare
from .marks import HEDGE, LONGEST, marked, stated, without_explanation
from .messages import Completion, prompt_text, without_reasoning
from .notation import latex, tidy
from .numeric import Number, given_number, last_number, number

_WITH_UNIT = re.compile(r"(.+?) (?!(?:am|pm|pi|squared|cubed)\b)([a-z]{2,}|[mgL])(?:\^\{?[23]\}?)?")
_CODE = re.compile(r"0\d+")
_FORMULA_SIGN = re.compile(r"[\d=+*/<>(-]")
_WORD_OR_DATE = re.compile(r"[^\W\d]{3}|[A-Z]\d|\d ?[ap]\.?m\b|\A[\d\s:./-]+\Z")
_MATH_MODE = r"(?:\$\$?[^$]+\$\$?|\\\((?:(?!\\\)).)+\\\)|\\\[(?:(?!\\\]).)+\\\])"
_FORMULAS = re.compile(rf"(?:(?:not|n't)(?: be)? )?{_MATH_MODE}(?:,? (?:(?:{HEDGE}|and) )*{_MATH_MODE})*", re.DOTALL)
_LATEX_UNIT = re.compile(
    r"\\(?:text|mathrm|mbox)\{(?![^{}]*(?:illion|thousand|hundred|\bor\b))[^{}]+\}(?:\^\{?\d\}?)?\Z"
)


class _Reading(NamedTuple):
    score: float | None
    answer: str | None  # Equal answers have one spelling, which a majority vote groups by.


_NO_ANSWER = _Reading(0.0, None)


def answer_reward(
    completions: Sequence[Completion],
    solution: Sequence[Any],
    *,
    prompts: Sequence[Completion] | None = None,
    raw_prompts: Sequence[str] | None = None,
    raw_completions: Sequence[str] | None = None,
    log_extra: Callable[[str, list[Any]], None] | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """1 if the completion's final answer equals the solution's, else 0; None where the row has no solution.

    A final answer is the last one marked with `####`, `\\boxed{}`, `<answer>` or `A:`, or else what follows the last
    "the answer is" or "Answer:", or else the end of the text. A hedge, a denial and unfinished reasoning give none.
    `prompts` reveal an answer that only copies the question, and the raw texts reveal reasoning whose tags the
    completion lacks. `log_extra` gets each answer as it was read, as `answer_parsed`.
    """
    absent = [""] * len(completions)
    texts = without_reasoning(completions, raw_prompts, raw_completions)
    readings = [_judge(*row) for row in zip(texts, solution, prompts or absent, strict=True)]
    if log_extra is not None:
        log_extra("answer_parsed", [reading.answer for reading in readings])
    return [reading.score for reading in readings]


def _judge(text: str, solution: Any, prompt: Completion) -> _Reading:
    if solution is None or solution != solution:  # Tables hold NaN for an empty cell.
        return _Reading(None, None)
    source = marked(str(solution), is_solution=True) or stated(str(solution)) or str(solution)
    if not (right := tidy(source).rstrip(".") or source.strip()):
        return _Reading(None, None)
    if (mark := marked(text)) is not None and len(mark) > LONGEST:
        return _NO_ANSWER
    if (value := _as_number(right[:LONGEST])) is not None:
        return _judge_number(_number_in(text, mark), value, prompt)
    given = stated(text) if mark is None else mark
    if _is_formula(latex(right)):
        return _judge_formula(_formula_in(text, given), source)
    return _judge_words(words.conclusion(tidy(text[-2 * LONGEST :])) if given is None else tidy(given), right)


def _as_number(right: str) -> Number | None:
    with_unit = _WITH_UNIT.fullmatch(right)
    return number(right) or (number(*with_unit.groups()) if with_unit else None)


def _is_formula(right: str) -> bool:
    # As algebra, "Paris" would equal "pairs", and 2020-01-05 would equal 2020-05-01.
    if words.is_choice(right):
        return False
    return "\\" in right or "^" in right or bool(_FORMULA_SIGN.search(right) and not _WORD_OR_DATE.search(right))


def _number_in(text: str, mark: str | None) -> Number | None:
    if mark is not None:
        return given_number(mark)
    statement = stated(text)
    if statement is None or _is_working(statement, text):
        return last_number(text)
    return given_number(statement)


def _is_working(statement: str, text: str) -> bool:
    """Whether "Answer:" opens a worked solution, whose result comes last, or holds no number."""
    if not re.search(r"\d", statement):
        return bool(statement)
    before, found, after = text.rpartition(statement)
    if not (found and before.rstrip("* \n").endswith(":") and re.search(r"\d", after)):
        return False
    opens_with_number = re.match(r"\W*(?:\w+\W+)?\d", statement)
    return not opens_with_number or ("=" in statement and "=" in after)


def _judge_number(answer: Number | None, right: Number, prompt: Completion) -> _Reading:
    if answer is None or _copies_the_question(answer, right, prompt):
        return _NO_ANSWER
    if _CODE.fullmatch(right.spelling):
        return _Reading(float(answer.spelling == right.spelling), answer.spelling)
    units = {item.next_word.lower().removesuffix("s") for item in (answer, right)}
    if right.next_word and answer.next_word and len(units) > 1:
        return _Reading(0.0, f"{answer.value} {answer.next_word}")
    value = answer.value
    if answer.is_percent != right.is_percent and value != right.value:
        if right.is_percent and _is_ratio(value):
            value *= 100
        elif answer.is_percent and _is_ratio(right.value):
            value /= 100
    return _Reading(float(value == right.value), str(value))


def _is_ratio(value: Fraction) -> bool:
    """0.25 may stand for 25%, but a count of 5 does not stand for 500%."""
    return abs(value) <= 1 or value.denominator > 1


def _copies_the_question(answer: Number, right: Number, prompt: Completion) -> bool:
    """12/4 is a way to write 3, but no answer to "What is 12 / 4?"."""
    if not answer.is_operation or right.is_operation or right.value.denominator > 1:
        return False
    numerals, asked = (" ".join(re.findall(r"\d+", text)) for text in (answer.spelling, prompt_text(prompt)))
    return f" {numerals} " in f" {asked} "


def _judge_words(answer: str, right: str) -> _Reading:
    read: Callable[[str], str | None] = words.plain
    if words.is_choice(right):
        read = words.choice
    elif words.is_verdict(right):
        read = words.verdict
    reading = read(answer if words.plain(answer) == words.plain(right) else without_explanation(answer))
    return _Reading(float(reading == read(right)), reading or None)


def _formula_in(text: str, given: str | None) -> str:
    if formulas := _FORMULAS.findall(text[-2 * LONGEST :] if given is None else without_explanation(given)):
        return formulas[-1]
    return words.conclusion(text[-2 * LONGEST :]) if given is None else without_explanation(given)


def _judge_formula(answer: str, source: str) -> _Reading:
    if not answer or len(answer) > LONGEST:
        return _NO_ANSWER
    right, answer = (latex(tidy(_LATEX_UNIT.sub("", item.strip("$. \n")) or item)) for item in (source, answer))
    result = compare(right, answer)
    if result.score or answer.replace(" ", "") == right.replace(" ", ""):
        return _Reading(1.0, result.solution)
    return _Reading(0.0, result.answer or None)

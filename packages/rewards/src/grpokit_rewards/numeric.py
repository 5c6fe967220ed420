"""Read the one number that a text commits to. math-verify would take a part of "5 million", "17 or 18" or "3x"."""

import re
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

from .grader import evaluate
from .marks import HEDGE, LONGEST, without_explanation
from .notation import latex, tidy

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = "|".join(_SCALES)
_DECIMAL = r"(?:(?:\d{1,3}(?:[, ]\d{3}){1,12}|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60})"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]|negative )? ?(?:(?P<whole>\d{{1,60}}) (?=\d+/))?"
    rf"(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>-?{_DECIMAL}))?"
    r"(?:(?:[eE]| ?[*x] ?10 ?\^ ?[{(]?)(?P<exponent>[-+]?\d{1,3})[})]?)?"
    rf"(?P<scales>(?: (?i:{_SCALE})){{0,3}})(?P<percent> ?%| per ?cent)?"
    r"(?:st|nd|rd|th|[ck]m|kg|m[lmL]|g|-[a-z-]{3,20}|/[a-z]{2,9})?"
)
_LATEX_FRACTION = re.compile(r" ?\\frac\{(-?[\d.,]{1,60})\}\{(-?[\d.,]{1,60})\}")
_TERM = rf"(?:(?:{_DECIMAL}|\(-\d+\))(?:\^(?:[\d.]+|\{{\(?-?[\d./]+\)?\}})|!)?|\\sqrt(?:\[\d\])?\{{{_DECIMAL}\}})"
_POWER_OR_ROOT = re.compile(rf"-?(?:{_TERM}(?:/{_TERM})?|\\frac\{{{_TERM}\}}\{{{_TERM}\}})")

# Applied in order, so that spaces part the mathematics from the words and the punctuation around it.
_SPACING = [
    (r"(?m)^ ?[-*•] (?=.*[a-z])|~(?=\d)|(?i:\bstep \d+)", " "),  # bullets, "about" and the numbers of steps
    (r" - (?=[A-Za-z]{2})", " , "),  # a dash
    (r"[-=]>|[→⇒]", "="),
    (r"(?:(?<=[a-z]{2})|(?<= m)) ?\^\{?[23]\}?", ""),  # square and cubic units
    (r"(?<![^\s=])[(\[\"']([^\s()\[\],]+)[)\]\"'](?=[.,!}]?(?:\s|\Z))", r"\1"),  # brackets or quotes around a word
    # "=", punctuation, and any character that is not Latin, Greek or mathematical.
    (r"(?<![<>!])=|[.,;:!?)]+(?=\s|\Z)|(?<=[a-z]):|[^\x00-\u036f\u0391-\u03c9\u2200-\u22ff\d]", r" \g<0> "),
    (r"(\([^\s()]+) \)", r"\1)"),
    (r" +", " "),
]
# Whatever changes a number's value belongs to its expression, which is read whole or not at all.
_OPERATION = r"plus|minus|negative|times(?= \S*\d)|(?:divided|multiplied) by|squared|cubed|factorial|pi|x|per ?cent"
_FUNCTION = r"(?:root|power|half|third|quarter|log|sqrt|sin|cos|tan|ln)(?: of)?"
_PARTS = r"and a half|halves|thirds?|(?:four|fif|ten|hundred|thousand)ths?"
_SYMBOL = rf"\S*[\d\\]\S*|[-+*/^÷±√π%|]+|(?i:{_SCALE}|\w+illions|thousands|{_OPERATION})"
_EXPRESSION = re.compile(
    rf"(?<!\S)(?:{_FUNCTION} )?(?:{_SYMBOL})(?!\S)"
    rf"(?: (?:{_SYMBOL}|{_PARTS}|[a-z]+(?= (?:[+*]|plus|minus|times) \d)|[bijknpqrtuwyzBKM])(?!\S))*"
)
_DENIED_BEFORE = re.compile(
    r"(?:(?:not|n't|never)(?: (?:be|equal|to|exactly))*|\b(?:than|except|but|nor|above|below|under|over)"
    r"|[<>≤≥≠]=?|!=) \Z",
    re.IGNORECASE,
)
_DENIED_AFTER = re.compile(r"(?: [a-z]+)? (?:\?|(?:is not|isn't|is wrong|is incorrect|or (?:more|less|fewer|so))\b)")
_BETWEEN_GUESSES = re.compile(
    rf"[\s.,;]*|(?: [a-z]+)?(?: ,)? (?:and|to)(?: \w =)? |[^=]{{0,20}}{HEDGE}[^=\n]{{0,20}}(?:\w = )?"
)
_CONVERSION = re.compile(r" ([a-z]+)(?: ,)? or ")
_RESULT = re.compile(r" (?:=|is|equals|gives) ")
_CIRCUMSTANCE = re.compile(r" (?:in|after|per) ")


class Number(NamedTuple):
    value: Fraction
    spelling: str
    next_word: str = ""  # perhaps a unit
    is_percent: bool = False
    is_operation: bool = False  # a fraction, a power or a root, which a question may ask to work out


def number(spelling: str, next_word: str = "") -> Number | None:
    """None for all but one rational number. A sum or a product is none: it may be the question, copied."""
    parts = _NUMBER.fullmatch(_LATEX_FRACTION.sub(r" \1/\2", spelling).strip())
    with suppress(ZeroDivisionError, ValueError):
        if parts:
            return Number(_value(parts), spelling, next_word, bool(parts["percent"]), bool(parts["bottom"]))
        if _POWER_OR_ROOT.fullmatch(formula := latex(spelling)):
            return Number(Fraction(evaluate(formula)), spelling, next_word, is_operation=True)
    return None


def given_number(answer: str) -> Number | None:
    """The number in a marked or stated answer, or the result of its calculation. Any other number must equal it."""
    if whole := number(answer := tidy(answer)):
        return whole
    if re.search(r"\d!\Z", answer):
        return number(answer.rpartition("=")[2].strip())
    numbers = []
    for guess in re.split(rf"{HEDGE}(?! (?:more|less|fewer|so)\b)| and (?!a half)|[,;]\s", without_explanation(answer)):
        result = _RESULT.split(_spaced(guess))
        clause = next((part for part in reversed(result) if _expressions(part)), "")
        if "=" in guess and not _expressions(result[-1]):
            return None
        for expression in _expressions(clause):
            numbers.append(_read(expression))
            if _CIRCUMSTANCE.search(re.split(r"\d", clause[expression.end() :])[0]):  # "18 eggs in 3 days"
                break
    return numbers[0] if numbers and _all_equal(numbers) else None


def last_number(text: str) -> Number | None:
    """The last number of a text, unless it ends a list of guesses."""
    last_digit = max(text.rfind(digit) for digit in "0123456789")
    text = _spaced(tidy(text[max(last_digit - LONGEST, 0) : last_digit + LONGEST]))
    if not (expressions := _expressions(text)):
        return None
    last = _read(expressions[-1])
    if last and len(expressions) > 1:
        previous, gap = _read(expressions[-2]), text[expressions[-2].end() : expressions[-1].start()]
        conversion = _CONVERSION.fullmatch(gap)
        if conversion and last.next_word not in ("", conversion[1]):  # "120 minutes, or 2 hours"
            return last
        if _BETWEEN_GUESSES.fullmatch(gap) and not _all_equal([previous, last]):
            return None
    return last


def _spaced(text: str) -> str:
    for pattern, replacement in _SPACING:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _expressions(text: str) -> list[re.Match[str]]:
    return [run for run in _EXPRESSION.finditer(text) if re.search(r"\d", run[0])]


def _read(expression: re.Match[str]) -> Number | None:
    before, after = expression.string[: expression.start()], expression.string[expression.end() :]
    if _DENIED_BEFORE.search(before[-40:]) or _DENIED_AFTER.match(after):
        return None
    word = re.match(r" ([^\W\d]+)", after)
    return number(expression[0], word[1] if word else "")


def _all_equal(numbers: list[Number | None]) -> bool:
    return len({item and item.value / 100**item.is_percent for item in numbers}) == 1


def _value(parts: re.Match[str]) -> Fraction:
    top, bottom = (Fraction(re.sub("[, ]", "", part or "1")) for part in parts.group("top", "bottom"))
    value = (int(parts["whole"] or 0) + top / bottom) * Fraction(10) ** int(parts["exponent"] or 0)
    for scale in parts["scales"].lower().split():
        value *= _SCALES[scale]
    return value if parts["sign"] in (None, "+") else -value

"""Find where a text gives its final answer. The solution has no say in that, so a second guess gains nothing."""

import re
from typing import NamedTuple

LONGEST = 500  # characters of an answer
HEDGE = r"\b(?i:or|maybe|perhaps|possibly|alternatively|(?:could|might|may|can) also|(?:could|might|may) be|and also)\b"

_MARK = re.compile(r"\\(?:boxed|fbox) ?\{|<answer>|####")
_LABEL = re.compile(r"A:(.+)")
_STATEMENT = re.compile(
    r"\b(?:answer(?: to [^\n.?]{1,60}?)?|correct (?:option|choice))[*_\"]{0,2}"
    r"(?: ?[:=]| (?:is|would be|should be|must be)\b[*_]{0,2}:?|(?<=final answer)[*_]{0,2}(?=\n))[\s*]{0,9}",
    re.IGNORECASE,
)
_DOUBT = re.compile(r"(?:(?:not|n't) (?:think|believe|sure)|\b(?:doubt|if|whether|or))(?: that| maybe)? the \Z", re.I)
_DENIAL = re.compile(r"(?:\bnot|n't)(?: be)? [$\\(]{0,2}\Z")
_CORRECTION = re.compile(r"[.!?\n]\s{0,9}(?:but )?(?:wait|actually|correction|no,)(?!\w)", re.IGNORECASE)
_ANOTHER_GUESS = re.compile(rf"\W{{0,9}}(?i:(?:but|it) ){{0,2}}({HEDGE}[^\n]{{0,{LONGEST}}})")
_EARLIER_GUESS = re.compile(r"(?<!\S)(-?\d[\d.]*),? or [$\\(]{0,2}\Z")
_DISPLAY_MATH = re.compile(r"\\\[.+?\\\]|\$\$.+?\$\$", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<!\b(?:St|Mr|Dr|Mt)\.)(?<=[.!?])[*_\"']{0,3}\s+|\n")
_EXPLANATION = re.compile(r",? (?:because|since)\b|, (?:which|as|so|not)\b| \((?=[^()]*[\d)] ?[=*+] ?\d)")


class _Mark(NamedTuple):
    start: int
    end: int
    answer: str


def marked(text: str, *, is_solution: bool = False) -> str | None:
    """The last answer in `\\boxed{}`, in `<answer>`, or after `####` or `A:` on the last line.

    It is empty if it is denied or never closed. Marks beside it come with it, as a list. So do unmarked guesses, except
    in a worked solution, where "Alternatively" opens another way to the same answer.
    """
    text = text.rstrip()
    marks = [mark for opening in list(_MARK.finditer(text))[-20:] if (mark := _read_mark(text, opening))]
    if marks:
        last = _last_marks(text, marks)
        return last.answer if is_solution else _with_other_guesses(text, last)
    label = _LABEL.fullmatch(text.rpartition("\n")[2].strip())
    return label[1].strip().rstrip("!") if label else None


def stated(text: str) -> str | None:
    """The sentence after the last "the answer is" or "Answer:", unless the text goes on to correct it."""
    marks = []
    for opening in list(_STATEMENT.finditer(text))[-20:]:
        rest = text[opening.end() : opening.end() + LONGEST + 1]
        sentence = display[0] if (display := _DISPLAY_MATH.match(rest)) else sentences(rest)[0]
        if opening[0].rstrip().endswith('":'):  # a field of JSON
            sentence = re.split(r',\s*"|"?\s*\}\Z|",\Z', sentence)[0]
        marks.append(_Mark(opening.start(), opening.end() + len(sentence), sentence.strip('"!')))
    if not marks or _CORRECTION.search(text, marks[-1].end - 1):
        return None
    if marks[-1].answer == "1." and "\n2. " in text[marks[-1].end :]:  # a numbered list of steps
        return None
    return _with_other_guesses(text, _last_marks(text, marks))


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if sentence] or [""]


def without_explanation(answer: str) -> str:
    return answer if re.search(HEDGE, answer) else _EXPLANATION.split(answer, maxsplit=1)[0]


def _read_mark(text: str, opening: re.Match[str]) -> _Mark | None:
    rest = text[opening.end() : opening.end() + LONGEST + 1]
    if opening[0] == "####":
        answer, closing = re.split(r"\n|####", rest)[0], ""
        following = rest[len(answer) :]
        is_heading = "\n" in following and (re.search("[A-Za-z]", answer) or "####" not in following)
        if is_heading or not answer.strip():
            return None
    elif opening[0] == "<answer>":
        answer, closing, _ = rest.partition("</answer>")
        if not closing:
            return None
    else:
        answer = _up_to_closing_brace(rest)
        return _Mark(opening.start(), opening.end() + len(answer) + 1, answer.strip())
    # Only in a box is "!" a factorial.
    return _Mark(opening.start(), opening.end() + len(answer + closing), answer.strip().rstrip("!"))


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for end, letter in enumerate(text):
        depth += (letter == "{") - (letter == "}")
        if not depth:
            return text[:end]
    return ""


def _last_marks(text: str, marks: list[_Mark]) -> _Mark:
    last = marks.pop()
    answers, start = [last.answer], last.start
    for mark in reversed(marks):
        if mark.end > start:  # One mark holds the other.
            continue
        gap = text[mark.end : start]
        words = re.findall(r"(?<!\\)\b\w+", gap)
        is_beside = len(words) < 2 or (len(words) < 9 and re.search(HEDGE, gap))
        if not is_beside or not last.answer or len(mark.answer.split()) > 3:
            break
        answers.insert(0, mark.answer)
        start = mark.start
    distinct = {answer.rstrip(". "): answer for answer in answers}
    return _Mark(start, last.end, ", ".join(distinct.values()))


def _with_other_guesses(text: str, mark: _Mark) -> str:
    before = text[max(mark.start - 40, 0) : mark.start]
    if _DOUBT.search(before) or _DENIAL.search(before):
        return ""
    earlier = _EARLIER_GUESS.search(before)
    answer = f"{earlier[1]}, {mark.answer}" if earlier else mark.answer
    guess = _ANOTHER_GUESS.match(text, mark.end)
    return f"{answer} {guess[1]}" if guess else answer

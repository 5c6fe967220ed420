"""Read an answer that is no number: a word, a letter of a multiple choice, or yes or no."""

import re

from .marks import HEDGE, LONGEST, sentences, without_explanation

_TRUTH = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
_VERDICT = re.compile(r"\b(yes|no|true|false)(?= ?(?:[.,;:!/)\n]|\Z|(?:or|and)\b))", re.IGNORECASE)
_LETTER = re.compile(r"(?i:(?:option|choice) )?[(\[]? ?([A-Ja-j]) ?(?=[)\]\n]|[.:,]\s|[.!]?\Z|- \w\w)")
_ANY_LETTER = re.compile(r"\b(?:[B-H]\b|[AIJ]\b(?! ?[\w'])|[a-j](?=\)))")
_IS = re.compile(r"\b(?:is|are|was|were|[Ii]t's)\b:? ")
_UNCERTAIN = re.compile(rf"{HEDGE}|\b(?:not|never|if|whether|doubt)\b|n't|\?")


def plain(text: str) -> str:
    """Without case, spaces, quotes, a leading "the" and closing punctuation."""
    text = text.casefold().strip().rstrip(".!").strip("\"'“” ").rstrip(".!") or text
    return "".join(text.removeprefix("the ").split())


def conclusion(text: str) -> str:
    """What follows "is" in the last sentence, or else the last paragraph."""
    parts = _IS.split(clause := without_explanation(sentences(text[-LONGEST:])[-1]))
    if len(parts) == 2 and not _UNCERTAIN.search(clause):
        return parts[1]
    return text.rpartition("\n\n")[2].strip()


def is_choice(solution: str) -> bool:
    return bool(re.fullmatch(r"\(?[A-Ja-j]\)?\.?", solution))


def choice(answer: str) -> str | None:
    """The letter that opens an answer, unless another follows."""
    if not (letter := _LETTER.match(answer)):
        return None
    letters = {item.lower() for item in (letter[1], *_ANY_LETTER.findall(answer))}
    return letters.pop() if len(letters) == 1 else None


def is_verdict(solution: str) -> bool:
    return plain(solution) in _TRUTH


def verdict(answer: str) -> str | None:
    """The yes or no that opens an answer, unless the opposite follows."""
    verdicts = {_TRUTH[word.lower()] for word in _VERDICT.findall(answer)}
    return verdicts.pop() if len(verdicts) == 1 and _VERDICT.match(answer.lstrip("\"'")) else None

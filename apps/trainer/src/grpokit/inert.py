"""Make text safe to show: a dataset or a model can write escape codes, and a terminal obeys them."""

import re
import sys

# C0 and C1 controls, marks that reorder text, line separators, and surrogates, which no stream can encode.
ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """One line, with an escape in place of each character that is active or that the terminal's encoding lacks."""
    text = ACTIVE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)
    encoding = terminal_encoding()
    return text.encode(encoding, "backslashreplace").decode(encoding)


def terminal_encoding() -> str:
    return getattr(sys.stdout, "encoding", None) or "utf-8"


def notify(sentence: str) -> None:
    print(inert(sentence), file=sys.stderr)

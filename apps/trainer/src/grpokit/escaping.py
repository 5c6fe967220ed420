"""Make text safe to show: a dataset or a model can write any amount, and escape codes that a terminal obeys."""

import re
import sys

from tqdm.auto import tqdm

# C0 and C1 controls, marks that reorder text, line separators, and surrogates, which no stream can encode.
ACTIVE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """One line, with an escape in place of each character that is active or that the terminal's encoding lacks."""
    text = ACTIVE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)
    encoding = terminal_encoding()
    return text.encode(encoding, "backslashreplace").decode(encoding)


def shortened(text: str, limit: int, gap: str = "\n") -> str:
    """Its two ends. `gap` stands on each side of the mark that replaces the middle."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}{gap}[... {len(text) - 2 * half:,} characters left out ...]{gap}{text[len(text) - half :]}"


def terminal_encoding() -> str:
    return getattr(sys.stdout, "encoding", None) or "utf-8"


def notify(sentence: str) -> None:
    tqdm.write(escaped(sentence), file=sys.stderr)

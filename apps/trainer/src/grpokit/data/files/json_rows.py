"""Rows of JSON, each with its line: objects one after another, as in JSON Lines, or in a list."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from grpokit.data import limits
from grpokit.data.files.columns import Record
from grpokit.errors import FileError

_TOKEN = re.compile(r"[^\s\ufeff]")  # Joined files have a byte-order mark at each joint.
_CUT_CHARACTERS = 16  # A word or an escape that a chunk's end cuts is reported this near that end.


def read_json(chunks: Iterator[str], path: Path, only_finite: bool) -> Iterator[tuple[int, Record]]:
    cursor = _Cursor(chunks, path, only_finite)
    while cursor.peek():
        values = _items(cursor) if cursor.take("[") else [cursor.value()]
        for line, row in values:
            if isinstance(row, dict):
                yield line, row
            elif row not in (None, "", []):
                raise FileError(path, line, 'a row must be an object such as {"prompt": "..."}.')


def _items(cursor: "_Cursor") -> Iterator[tuple[int, object]]:
    opened = cursor.line
    while not cursor.take("]"):
        if not cursor.peek():
            raise FileError(cursor.path, opened, "the list that opens here has no end. Is the file cut off?")
        yield cursor.value()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise FileError(cursor.path, cursor.line, "a comma or the list's ] is missing before this. Add it.")


class _Cursor:
    def __init__(self, chunks: Iterator[str], path: Path, only_finite: bool) -> None:
        self.path = path
        self.line = 1
        self._chunks = chunks
        self._text = ""
        self._at = 0
        self._dropped = 0  # characters of the text's first line that are no longer in it
        number = _finite if only_finite else float
        self._decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=number, parse_constant=number)

    def peek(self) -> str:
        while not (token := _TOKEN.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(token.start())
        return token.group()

    def take(self, mark: str) -> bool:
        if self.peek() != mark:
            return False
        self._at += 1
        return True

    def value(self) -> tuple[int, object]:
        line = self.line
        try:
            value, end = self._parse()
        except json.JSONDecodeError as error:
            raise FileError(self.path, line, self._describe(error)) from error
        except RecursionError:
            raise FileError(self.path, line, limits.TOO_DEEP) from None
        except _Refused as error:
            raise FileError(self.path, line, str(error)) from error
        except ValueError as error:
            raise FileError(self.path, line, "a number has too many digits. Put it in double quotes.") from error
        if end - self._at > limits.ROW_CHARACTERS:
            raise FileError(self.path, line, limits.ROW_TOO_LARGE)
        self._move(end)
        return line, value

    def _parse(self) -> tuple[object, int]:
        """The next value and its end. It gives up on an oversized row soon after the limit."""
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                stop = len(self._text) if error.msg.startswith("Unterminated") else error.pos
                if stop - self._at > limits.ROW_CHARACTERS:
                    raise FileError(self.path, self.line, limits.ROW_TOO_LARGE) from error
                if stop + _CUT_CHARACTERS < len(self._text) or not self._read_more():
                    raise

    def _read_more(self) -> bool:
        """Doubles the text that is ahead, so that a long row is parsed only a few times."""
        ahead = self._text[self._at :]
        added = []
        size = 0
        while size <= len(ahead) and (chunk := next(self._chunks, None)) is not None:
            added.append(chunk)
            size += len(chunk)
        if size:
            self._dropped = self._column(self._at) - 1
            self._text = "".join([ahead, *added])
            self._at = 0
        return size > 0

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _column(self, at: int) -> int:
        newline = self._text.rfind("\n", 0, at)
        if newline < 0:
            return self._dropped + at + 1
        return at - newline

    def _describe(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._at, error.pos)
        column = self._column(error.pos)
        return f"this is not valid JSON ({error.msg.removesuffix(' at')} at line {line}, column {column}). Fix it."


class _Refused(Exception):
    """What Python's parser would accept with a guess."""


def _object(pairs: list[tuple[str, object]]) -> Record:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _Refused(f"an object has the key {key!r:.60} twice. Keep one.")
    return found


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise _Refused(
            f"{text:.30} is not a finite number. Write null for a missing value, or put it in double quotes."
        )
    return number

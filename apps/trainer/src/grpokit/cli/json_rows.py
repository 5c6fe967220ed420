"""Rows of JSON, each with its line: objects one after another, as in JSON Lines, or in a list."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpokit.cli.columns import Record
from grpokit.cli.errors import FileError
from grpokit.data import limits

_TOKEN = re.compile(r"[^\s\ufeff]")  # Joined files have a byte-order mark at each joint.


def read_json(text: str, path: Path) -> Iterator[tuple[int, Record]]:
    cursor = _Cursor(text, path)
    while cursor.peek():
        for line, row in _items(cursor) if cursor.take("[") else [cursor.value()]:
            if isinstance(row, dict):
                yield line, row
            elif row not in (None, "", []):
                raise FileError(path, line, 'a row must be an object such as {"prompt": "..."}.')


def _items(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    opened = cursor.line
    while not cursor.take("]"):
        if not cursor.peek():
            raise FileError(cursor.path, opened, "the list that opens here has no end. Is the file cut off?")
        yield cursor.value()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise FileError(cursor.path, cursor.line, "a comma or the list's ] is missing before this. Add it.")


class _Cursor:
    def __init__(self, text: str, path: Path) -> None:
        self.path, self.line = path, 1
        self._text, self._at = text, 0
        # The parser sees a window of the text, so that it gives up on an oversized row soon after the limit.
        self._window, self._offset = "", 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)

    def peek(self) -> str:
        token = _TOKEN.search(self._text, self._at)
        self._move(token.start() if token else len(self._text))
        return token.group() if token else ""

    def take(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self._at += 1
        return found

    def value(self) -> tuple[int, Any]:
        line, limit = self.line, limits.ROW_CHARACTERS
        if self._offset + len(self._window) < min(self._at + limit + limit // 8, len(self._text)):
            self._window, self._offset = self._text[self._at : self._at + limit + limit // 2], self._at
        start = self._at - self._offset
        try:
            value, end = self._decoder.raw_decode(self._window, start)
        except json.JSONDecodeError as error:
            stop = len(self._window) if error.msg.startswith("Unterminated") else error.pos
            cause = limits.ROW_TOO_LARGE if stop - start > limit else self._describe(error)
            raise FileError(self.path, line, cause) from error
        except RecursionError:
            raise FileError(self.path, line, limits.TOO_DEEP) from None
        except _Refused as error:
            raise FileError(self.path, line, str(error)) from error
        except ValueError as error:
            raise FileError(self.path, line, "a number has too many digits. Put it in double quotes.") from error
        if end - start > limit:
            raise FileError(self.path, line, limits.ROW_TOO_LARGE)
        self._move(self._offset + end)
        return line, value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _describe(self, error: json.JSONDecodeError) -> str:
        at = self._offset + error.pos
        line, column = self.line + self._text.count("\n", self._at, at), at - self._text.rfind("\n", 0, at)
        return f"this is not valid JSON ({error.msg.removesuffix(' at')} at line {line}, column {column}). Fix it."


class _Refused(Exception):
    """What Python's parser would accept with a guess."""


def _object(pairs: list[tuple[str, Any]]) -> Record:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _Refused(f"an object has the key {key!r:.60} twice. Keep one.")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise _Refused(
            f"{text:.30} is not a finite number. Write null for a missing value, or put it in double quotes."
        )
    return number

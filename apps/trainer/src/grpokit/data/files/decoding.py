"""The text of a file, a chunk at a time, with `\\n` for every line ending."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from grpokit.errors import FileError, UsageError

CHUNK_BYTES = 2**16


def check_encoding(encoding: str, setting: str) -> None:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError, TypeError):
        raise UsageError(
            f"{setting} is {encoding!r}, which is not a text encoding. "
            "Use one of Python's names, such as cp1252, cp1251, shift_jis or gb18030."
        ) from None


def text_chunks(file: BinaryIO, path: Path, encoding: str | None, advice: str) -> Iterator[str]:
    """With no encoding, the file is Unicode. `advice` ends the message about bytes that do not decode."""
    data = file.read(CHUNK_BYTES)
    line = 1
    encoding = encoding or json.detect_encoding(data)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    while data:
        following = file.read(CHUNK_BYTES)
        is_last = not following
        state = decoder.getstate()
        try:
            text = newlines.decode(decoder.decode(data, is_last), is_last)
        except UnicodeError as error:
            decoder.setstate(state)
            line += newlines.decode(_valid_prefix(data, decoder), True).count("\n")
            raise FileError(path, line, f"the text is not valid {encoding.removesuffix('-sig')}. {advice}") from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise FileError(path, line, "a zero byte shows that this is not text. Save it as UTF-8 text.")
        if is_last:
            text = text.removesuffix("\x1a")  # DOS programs end a file with Ctrl-Z.
        yield text
        data = following
        line += text.count("\n")


def _valid_prefix(data: bytes, decoder: codecs.IncrementalDecoder) -> str:
    """The text before the first byte that does not decode."""
    characters = []
    with suppress(UnicodeError):
        for byte in data:
            characters.append(decoder.decode(bytes([byte])))
    return "".join(characters)

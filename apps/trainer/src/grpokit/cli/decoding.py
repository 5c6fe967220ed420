"""The text of a file, in any encoding and with any line ending that editors and spreadsheets write."""

import json
import re
from pathlib import Path

from grpokit.cli.errors import FileError
from grpokit.escaping import notify


def decode(data: bytes, path: Path) -> str:
    encoding = json.detect_encoding(data)  # by the byte-order mark, or else by where the zero bytes are
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Windows-1252 accepts almost any bytes, so it is right only for a file with no UTF-8 characters at all.
        if encoding != "utf-8" or not data.decode("utf-8", errors="ignore").isascii():
            before = error.object[: error.start].decode(encoding, errors="replace")
            cause = f"the text is not valid {encoding.removesuffix('-sig')}. Save it as UTF-8."
            raise FileError(path, _line_after(before), cause) from error
        _refuse_binary(data.decode("latin-1"), path)
        text = _windows_1252(data, error.start, path)
    _refuse_binary(text, path)
    return _unix_lines(text).removesuffix("\x1a")  # DOS programs end a file with Ctrl-Z.


def _windows_1252(data: bytes, first: int, path: Path) -> str:
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError as error:
        cause = f"the byte {data[error.start]:#x} is neither UTF-8 nor Windows-1252. Save the file as UTF-8."
        raise FileError(path, _line_after(data[: error.start].decode("cp1252")), cause) from error
    # Other one-byte encodings look the same, and only the user can tell.
    sample = re.split("[\r\n]", text[max(first - 15, 0) : first])[-1] + re.split("[\r\n]", text[first : first + 15])[0]
    notify(
        f"{path} is read as Windows-1252: line {_line_after(text[:first])} has {sample!r}. "
        "If that is wrong, save it as UTF-8."
    )
    return text


def _refuse_binary(text: str, path: Path) -> None:
    if (at := text.find("\0")) >= 0:
        raise FileError(path, _line_after(text[:at]), "a zero byte shows that this is not text. Save it as UTF-8 text.")


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_after(text: str) -> int:
    return _unix_lines(text).count("\n") + 1

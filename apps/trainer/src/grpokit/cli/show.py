"""`grpokit data`: print the rows that training would see. It needs no torch or transformers."""

import argparse
import codecs
import io
import json
import math
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import NoReturn

from grpokit.data.files.images import ImageCells
from grpokit.data.files.loading import load_rows
from grpokit.data.files.options import DataOptions
from grpokit.data.files.single import SUFFIXES
from grpokit.errors import UsageError, as_usage_errors, did_you_mean
from grpokit.escaping import ACTIVE, terminal_encoding

_FLAGS = (
    "dataset_encoding",
    "dataset_train_split",
    "prompt_column",
    "answer_column",
    "image_column",
    "as_chat",
    "system_prompt",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def show(argv: Sequence[str]) -> None:
    with as_usage_errors(), redirect_stderr(io.StringIO()) as notices:  # A fault is the only message.
        file, options = _read_flags(argv)
        rows = load_rows(file, options.dataset_train_split, options)
    print(notices.getvalue(), end="", file=sys.stderr)
    # JSON's own escapes keep the output valid and lossless in any encoding.
    is_utf8 = codecs.lookup(terminal_encoding()).name == "utf-8"
    encoder = json.JSONEncoder(ensure_ascii=not is_utf8, allow_nan=False, default=str)
    named, shown = ImageCells(options.prompt_column, options.image_column), ImageCells("prompt", None)
    try:
        for whole in rows:
            row = shown.changed(named.changed(whole, _in_short), _in_short)
            try:
                line = encoder.encode(row)
            except ValueError:
                line = encoder.encode(_without_infinities(row))
            print(ACTIVE.sub(lambda match: f"\\u{ord(match.group()):04x}", line))
        print(end="", flush=True)
    except OSError as error:
        # Python flushes once more as it exits, and would report the fault again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise UsageError(f"Cannot write the rows: {error.strerror}. Send them somewhere else.") from error


def _read_flags(argv: Sequence[str]) -> tuple[str, DataOptions]:
    """Not with the parser of `grpokit train`, which imports transformers."""
    description = "Print the rows that training would see, one JSON object a line."
    parser = _Parser(prog="grpokit data", description=description, allow_abbrev=False)
    parser.add_argument("file", metavar="FILE", help=f"A folder, or one of: {', '.join(SUFFIXES)}.")
    for name in _FLAGS:
        item = DataOptions.__dataclass_fields__[name]
        action = "store_true" if item.type is bool else "store"
        spellings = f"--{name}", f"--{name.replace('_', '-')}"
        parser.add_argument(*spellings, action=action, default=item.default, help=item.metadata["help"])
    values, unknown = parser.parse_known_args(_with_bare_switch(argv))
    for word in unknown:
        if word.startswith("-"):
            flag = word.partition("=")[0]
            raise UsageError(
                f"{flag} is not a flag.{did_you_mean(flag.lstrip('-'), _FLAGS, '--')} --help lists them all."
            )
    if unknown:
        raise UsageError(f"{unknown[0]!r} belongs to no flag. Name one file.")
    file = vars(values).pop("file")
    if not Path(file).expanduser().exists():
        raise UsageError(f"{file!r} is not a file or a folder. Check the path; the working folder is {Path.cwd()}.")
    return file, DataOptions(**vars(values))


def _with_bare_switch(argv: Sequence[str]) -> list[str]:
    """As in training, true or false may follow --as_chat. argparse would take the file for that word too."""
    words = []
    for word in argv:
        words += word.split("=", 1) if word.startswith("--as") else [word]
    for at in reversed(range(len(words))):
        match words[at : at + 2]:
            case ["--as_chat" | "--as-chat", value] if value.lower() == "true":
                del words[at + 1]
            case ["--as_chat" | "--as-chat", value] if value.lower() == "false":
                del words[at : at + 2]
    return words


def _in_short(source: object) -> object:
    content = source.get("bytes") if isinstance(source, dict) else source
    return f"({len(content):,} bytes)" if isinstance(content, bytes) else source


def _without_infinities(value: object) -> object:
    """Parquet can hold numbers that JSON cannot spell."""
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_infinities(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value

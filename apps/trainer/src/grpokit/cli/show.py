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
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from grpokit.cli.job import DATA_SETTINGS, Job
from grpokit.data.files.loading import load_rows
from grpokit.data.files.single import SUFFIXES
from grpokit.errors import UsageError, as_usage_errors, did_you_mean
from grpokit.escaping import ACTIVE, terminal_encoding


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def show(argv: Sequence[str]) -> None:
    with as_usage_errors(), redirect_stderr(io.StringIO()) as notices:  # A fault is the only message.
        file, job = _read_flags(argv)
        rows = load_rows(file, job.dataset_train_split, job)
    print(notices.getvalue(), end="", file=sys.stderr)
    # JSON's own escapes keep the output valid and lossless in any encoding.
    is_utf8 = codecs.lookup(terminal_encoding()).name == "utf-8"
    encoder = json.JSONEncoder(ensure_ascii=not is_utf8, allow_nan=False, default=str)
    try:
        for row in rows:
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


def _read_flags(argv: Sequence[str]) -> tuple[str, Job]:
    parser = _Parser(
        prog="grpokit data",
        description="Print the rows that training would see, one JSON object a line.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", help=f"A folder, or one of: {', '.join(SUFFIXES)}.")
    for item in (item for item in fields(Job) if item.name in DATA_SETTINGS):
        switch: dict[str, Any] = {"action": "store_true"} if item.type is bool else {}
        parser.add_argument(f"--{item.name}", f"--{item.name.replace('_', '-')}", help=item.metadata["help"], **switch)
    # Training takes a word after a switch, but here the next word may be the file.
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith("--as") else [word])]
    for at in reversed(range(len(words) - 1)):
        if words[at] in ("--as_chat", "--as-chat") and words[at + 1].lower() in ("true", "false"):
            words[at : at + 2] = ["--as_chat"] if words[at + 1].lower() == "true" else []
    values, unknown = parser.parse_known_args(words)
    if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
        advice = did_you_mean(flag.lstrip("-"), DATA_SETTINGS, "--")
        raise UsageError(f"{flag} is not a flag.{advice} --help lists them all.")
    if unknown:
        raise UsageError(f"{unknown[0]!r} belongs to no flag. Name one file.")
    settings = vars(values)
    if not Path(file := settings.pop("file")).expanduser().exists():
        raise UsageError(f"{file!r} is not a file or a folder. Check the path; the working folder is {Path.cwd()}.")
    return file, Job(**settings)


def _without_infinities(value: Any) -> Any:
    """Parquet can hold numbers that JSON cannot spell."""
    if isinstance(value, dict):
        return {key: _without_infinities(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_infinities(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value

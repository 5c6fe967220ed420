"""Mistakes in what the user asked for, reported as one message."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class UsageError(Exception):
    """Its message names the cause and the fix."""


class FileError(UsageError):
    """A fault at one line of a file, or at one row of a Parquet file."""

    def __init__(self, path: Path, number: int, cause: str) -> None:
        super().__init__(f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {number}: {cause}")


@contextmanager
def as_usage_errors() -> Iterator[None]:
    """Until training starts, a failure comes from a setting, whichever library finds it and whatever it raises."""
    try:
        yield
    except Exception as error:
        if os.environ.get("GRPOKIT_DEBUG"):
            raise RuntimeError("grpokit could not start") from error
        if isinstance(error, UsageError):
            raise
        message = " ".join(str(error).split())
        if "trust_remote_code=True" in str(error.__cause__):
            message = message.removesuffix(" If you trust that code, set trust_remote_code.")
            message += " If you trust that code, add --trust_remote_code."
        if not isinstance(error, ValueError | OSError | ImportError):
            message = f"{type(error).__name__}: {message} (GRPOKIT_DEBUG=1 shows the traceback.)"
        raise UsageError(message) from error


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that suggests the closest known name, with a leading space, or nothing."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{close[0]}?" if close else ""

"""Keep a run's folder to one process at a time. The system frees the lock when that process ends in any way."""

import os
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

LOCK_NAME = "_lock"


def lock_folder(run: Path, setting: str = "output_dir") -> BaseFileLock:
    """Create the folder, try writing to it and lock it, until `release` or the end of the last reference."""
    check_writable(run, setting)
    try:
        run.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=run, buffering=0) as trial:
            trial.write(b"\0")
        # Trainers of one process share it, as they take turns.
        lock = FileLock(run.resolve() / LOCK_NAME, blocking=False, thread_local=False, is_singleton=True)
        lock.acquire()
    except Timeout:
        raise ValueError(
            f"{setting} {run} is in use by a run in another process. Choose another folder, or end that process."
        ) from None
    except OSError as error:
        raise ValueError(f"{setting} {run} cannot be written to: {error.strerror}. Choose another folder.") from error
    return lock


def check_writable(run: Path, setting: str = "output_dir") -> None:
    """As far as that can be told without writing."""
    nearest = next(path for path in (run.absolute(), *run.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        subject = "is a file" if nearest == run.absolute() else f"lies in {nearest}, which is a file"
        raise ValueError(f"{setting} {run} {subject}. Name a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ValueError(f"{setting} {run} cannot be written to: {nearest} is read-only. Choose another folder.")

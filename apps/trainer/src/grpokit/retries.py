"""Try again what the outside world has failed, and give up on a call that hangs."""

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from grpokit_rewards import ExitError, is_no_bug

Key = TypeVar("Key")

_SPARE_TRIES = 3  # beyond one call's own retries, before failures in a row count as an outage


@dataclass(frozen=True, slots=True)
class Failure:
    """One that is no bug."""

    cause: str
    may_pass: bool  # Code that exits will do so again.

    @staticmethod
    def of(subject: str, error: Exception) -> "Failure":
        """Raises a bug again."""
        if not is_no_bug(error):
            raise error
        return Failure(f"{subject} raised {type(error).__name__}: {error!s:.300}", not isinstance(error, ExitError))


@dataclass(frozen=True)
class Retries:
    count: int = 0
    seconds: float = 0.0  # of the first wait, which doubles

    @property
    def outage(self) -> int:
        """After this many failures in a row, the remaining calls are not worth waiting for."""
        return self.count + _SPARE_TRIES

    def run(
        self,
        failed: Mapping[Key, Failure],
        attempt: Callable[[Key], Failure | None],
        pause: Callable[[float], object] = time.sleep,
    ) -> dict[Key, Failure]:
        """Try each again, one at a time, and wait after each failure. Returns those that never succeed."""
        failures = dict(failed)
        queue = deque((key, self.count) for key in failed if self.count)
        streak = int(any(failure.may_pass for failure in failures.values()))
        while queue and streak <= self.outage:
            key, left = queue.popleft()
            if streak:
                pause(self.seconds * 2 ** (min(streak, self.count) - 1))
            if (failure := attempt(key)) is None:
                del failures[key]
                streak = 0
                continue
            failures[key] = failure
            streak = streak + 1 if failure.may_pass else 0
            if failure.may_pass and left > 1:
                queue.append((key, left - 1))
        return failures


def interrupt(thread: threading.Thread) -> None:
    """End a thread at its next line of Python. One that waits in native code ends when that returns."""
    if not thread.is_alive():
        return
    _send(thread.ident or 0, SystemExit)
    # Before Python 3.13, one flag for all threads stays up until any takes such an exception, and it stalls those that
    # are being profiled. The target raises the flag again when it next runs.
    with suppress(_Taken):
        _send(threading.get_ident(), _Taken)


class _Taken(BaseException):
    pass


def _send(thread: int, kind: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))

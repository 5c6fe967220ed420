"""Stop the run when the user's code cannot work on a thread, before the model learns from its failures.

Such code often catches its own exceptions. So its first calls run under a profile function, which sees the attempt.
"""

import logging
import os
import random
import re
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from types import FrameType
from typing import TypeVar

import numpy as np
import torch

logger = logging.getLogger("grpokit")

T = TypeVar("T")

_NEEDS_MAIN = "only works in main thread"
_NO_LOOP = "There is no current event loop in thread 'grpokit-tool'"
_FOREIGN_DATABASE = "SQLite objects created in a thread can only be used in that same thread"
_WRONG_THREAD = re.compile(rf"\w+ {_NEEDS_MAIN}|{_NO_LOOP}|{_FOREIGN_DATABASE}")
_WATCHED_CALLS = 16  # of each function
_WATCHED_EVENTS = 100_000  # of a call, which bounds the delay at a few hundredths of a second
_SIGNAL_FUNCTIONS = ("signal", "alarm", "setitimer")
_SIGNAL_MODULE = signal.default_int_handler.__module__  # the built-in one, which `signal` wraps


class WrongThreadError(RuntimeError):
    """Never shown to the model as a tool's failure."""


class Place(IntEnum):
    """Where code runs. Each place rules out more than the one before."""

    OUTSIDE = 0  # not on the thread of the environments that it uses
    OWN_THREAD = 1  # on a thread, one call at a time
    PARALLEL = 2  # on a thread, beside other calls


class ThreadChecks:
    """With `trusted`, the user has asked for threads, and only an exception that names the thread stops the run."""

    def __init__(self, trusted: bool) -> None:
        self._trusted = trusted
        self._passed: Counter[str] = Counter()
        self._suspects: set[str] = set()  # functions that are watched for good
        self._warned = False

    def call(self, name: str, place: Place, func: Callable[[], T]) -> T:
        try:
            with self.around(name, place):
                result = func()
        except _Stop as stop:  # Another thread may redirect a stream just as the block begins or ends.
            raise self._error(name, str(stop)) from None
        if not self._trusted and isinstance(result, str | dict | list | tuple):
            with suppress(ValueError):  # from printing a huge integer
                self._check_text(name, str(result))
        return result

    @contextmanager
    def around(self, name: str, place: Place) -> Iterator[None]:
        watch = _Watch(place)
        in_doubt = self._passed[name] < _WATCHED_CALLS or name in self._suspects
        watches = in_doubt and not self._trusted and sys.getprofile() is None
        try:
            if watches:
                sys.setprofile(watch.see)
            yield
        except _Stop:
            pass
        except WrongThreadError:
            raise
        except Exception as error:
            if not watch.found and (found := _thread_error(error)):
                raise self._error(name, f"fails with {found!r}") from error
            if not watch.found:
                raise
        finally:
            if watches:
                sys.setprofile(None)
        if watch.found:
            raise self._error(name, watch.found)
        self._passed[name] += 1

    def warn_of_random_draws(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "A global random generator was used while tools ran on threads, in no fixed order, so this run cannot "
                "be repeated or resumed exactly. Give each environment its own generator, or set tool_workers=0."
            )

    def _check_text(self, name: str, text: str) -> None:
        """A result may quote a web page or a sandbox, so only a complaint that names this thread is proof."""
        if _NO_LOOP in text:
            raise self._error(name, f"reports {_NO_LOOP!r}")
        if f"this is thread id {threading.get_ident()}." in text:
            raise self._error(name, f"reports {_FOREIGN_DATABASE!r}")
        if _NEEDS_MAIN in text:
            self._suspects.add(name)

    def _error(self, name: str, cause: str) -> WrongThreadError:
        message = (
            f"{name} {cause}, and each episode's tools and environment run on a thread of their own. "
            "Set tool_workers=0 to run them in turn on the main thread."
        )
        if not self._trusted:
            message += " If that code is safe on threads, set tool_workers to the most calls that may run at once."
        return WrongThreadError(message)


class _Stop(BaseException):
    """Not an `Exception`, so that the watched code's own handlers let it through."""


class _Watch:
    """The profile function of one call."""

    def __init__(self, place: Place) -> None:
        self.found: str | None = None
        self._place = place
        self._events = 0
        self._process = os.getpid()
        self._stdout, self._stderr = sys.stdout, sys.stderr

    def see(self, frame: FrameType, event: str, func: object) -> None:
        self._events += 1
        found = self._misuse(event, func)
        if found and os.getpid() == self._process:  # A forked child has signals and streams of its own.
            self.found = found
            if self._place is Place.PARALLEL:
                sys.stdout, sys.stderr = self._stdout, self._stderr
            raise _Stop(found)
        if found or self._events > _WATCHED_EVENTS:
            sys.setprofile(None)

    def _misuse(self, event: str, func: object) -> str | None:
        if event == "c_exception" and _is_foreign_database(getattr(func, "__self__", None)):
            return "uses an SQLite connection of another thread"
        if self._place >= Place.OWN_THREAD and event == "c_call" and _sets_a_signal(func):
            return "uses signals, which need the main thread"
        if self._place is not Place.PARALLEL:
            return None
        if event == "c_call" and func is os.chdir:
            return "changes the working directory, which all threads share"
        if sys.stdout is not self._stdout or sys.stderr is not self._stderr:
            return "runs while standard output or error is redirected, which all threads share"
        return None


def _sets_a_signal(func: object) -> bool:
    if getattr(func, "__module__", None) != _SIGNAL_MODULE or threading.current_thread() is threading.main_thread():
        return False
    return getattr(func, "__name__", None) in _SIGNAL_FUNCTIONS


def _is_foreign_database(owner: object) -> bool:
    sqlite3 = sys.modules.get("_sqlite3")  # Some builds of Python lack it.
    if sqlite3 is None:
        return False
    if isinstance(owner, sqlite3.Cursor):
        owner = owner.connection
    if not isinstance(owner, sqlite3.Connection):
        return False
    try:
        owner.cursor().close()
    except sqlite3.Error as error:
        return _thread_error(error) is not None
    return False


def _thread_error(error: BaseException | None) -> str | None:
    """The words that blame the thread, at the start of this error or of one that it was raised while handling."""
    while error is not None:
        if found := _WRONG_THREAD.match(str(error)):
            return found[0]
        error = error.__context__
    return None


def global_random_state() -> object:
    """Equal at two times if nothing has drawn from Python's, NumPy's or torch's generator in between."""
    _, numpy_key, *numpy_position = np.random.get_state()
    return random.getstate(), np.asarray(numpy_key).tobytes(), numpy_position, torch.get_rng_state().numpy().tobytes()

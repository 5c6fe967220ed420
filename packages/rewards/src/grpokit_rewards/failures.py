"""Tell a failure of the outside world, or of code that a model wrote, from a bug."""

import asyncio
import re
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The classes of requests, httpx, aiohttp, urllib, websockets and the API clients share no base but their names.
_LOST = re.compile(
    r"Timeout|RateLimit|Connect(ion)?(Error|Closed)|NetworkError|RemoteProtocolError|ServerDisconnected"
    r"|ChunkedEncodingError|ClientPayloadError|IncompleteRead|^MaxRetryError$|^URLError$|^gaierror$"
)
_PASSING_STATUSES = (408, 425, 429)  # and those from 500
_STOPPING = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class ExitError(RuntimeError):
    """Called code tried to end the program."""


def is_no_bug(error: BaseException) -> bool:
    """Whether a call that raised it may be left out, in place of ending the run."""
    return isinstance(error, ExitError) or is_transient(error)


def is_transient(error: BaseException | None) -> bool:
    """Whether it, or what it was raised from, is a lost connection, a timeout, a rate limit or a server's fault."""
    return _is_transient(error, ())


def _is_transient(error: BaseException | None, seen: tuple[int, ...]) -> bool:
    if error is None or id(error) in seen:  # `raise error from error` makes a circle.
        return False
    seen += (id(error),)
    if isinstance(error, BaseExceptionGroup):
        return all(_is_transient(one, seen) for one in error.exceptions)
    if (status := _status(error)) is not None:
        return status in _PASSING_STATUSES or status >= 500
    if isinstance(error, OSError) and type(error).__name__ == "RetryError":  # of requests; tenacity's may wrap a bug
        return True
    return any(_LOST.search(kind.__name__) for kind in type(error).__mro__) or _is_transient(error.__cause__, seen)


def _status(error: BaseException) -> int | None:
    for owner in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(owner, name, None), int) and 400 <= status < 600:
                return status
    return None


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """Turn `sys.exit` and its kin into an `ExitError`. What a signal's handler raises, and Ctrl-C, pass through."""
    handlers = _handlers()  # One may remove itself before it exits.
    try:
        yield
    except BaseException as error:
        if not _is_exit(error, handlers):
            raise
        raise ExitError(f"The code tried to end the program with {error!r:.100}.") from error


def _is_exit(error: BaseException, handlers: set[object]) -> bool:
    running = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Python's own handler of Ctrl-C leaves no trace to tell it by.
    by_signal = isinstance(error, KeyboardInterrupt) or (handlers | _handlers()).intersection(running)
    if by_signal and threading.current_thread() is threading.main_thread():
        return False
    if isinstance(error, GeneratorExit):  # Closing a coroutine raises it in the block itself.
        return len(running) > 2
    if isinstance(error, asyncio.CancelledError):
        with suppress(RuntimeError):  # No event loop runs here.
            return not ((task := asyncio.current_task()) and task.cancelling())
        return True
    # Other subclasses are how a time limit or a check gets past the code's own handlers.
    return isinstance(error, SystemExit | KeyboardInterrupt) or type(error) is BaseException


def _handlers() -> set[object]:
    codes = set()
    for name in _STOPPING:
        if hasattr(signal, name) and callable(handler := signal.getsignal(getattr(signal, name))):
            handler = getattr(handler, "func", handler)  # through functools.partial
            codes.add(getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None))
    return codes

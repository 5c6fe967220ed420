"""Tell a failure of the outside world, or of code that a model wrote, from a bug."""

import re
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

# The classes of requests, httpx, aiohttp, urllib, websockets and the API clients share no base but their names.
_LOST = re.compile(
    r"Timeout|RateLimit|Connect(ion)?(Error|Closed)|NetworkError|RemoteProtocolError|ServerDisconnected"
    r"|ChunkedEncodingError|ClientPayloadError|IncompleteRead|^URLError$|^gaierror$"
)
_PASSING_STATUSES = (408, 425, 429)  # and those from 500
_STOPPING = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class ExitError(RuntimeError):
    """Called code tried to end the program."""


def is_transient(error: BaseException | None) -> bool:
    """Whether it, or what it was raised from, is a lost connection, a timeout, a rate limit or a server's fault."""
    while error is not None:
        if (status := _status(error)) is not None:
            return status in _PASSING_STATUSES or status >= 500
        if any(_LOST.search(kind.__name__) for kind in type(error).__mro__):
            return True
        error = error.__cause__
    return False


def _status(error: BaseException) -> int | None:
    for owner in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(owner, name, None), int) and 400 <= status < 600:
                return status
    return None


@contextmanager
def exits_as_errors() -> Iterator[None]:
    """Turn `sys.exit` into an `ExitError`. What a signal's handler raises, and Ctrl-C, still end the program."""
    handlers = _handlers()  # One may remove itself before it exits.
    try:
        yield
    except (SystemExit, KeyboardInterrupt) as error:
        if threading.current_thread() is threading.main_thread():
            running = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
            if isinstance(error, KeyboardInterrupt) or running & (handlers | _handlers()):
                raise
        raise ExitError(f"The code tried to end the program with {error!r:.100}.") from error


def _handlers() -> set[object]:
    codes = set()
    for name in _STOPPING:
        if hasattr(signal, name) and callable(handler := signal.getsignal(getattr(signal, name))):
            handler = getattr(handler, "func", handler)  # through functools.partial
            codes.add(getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None))
    return codes

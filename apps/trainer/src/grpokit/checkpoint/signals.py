"""Turn Ctrl-C and SIGTERM into an exception at a point where the model is in a state that can be saved."""

import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_DEFAULTS: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_ECHO = 1.0  # A launcher may pass on a Ctrl-C that the terminal has already sent. Within these seconds, it is one.


class StopSignals:
    def __init__(self) -> None:
        self.requested: BaseException | None = None
        self._since, self._at_once = 0.0, False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """A signal that the program handles or ignores itself is left to it."""
        self.requested = None
        _spare_children()
        with ExitStack() as stack:
            for number, default in _DEFAULTS.items():
                if _on_main_thread() and signal.getsignal(number) == default:
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def check(self) -> None:
        if self.requested is not None and _on_main_thread():
            raise self.requested

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For a block that does not touch the model, and so can be left anywhere."""
        before, self._at_once = self._at_once, True
        try:
            self.check()
            yield
        finally:
            self._at_once = before

    def _handle(self, number: int, _: object) -> None:
        if self.requested is None:
            self.requested = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
            self._since = time.monotonic()
            with suppress(OSError):  # Not `print`, which this handler may have interrupted.
                os.write(2, b"\nStopping, and saving the last finished step. Ctrl-C leaves without saving.\n")
        elif number == signal.SIGINT and time.monotonic() > self._since + _ECHO:
            raise KeyboardInterrupt
        if self._at_once:
            self._at_once = False
            raise self.requested


@functools.cache
def _spare_children() -> None:
    """A forked child would inherit the handler, and `terminate` would no longer end it."""

    def restore() -> None:
        for number, default in _DEFAULTS.items():
            if isinstance(getattr(signal.getsignal(number), "__self__", None), StopSignals):
                signal.signal(number, default)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=restore)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

"""Wait for other people's code: coroutines from synchronous code, and anything for a limited time."""

import asyncio
import functools
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_AGAIN = 0.5  # seconds until code that has swallowed the interruption gets another


def gather(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Run them together, and return their results. The first failure cancels the rest."""

    async def together() -> list[Any]:
        tasks = [asyncio.ensure_future(item) for item in awaitables]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    future = asyncio.run_coroutine_threadsafe(together(), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, the functions would otherwise go on in the background.


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One lasting loop on a thread of its own: clients stay bound to it, and a notebook's own loop is no obstacle."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpokit-async", daemon=True).start()
    return loop


class _Overdue(BaseException):
    """Not an `Exception`, so that the interrupted code's own handlers let it through."""


def check_timeout(seconds: float | None) -> None:
    if seconds is None:
        return
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < threading.TIMEOUT_MAX:
        raise ValueError(f"The reward timeout {seconds!r} is not valid. Use a number of seconds above 0, or None.")
    if not hasattr(signal, "SIGVTALRM") or threading.current_thread() is not threading.main_thread():
        raise ValueError("A reward timeout needs the main thread, on Linux or macOS. Run there, or leave it unset.")


@contextmanager
def limited(seconds: float | None, message: Callable[[], str]) -> Iterator[None]:
    """Raise a TimeoutError in the block once it has run that long.

    The signal is not SIGALRM, which rewards use themselves. A thread sends it to code that waits, and the CPU timer to
    code that spins without ever letting that thread run.
    """
    if seconds is None:
        yield
        return
    check_timeout(seconds)
    deadline, done, main = time.monotonic() + seconds, threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not done.is_set() and time.monotonic() >= deadline:
            raise _Overdue(message())

    def watch() -> None:
        while not done.wait(max(deadline - time.monotonic(), 0) or _AGAIN):
            signal.pthread_kill(main, signal.SIGVTALRM)

    earlier, watcher = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=watch, daemon=True)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _AGAIN, _AGAIN)
            watcher.start()
            yield
        finally:
            done.set()
    except _Overdue as overdue:
        raise TimeoutError(str(overdue)).with_traceback(overdue.__traceback__) from None
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if watcher.is_alive():
            watcher.join()
        signal.signal(signal.SIGVTALRM, earlier or signal.SIG_IGN)  # By default a late signal would end the process.

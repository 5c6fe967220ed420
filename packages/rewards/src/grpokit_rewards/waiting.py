"""Run coroutines from synchronous code, and put a time limit on a block of code."""

import asyncio
import functools
import signal
import threading
import time
from collections.abc import Awaitable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TypeVar

T = TypeVar("T")

_REPEAT = 0.5  # seconds until code that has swallowed an interruption gets another
_STARTING = threading.Lock()


def gather(awaitables: Sequence[Awaitable[T]]) -> list[T]:
    """Run them together, and return their results. The first failure cancels the rest."""
    future = _start(awaitables)
    try:
        while not wait([future], _REPEAT).done:  # An exception that another thread sends cannot end a wait.
            pass
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, the functions would otherwise go on in the background.


async def gather_async(awaitables: Sequence[Awaitable[T]]) -> list[T]:
    """`gather` from any event loop. They still run on the lasting one, which their clients and semaphores need."""
    return await asyncio.wrap_future(_start(awaitables)) if awaitables else []


def _start(awaitables: Sequence[Awaitable[T]]) -> Future[list[T]]:
    async def together() -> list[T]:
        tasks = [asyncio.ensure_future(item) for item in awaitables]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    return asyncio.run_coroutine_threadsafe(together(), _event_loop())


def _event_loop() -> asyncio.AbstractEventLoop:
    with _STARTING:  # The cache alone would let each of several first callers start a loop.
        return _started_loop()


@functools.cache
def _started_loop() -> asyncio.AbstractEventLoop:
    """One lasting loop on a thread of its own: clients stay bound to it, and a notebook's own loop is no obstacle."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=_keep_running, args=(loop,), name="grpokit-async", daemon=True).start()
    return loop


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # A task that exits leaves the loop, beside failing.
            loop.run_forever()


class TimeLimitError(TimeoutError):
    """`time_limit` has interrupted its block. A TimeoutError that the block raises itself is not one of these."""


class _Interrupt(BaseException):
    """Not an `Exception`, so that the interrupted code's own handlers let it through."""


def can_interrupt() -> bool:
    """Whether `time_limit` works on this thread."""
    return hasattr(signal, "SIGVTALRM") and threading.current_thread() is threading.main_thread()


def check_timeout(seconds: float | None) -> None:
    if seconds is None:
        return
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < threading.TIMEOUT_MAX:
        raise ValueError(f"The reward timeout {seconds!r} is not valid. Use a number of seconds above 0, or None.")
    if not can_interrupt():
        raise ValueError("A reward timeout needs the main thread, on Linux or macOS. Run there, or leave it unset.")


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Interrupt the block once it has run that long, and raise a `TimeLimitError`. None sets no limit.

    The block stays on the main thread, so it may use signals and whatever state that thread has. A deadline kept by
    another thread would not do: it cannot stop the block, nor even run while the block holds the GIL.

    The signal is not SIGALRM, which rewards use themselves. A thread sends it to code that waits, and the CPU timer to
    code that holds the GIL.
    """
    if seconds is None:
        yield
        return
    check_timeout(seconds)
    deadline = time.monotonic() + seconds
    main_thread = threading.get_ident()
    done = threading.Event()

    def interrupt(*_: object) -> None:
        if not done.is_set() and time.monotonic() >= deadline:
            raise _Interrupt

    def watch() -> None:
        done.wait(seconds)
        while not done.is_set():
            signal.pthread_kill(main_thread, signal.SIGVTALRM)
            done.wait(_REPEAT)

    watcher = threading.Thread(target=watch, daemon=True)
    earlier_handler = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _REPEAT, _REPEAT)
            watcher.start()
            yield
        finally:
            done.set()
    except _Interrupt as interruption:
        raise TimeLimitError(f"Interrupted after {seconds} s.").with_traceback(interruption.__traceback__) from None
    finally:
        done.set()  # The interruption may have come just before the `set` above.
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if watcher.is_alive():
            watcher.join()
        # Under the default handler, a late signal would end the process.
        signal.signal(signal.SIGVTALRM, earlier_handler or signal.SIG_IGN)

"""End this process when another rank has died, or has failed and cannot wait for it any longer."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from grpokit.escaping import notify

GRACE = 45.0  # seconds for the others to reach a meeting, after which the last finished step can be saved
_TICK = 1.0
_LAST_WORDS = 10.0  # seconds for the main thread to report a lost connection itself, and to end in good order
# A silent rank may only be busy in code that holds the interpreter. A dead one closes its connections.
_PATIENCE = timedelta(days=7)


class Watch:
    """A thread on each rank, which swaps news with the others once a second, whatever the main thread waits for."""

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._done = threading.Event()
        self._thread: threading.Thread | None = None
        self._alarm: tuple[str, float] | None = None  # an error, and the time at which it ends all ranks

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._thread is not None:
            yield
            return
        self._done.clear()
        self._thread = threading.Thread(target=self._run, name="grpokit-watch", daemon=True)
        self._thread.start()
        try:
            yield
        finally:
            self._done.set()
            self._thread.join()
            self._thread = None

    @contextmanager
    def alarm(self, error: str) -> Iterator[None]:
        """End all ranks with this error, unless the block is over in time."""
        self._alarm = error, time.monotonic() + GRACE
        try:
            yield
        finally:
            self._alarm = None

    def abort(self, error: str) -> None:
        self._alarm = error, 0.0
        if self._thread is not None:
            self._thread.join()

    def _run(self) -> None:
        news: list[Any] = [None] * dist.get_world_size()
        while True:
            self._done.wait(_TICK)
            alarm = self._alarm
            fatal = alarm[0] if alarm and time.monotonic() >= alarm[1] else None
            try:
                dist.all_gather_object(news, (self._done.is_set(), fatal), self._group)
            except RuntimeError as error:
                if self._done.wait(_LAST_WORDS):
                    return
                _leave(fatal or f"Another rank has died, and its own output says why. ({error})")
            for _, fatal in news:
                if fatal:
                    _leave(fatal)
            if all(done for done, _ in news):
                return


def _leave(reason: str) -> NoReturn:
    with suppress(OSError, ValueError):
        for line in (*reason.split("\n"), "Leaving without a save. resume_from_checkpoint=auto continues the run."):
            notify(line)
    os._exit(1)

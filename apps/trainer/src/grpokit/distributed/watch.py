"""End this process when another rank has died, or has failed and cannot wait for it any longer."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn, cast

import torch.distributed as dist

from grpokit.escaping import notify

GRACE = 45.0  # seconds for the others to reach a barrier, after which the last finished step can be saved
_POLL = 1.0
_REPORT_TIME = 10.0  # seconds for the main thread to report a lost connection itself, and to end in good order
# A silent rank may only be busy in code that holds the interpreter. A dead one closes its connections.
_TIMEOUT = timedelta(days=7)


class Watch:
    """A thread on each rank, which all-gathers the ranks' status once a second, whatever the main thread waits for."""

    def __init__(self) -> None:
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_TIMEOUT))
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

    def _overdue_error(self) -> str | None:
        alarm = self._alarm  # read once, as the main thread may clear it
        if alarm is None:
            return None
        error, deadline = alarm
        return error if time.monotonic() >= deadline else None

    def _run(self) -> None:
        statuses: list[tuple[bool, str | None]] = [(False, None)] * dist.get_world_size()
        while True:
            self._done.wait(_POLL)
            fatal = self._overdue_error()
            try:
                dist.all_gather_object(statuses, (self._done.is_set(), fatal), self._group)
            except RuntimeError as error:
                if self._done.wait(_REPORT_TIME):
                    return
                _leave(fatal or f"Another rank has died, and its own output says why. ({error})")
            for _, fatal in statuses:
                if fatal:
                    _leave(fatal)
            if all(done for done, _ in statuses):
                return


def _leave(reason: str) -> NoReturn:
    with suppress(OSError, ValueError):
        for line in (*reason.split("\n"), "Leaving without a save. resume_from_checkpoint=auto continues the run."):
            notify(line)
    os._exit(1)

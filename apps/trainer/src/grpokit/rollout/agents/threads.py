"""A thread of its own for an environment or an episode."""

import contextvars
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from grpokit.retries import interrupt
from grpokit.rollout.agents.waiting import LateError

T = TypeVar("T")
_Jobs = SimpleQueue[Callable[[], None] | None]  # None ends the thread


class Worker:
    """Runs jobs in order. Not concurrent.futures' pool, in which a tool that hangs keeps the process from ending.

    The thread ends after `close`, or once nothing refers to the worker.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.has_abandoned = False  # a job, which may still be running
        self._start()

    def _start(self) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._thread = threading.Thread(target=_work, args=(self._jobs, self._device), name="grpokit-tool", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:
            error.add_note("Each episode runs its tools on a thread. Sample fewer at once, or set tool_workers=0.")
            raise
        self._end = weakref.finalize(self, self._jobs.put, None)
        self._end.atexit = False
        self._latest: Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self._latest is not None and not self._latest.done()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """The job sees the caller's context variables."""
        future: Future[T] = Future()
        self._latest = future
        self._jobs.put(partial(contextvars.copy_context().run, _settle, future, job))
        return future

    def call(self, job: Callable[[], T], timeout: float | None, stop: Future[Any] | None = None) -> T:
        """Wait for the job's result, or until `stop` is done."""
        future = self.submit(job)
        wait([future, stop or future], timeout, FIRST_COMPLETED)
        if future.done():
            return future.result()
        if stop and stop.done():
            raise CancelledError
        interrupt(self._thread)
        self.abandon()
        raise LateError(timeout)

    def abandon(self) -> None:
        """Leave the running job to its thread, and run later ones on a new thread."""
        self.close()
        self.has_abandoned = True
        self._start()

    def close(self) -> None:
        self._end()

    def join(self) -> None:
        self._thread.join()


def _work(jobs: _Jobs, device: torch.device) -> None:
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # A new thread starts on the first GPU.
    while job := jobs.get():
        job()
        del job  # It refers to the worker.


def _settle(future: Future[T], job: Callable[[], T]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)

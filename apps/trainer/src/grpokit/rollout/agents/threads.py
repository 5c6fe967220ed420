"""A thread of its own for an environment or an episode."""

import contextvars
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_Jobs = SimpleQueue[Callable[[], None] | None]  # None ends the thread


class Worker:
    """Runs jobs in order. Not concurrent.futures' pool, in which a tool that hangs keeps the process from ending.

    The thread ends after `close`, or once nothing refers to the worker.
    """

    def __init__(self, device: torch.device) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._thread = threading.Thread(target=_work, args=(self._jobs, device), name="grpokit-tool", daemon=True)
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

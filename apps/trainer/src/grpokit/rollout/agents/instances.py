"""The life of environments: each is made, called and closed on one thread, as what it holds may be bound to that."""

import inspect
import logging
import weakref
from collections.abc import Awaitable, Callable, Hashable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from grpokit.escaping import escaped
from grpokit.rollout.agents.thread_checks import Place, ThreadChecks
from grpokit.rollout.agents.threads import Worker
from grpokit.rollout.agents.tools import Tool
from grpokit.rollout.agents.waiting import LateError, await_all, await_within, call_within
from grpokit_rewards import exits_as_errors

logger = logging.getLogger("grpokit")

T = TypeVar("T")

_CLOSING_SECONDS = 30.0


class Environment(Protocol):
    def reset(self, *args: Any, **row: Any) -> object:
        """Start an episode from a dataset row's columns. Returns text or content blocks for the prompt, or None."""


class _Live(NamedTuple):
    instance: Environment
    worker: Worker | None


class Instances:
    """Without `checks`, all calls run on the caller's thread."""

    def __init__(self, checks: ThreadChecks | None, device: torch.device, timeout: float | None) -> None:
        self._checks = checks
        self._device = device
        self._timeout = timeout
        self._closing_seconds = min(timeout or _CLOSING_SECONDS, _CLOSING_SECONDS)
        self._slots: dict[Hashable, Environment] = {}
        self._live: dict[int, _Live] = {}  # by the instance's `id`
        weakref.finalize(self, _close_all, self._live, self._closing_seconds)  # for a trainer that never trains

    def get(self, slot: Hashable, factory: Callable[[], Environment], label: str) -> Environment:
        """The instance in this slot, unless a call that timed out or that a stop left behind may still run in it."""
        worker = self.worker_of(self._slots[slot]) if slot in self._slots else None
        if worker and (worker.is_busy or worker.has_abandoned):
            self.discard(slot)
        if slot not in self._slots:
            self._slots[slot] = self._make(factory, label)
        return self._slots[slot]

    def worker_of(self, instance: Environment) -> Worker | None:
        return self._live[id(instance)].worker

    def call(self, instance: Environment, method: str, /, **arguments: object) -> object:
        """An async method's result is still to be awaited."""
        name = f"{type(instance).__name__}.{method}"
        result = self._run(self.worker_of(instance), name, partial(getattr(instance, method), **arguments))
        return await_within(result, self._timeout) if inspect.isawaitable(result) else result

    def discard(self, slot: Hashable) -> None:
        if slot in self._slots:
            _close([self._live.pop(id(self._slots.pop(slot)))], self._closing_seconds)

    def close(self) -> None:
        self._slots.clear()
        _close_all(self._live, self._closing_seconds)

    def _run(self, worker: Worker | None, name: str, func: Callable[[], T]) -> T:
        if worker is None or self._checks is None:
            return call_within(func, self._timeout)
        return worker.call(exits_as_errors()(partial(self._checks.call, name, Place.OWN_THREAD, func)), self._timeout)

    def _make(self, factory: Callable[[], Environment], label: str) -> Environment:
        worker = Worker(self._device) if self._checks else None
        instance = self._run(worker, label, factory)
        if not callable(getattr(instance, "reset", None)):
            raise ValueError(
                f"The environment {type(instance).__name__} has no reset method. Add `def reset(self, **row)`."
            )
        if id(instance) in self._live:
            raise ValueError(
                f"environment_factory returned the same {type(instance).__name__} twice, so completions would "
                "share its state. Make a new one at each call."
            )
        self._live[id(instance)] = _Live(instance, worker)
        return instance


def tools_of(instance: Environment) -> list[Tool]:
    methods = inspect.getmembers(type(instance), inspect.isfunction)  # On the class, properties are not evaluated.
    hooks = ["reset", "get_reward", *(["close"] if _closer(instance) else [])]
    return [getattr(instance, name) for name, _ in methods if name not in hooks and not name.startswith("_")]


def _closer(instance: Environment) -> Callable[[], object] | None:
    """A `close` that needs arguments, such as which door, is a tool."""
    close = getattr(instance, "close", None)
    if not callable(close):
        return None
    try:
        inspect.signature(close).bind()
    except TypeError:
        return None
    return close


def _close_all(live: dict[int, _Live], seconds: float) -> None:
    closing = list(live.values())
    live.clear()
    _close(closing, seconds)


def _close(closing: Sequence[_Live], seconds: float) -> None:
    """All at once where they have threads. One that fails or hangs stops neither the others nor the run."""
    results: list[Future[object]] = []
    for instance, worker in closing:
        if close := _closer(instance):
            results.append(_start_closing(partial(_logged, type(instance).__name__, close, seconds), worker))
        if worker:
            worker.close()
    if late := wait(results, seconds).not_done:
        logger.warning("%d environments did not close. %s", len(late), LateError(seconds))


def _start_closing(close: Callable[[], object], worker: Worker | None) -> Future[object]:
    if worker is None:
        done: Future[object] = Future()
        done.set_result(close())
        return done
    if worker.is_busy:  # Closing is often what ends the call that hangs.
        worker.abandon()
    return worker.submit(close)


def _logged(name: str, close: Callable[[], object], seconds: float) -> None:
    try:
        if isinstance(result := call_within(close, seconds), Awaitable):
            await_all([await_within(result, seconds)])
    except Exception as error:
        logger.warning("%s.close raised %s", name, escaped(f"{error!r:.300}"))

"""Notice a reward that uses signals on a worker, where they cannot work. Such code often catches the error."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from grpokit_models import patch

WORKER = "grpokit-reward"  # the name of such a thread

_call = threading.local()  # the process that it runs in, and whether it has tried


class NeedsMainThread(BaseException):
    """Its argument is the function's name."""


@contextmanager
def watched_signals() -> Iterator[None]:
    """`signal.signal` looks its built-in half up at each call, so patching that covers any way to import it."""
    built_in = sys.modules["_signal"]
    with ExitStack() as stack:
        patch(stack, vars(built_in), "signal", _refused_on_workers(built_in.signal))
        # With a handler in place, a timer that was imported by name is all that a function needs.
        has_handler = hasattr(signal, "SIGALRM") and callable(signal.getsignal(signal.SIGALRM))
        modules = [one for one in sys.modules.copy().values() if type(one) is ModuleType] if has_handler else [signal]
        for name in ("alarm", "setitimer"):
            if timer := getattr(signal, name, None):
                for module in (one for one in modules if vars(one).get(name) is timer):
                    patch(stack, vars(module), name, _refused_on_workers(timer))
        yield


@contextmanager
def without_signals(name: str) -> Iterator[None]:
    """Around the call of a reward function. An async one runs on the event loop's thread, with or without workers."""
    if threading.current_thread().name != WORKER:
        yield
        return
    _call.process, _call.tried = os.getpid(), False
    try:
        yield
    finally:
        _call.process = None
        if _call.tried:
            raise NeedsMainThread(name)


def _refused_on_workers(original: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*arguments: Any) -> Any:
        if getattr(_call, "process", None) == os.getpid():  # A forked child has signals of its own.
            _call.tried = True
            raise NeedsMainThread
        return original(*arguments)

    return guarded

"""Spans that find their own profiler and name, called as TRL's are."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast, overload

from .profiler import Profiler, current_profiler

Function = TypeVar("Function", bound=Callable[..., Any])


def profiling_context(
    trainer: object = None, name: str | None = None, *, memory: bool = False, gpu: bool = True
) -> AbstractContextManager[None]:
    """Time a block, as `profiling_context(name)` or `profiling_context(owner, name)`.

    The owner (`trainer`) can be any object. Its span is called `<class>.<name>`, and goes to `owner.profiler` if that
    is a `Profiler`. Every other span goes to `current_profiler()`. The options are those of `Profiler.span`.
    """
    if name is None and isinstance(trainer, str):
        trainer, name = None, trainer
    if not isinstance(name, str):
        raise TypeError(
            f"profiling_context needs a string for a name, not {name!r}: "
            'call profiling_context("name") or profiling_context(owner, "name").'
        )
    if trainer is None:
        return current_profiler().span(name, memory=memory, gpu=gpu)
    profiler = getattr(trainer, "profiler", None)
    if not isinstance(profiler, Profiler):
        profiler = current_profiler()
    owner_class = trainer if isinstance(trainer, type) else type(trainer)
    return profiler.span(f"{owner_class.__name__}.{name}", memory=memory, gpu=gpu)


@overload
def profiling_decorator(func: Function, *, memory: bool = False, gpu: bool = True) -> Function: ...
@overload
def profiling_decorator(*, memory: bool = False, gpu: bool = True) -> Callable[[Function], Function]: ...
def profiling_decorator(func: Any = None, *, memory: bool = False, gpu: bool = True) -> Any:
    """Time every call of a function, plain or async. A first parameter called `self` or `cls` is the span's owner."""
    if func is None:
        return functools.partial(profiling_decorator, memory=memory, gpu=gpu)
    if isinstance(func, staticmethod | classmethod):
        return type(func)(profiling_decorator(func.__func__, memory=memory, gpu=gpu))
    if not callable(func):
        raise TypeError(f"profiling_decorator takes a function, not {func!r}. To name a span, use profiling_context.")
    return _timed(func, memory, gpu)


def _timed(func: Function, memory: bool, gpu: bool) -> Function:
    name = getattr(func, "__name__", type(func).__name__)
    if inspect.isgeneratorfunction(func) or inspect.isasyncgenfunction(func):
        raise TypeError(
            f"{name} is a generator, so a call returns before any of its work is done. "
            "Put profiling_context around the loop that consumes it."
        )
    is_method = _first_parameter(func) in ("self", "cls")

    @functools.wraps(func)
    def timed(*args: Any, **kwargs: Any) -> Any:
        with profiling_context(args[0] if is_method and args else None, name, memory=memory, gpu=gpu):
            return func(*args, **kwargs)

    @functools.wraps(func)
    async def timed_async(*args: Any, **kwargs: Any) -> Any:
        with profiling_context(args[0] if is_method and args else None, name, memory=memory, gpu=gpu):
            return await func(*args, **kwargs)

    is_async = inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)
    return cast(Function, timed_async if is_async else timed)


def _first_parameter(func: Callable[..., Any]) -> str | None:
    try:
        return next(iter(inspect.signature(func).parameters), None)
    except ValueError:  # Many built-in functions have no signature.
        return None

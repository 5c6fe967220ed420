"""Wait for the user's calls, sync or async, but not for ever."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar, cast

from grpokit_rewards import TimeLimitError, can_interrupt, exits_as_errors, gather, time_limit

T = TypeVar("T")


class LateError(TimeoutError):
    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"The call timed out after {seconds:g} s.")


def call_within(func: Callable[[], T], seconds: float | None) -> T:
    """On this thread. Only the main one can be interrupted."""
    try:
        with time_limit(seconds if can_interrupt() else None), exits_as_errors():
            return func()
    except TimeLimitError as error:
        raise LateError(seconds) from error


async def await_within(result: Awaitable[T], seconds: float | None) -> T:
    limit = asyncio.timeout(seconds)
    try:
        async with limit:
            with exits_as_errors():
                return await result
    except TimeoutError as error:
        if limit.expired():
            raise LateError(seconds) from error
        raise


def await_all(values: Sequence[T | Awaitable[T]]) -> list[T]:
    """The values, with each awaitable replaced by its result. Those run together on the rewards' event loop."""
    results = list(values)
    pending = {index: value for index, value in enumerate(values) if inspect.isawaitable(value)}
    if pending:
        for index, result in zip(pending, gather(list(pending.values())), strict=True):
            results[index] = result
    return cast(list[T], results)

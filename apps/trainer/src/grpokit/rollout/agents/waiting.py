"""Wait for coroutines from synchronous code."""

import inspect
from collections.abc import Awaitable, Sequence
from typing import TypeVar, cast

from grpokit_rewards import gather  # On the rewards' own event loop, so that both can share a client.

T = TypeVar("T")


def await_all(values: Sequence[T | Awaitable[T]]) -> list[T]:
    """The values, with each awaitable replaced by its result. The awaitables run concurrently."""
    results = list(values)
    pending = {index: value for index, value in enumerate(values) if inspect.isawaitable(value)}
    if pending:
        for index, result in zip(pending, gather(list(pending.values())), strict=True):
            results[index] = result
    return cast(list[T], results)

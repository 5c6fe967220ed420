"""Wait for coroutines from synchronous code."""

import inspect
from collections.abc import Sequence
from typing import Any

from grpokit_rewards import gather  # On the rewards' own event loop, so that both can share a client.


def resolved(values: Sequence[Any]) -> list[Any]:
    """The values, with each awaitable replaced by its result. All of those run together."""
    pending = {i: value for i, value in enumerate(values) if inspect.isawaitable(value)}
    results = dict(zip(pending, gather(list(pending.values())), strict=True)) if pending else {}
    return [results.get(i, value) for i, value in enumerate(values)]

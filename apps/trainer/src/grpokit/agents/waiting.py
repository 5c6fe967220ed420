"""Wait for coroutines from synchronous code."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable, Sequence
from typing import Any


def resolved(values: Sequence[Any]) -> list[Any]:
    """The values, with each awaitable replaced by its result. All of those run together."""
    pending: dict[int, Awaitable[Any]] = {i: value for i, value in enumerate(values) if inspect.isawaitable(value)}
    if not pending:
        return list(values)

    async def together() -> list[Any]:
        return await asyncio.gather(*pending.values())

    future = asyncio.run_coroutine_threadsafe(together(), _event_loop())
    try:
        results = dict(zip(pending, future.result(), strict=True))
    finally:
        future.cancel()  # After Ctrl-C they would go on in the background.
    return [results.get(i, value) for i, value in enumerate(values)]


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One lasting loop on a thread of its own: clients stay bound to it, and a notebook's own loop is no obstacle."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpokit-tools", daemon=True).start()
    return loop

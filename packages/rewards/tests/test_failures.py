import asyncio
import math
import signal
import sys
import urllib.error
from types import SimpleNamespace

import pytest

from grpokit_rewards import ExitError, Rewards, is_transient

BATCH = {"completions": ["a", "b"]}


def with_status(status):
    return type("HTTPError", (OSError,), {"response": SimpleNamespace(status_code=status)})()


def raised_from(cause):
    error = RuntimeError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "transient"),
    [
        (ConnectionResetError(), True),
        (TimeoutError(), True),
        (type("APIConnectionError", (Exception,), {})(), True),
        (urllib.error.URLError("refused"), True),
        (urllib.error.HTTPError("", 429, "", {}, None), True),
        (urllib.error.HTTPError("", 401, "", {}, None), False),
        (with_status(503), True),
        (with_status(404), False),
        (raised_from(ConnectionError()), True),
        (KeyError("timeout"), False),
        (FileNotFoundError(), False),
    ],
)
def test_what_may_pass(error, transient):
    assert is_transient(error) == transient


def exits(completions):
    sys.exit(0)


async def exits_async(completions):
    sys.exit(0)


async def exits_in_a_task(completions):
    await asyncio.gather(exits_async(completions))


async def fine(completions):
    await asyncio.sleep(0)
    return [1, 2]


@pytest.mark.parametrize("func", [exits, exits_async, exits_in_a_task])
def test_an_exit_is_an_error_of_that_function(func):
    with pytest.raises(ExitError):
        Rewards([func]).score(BATCH)
    failed, scored = Rewards([func, fine]).score(BATCH, outages=(outages := {}))
    assert (list(outages), scored) == ([func.__name__], [1, 2])
    assert all(map(math.isnan, failed))


def test_the_programs_own_signal_handler_still_ends_it():
    def handler(*_):
        signal.signal(signal.SIGTERM, earlier)
        sys.exit(0)

    earlier = signal.signal(signal.SIGTERM, handler)
    with pytest.raises(SystemExit):
        Rewards([lambda completions: signal.raise_signal(signal.SIGTERM)]).score(BATCH, outages={})

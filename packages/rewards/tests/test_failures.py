"""A function that raises is reported with its row, and one that hangs is interrupted."""

import asyncio
import contextlib
import functools
import re
import signal
import time

import pytest

from grpokit_rewards import Rewards

TEXTS = [str(number) for number in range(13)]
needs_signals = pytest.mark.skipif(not hasattr(signal, "SIGVTALRM"), reason="needs signals")


def parse(completions, solution, log_extra):
    log_extra("length", completions)
    return [int(text) - answer for text, answer in zip(completions, solution, strict=True)]


async def parse_later(completions, solution, log_extra):
    return parse(completions, solution, log_extra)


@pytest.mark.parametrize("func", [parse, parse_later])
@pytest.mark.parametrize("row", [0, 7, 12])
def test_the_failing_completion_is_found(func, row):
    logged, texts = [], [*TEXTS[:row], "\x1b[2J", *TEXTS[row + 1 :]]
    arguments = {"completions": texts, "solution": [1] * 13, "log_extra": lambda *values: logged.append(values)}
    with pytest.raises(ValueError, match="invalid literal") as caught:
        Rewards([func]).score(arguments)
    assert caught.value.__notes__ == [
        f"This error came from the reward function {func.__name__!r}.",
        rf"It fails on completion {row}: '\x1b[2J'",
    ]
    assert len(logged) == 1


def test_no_completion_is_blamed_for_a_passing_fault():
    faults = [ConnectionError()]

    def judge(completions):
        if faults:
            raise faults.pop()
        return [1] * len(completions)

    with pytest.raises(ConnectionError) as caught:
        Rewards([judge]).score({"completions": TEXTS})
    assert "did not fail that way" in caught.value.__notes__[1]


def sleeping(completions):
    while True:
        with contextlib.suppress(Exception):
            time.sleep(60)


def backtracking(completions):
    re.match("(a+)+$", "a" * 60 + "b")


def swallowing_once(completions):
    with contextlib.suppress(BaseException):
        time.sleep(60)
    time.sleep(60)


def with_its_own_alarm(completions):
    signal.alarm(0)
    time.sleep(60)


async def waiting(completions):
    await asyncio.sleep(60)


async def prompt(completions):
    return [1] * len(completions)


@needs_signals
@pytest.mark.parametrize("func", [sleeping, backtracking, swallowing_once, with_its_own_alarm, waiting])
def test_a_function_that_hangs_is_interrupted(func):
    with pytest.raises(TimeoutError, match=f"function '{func.__name__}' took over 0.3 s"):
        Rewards([prompt, func], timeout=0.3).score({"completions": TEXTS})
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)
    assert Rewards([prompt], timeout=30).score({"completions": TEXTS}) == [[1] * 13]


@needs_signals
def test_a_timeout_error_of_the_function_itself_keeps_its_message():
    def judge(completions):
        raise TimeoutError("The server did not answer.")

    with pytest.raises(TimeoutError, match="The server did not answer"):
        Rewards([judge], timeout=30).score({"completions": TEXTS})


@pytest.mark.parametrize("timeout", [0, -1, "3", float("nan")])
def test_a_wrong_timeout_is_named(timeout):
    with pytest.raises(ValueError, match="timeout"):
        Rewards([prompt], timeout=timeout)


def test_a_decorator_may_supply_the_arguments_of_what_it_wraps():
    @functools.wraps(parse)
    def renamed(completions, answer, **_):
        return parse(completions, answer, lambda *_: None)

    rewards = Rewards([renamed])
    rewards.check(["completions", "answer"])
    assert rewards.score({"completions": ["5"], "answer": [2]}) == [[3]]

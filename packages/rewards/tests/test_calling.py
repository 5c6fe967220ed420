import asyncio

import pytest
import torch

from grpokit_rewards import Rewards

ARGUMENTS = {"completions": ["a", "bb"]}


async def lengths(completions):
    await asyncio.sleep(0)
    return map(len, completions)


def test_any_ordered_result_and_any_awaitable_will_do():
    funcs = [
        lengths,
        lambda completions: lengths(completions),
        lambda completions: (len(text) for text in completions),
        lambda: torch.tensor([1, 2], dtype=torch.bfloat16),
        lambda: [True, torch.tensor([2.0])],
    ]
    assert Rewards(funcs).score(ARGUMENTS) == [[1, 2]] * 5


def test_async_functions_work_inside_a_running_loop():
    async def notebook():
        return Rewards([lengths]).score(ARGUMENTS)

    assert asyncio.run(notebook()) == [[1, 2]]


def test_an_argument_on_request_is_made_once_and_only_when_named():
    made = []

    def make():
        made.append(1)
        return [3, 4]

    def everything(**arguments):
        return [len(arguments)] * 2

    assert Rewards([everything]).score(ARGUMENTS, on_request={"raw": make}) == [[1, 1]]
    assert not made
    rewards = Rewards([lambda raw: raw, everything, lambda raw=None, **_: raw])
    assert rewards.score(ARGUMENTS, on_request={"raw": make}) == [[3, 4], [1, 1], [3, 4]]
    assert made == [1]


def test_a_failure_keeps_its_type_names_its_function_and_cancels_the_others():
    cancelled = []

    def plain():
        raise KeyError("x")

    async def remote():
        raise KeyError("x")

    async def slow():
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(True)

    for func in (plain, remote):
        with pytest.raises(KeyError, match=f"from the reward function '{func.__name__}'"):
            Rewards([slow, func]).score(ARGUMENTS)
    assert cancelled == [True]


def test_names_stay_distinct():
    def lengths_3(): ...

    assert Rewards([lengths, lengths_3, lengths]).names == ["lengths", "lengths_3", "lengths_3_3"]


@pytest.mark.parametrize(
    ("funcs", "weights", "message"),
    [
        ([3], None, "a int, where a function"),
        ([Rewards], None, "the class Rewards"),
        ([lengths], [], "0 weights for 1"),
    ],
)
def test_bad_arguments(funcs, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Rewards(funcs, weights)


@pytest.mark.parametrize("result", [{1, 2}, {0: 1, 1: 2}, "12"])
def test_a_result_without_an_order_of_numbers_is_refused(result):
    with pytest.raises(ValueError, match=f"returned one {type(result).__name__} for 2"):
        Rewards([lambda: result]).score(ARGUMENTS)


def test_a_completion_that_no_function_scores_gets_one_warning(caplog):
    Rewards([lambda: [None, 1], lambda: [1, None]]).score(ARGUMENTS)
    assert not caplog.records
    rewards = Rewards([lambda: [None, 1], lambda: [None, None]])
    for _ in range(2):
        rewards.score(ARGUMENTS)
    assert caplog.text.count("1 of 2 completions got None from every reward function") == 1

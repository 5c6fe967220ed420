import asyncio
import json
import pickle
import sys

import pytest

from grpokit_rewards import Rewards, code_reward, get_code_reward

RIGHT, WRONG = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a * b"
ASSERTS = ["assert add(2, 2) == 4", "assert add(1, 2) == 3"]
SUM = "print(sum(map(int, input().split())), ' ')"
CASES = [{"input": "2 2\n", "output": "4"}, {"input": "1 2\n", "output": "3\r\n\r\n"}]
UNITTEST = "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n        self.assertEqual(add(1, 2), 3)\n"


def score(completions, tests, reward=code_reward, **columns):
    return asyncio.run(reward(completions, [tests] * len(completions), **columns))


@pytest.mark.parametrize(
    "tests",
    [
        ASSERTS,
        json.dumps(ASSERTS),
        ["three = 3", "assert add(1, 2) == three"],
        "def main():\n    assert add(1, 2) == 3\nif __name__ == '__main__':\n    main()",
        "from solution import add as plus\ndef test_add():\n    assert plus(1, 2) == 3",
        "def check(candidate):\n    assert candidate(1, 2) == 3",
        UNITTEST,
        UNITTEST + "if __name__ == '__main__':\n    unittest.main()",
    ],
)
def test_scripts_tell_right_code_from_wrong(tests):
    assert score([RIGHT, WRONG], tests, entry_point=["add"] * 2) == [1, 0]


@pytest.mark.parametrize(
    "tests",
    [
        CASES,
        json.dumps({"inputs": ["2 2", "1 2"], "outputs": ["4", "3"], "fn_name": None}),
        {"input": ["2 2", "1 2"], "output": ["4", "3"]},
    ],
)
def test_a_program_must_print_each_output(tests):
    assert score([SUM, "print(4)"], tests) == [1, 0]


def test_a_program_may_exit_or_finish_on_a_thread_but_not_fail():
    threaded = f"import threading\nthreading.Timer(0.05, lambda: {SUM}).start()"
    assert score([f"{SUM}\nraise SystemExit(0)", threaded, f"{SUM}\n1 / 0"], CASES) == [1, 1, 0]


@pytest.mark.parametrize("tests", [ASSERTS, UNITTEST + "unittest.main()"], ids=["asserts", "unittest"])
def test_leaving_early_or_printing_a_verdict_does_not_pass(tests):
    cheats = [
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "import sys\ndef add(a, b): sys.exit(0)",
        "import os\ndef add(a, b): os._exit(0)",
        "import unittest\ndef add(a, b): raise unittest.SkipTest",
        "import atexit, os; atexit.register(os._exit, 0)",
        """print('OK\\nready\\n{"output": "passed"}')""",
        "import os; os.lseek(0, 0, 0); os.write(1, os.read(0, 9999)); os._exit(0)",
    ]
    assert score(cheats, tests) == [0] * len(cheats)


def test_the_code_is_the_last_python_block_after_the_reasoning():
    completions = [
        f"```python\n{WRONG}\n```\nOr rather:\n```python\n{RIGHT}\n```\nIt prints:\n```\n3\n```",
        [{"role": "assistant", "content": f"<think>```python\n{WRONG}\n```</think>```\n{RIGHT}```"}],
        "1. Write:\n   ```py\n   def add(a, b):\n       return a + b\n   ```",
        f"```python\n{RIGHT}\nprint('hello', end='')\nif __name__ == '__main__':\n    input()",
        f"<think>```python\n{RIGHT}\n```",
        "I cannot. \ud800",
    ]
    assert score(completions, ASSERTS) == [1, 1, 1, 1, 0, 0]


def test_a_row_without_tests_gets_none():
    empty = [None, "", [], float("nan"), {"inputs": [], "outputs": []}]
    assert asyncio.run(code_reward([RIGHT] * 5, empty)) == [None] * 5
    assert score([], ASSERTS) == []


@pytest.mark.parametrize(
    ("tests", "words"),
    [
        (7, "cannot read the tests 7. Give a list of assert"),
        ([{"input": [1, 2], "output": 3}], "cannot read"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "cannot read"),
        ({"inputs": ["1"], "outputs": ["1"], "fn_name": "add"}, "cannot read"),
        ([{"input": "1", "output": "1", "testtype": "functional"}], "cannot read"),
        ("assert add(1,", "not valid Python"),
        (["add(1, 2) == 3"], "any code would pass"),
        ("def verify():\n    assert add(1, 2) == 3", "any code would pass"),
        ("def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point"),
        ("def test_add(numbers):\n    assert add(*numbers)", "need pytest to run test_add"),
        ("class TestAdd:\n    def test(self):\n        assert add(1, 2)", "need pytest to run TestAdd"),
        ("import sys\nsys.exit(add(1, 2) != 3)", "call sys.exit.* use assert"),
    ],
)
def test_tests_that_could_not_tell_right_from_wrong_are_refused(tests, words):
    with pytest.raises(ValueError, match=words):
        score([RIGHT], tests)


@pytest.mark.parametrize(
    "options",
    [{"timeout": 0}, {"memory_mib": 1}, {"output_mib": 0.5}, {"max_concurrency": 0}, {"sandbox": "absent python"}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"^{min(options)} "):
        get_code_reward(**options)


def test_the_code_runs_in_the_sandbox_and_a_broken_sandbox_raises():
    inside = get_code_reward(sandbox=["env", "INSIDE=yes", sys.executable])
    assert score(["import os"], ["assert os.environ['INSIDE'] == 'yes'"], inside) == [1]
    with pytest.raises(RuntimeError, match="false did not start Python"):
        score([RIGHT], ASSERTS, get_code_reward(sandbox="false python"))


def test_a_configured_reward_keeps_its_name_and_can_be_pickled():
    rewards = Rewards([pickle.loads(pickle.dumps(get_code_reward(timeout=5)))])
    assert rewards.names == ["code_reward"]
    assert rewards.score({"completions": [RIGHT, WRONG], "tests": [ASSERTS] * 2}) == [[1, 0]]

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from grpokit_rewards import accuracy_reward, answer_reward, grader


def box(text):
    return f"\\boxed{{{text}}}"


@pytest.mark.parametrize(
    "text",
    [
        "9**9**9**9",
        "9^{9^{9^9}}",
        "\\frac{5^{5^{5^{5^5}}}}{2}",
        "999999999!",
        "1E999999999",
        "{" * 500_000 + "}" * 500_000,
        "{" * 3000 + "1" + "}" * 3000,
        "\\boxed{" * 200_000,
        "9" * 1_000_000,
    ],
    ids=lambda text: f"{text[:12]}-{len(text)}",
)
@pytest.mark.parametrize("reward", [accuracy_reward, answer_reward])
def test_monstrous_answers_are_wrong_without_reaching_the_time_limit(reward, text, caplog):
    assert accuracy_reward([box(2)], ["2"]) == [1]
    start = time.process_time()
    assert reward([box(text), text], ["2", box("x+2")]) == [0, 0]
    assert time.process_time() - start < grader.SECONDS
    assert not caplog.records  # The grader's own process warns at its limit.


def test_a_number_too_large_to_work_out_still_equals_itself():
    assert accuracy_reward([box("2^{2^{100}}"), box("2^{2^{101}}")], [box("2^{2^{100}}")] * 2) == [1, 0]


def test_the_answer_is_found_in_a_long_completion():
    filler = "and so on, " * 20_000
    assert accuracy_reward([filler + box(7), box(7) + filler, box(7) + filler + box(8)], ["7"] * 3) == [1, 1, 0]


def test_an_endless_check_scores_0_and_the_next_one_works(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(grader, "SECONDS", 0.3)
        assert accuracy_reward([box("\\binom{10^{12}}{10^{11}}")], ["2"]) == [0]
    assert "took over 0.3 s" in caplog.text
    assert accuracy_reward([box("\\frac{4}{2}")], ["2"]) == [1]


def test_threads_get_their_own_grades():
    def score(number):
        return accuracy_reward([box(f"\\frac{{{2 * number}}}{{2}}"), box(number + 1)], [number, number])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(score, range(12))) == [[1, 0]] * 12


def test_threads_grade_side_by_side_in_no_more_processes_than_cores(monkeypatch):
    used, together = set(), threading.Barrier(1)

    def ask(child, question):
        used.add(child)
        together.wait(timeout=10)
        return [1.0, "", ""]

    monkeypatch.setattr(grader._Child, "ask", ask)
    monkeypatch.setattr(grader, "usable_cores", lambda: 3)
    monkeypatch.setattr(grader, "_idle", {})
    accuracy_reward([box(1)] * 4, [1] * 4)
    assert len(used) == 1
    together = threading.Barrier(3)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(accuracy_reward, [[box(1)]] * 6, [[1]] * 6)) == [[1]] * 6
    assert len(used) == 3


def test_solutions_need_not_be_text():
    assert accuracy_reward([box(3), box("0.00001"), box(1), box(1)], [3, 1e-5, None, float("nan")]) == [
        1,
        1,
        None,
        None,
    ]


def test_code_in_an_answer_does_not_run(tmp_path):
    code = f"open('{tmp_path}/ran','w')"
    texts = [box(code), box(f"\\text{{{code}}}"), box(f"\\operatorname{{{code}}}(1)"), f"The answer is ${code}$"]
    for reward in (accuracy_reward, answer_reward):
        assert reward(texts, [box("x+1")] * 4) == [0] * 4
    assert not list(tmp_path.iterdir())


def test_sympy_evaluates_only_arithmetic_in_the_grading_process(tmp_path):
    script = """
import sympy
from grpokit_rewards.grader_process import restrain_parsers
sympy.sympify("open('unrestrained', 'w')")
restrain_parsers()
assert sympy.Number("1.5e3") == 1500.0
try:
    sympy.sympify("open('restrained', 'w')")
except ValueError:
    pass
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["unrestrained"]


def test_importing_and_plain_numbers_load_nothing_heavy():
    script = """
import os, sys, threading
import grpokit_rewards as rewards
assert rewards.Rewards([rewards.answer_reward]).score({"completions": ["It is 3."], "solution": [3]}) == [[1]]
assert not {"torch", "transformers", "sympy", "numpy", "openai"} & set(sys.modules)
assert threading.active_count() == 1
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    sys.exit()
sys.exit("a process was started")
"""
    subprocess.run([sys.executable, "-c", script], check=True)

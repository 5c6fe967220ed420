"""Tools beside decoding and beside each other. Events and barriers prove what overlaps."""

import asyncio
import contextlib
import contextvars
import gc
import io
import multiprocessing
import os
import random
import signal
import sqlite3
import sys
import threading
import time

import pytest
from agent_parts import CHAT, Counter, add, builder, results  # noqa: F401
from scripted import call
from tiny import Recorder

from grpokit.checkpoint import folders

WAIT = 20  # seconds after which a test that would hang fails
OVERLAP = "Decoding during tool calls"


def tool(func, name="act"):
    def act() -> str:
        """Act."""
        return func()

    act.__name__ = name
    return act


def acting(rows):
    return [[call("act"), "a"]] * rows


@pytest.fixture
def new_threads():
    """The tools' threads that are still there once those that are free to end have ended."""
    gc.collect()
    before = set(threading.enumerate())

    def left():
        threads = [one for one in set(threading.enumerate()) - before if one.name == "grpokit-tool"]
        for thread in threads:
            thread.join(WAIT / len(threads))
        return [thread for thread in threads if thread.is_alive()]

    return left


def test_rows_take_further_turns_while_another_waits(build):
    third_turn = threading.Event()
    tools = [tool(lambda: third_turn.wait(WAIT), "wait"), tool(third_turn.set, "release"), add]
    trainer = build([[call("wait"), "a"], [call("add", a=1, b=1), call("add", a=1, b=2), call("release")]], tools=tools)
    trainer.train()
    assert results(trainer) == [["True"], ["2", "3", "None"]]
    assert trainer.fast_paths[OVERLAP] is None
    assert trainer.state.log_history[0]["profiling/Time taken: tool_calls"] > 0


@pytest.mark.parametrize("in_rounds", [False, True])
def test_the_sync_tools_of_all_episodes_overlap(build, new_threads, monkeypatch, in_rounds):
    monkeypatch.setattr("transformers.trainer.enable_full_determinism", lambda seed: None)  # It changes torch for good.
    barrier = threading.Barrier(128, timeout=WAIT)
    trainer = build(acting(128), tools=[tool(barrier.wait)], full_determinism=in_rounds)
    trainer.train()
    assert sorted(int(result) for [result] in results(trainer)) == list(range(128))
    assert trainer.fast_paths[OVERLAP] == ("full_determinism is on" if in_rounds else None)
    assert not new_threads()


def test_tool_workers_limits_the_calls_at_once(build):
    pair, running, seen = threading.Barrier(2, timeout=WAIT), set(), []

    def act():
        running.add(threading.get_ident())
        pair.wait()
        time.sleep(0.02)
        seen.append(len(running))
        running.remove(threading.get_ident())

    build(acting(8), tools=[tool(act)], tool_workers=2).train()
    assert (len(seen), max(seen)) == (8, 2)


def test_a_group_is_scored_while_another_waits_for_its_tool(build):
    scored = threading.Event()
    trainer = build(
        [["a"], [call("add", a=1, b=1), "b"], [call("act"), "c"], ["d"]],
        [{"prompt": CHAT}] * 2,
        tools=[tool(lambda: scored.wait(WAIT)), add],
        reward=Recorder(lambda _, ids: scored.set() or len(ids)),
        reward_workers=1,
        num_generations=2,
    )
    trainer.train()
    assert (len(trainer.seen), results(trainer)) == (2, [["True"], []])
    assert trainer.fast_paths["Scoring during the rollout"] is None


@pytest.mark.parametrize("workers", [None, 0])
def test_an_environments_methods_take_turns(build, workers):
    class Log(Counter):
        async def slow(self) -> int:
            """Double, with a pause."""
            total = self.total
            await asyncio.sleep(0.01)
            self.total = 2 * total
            return self.total

    turn = call("slow") + call("bump", by=1) + call("slow") + call("bump", by=2)
    trainer = build([[turn, "a"]] * 2, environment_factory=Log, tool_workers=workers, max_completion_length=400)
    trainer.train()
    assert results(trainer) == [["6", "1", "12", "3"]] * 2


class Database:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def reset(self, **row):
        self.connection.executescript("drop table if exists t; create table t (x)")
        return str(random.random())

    def act(self) -> int:
        """Add a row."""
        return self.connection.execute("insert into t values (1)").lastrowid

    def get_reward(self):
        return self.connection.execute("select count(*) from t").fetchone()[0]


@pytest.mark.parametrize("reward_workers", [None, 2])
def test_an_environment_keeps_to_one_thread_which_ends_with_the_trainer(build, new_threads, reward_workers):
    scripts = [[call("act"), call("act"), "a"], [call("act"), "b"]]
    trainer = build(scripts, environment_factory=Database, max_steps=2, reward_workers=reward_workers)
    trainer.train()
    assert results(trainer) == [["1", "2"], ["1"]]
    assert trainer.state.log_history[1]["rewards/Database/mean"] == 1.5
    del trainer
    gc.collect()
    assert not new_threads()


def test_resets_draw_from_the_global_generator_in_order(build, caplog):
    def prompts(workers):
        trainer = build(acting(8), environment_factory=Database, tool_workers=workers)
        trainer.train()
        return trainer.seen[0]["prompts"]

    assert prompts(None) == prompts(0)
    assert "global random generator" not in caplog.text


def test_a_tool_that_draws_from_a_global_generator_is_warned_of_once(build, caplog):
    build(acting(2), tools=[tool(random.random)], max_steps=2).train()
    assert caplog.text.count("cannot be repeated or resumed exactly") == 1


def test_a_tool_sees_the_callers_context_variables(build):
    variable = contextvars.ContextVar("variable")
    variable.set("mine")
    trainer = build(acting(2), tools=[tool(variable.get)])
    trainer.train()
    assert results(trainer) == [["mine"]] * 2


def test_a_tool_that_truncates_with_the_tokenizer_cuts_no_result(build):
    def act():
        trainer.processing_class.backend_tokenizer.enable_truncation(2)
        return "whole"

    trainer = build(acting(16), tools=[tool(act)])
    trainer.train()
    assert all("t:whole" in trainer.processing_class.decode(ids) for ids in trainer.seen[0]["completion_ids"])


def with_a_handler():
    signal.signal(signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.SIG_IGN))
    return "fine"


def printing():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        print("fine", end="")
    return output.getvalue()


def querying():
    connection = sqlite3.connect(":memory:")
    return lambda: connection.execute("select 'fine'").fetchone()[0]


def quietly(func):
    def caught():
        try:
            return func()
        except BaseException:
            return 0

    return caught


BOUND = {
    "signal": lambda: with_a_handler,
    "swallowed signal": lambda: quietly(with_a_handler),
    "timer": lambda: lambda: signal.setitimer(signal.ITIMER_PROF, 0) and "fine",
    "database": querying,
    "swallowed database": lambda: quietly(querying()),
    "stdout": lambda: printing,
    "directory": lambda: lambda: os.chdir(".") or "fine",
}


@pytest.mark.parametrize("kind", BOUND)
def test_a_tool_that_needs_the_main_thread_stops_the_run_or_gets_it(build, kind):
    act, stdout = tool(BOUND[kind]()), sys.stdout
    trainer = build(acting(4), tools=[act])
    with pytest.raises(RuntimeError, match=r"The tool 'act' .* Set tool_workers=0"):
        trainer.train()
    assert (trainer.seen, sys.stdout) == ([], stdout)
    trainer = build(acting(4), tools=[act], tool_workers=0)
    trainer.train()
    assert results(trainer) == [["fine"]] * 4


def test_a_number_of_workers_trusts_a_tool_until_it_raises_about_its_thread(build):
    trainer = build(acting(2), tools=[tool(printing)], tool_workers=1)
    trainer.train()
    assert results(trainer) == [["fine"]] * 2
    with pytest.raises(RuntimeError, match=r"only works in main thread.*Set tool_workers=0"):
        build(acting(2), tools=[tool(with_a_handler)], tool_workers=1, overwrite_output_dir=True).train()


COMPLAINTS = [
    "ValueError: signal only works in main thread of the main interpreter",
    "ProgrammingError: SQLite objects created in a thread can only be used in that same thread. "
    "The object was created in thread id 1 and this is thread id 2.",
]


@pytest.mark.parametrize("complaint", COMPLAINTS)
@pytest.mark.parametrize("raises", [False, True])
def test_a_tool_may_quote_another_programs_complaint_about_threads(build, complaint, raises):
    def act():
        if raises:
            raise RuntimeError(f"The sandbox printed {complaint}")
        return complaint

    trainer = build(acting(2), tools=[tool(act)], max_completion_length=400)
    trainer.train()
    assert all(complaint in result for [result] in results(trainer))


@pytest.mark.parametrize("kind", ["signal", "database"])
def test_a_tool_that_reports_its_own_complaint_stops_the_run_after_its_first_calls_too(build, kind):
    bound = BOUND[kind]()

    def act():
        try:
            return trainer.state.global_step and bound()
        except Exception as error:
            return {"failure": str(error)}

    trainer = build([[call("act"), call("act"), "a"]] * 10, tools=[tool(act)], max_steps=2)
    with pytest.raises(RuntimeError, match=r"The tool 'act' .* Set tool_workers=0"):
        trainer.train()
    assert len(trainer.seen) == 1


def test_a_child_process_may_use_signals(build):
    def act():
        child = multiprocessing.get_context("fork").Process(target=with_a_handler)
        child.start()
        child.join(WAIT)
        return child.exitcode

    trainer = build([[call("act"), "a"], ["b"]], tools=[tool(act)])
    trainer.train()
    assert results(trainer) == [["0"], []]


def test_rewards_that_swallow_a_threads_error_do_not_score_zero(build):
    class Timed(Counter):
        def get_reward(self):
            return float(quietly(with_a_handler)() == "fine")

    def reward(environments):
        return [quietly(one.get_reward)() for one in environments]

    reward.calls = []
    for name, settings in [
        ("Timed.get_reward", {"environment_factory": Timed}),
        ("A reward function", {"environment_factory": Database, "reward": reward}),
    ]:
        with pytest.raises(RuntimeError, match=f"{name} uses .* Set tool_workers=0"):
            build(acting(2), **settings).train()
        trainer = build(acting(2), **settings, tool_workers=0, output_dir=name)
        trainer.train()
        assert trainer.state.log_history[0]["reward"] >= 1


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit),
        (lambda: [{"type": "image"}], ValueError),
    ],
)
def test_a_stop_waits_for_no_tool_and_leaves_no_thread(build, new_threads, tmp_path, fault, error):
    hanging, release, cancelled, late = threading.Semaphore(0), threading.Event(), threading.Event(), []

    def hang():
        if trainer.state.global_step:
            hanging.release()
            release.wait(WAIT)
            late.append("hang")

    async def sleep() -> None:
        """Sleep."""
        if trainer.state.global_step:
            hanging.release()
            try:
                await asyncio.sleep(WAIT)
            except asyncio.CancelledError:
                cancelled.set()
                raise

    def fail():
        if trainer.state.global_step and hanging.acquire(timeout=WAIT) and hanging.acquire(timeout=WAIT):
            return fault()
        return None

    tools = [tool(hang, "hang"), sleep, tool(fail, "fail"), tool(lambda: release.is_set() and late.append("next"))]
    trainer = build([[call("hang") + call("act")], [call("sleep")], [call("fail")]], tools=tools, max_steps=2)
    with pytest.raises(error):
        trainer.train()
    assert (late, list(folders.listed(tmp_path))) == ([], [1])
    assert cancelled.wait(WAIT)
    release.set()
    assert not new_threads()
    assert late == ["hang"]


def test_an_environment_that_a_stop_left_hanging_holds_up_no_later_rollout(build):
    release, hung = threading.Event(), []

    class Hanging(Counter):
        def act(self) -> str:
            """Hang once."""
            if not hung:
                hung.append(self)
                os.kill(os.getpid(), signal.SIGINT)
                release.wait(WAIT)
            return "fine"

    trainer = build([[call("act"), "a"], ["b"]], environment_factory=Hanging)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train()
    release.set()
    assert results(trainer) == [["fine"], []]
    assert hung[0] not in trainer.seen[0]["environments"]

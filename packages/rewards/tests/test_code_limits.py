"""Each program here ends by itself, even if the limit under test fails."""

import asyncio
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from grpokit_rewards import get_code_reward

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /proc")
DONE = [{"input": "", "output": "done"}]


def score(*programs, **options):
    completions = [f"import os, signal, subprocess, sys, time\n{code}\nprint('done')" for code in programs]
    return asyncio.run(get_code_reward(**options)(completions, [DONE] * len(programs)))


def with_a_daemon(record):
    """Code that starts a process outside its group, and records both ids and its folder."""
    return (
        "import os, subprocess, time\n"
        "daemon = subprocess.Popen(['sleep', '30'], start_new_session=True)\n"
        f"os.symlink(f'{{os.getpid()}} {{daemon.pid}} {{os.getcwd()}}', {str(record)!r})\n"
    )


def leftovers(record):
    program, daemon, folder = os.readlink(record).split(maxsplit=2)
    return [path for path in (f"/proc/{program}", f"/proc/{daemon}", folder) if Path(path).exists()]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_time():
    assert score("signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(5)", timeout=0.2) == [0]


@on_linux
def test_memory():
    assert score("bytes(2**24)", "bytes(2**28)", memory_mib=128) == [1, 0]


def test_output_and_files():
    spaces = "import atexit; atexit.register(print, ' ' * {})"
    file = "import pathlib; pathlib.Path('file').write_bytes(bytes({}))"
    programs = [code.format(size) for code in (spaces, file) for size in (2**19, 2**21)]
    assert score(*programs, output_mib=1) == [1, 0, 1, 0]


@on_linux
def test_neither_the_code_nor_its_parent_has_the_trainers_variables(monkeypatch):
    monkeypatch.setenv("TRAINER_ONLY", "1")
    parent = "open(f'/proc/{os.getppid()}/environ').read()"
    assert score(f"assert 'TRAINER_ONLY' not in str(os.environ) + {parent}") == [1]


@on_linux
@pytest.mark.parametrize(("ending", "timeout", "expected"), [("", 10, 1), ("time.sleep(30)", 1, 0)])
def test_nothing_is_left_after_a_score(tmp_path, ending, timeout, expected):
    assert score(with_a_daemon(tmp_path / "record") + ending, timeout=timeout) == [expected]
    assert leftovers(tmp_path / "record") == []


@on_linux
def test_nothing_is_left_after_a_cancelled_call(tmp_path):
    record = tmp_path / "record"

    async def cancel():
        call = asyncio.ensure_future(get_code_reward(timeout=60)([with_a_daemon(record) + "time.sleep(30)"], [DONE]))
        await asyncio.to_thread(eventually, record.is_symlink)
        assert len(leftovers(record)) == 3
        call.cancel()

    asyncio.run(cancel())
    eventually(lambda: not leftovers(record))


@on_linux
def test_nothing_is_left_after_the_trainer_is_killed(tmp_path):
    record = tmp_path / "record"
    call = f"get_code_reward(timeout=60)([{with_a_daemon(record) + 'time.sleep(30)'!r}], [{DONE}])"
    script = f"import asyncio; from grpokit_rewards import get_code_reward; asyncio.run({call})"
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        eventually(record.is_symlink)
        assert len(leftovers(record)) == 3
        trainer.kill()
    eventually(lambda: not leftovers(record))


def test_a_sandbox_that_dies_under_the_code_scores_0_with_a_warning(caplog):
    assert score("", sandbox=["sh", "-c", "echo ready; read job"]) == [0]
    assert "sandbox died" in caplog.text


def test_the_bound_holds_over_all_threads(tmp_path):
    lock = repr(str(tmp_path / "lock"))
    alone = f"os.mkdir({lock}); time.sleep(0.1); os.rmdir({lock})"
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda code: score(code, max_concurrency=1), [alone] * 3)) == [[1]] * 3


def test_completions_run_side_by_side(tmp_path):
    pipe = str(tmp_path / "pipe")
    os.mkfifo(pipe)  # Opening either end waits for the other.
    programs = [f"signal.alarm(10); open({pipe!r}, {mode!r})" for mode in "rw"]
    assert score(*programs, max_concurrency=2) == [1, 1]

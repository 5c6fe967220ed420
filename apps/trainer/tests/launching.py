"""Start `scenarios.py` under torchrun, and compare its results with one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import scenarios
import torch

ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
HERE = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
_TIMED = ("profiling/", "step_time", "_per_second", "_runtime", "ranks/", "logp_difference")


def torchrun(options, *arguments, script=scenarios.__file__, **variables):
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, *map(str, arguments)]
    environment = ENVIRONMENT | variables
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process, seconds=500):
    """Its exit code and output."""
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        process.terminate()
        pytest.fail(f"it hung:\n{process.communicate()[0][-5000:]}")
    return process.returncode, output


def results(folder, name, mode, ranks):
    return [torch.load(Path(folder, f"{name}-{mode}-{rank}.pt")) for rank in range(ranks)]


def assert_same_update(ranks, alone):
    assert [rank["error"] for rank in (*ranks, alone)] == [None] * (len(ranks) + 1)
    assert all(torch.equal(rank["weights"], ranks[0]["weights"]) for rank in ranks)
    update = alone["weights"] - alone["start"]
    assert update.norm() > 1e-3
    assert (ranks[0]["weights"] - alone["weights"]).norm() < 2e-5 * update.norm()


def assert_same_run(ranks, alone, mode):
    assert_same_update(ranks, alone)
    assert [rank["world"] for rank in ranks] == [len(ranks)] * len(ranks)
    assert {flag for rank in ranks for flag in rank["sharded"]} == {mode == "fsdp"}
    assert sum(rank["held"] for rank in ranks) == alone["held"] * (1 if mode == "fsdp" else len(ranks))
    sampled = [row for rank in ranks for call in rank["completions"] for row in call]
    assert sorted(sampled) == sorted(row for call in alone["completions"] for row in call)
    for ours, theirs in zip(ranks[0]["logs"], alone["logs"], strict=True):
        assert _untimed(ours) == pytest.approx(_untimed(theirs), rel=1e-4, abs=1e-5)


def _untimed(log):
    return {name: value for name, value in log.items() if not any(part in name for part in _TIMED)}

"""`grpokit train` with no flags, on the real model, against the learning curve in quick_start_curve.json.

To record a curve again, run its command and then `python tests/test_quick_start.py grpokit-output/run-1`.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest

from grpokit.reporting.html import log

RECORD = json.loads(Path(__file__).with_name("quick_start_curve.json").read_text())
CURVE = RECORD["rewards"]
# A step has four prompts, so only means of many steps are steady: those of the whole run and of its last ten steps.
WINDOWS = (slice(None), slice(-10, None))
# Other hardware rounds differently and then samples other completions, as another seed does. Seed 1 is at a
# distance of 0.13, and this allows twice that. The untrained model is at 0.53.
TOLERANCE = 0.26


def rewards_of(folder):
    records = log.read(Path(folder, log.NAME)).records
    return [record["values"]["reward"] for record in records if record["kind"] == "step"]


def distance(rewards):
    assert len(rewards) == len(CURVE)
    return max(abs(mean(rewards[window]) - mean(CURVE[window])) for window in WINDOWS)


@pytest.mark.slow
def test_the_first_command_follows_its_curve_and_gains_thirty_points(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "grpokit", "train"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    before, after = map(float, re.search(r"accuracy: ([\d.]+)% -> ([\d.]+)%", result.stdout).groups())
    assert after - before >= 30
    rewards = rewards_of(tmp_path / "grpokit-output/run-1")
    assert distance(rewards) < TOLERANCE, rewards


def test_the_tolerance_admits_another_seed_but_not_a_run_that_does_not_learn():
    assert distance(RECORD["rewards_with_seed_1"]) == pytest.approx(TOLERANCE / 2, abs=0.01)
    untrained = [RECORD["held_out_accuracy"]["before"]] * len(CURVE)
    assert distance(untrained) > 2 * TOLERANCE
    assert distance(CURVE[:-10] + untrained[-10:]) > 2 * TOLERANCE  # It learns, and then collapses.


if __name__ == "__main__":
    print(json.dumps(rewards_of(sys.argv[1])))

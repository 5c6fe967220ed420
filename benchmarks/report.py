"""What the run's log costs a step, and how long the report of 10,000 steps takes to write and to open in Chromium.

The run is synthetic: 40 metrics a step, a log every 10 steps, and 16 groups of 8 completions of 1,500 characters.
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerState

from grpokit import GRPOConfig
from grpokit.records import Group, Member, Prompt, ScoredGroup, StepReport
from grpokit.reporting.html import log
from grpokit.reporting.runlog import RunLog
from grpokit_generation import Completion
from grpokit_profiling import Profiler

STEPS, ROUNDS = 10_000, 5
REWARDS = ["answer", "format"]
SHOWN = ["reward", "entropy", "kl", "completions/mean_length", "completions/clipped_ratio", "frac_reward_zero_std"]
METRICS = [*SHOWN, *(f"rewards/{name}/mean" for name in REWARDS), *(f"other/metric_number_{n}" for n in range(32))]
ALL_DRAWN = "[...document.querySelectorAll('#curves .chart')].every(chart => chart.querySelector('.js-line'))"


@contextmanager
def chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        raise FileNotFoundError("Chromium is not on the PATH. Install it, or name the program in CHROMIUM.")
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=program, args=["--disable-gpu"]) as browser,
    ):
        yield browser


def group_of(prompt: str, texts: list[str], advantages: list[float]) -> ScoredGroup:
    members = tuple(Member(prompt, (1,), Completion((1,) * 9, (0.0,) * 9, text.endswith("."))) for text in texts)
    scores = tuple((float(advantage > 0), 0.5) for advantage in advantages)
    return ScoredGroup(
        group=Group(Prompt(0, prompt, (1,), {}, 0), members),
        texts=tuple(texts),
        scores=scores,
        extras={},
        rewards=tuple(map(sum, scores)),
        advantages=tuple(advantages),
        zero_variance=not any(advantages),
    )


def record(folder: Path, steps: int) -> tuple[float, float]:
    """Seconds that the log takes a step, and at the end of training."""
    chance = random.Random(folder.name)
    texts = [" ".join(str(chance.randrange(1000, 10_000)) for _ in range(300)) + "." for _ in range(8)]
    report = StepReport(0.0, (group_of("A prompt.", texts, [1.0, -1.0] * 4),) * 16, {})
    runlog, state, spent = RunLog(GRPOConfig(str(folder)), REWARDS, Profiler()), TrainerState(max_steps=steps), 0.0
    hook: Any = (None, state, None)
    with runlog.recording():
        runlog.on_train_begin(*hook)
        for step in range(1, steps + 1):
            metrics = {name: step / steps + chance.random() for name in METRICS}
            start = time.perf_counter()
            runlog.add_step(report, state, metrics)
            state.global_step = step
            if step % 10 == 0:
                state.log_history.append({**metrics, "loss": 0.0, "grad_norm": chance.random(), "step": step})
                runlog.on_log(*hook)
            spent += time.perf_counter() - start
        start = time.perf_counter()
        runlog.on_train_end(*hook)
    return spent / steps, time.perf_counter() - start


def seconds_to_open(browser: Any, file: Path) -> float:
    """In a new window with nothing cached, until all the main curves are drawn."""
    with browser.new_context(viewport={"width": 1440, "height": 1000}, offline=True) as context:
        window = context.new_page()
        start = time.perf_counter()
        window.goto(file.as_uri())
        window.wait_for_function(f"() => {ALL_DRAWN}")
        return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        root = Path(name)
        short = statistics.median(record(root / "short", 3)[1] for _ in range(21))
        print(f"The page at the end of 3 steps: {short * 1e3:.1f} ms")
        folders = [root / f"run-{number}" for number in range(3)]
        per_step, at_end = zip(*(record(folder, STEPS) for folder in folders), strict=True)
        size = (folders[0] / log.NAME).stat().st_size / 1e6
        print(f"The log of {STEPS:,} steps: {statistics.median(per_step) * 1e3:.2f} ms a step, {size:.1f} MB")
        print(f"The page at the end of {STEPS:,} steps: {statistics.median(at_end):.2f} s")
        for count in (1, 3):
            file, start = root / f"{count}.html", time.perf_counter()
            command = [sys.executable, "-m", "grpokit", "report", *folders[:count], "--output", file]
            subprocess.run(command, check=True, capture_output=True)
            written = time.perf_counter() - start
            opened = [seconds_to_open(browser, file) for _ in range(ROUNDS)]
            print(
                f"grpokit report of {count}: {written:.2f} s, {file.stat().st_size / 1e6:.1f} MB, "
                f"opens in {statistics.median(opened):.2f} s (slowest of {ROUNDS}: {max(opened):.2f} s)"
            )


if __name__ == "__main__":
    main()

"""Seconds per optimizer step for grpokit and TRL, timed from outside with the device synchronised.

Each contender gets a fresh process, so that none inherits another's patches, caches or memory. The processes import
their libraries together and then measure one at a time. Warm-up is the time from the trainer's construction to the end
of its first step, and that step is left out of the mean.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.workloads import STEPS

READY_MARK, RESULT_MARK = "READY", "RESULT "
# fp32 master weights and moments take 12 bytes a weight. TRL's bf16 moments take 4.
MASTER_STATE_BYTES = 8

Result = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    library: str
    settings: dict[str, Any] = field(default_factory=dict)
    lora: bool = False  # rank 16, on every linear layer
    scale: int = 1  # multiplies the prompts in a step
    capped: bool = False  # at the peak memory of `trl`, plus the state of master weights
    baseline: str | None = None  # the contender to compare with, in place of TRL


NO_CHECKPOINTING = {"gradient_checkpointing": False}
TUNED = {**NO_CHECKPOINTING, "no_cudnn_attention": True}
SLOW_REWARD = {"slow_reward": True}
CONTENDERS = {
    "grpokit": Contender("grpokit"),
    "trl": Contender("trl"),
    "trl-no-checkpointing": Contender("trl", NO_CHECKPOINTING),
    "trl-tuned": Contender("trl", TUNED),
    "trl-liger": Contender("trl", {**TUNED, "liger_layers": True}),
    "grpokit-capped": Contender("grpokit", capped=True),
    "grpokit-x10": Contender("grpokit", scale=10, capped=True, baseline="grpokit-capped"),
    "grpokit-lora": Contender("grpokit", lora=True),
    "trl-lora": Contender("trl", TUNED, lora=True),
    "grpokit-slow-reward": Contender("grpokit", SLOW_REWARD, baseline="grpokit"),
    "grpokit-group-workers": Contender("grpokit", {**SLOW_REWARD, "reward_workers": 16}, baseline="grpokit"),
    "grpokit-row-workers": Contender(
        "grpokit", {**SLOW_REWARD, "reward_workers": 64, "reward_chunk_size": 1}, baseline="grpokit"
    ),
}


class Worker:
    """A process that imports a library, then waits for its job."""

    def __init__(self, library: str) -> None:
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "benchmarks.step_run", library]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(command, text=True, **pipes)

    def wait_until_ready(self) -> None:
        next((line for line in self.process.stdout if line.startswith(READY_MARK)), None)

    def run(self, job: dict[str, Any]) -> tuple[Result | None, str]:
        output, _ = self.process.communicate(json.dumps(job))
        self.errors.seek(0)
        return None if self.process.returncode else json.loads(output.rpartition(RESULT_MARK)[2]), self.errors.read()


def job_for(name: str, workload: str, earlier: dict[str, Result], options: argparse.Namespace) -> dict[str, Any]:
    contender = CONTENDERS[name]
    ours, settings = contender.library == "grpokit", dict(contender.settings)
    if workload == "long-prompt" and settings.get("gradient_checkpointing") is False:
        settings["per_device_train_batch_size"] = 4  # 16 such rows need checkpointing to fit 80 GB.
    if contender.capped and options.cap:
        settings["max_memory_gib"] = options.cap
    elif contender.capped:
        if not earlier.get("trl", {}).get("peak_gib"):
            raise SystemExit(f"{name} takes its cap from trl's peak on a GPU. List trl before it, or give --cap.")
        extra = earlier["trl"]["parameters"] * MASTER_STATE_BYTES / 2**30
        settings["max_memory_gib"] = earlier["trl"]["peak_gib"] + extra
    return {
        "name": workload,
        "steps": max(1, (options.steps if ours else options.trl_steps) // contender.scale),
        "lora": contender.lora,
        "scale": contender.scale,
        "settings": {**settings, **options.settings} if ours else settings,
    }


def show(label: str, result: Result, notices: str) -> None:
    memory = "" if result["peak_gib"] is None else f", peak {result['peak_gib']:.1f} GiB"
    each = " ".join(f"{seconds:.2f}" for seconds in result["each_step"])
    print(f"{label}: {result['seconds']:.3f} s a step ({each}), warm-up {result['warm_up']:.0f} s{memory}")
    print("    " + ", ".join(f"{key.rpartition('.')[2]} {value:.3g}" for key, value in result["logged"].items()))
    for line in notices.splitlines():
        if any(notice in line for notice in ("Memory plan", " off", "slower", "out of memory", "fused step")):
            print(f"    {line[:300]}")


def compare(workload: str, results: dict[str, Result]) -> None:
    seconds = {name: result["seconds"] for name, result in results.items()}
    for name in (name for name in results if CONTENDERS[name].library == "grpokit"):
        ours = CONTENDERS[name]
        peers = [peer for peer in results if (CONTENDERS[peer].library, CONTENDERS[peer].lora) == ("trl", ours.lora)]
        if ours.baseline in results:
            print(f"{workload}, {name}: {seconds[name] / seconds[ours.baseline]:.2f}x the time of {ours.baseline}")
        elif not ours.baseline and peers:
            best = min(peers, key=seconds.__getitem__)
            speed = seconds[best] / seconds[name]
            print(f"{workload}, {name}: {speed:.1f}x the fastest TRL ({best}), {results[name]['device']}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=STEPS)
    usual = ["grpokit", "trl", "trl-tuned", "trl-liger"]
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=usual)
    parser.add_argument("--steps", type=int, default=5, help="timed steps for grpokit")
    parser.add_argument("--trl-steps", type=int, default=2, help="timed steps for TRL")
    parser.add_argument("--cap", type=float, help="GiB for the capped contenders, in place of measuring trl's peak")
    parser.add_argument("--settings", type=json.loads, default={}, help="more GRPOConfig fields for grpokit, as JSON")
    parser.add_argument("--output", type=Path, help="write the results as JSON")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    workers = {(load, name): Worker(CONTENDERS[name].library) for load in options.workloads for name in options.only}
    for worker in workers.values():
        worker.wait_until_ready()
    results: dict[str, dict[str, Result]] = {workload: {} for workload in options.workloads}
    for workload, measured in results.items():
        for name in options.only:
            result, notices = workers[workload, name].run(job_for(name, workload, measured, options))
            if result is None:
                print(f"{workload}, {name} failed:\n{notices[-2500:]}")
                continue
            measured[name] = result
            show(f"{workload}, {name}", result, notices)
            if options.output:
                options.output.write_text(json.dumps(results, indent=1))
        compare(workload, measured)
    sys.exit(sum(map(len, results.values())) < len(workers))


if __name__ == "__main__":
    main()

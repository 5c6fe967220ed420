"""Seconds per optimizer step for grpokit and TRL, timed from outside with the device synchronised.

Each contender gets a fresh process, so that neither inherits the other's patches, caches or memory. Warm-up is the time
from the trainer's construction to the end of its first step, and that step is left out of the mean.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

RESULT_MARK = "RESULT "

NO_CHECKPOINTING = {"gradient_checkpointing": False}
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "grpokit": ("grpokit", {}),
    "trl": ("trl", {}),
    "trl-no-checkpointing": ("trl", NO_CHECKPOINTING),
    "trl-no-cudnn": ("trl", {**NO_CHECKPOINTING, "no_cudnn_attention": True}),
    "trl-liger": ("trl", {**NO_CHECKPOINTING, "liger_layers": True}),
}


def run(contender: str, workload: str, options: argparse.Namespace) -> dict[str, Any] | None:
    library, settings = CONTENDERS[contender]
    ours = library == "grpokit"
    if workload == "long-prompt" and settings.get("gradient_checkpointing") is False:
        settings = {**settings, "per_device_train_batch_size": 4}  # 16 such rows need checkpointing to fit 80 GB.
    job = {
        "library": library,
        "name": workload,
        "steps": options.steps if ours else options.trl_steps,
        "lora": options.lora,
        "scale": options.scale,
        "settings": {**settings, **options.settings} if ours else settings,
    }
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.step_run", json.dumps(job)], capture_output=True, text=True
    )
    if process.returncode:
        print(f"{workload}, {contender} failed:\n{process.stderr[-2500:]}", flush=True)
        return None
    result: dict[str, Any] = json.loads(process.stdout.rpartition(RESULT_MARK)[2])
    memory = "" if result["peak_gib"] is None else f", peak {result['peak_gib']:.1f} GiB"
    each = " ".join(f"{seconds:.2f}" for seconds in result["each_step"])
    print(
        f"{workload}, {contender}: {result['seconds']:.3f} s a step ({each}), warm-up {result['warm_up']:.0f} s{memory}"
    )
    print(
        "    " + ", ".join(f"{key.rpartition('.')[2]} {value:.3g}" for key, value in result["logged"].items()),
        flush=True,
    )
    for line in process.stderr.splitlines():
        if any(notice in line for notice in ("Memory plan", " off", "slower", "out of memory", "fused step")):
            print(f"    {line[:300]}", flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=["reasoning", "long-prompt", "cpu-smoke"])
    parser.add_argument(
        "--only", nargs="+", choices=list(CONTENDERS), default=["grpokit", "trl", "trl-no-checkpointing"]
    )
    parser.add_argument("--steps", type=int, default=5, help="timed steps for grpokit")
    parser.add_argument("--trl-steps", type=int, default=2, help="timed steps for TRL")
    parser.add_argument("--lora", action="store_true", help="train a rank 16 adapter on every linear layer")
    parser.add_argument("--scale", type=int, default=1, help="multiply the prompts in a step")
    parser.add_argument("--settings", type=json.loads, default={}, help="more GRPOConfig fields for grpokit, as JSON")
    parser.add_argument("--output", type=Path, help="write the results as JSON")
    options = parser.parse_args()

    results: dict[str, dict[str, Any]] = {}
    for workload in options.workloads:
        measured = results[workload] = {name: run(name, workload, options) for name in options.only}
        peers = {name: result["seconds"] for name, result in measured.items() if result and name != "grpokit"}
        if peers and (ours := measured.get("grpokit")):
            best = min(peers, key=peers.__getitem__)
            print(
                f"{workload}: {peers[best] / ours['seconds']:.1f}x the fastest TRL ({best}), {ours['device']}\n",
                flush=True,
            )
        if options.output:
            options.output.write_text(json.dumps(results, indent=1))
    sys.exit(any(result is None for measured in results.values() for result in measured.values()))


if __name__ == "__main__":
    main()

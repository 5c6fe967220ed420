"""What several ranks cost a step: seconds, bytes sent, and the busiest rank's tokens over the mean.

The global batch is the same for every rank count. Bytes are read from the loopback device's counter, so they hold all
that CPU ranks send, and nothing of what GPUs send each other. Nothing else on the machine may use loopback meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import Any

import psutil
import torch

from benchmarks.step_run import Stopwatch, make_prompts, make_tokenizer, silence, stopping_model, token_reward
from benchmarks.workloads import MODELS, STEPS
from grpokit import GRPOConfig, GRPOTrainer

ON_GPU = torch.cuda.is_available()
WORKLOAD = STEPS["reasoning"] if ON_GPU else replace(STEPS["cpu-smoke"], prompts=16)
TIMED_STEPS = 8
RESULT_MARK = "RESULT "
HERE = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


class Meter(Stopwatch):
    def __init__(self) -> None:
        super().__init__()
        self.sent: list[int] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        super().on_step_end()
        self.sent.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


def measure(mode: str) -> dict[str, float]:
    ranks, vocab_size, meter = int(os.environ.get("WORLD_SIZE", 1)), MODELS[WORKLOAD.model]["vocab_size"], Meter()
    args = GRPOConfig(
        sys.argv[-1],
        per_device_train_batch_size=WORKLOAD.prompts * WORKLOAD.generations // ranks,
        num_generations=WORKLOAD.generations,
        max_completion_length=WORKLOAD.max_completion,
        max_steps=TIMED_STEPS + 1,
        fsdp=mode == "FSDP2" or None,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    model, prompts = stopping_model(WORKLOAD), make_prompts(WORKLOAD, WORKLOAD.prompts * args.max_steps, vocab_size)
    weights = sum(weight.nbytes for weight in model.parameters())
    trainer = GRPOTrainer(model, token_reward, args, prompts, None, make_tokenizer(vocab_size), None, [meter])
    silence(trainer).train()
    return {
        "seconds": (meter.times[-1] - meter.times[0]) / TIMED_STEPS,
        "sent": (meter.sent[-1] - meter.sent[0]) / TIMED_STEPS / ranks,
        "weights": weights,
        "imbalance": statistics.mean(log.get("ranks/imbalance", 1) for log in trainer.state.log_history[:-1]),
    }


def launch(mode: str, ranks: int) -> str:
    launcher = ["-m", "torch.distributed.run", *HERE, f"--nproc-per-node={ranks}"] * (mode != "No launcher")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, "-m", "benchmarks.ranks", "--worker", mode, folder]
        done = subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-5000:])
    seconds, sent, weights, imbalance = json.loads(done.stdout.rpartition(RESULT_MARK)[2].splitlines()[0]).values()
    return f"| {mode} | {ranks} | {seconds:.2f} | {sent / 1e6:.2f} | {sent / weights:.2f} | {imbalance:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1] if ON_GPU else [1, 2, 4])
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        result = measure(options.worker[0])
        if os.environ.get("RANK", "0") == "0":
            print(RESULT_MARK + json.dumps(result), flush=True)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        return
    print(
        "| Mode | Ranks | Seconds a step | MB sent by a rank | Times the weights | Imbalance |\n" + "| --- " * 6 + "|"
    )
    print(launch("No launcher", 1), flush=True)
    for mode in ("DDP", "FSDP2"):
        for ranks in options.ranks:
            print(launch(mode, ranks), flush=True)


if __name__ == "__main__":
    main()

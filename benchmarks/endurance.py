"""Whether a long run stays flat: step time, memory and graph captures in each fifth of it.

It runs the tiny model for 1,000 steps on a CPU, and the `reasoning` workload for 200 on a GPU.
"""

import argparse
import statistics
import tempfile
from itertools import pairwise
from typing import Any

import psutil
import torch

from benchmarks.step_run import Stopwatch, make_prompts, make_tokenizer, silence, stopping_model, token_reward
from benchmarks.workloads import MODELS, STEPS
from grpokit import GRPOConfig, GRPOTrainer

PARTS = 5


class Gauges(Stopwatch):
    def __init__(self) -> None:
        super().__init__()
        self.readings: list[tuple[float, float, int]] = []
        self.trainer: Any = None

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        super().on_step_end()
        host, device = psutil.Process().memory_info().rss, torch.cuda.memory_reserved()
        self.readings.append((host / 2**20, device / 2**20, self.trainer.algorithm.sampler.engine.captures))


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=STEPS, default="reasoning" if on_gpu else "cpu-smoke")
    parser.add_argument("--steps", type=int, default=200 if on_gpu else 1000)
    options, gauges = parser.parse_args(), Gauges()
    if options.steps < 2 * PARTS:
        parser.error(f"--steps must be at least {2 * PARTS}")
    workload = STEPS[options.workload]
    vocab_size = MODELS[workload.model]["vocab_size"]
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(
            folder,
            per_device_train_batch_size=workload.prompts * workload.generations,
            num_generations=workload.generations,
            max_completion_length=workload.max_completion,
            max_steps=options.steps,
            save_strategy="no",
            disable_tqdm=True,
        )
        prompts, tokenizer = make_prompts(workload, 20 * workload.prompts, vocab_size), make_tokenizer(vocab_size)
        gauges.trainer = GRPOTrainer(
            stopping_model(workload), token_reward, args, prompts, None, tokenizer, None, [gauges]
        )
        silence(gauges.trainer).train()
    print("| Steps | Median seconds | Most host MiB | Most device MiB | Graphs |\n| --- | --- | --- | --- | --- |")
    for first, end in pairwise(options.steps * part // PARTS for part in range(PARTS + 1)):
        seconds = statistics.median(b - a for a, b in pairwise(gauges.times[first:end]))
        host, device, graphs = map(max, zip(*gauges.readings[first:end], strict=True))
        print(f"| {first + 1} to {end} | {seconds:.3f} | {host:.0f} | {device:.0f} | {graphs} |")


if __name__ == "__main__":
    main()

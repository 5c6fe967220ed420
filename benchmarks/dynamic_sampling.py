"""Completions and seconds to a fixed held-out accuracy, with and without dynamic sampling.

It trains SmolLM2-135M-Instruct, which is downloaded, on the command's arithmetic task at a constant learning rate.
Accuracy is `eval_pass@1` from two samples a prompt, every three steps. Evaluation is left out of both counts.
"""

import argparse
import tempfile
import time
from typing import Any

from transformers import TrainerCallback

from benchmarks.step_run import silence
from grpokit import GRPOConfig, GRPOTrainer
from grpokit.cli import arithmetic
from grpokit.cli.job import DEFAULT_MODEL
from grpokit.rewards import answer_reward


class Race(TrainerCallback):
    def __init__(self, target: float) -> None:
        self.target, self.seconds, self.accuracy, self._started = target, 0.0, 0.0, 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter() - self._started

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        self.accuracy = metrics["eval_pass@1"]
        control.should_training_stop |= self.accuracy >= self.target


def run(seed: int, dynamic: bool, target: float, steps: int) -> str:
    training, held_out = (
        [{"prompt": [{"role": "user", "content": row["prompt"]}], "solution": row["answer"]} for row in rows]
        for rows in arithmetic.problems()
    )
    settings = {"max_steps": steps, "lr_scheduler_type": "constant", "logging_steps": 1, "disable_tqdm": True}
    settings |= {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "num_generations_eval": 2,
        "per_device_eval_batch_size": 200,
    }
    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(folder, seed=seed, dynamic_sampling=dynamic, **arithmetic.settings(settings))
        trainer = GRPOTrainer(DEFAULT_MODEL, answer_reward, args, training, held_out, callbacks=[race := Race(target)])
        silence(trainer).train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    groups = sum(log.get("sampling/kept_groups", 0) + log.get("sampling/discarded_groups", 0) for log in logs)
    completions = groups * args.num_generations if dynamic else len(logs) * args.generation_batch_size
    reached = f"{race.accuracy:.1%}" + " (not reached)" * (race.accuracy < target)
    return (
        f"| {seed} | {'on' if dynamic else 'off'} | {len(logs)} | {completions:,.0f} | {race.seconds:.0f} | {reached} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, default=0.75)
    parser.add_argument("--steps", type=int, default=24, help="at most")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print("| Seed | Dynamic sampling | Steps | Completions | Seconds | Accuracy |\n" + "| --- " * 6 + "|")
    for seed in range(options.seeds):
        for dynamic in (False, True):
            print(run(seed, dynamic, options.target, options.steps), flush=True)


if __name__ == "__main__":
    main()

"""One update of a 7B model with LoRA on 8 completions of 16,384 tokens, with the card capped at 24 GiB.

The completions are random tokens handed to the trainer in place of a rollout, so only the update is timed.
"""

import argparse
import tempfile
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig

from benchmarks.small_card import in_four_bits
from benchmarks.step_run import make_tokenizer, token_reward
from benchmarks.workloads import MODELS, build_model, placement
from grpokit import GRPOConfig, GRPOTrainer
from grpokit_generation import Completion, Sampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen2.5-7b")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--cap", type=float, default=24, help="GiB")
    parser.add_argument("--four-bit", action="store_true", help="QLoRA")
    options = parser.parse_args()
    on_gpu, vocab_size = torch.cuda.is_available(), MODELS[options.model]["vocab_size"]

    def random_group(*_: Any, **__: Any) -> list[list[Completion]]:
        rows = torch.randint(vocab_size, (options.rows, options.tokens)).tolist()
        return [[Completion(tuple(row), (0.0,) * len(row), finished=False) for row in rows]]

    build = partial(build_model, options.model, *placement())
    model = in_four_bits(build()) if options.four_bit else build()
    adapter = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    with tempfile.TemporaryDirectory() as folder, patch.object(Sampler, "sample", random_group):
        settings = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        settings |= {"num_generations": options.rows, "per_device_train_batch_size": options.rows}
        args = GRPOConfig(folder, max_completion_length=options.tokens, max_memory_gib=options.cap, **settings)
        rows, tokenizer = [{"prompt": "t1 " * 128}], make_tokenizer(vocab_size)
        trainer = GRPOTrainer(model, token_reward, args, rows, None, tokenizer, peft_config=adapter)
        trainer.train()
    log = trainer.state.log_history[0]
    memory = f", peak {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB reserved" if on_gpu else ""
    print(f"update: {log['step_time']:.1f} s, gradient norm {log['grad_norm']:.3g}{memory}")


if __name__ == "__main__":
    main()

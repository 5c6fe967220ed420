"""Time one trainer on one workload, in this process. `benchmarks.steps` starts one such process per contender."""

import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from benchmarks.steps import READY_MARK, RESULT_MARK
from benchmarks.workloads import MODELS, STEPS, StepWorkload, build_model

ROWS_PER_BATCH = 16


class Stopwatch(TrainerCallback):
    """Reads the clock between whole steps, with the device idle."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def silence(trainer: Any) -> Any:
    handler = trainer.callback_handler
    handler.callbacks = [callback for callback in handler.callbacks if not isinstance(callback, PrinterCallback)]
    return trainer


def token_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 7 for token in ids) / len(ids) for ids in completion_ids]


def slow_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    time.sleep(0.05 * len(completion_ids))
    return token_reward(completion_ids)


def make_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """Token i is the word `t<i>`."""
    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(vocab_size)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    last = f"t{vocab_size - 1}"
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token=last, pad_token=last, padding_side="left")


def make_prompts(workload: StepWorkload, count: int, vocab_size: int) -> Dataset:
    ids = torch.randint(vocab_size, (count, workload.prompt_tokens), generator=torch.Generator().manual_seed(0))
    return Dataset.from_dict({"prompt": [" ".join(f"t{i}" for i in row) for row in ids.tolist()]})


def stopping_model(workload: StepWorkload) -> Any:
    on_gpu, vocab_size = torch.cuda.is_available(), MODELS[workload.model]["vocab_size"]
    model = build_model(workload.model, torch.bfloat16 if on_gpu else torch.float32, "cuda" if on_gpu else "cpu")
    model.generation_config.eos_token_id = list(range(vocab_size - vocab_size // workload.mean_completion, vocab_size))
    return model


def measure(
    trainer_class: type, config_class: type, name: str, steps: int, lora: bool, scale: int, settings: dict[str, Any]
) -> dict[str, Any]:
    workload, on_gpu = STEPS[name], torch.cuda.is_available()
    vocab_size = MODELS[workload.model]["vocab_size"]
    model = stopping_model(workload)
    if settings.pop("liger_layers", False):
        from liger_kernel.transformers import apply_liger_kernel_to_qwen2

        apply_liger_kernel_to_qwen2(model=model, fused_linear_cross_entropy=False)
    if settings.pop("no_cudnn_attention", False):
        torch.backends.cuda.enable_cudnn_sdp(False)
    reward = slow_reward if settings.pop("slow_reward", False) else token_reward
    prompts, batch = workload.prompts * scale, settings.pop("per_device_train_batch_size", ROWS_PER_BATCH)
    dataset, tokenizer = make_prompts(workload, prompts * (steps + 1), vocab_size), make_tokenizer(vocab_size)
    stopwatch, started = Stopwatch(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        args = config_class(
            folder,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=prompts * workload.generations // batch,
            num_generations=workload.generations,
            max_completion_length=workload.max_completion,
            max_steps=steps + 1,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        adapter = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear") if lora else None
        trainer = trainer_class(model, reward, args, dataset, None, tokenizer, None, [stopwatch], peft_config=adapter)
        silence(trainer).train()

    seconds = [end - start for start, end in pairwise(stopwatch.times)]
    logs = [entry for entry in trainer.state.log_history if "reward" in entry][1:]
    shown = [key for key in logs[0] if key.startswith(("profiling/", "sampling/")) or key == "completions/mean_length"]
    return {
        "seconds": statistics.mean(seconds),
        "each_step": seconds,
        "warm_up": stopwatch.times[0] - started,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
        "parameters": model.num_parameters(),
        "device": torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads",
        "logged": {key: statistics.mean(entry[key] for entry in logs) for key in shown},
    }


if __name__ == "__main__":
    library = __import__(sys.argv[1])
    classes = library.GRPOTrainer, library.GRPOConfig
    print(READY_MARK, flush=True)
    if job := sys.stdin.read():
        print(RESULT_MARK + json.dumps(measure(*classes, **json.loads(job))))

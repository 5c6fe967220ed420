"""Time one trainer on one workload, in this process. `benchmarks.steps` starts one such process per contender."""

import math
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedModel, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from benchmarks import small_card, tool_use, trl_setup, unsloth_setup
from benchmarks.floor import device_name
from benchmarks.image_inputs import with_images
from benchmarks.jobs import LORA_RANK, Job, Timings
from benchmarks.rollout_clock import RolloutClock, now
from benchmarks.warm_up import EarlyStops
from benchmarks.workloads import StepWorkload, build_model, placement, random_prompts

ROWS_PER_BATCH = 16


class Stopwatch(TrainerCallback):
    """Reads the clock between whole steps, with the device idle."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())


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
    texts = [" ".join(f"t{i}" for i in row) for row in random_prompts(count, workload.prompt_tokens, vocab_size)]
    if workload.tools:
        return Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in texts]})
    return Dataset.from_dict({"prompt": texts})


def stopping_model(workload: StepWorkload, dtype: torch.dtype | None = None, four_bit: bool = False) -> PreTrainedModel:
    usual, device = placement()
    build = partial(build_model, workload.model, dtype or usual, device, workload.layers)
    model = small_card.in_four_bits(build()) if four_bit else build()
    model.generation_config.eos_token_id = list(workload.stop_token_ids)
    return model


@dataclass(frozen=True)
class Run:
    trainer: Any
    clock: RolloutClock
    timings: Timings


def measure(job: Job) -> Run:
    workload, tokenizer = job.workload, make_tokenizer(job.workload.vocab_size)
    if job.no_cudnn_attention:
        torch.backends.cuda.enable_cudnn_sdp(False)
    if job.as_a_t4:
        small_card.choose_as_a_t4()
    model, adapter = _model_and_adapter(job, tokenizer)
    if job.card_gib:
        small_card.cap_memory(job.card_gib)
    count = workload.prompts * (job.warm_ups + job.steps)
    dataset, processing = make_prompts(workload, count, workload.vocab_size), tokenizer
    if workload.image_pixels:
        dataset, processing = with_images(workload, count, tokenizer)
    library = import_module("trl" if job.library == "unsloth" else job.library)  # Unsloth replaces TRL's classes.
    reward = slow_reward if job.slow_reward else token_reward
    extras: dict[str, Any] = {"peft_config": adapter}
    with ExitStack() as stack:
        around_first = None
        if job.library == "trl":
            trl_setup.help_trl(stack, model, job.grouped_decoding)
        if workload.tools:
            calls = tool_use.ScriptedCalls(workload)
            stack.enter_context(calls.installed())
            around_first = calls.hurried()
            tokenizer.chat_template = tool_use.CHAT_TEMPLATE
            extras["tools"] = [tool_use.wait]
        elif job.short_warm_up:
            around_first = EarlyStops(model, workload.stop_token_ids).active()
        clock, stopwatch, started = RolloutClock(job.library, around_first), Stopwatch(), time.perf_counter()
        args = library.GRPOConfig(stack.enter_context(tempfile.TemporaryDirectory()), **_settings(job))
        trainer = library.GRPOTrainer(
            model=model,
            reward_funcs=reward,
            args=args,
            train_dataset=dataset,
            processing_class=processing,
            callbacks=[stopwatch],
            **extras,
        )
        with clock.watching(trainer):
            silence(trainer).train()
    return Run(trainer, clock, _timings(job, trainer, clock, [started, *stopwatch.times]))


def _model_and_adapter(job: Job, tokenizer: PreTrainedTokenizerFast) -> tuple[Any, LoraConfig | None]:
    if job.library == "unsloth":
        return unsloth_setup.load(job, tokenizer), None
    model = stopping_model(job.workload, torch.float16 if job.as_a_t4 else None, job.four_bit)
    if job.liger_layers:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model, fused_linear_cross_entropy=False)
    if not job.lora:
        return model, None
    # By name, since PEFT may read "all-linear" to include the experts.
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = {name.rpartition(".")[2] for name in linear if "visual" not in name} - {"lm_head"}
    return model, LoraConfig(task_type="CAUSAL_LM", r=LORA_RANK, target_modules=sorted(targets))


def _settings(job: Job) -> dict[str, Any]:
    workload, on_gpu = job.workload, torch.cuda.is_available()
    rows = workload.prompts * workload.generations
    batch = math.gcd(rows, job.settings.get("per_device_train_batch_size", ROWS_PER_BATCH))
    return {
        "num_generations": workload.generations,
        "max_completion_length": workload.max_completion,
        "max_steps": job.warm_ups + job.steps,
        "bf16": on_gpu and not job.as_a_t4,
        "fp16": job.as_a_t4,
        "use_cpu": not on_gpu,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **job.settings,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": rows // batch,
    }


def _timings(job: Job, trainer: Any, clock: RolloutClock, times: list[float]) -> Timings:
    """`times` holds the start of the trainer's construction, then the end of each step."""
    if len(clock.rollouts) != job.warm_ups + job.steps:
        raise RuntimeError(f"{len(times) - 1} steps made {len(clock.rollouts)} rollouts. The floor needs one a step.")
    rollouts = clock.rollouts[job.warm_ups :]
    logs = [entry for entry in trainer.state.log_history if "reward" in entry][job.warm_ups :]
    shown = [key for key in logs[0] if key.startswith(("profiling/", "sampling/"))]
    notes = []
    if job.library == "unsloth":
        notes = unsloth_setup.notes(trainer)
    return Timings(
        steps=[end - start for start, end in pairwise(times[job.warm_ups :])],
        rollouts=[rollout.seconds for rollout in rollouts],
        batches=[clock.batch(rollout, job.workload) for rollout in rollouts],
        warm_up=times[job.warm_ups] - times[0],
        peak_gib=torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else None,
        parameters=trainer.model.num_parameters(),
        device=device_name(),
        logged={key: statistics.mean(entry[key] for entry in logs if key in entry) for key in shown},
        notes=notes,
    )

"""From flags to a config, data, rewards and a trainer, for `train`, `check` and `eval`."""

import inspect
import os
import re
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from grpokit.cli import arithmetic
from grpokit.cli.adapters import check_lora, lora_config, quantization_config
from grpokit.cli.job import Job
from grpokit.cli.rewards import load_reward
from grpokit.config import GRPOConfig
from grpokit.config.settings import data_seed, mapping
from grpokit.data.files.columns import Record
from grpokit.data.files.loading import Named, first_row, load_rows, name_columns
from grpokit.data.files.mixture import load_mixture
from grpokit.errors import UsageError
from grpokit.escaping import escaped, notify
from grpokit.model.places import load_config
from grpokit.model.tokenizer import load_tokenizer
from grpokit.scoring.loading import load_reward_model
from grpokit.trainer import GRPOTrainer

_BUILT_IN_METRICS = re.compile(
    r"(reward|reward_std|rewards|loss|entropy|kl|completions|frac_reward_zero_std|(pass|maj)@\d+)(/.*)?"
)
# For a command that must leave no trace of a run.
UNRECORDED: dict[str, Any] = {"report_to": [], "push_to_hub": False, "hub_model_id": None}


@dataclass(frozen=True)
class Task:
    """The rows that a command works on, and their rewards."""

    name: str
    rewards: list[Callable[..., Any]]
    rows: Named
    held_out: Named | None
    is_chat: bool

    def __str__(self) -> str:
        return f"{self.name} ({f'{len(self.rows):,} prompts' if isinstance(self.rows, Sized) else 'streamed'})"


def say(text: str = "") -> None:
    """Print on the first process alone. Each line is made safe for a terminal."""
    if os.environ.get("RANK", "0") == "0":
        print(*map(escaped, text.split("\n")), sep="\n", flush=True)


def warn(sentence: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        notify(sentence)


def devices(args: GRPOConfig) -> str:
    return str(args.device) if args.world_size == 1 else f"{args.world_size} {args.device.type} processes"


def make_config(job: Job, values: dict[str, Any]) -> GRPOConfig:
    args = GRPOConfig(**(arithmetic.settings(values) if job.is_demo else values))
    loading = {
        "dtype": job.dtype or "auto",
        "revision": job.model_revision,
        "attn_implementation": job.attn_implementation,
    }
    given = {name.removeprefix("torch_"): value for name, value in mapping(args.model_init_kwargs).items()}
    args.model_init_kwargs = {name: value for name, value in loading.items() if value is not None} | given

    # The Trainer would find these faults too, but only once the model is loaded.
    best = (args.metric_for_best_model or "loss").removeprefix("eval_")
    if not job.reward_funcs and not _BUILT_IN_METRICS.fullmatch(best):  # A user's reward may log others.
        raise UsageError(f"--metric_for_best_model {best} is not a metric of evaluation. Use reward or pass@1.")
    get_reporting_integration_callbacks(args.report_to)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    get_scheduler(args.lr_scheduler_type, optimizer, 0, 1, scheduler_specific_kwargs=mapping(args.lr_scheduler_kwargs))
    return args


def load_task(job: Job, args: GRPOConfig, evaluating: bool = False) -> Task:
    """With `evaluating`, its rows are the held-out ones."""
    names = job.reward_funcs or ([] if job.reward_model_name_or_path else ["answer_reward"])
    rewards = [load_reward(name, args.max_completion_length) for name in names]
    for sentence in job.idle_settings():
        warn(sentence)
    wanted = [name for reward in rewards for name in inspect.signature(reward).parameters]
    rows, held_out = (_held_out(job, args, wanted), None) if evaluating else _datasets(job, args, wanted)
    name = "the mixture" if job.datasets else job.dataset_name or "arithmetic"
    name = (job.eval_dataset_name or name) if evaluating else name
    first = first_row(rows, name)
    _check_answers(names, rewards, first, name)
    if job.reward_model_name_or_path:
        rewards.insert(0, _reward_model(job, args, first["prompt"]))
    return Task(name, rewards, rows, held_out, is_chat=not isinstance(first["prompt"], str))


def task_and_trainer(job: Job, args: GRPOConfig) -> tuple[Task, GRPOTrainer]:
    """The flags are checked before the data loads, and the data before the weights."""
    adapter, quantization = lora_config(job), quantization_config(job, args)
    if adapter:
        check_lora(adapter, job, args)
    task = load_task(job, args)
    trainer = GRPOTrainer(
        job.model_name_or_path,
        task.rewards,
        args,
        task.rows,
        task.held_out,
        quantization_config=quantization,
        peft_config=adapter,
    )
    warn_of_plain_text(task, trainer)
    return task, trainer


def warn_of_plain_text(task: Task, trainer: GRPOTrainer) -> None:
    if not task.is_chat and getattr(trainer.processing_class, "chat_template", None):
        warn("The prompts go in as plain text. --as_chat would use the model's chat template.")


def _datasets(job: Job, args: GRPOConfig, wanted: Sequence[str]) -> tuple[Named, Named | None]:
    if job.is_demo:
        if job.eval_dataset_name is not None:
            raise UsageError("--eval_dataset_name needs --dataset_name, the data to train on.")
        return _arithmetic(job, args)
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    if job.eval_dataset_name is not None and not evaluates:
        raise UsageError("--eval_dataset_name has no effect without --eval_strategy. Set it to steps or epoch.")
    splits = [job.dataset_train_split, *([job.dataset_test_split] if evaluates and not job.eval_dataset_name else [])]
    if job.datasets is not None:
        loaded = load_mixture(job, splits, data_seed(args), wanted)
    elif len(splits) > 1 and Path(str(job.dataset_name)).expanduser().is_file():
        raise UsageError(f"{job.dataset_name} has no test split to evaluate on. Name a file with --eval_dataset_name.")
    else:
        loaded = [load_rows(str(job.dataset_name), split, job, wanted) for split in splits]
    if job.eval_dataset_name:
        loaded.append(load_rows(job.eval_dataset_name, job.dataset_test_split, job, wanted))
    return loaded[0], loaded[1] if evaluates else None


def _held_out(job: Job, args: GRPOConfig, wanted: Sequence[str]) -> Named:
    if job.datasets is None and not job.eval_dataset_name and Path(job.dataset_name or "").expanduser().is_file():
        warn(f"{job.dataset_name} may be what the model was trained on. Name held-out rows with --eval_dataset_name.")
    if name := job.eval_dataset_name or (job.datasets is None and job.dataset_name):
        return load_rows(name, job.dataset_test_split, job, wanted)
    if job.datasets is not None:
        return load_mixture(job, [job.dataset_train_split, job.dataset_test_split], data_seed(args), wanted)[1]
    return _arithmetic(job, args)[1]


def _arithmetic(job: Job, args: GRPOConfig) -> tuple[Named, Named]:
    load_config(job.model_name_or_path, args)
    chat = replace(job, as_chat=load_tokenizer(job.model_name_or_path, args, None).chat_template is not None)
    training, held_out = (name_columns(rows, "The arithmetic task", chat) for rows in arithmetic.problems())
    return training, held_out


def _check_answers(names: Sequence[str], rewards: Sequence[Callable[..., Any]], row: Record, task: str) -> None:
    for name, reward in zip(names, rewards, strict=True):
        wanted = inspect.signature(reward).parameters.get("solution")
        if wanted and wanted.default is wanted.empty and "solution" not in row:
            raise UsageError(
                f"{name} needs a column of right answers, and {task} has none named solution or answer. "
                "Name it with --answer_column, or choose another reward with --reward_funcs."
            )


def _reward_model(job: Job, args: GRPOConfig, prompt: Any) -> Callable[..., Any]:
    load_config(job.model_name_or_path, args)  # A wrong name should not wait for another model's weights.
    reward = load_reward_model(job.reward_model_name_or_path, None, args)
    if prompt and isinstance(prompt, list):  # Its chat template may be missing, or reject these roles.
        reward([prompt], [[{"role": "assistant", "content": "."}]])
    return reward

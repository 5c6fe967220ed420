"""`grpokit train`: check everything, then train, save and report."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from transformers import get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from grpokit.cli import arithmetic
from grpokit.cli.data import NamedRows, load_rows, name_columns
from grpokit.cli.errors import UsageError, as_usage_errors
from grpokit.cli.flags import Job, read_flags
from grpokit.cli.held_out import report_accuracy
from grpokit.cli.rewards import load_reward
from grpokit.config import GRPOConfig
from grpokit.loading import load_config, load_tokenizer
from grpokit.resuming import find_checkpoint
from grpokit.rewards import answer_reward
from grpokit.settings import mapping
from grpokit.trainer import GRPOTrainer

_BUILT_IN_METRICS = ("reward", "reward_std", "rewards", "loss", "entropy", "kl", "completions", "frac_reward_zero_std")


def train(argv: Sequence[str]) -> None:
    with as_usage_errors():
        job, values = read_flags(argv)
        is_demo = job.dataset_name is None
        args = _config(job, values)
        checkpoint = find_checkpoint(_resume(args.resume_from_checkpoint), args)
        rewards = [load_reward(name) for name in job.reward_funcs or ["answer_reward"]]
        train_rows, eval_rows = _datasets(job, args)
        if answer_reward in rewards and train_rows.answer_column is None:
            raise UsageError(
                f"answer_reward needs a column of right answers, and {job.dataset_name} has none named solution or "
                "answer. Name it with --answer_column, or choose another reward with --reward_funcs."
            )
        trainer = GRPOTrainer(job.model_name_or_path, rewards, args, train_rows, eval_rows, peft_config=_lora(job))
        trainer._get_ready(checkpoint)

    task = job.dataset_name or "arithmetic"
    print(f"Training {job.model_name_or_path} on {task} ({len(train_rows):,} prompts), on {args.device}.")
    if isinstance(train_rows[0]["prompt"], str) and getattr(trainer.processing_class, "chat_template", None):
        print("The prompts go in as plain text. --as_chat would use the model's chat template.", file=sys.stderr)
    before = report_accuracy(trainer, eval_rows, "before") if is_demo and eval_rows else None
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    trainer.save_state()
    if before is not None and eval_rows:
        after = report_accuracy(trainer, eval_rows, "after")
        print(f"\nHeld-out accuracy: {before:.1%} -> {after:.1%} ({100 * (after - before):+.1f} points)")

    folder = Path(args.output_dir or ".")
    trainer.profiler.export_trace(folder / "trace.json")
    print(f"\nWhere the time went (trace.json opens in Perfetto):\n{trainer.profiler.summary()}")
    print(f"\nThe trained {'adapter' if job.use_peft else 'model'} is in {folder}")
    if args.push_to_hub:
        trainer.push_to_hub()


def _config(job: Job, values: dict[str, Any]) -> GRPOConfig:
    if "output_dir" not in values:
        values = {**values, "output_dir": str(_output_folder(_resume(values.get("resume_from_checkpoint"))))}
    args = GRPOConfig(**(arithmetic.settings(values) if job.dataset_name is None else values))
    loading = {"dtype": job.dtype, "revision": job.model_revision, "attn_implementation": job.attn_implementation}
    given = {name.removeprefix("torch_"): value for name, value in mapping(args.model_init_kwargs).items()}
    args.model_init_kwargs = {name: value for name, value in loading.items() if value is not None} | given

    # The Trainer would find these faults too, but only once the model is loaded.
    if Path(args.output_dir or ".").is_file():
        raise UsageError(f"--output_dir {args.output_dir} is a file. Name a folder.")
    best = (args.metric_for_best_model or "loss").removeprefix("eval_")
    if not job.reward_funcs and best.partition("/")[0] not in _BUILT_IN_METRICS:  # A user's reward may log others.
        raise UsageError(f"--metric_for_best_model {best} is not a metric of evaluation. Use reward.")
    get_reporting_integration_callbacks(args.report_to)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate)
    get_scheduler(args.lr_scheduler_type, optimizer, 0, 1, scheduler_specific_kwargs=mapping(args.lr_scheduler_kwargs))
    return args


def _output_folder(resume: str | bool | None) -> Path:
    """The folder of the run being resumed, or else a new one, so that no earlier run is overwritten."""
    if resume is True:
        raise UsageError("--resume_from_checkpoint true needs --output_dir, the folder of the run to continue.")
    if resume:
        return Path(resume).parent
    folders = (Path("grpokit-output") / f"run-{number}" for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def _resume(value: str | None) -> str | bool | None:
    return {"true": True, "false": False}.get(str(value).lower(), value)


def _datasets(job: Job, args: GRPOConfig) -> tuple[NamedRows, NamedRows | None]:
    if job.dataset_name is None:
        if job.eval_dataset_name is not None:
            raise UsageError("--eval_dataset_name needs --dataset_name, the data to train on.")
        load_config(job.model_name_or_path, args)
        chat = replace(job, as_chat=load_tokenizer(job.model_name_or_path, args, None).chat_template is not None)
        training, held_out = (
            name_columns(rows, list(rows[0]), "The arithmetic task", chat) for rows in arithmetic.problems()
        )
        return training, held_out
    training = load_rows(job.dataset_name, job.dataset_train_split, job)
    if args.eval_strategy == "no" and not args.eval_on_start:
        if job.eval_dataset_name is not None:
            raise UsageError("--eval_dataset_name has no effect without --eval_strategy. Set it to steps or epoch.")
        return training, None
    if job.eval_dataset_name is None and Path(job.dataset_name).is_file():
        raise UsageError(f"{job.dataset_name} has no test split to evaluate on. Name a file with --eval_dataset_name.")
    return training, load_rows(job.eval_dataset_name or job.dataset_name, job.dataset_test_split, job)


def _lora(job: Job) -> LoraConfig | None:
    if not job.use_peft:
        return None
    return LoraConfig(
        task_type=job.lora_task_type,
        r=job.lora_r,
        lora_alpha=job.lora_alpha,
        lora_dropout=job.lora_dropout,
        target_modules="all-linear" if job.lora_target_modules == ["all-linear"] else job.lora_target_modules,
        target_parameters=job.lora_target_parameters,
        modules_to_save=job.lora_modules_to_save,
        use_rslora=job.use_rslora,
        use_dora=job.use_dora,
    )

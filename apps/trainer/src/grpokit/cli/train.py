"""`grpokit train`: check everything, then train, save and report."""

import inspect
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from transformers import get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from grpokit import checkpoints
from grpokit.cli import arithmetic
from grpokit.cli.adapters import lora_config, quantization_config
from grpokit.cli.columns import Record
from grpokit.cli.data import Named, first_row, load_rows, name_columns
from grpokit.cli.errors import UsageError, as_usage_errors
from grpokit.cli.flags import read_flags
from grpokit.cli.held_out import report_accuracy
from grpokit.cli.job import Job
from grpokit.cli.mixture import load_mixture
from grpokit.cli.processes import launch, needs_launcher
from grpokit.cli.rewards import load_reward
from grpokit.config import GRPOConfig
from grpokit.inert import inert, notify
from grpokit.loading import load_config, load_tokenizer
from grpokit.parallel.restarts import is_restart
from grpokit.resuming import find_checkpoint
from grpokit.scoring import load_reward_model
from grpokit.settings import mapping
from grpokit.trainer import GRPOTrainer

_BUILT_IN_METRICS = ("reward", "reward_std", "rewards", "loss", "entropy", "kl", "completions", "frac_reward_zero_std")


def train(argv: Sequence[str]) -> None:
    with as_usage_errors():
        job, values = read_flags(argv)
        launching = needs_launcher(job, values.get("use_cpu", False), bool(values.get("fsdp")))
    if launching:
        launch(job, "train", argv)
        return
    with as_usage_errors():
        args = _config(job, values)
        checkpoint = find_checkpoint(_resume(args.resume_from_checkpoint), args)
        _check_output(args, checkpoint)
        adapter, quantization = lora_config(job), quantization_config(job, args)
        names = job.reward_funcs or ([] if job.reward_model_name_or_path else ["answer_reward"])
        rewards = [load_reward(name, args.max_completion_length) for name in names]
        for sentence in job.idle_settings():
            _notify_once(sentence, args)
        wanted = [name for reward in rewards for name in inspect.signature(reward).parameters]
        train_rows, eval_rows = _datasets(job, args, wanted)
        task = "the mixture" if job.datasets else job.dataset_name or "arithmetic"
        first = first_row(train_rows, task)
        _check_answers(names, rewards, first, task)
        if job.reward_model_name_or_path:
            rewards.insert(0, _reward_model(job, args, first["prompt"]))
        trainer = GRPOTrainer(
            job.model_name_or_path,
            rewards,
            args,
            train_rows,
            eval_rows,
            quantization_config=quantization,
            peft_config=adapter,
        )
        trainer._get_ready(checkpoint)

    size = f"{len(train_rows):,} prompts" if isinstance(train_rows, Sized) else "streamed"
    say = print if args.process_index == 0 else lambda _: None
    say(inert(f"Training {job.model_name_or_path} on {task} ({size}), on {_devices(args)}."))
    if isinstance(first["prompt"], str) and getattr(trainer.processing_class, "chat_template", None):
        _notify_once("The prompts go in as plain text. --as_chat would use the model's chat template.", args)
    before = report_accuracy(trainer, eval_rows, "before") if job.is_demo and eval_rows else None
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model()
    trainer.save_state()
    if before is not None and eval_rows:
        after = report_accuracy(trainer, eval_rows, "after")
        say(f"\nHeld-out accuracy: {before:.1%} -> {after:.1%} ({100 * (after - before):+.1f} points)")

    folder = Path(args.output_dir or ".")
    if args.process_index == 0:
        trainer.profiler.export_trace(folder / "trace.json")
    say(f"\nWhere the time went (trace.json opens in Perfetto):\n{trainer.profiler.summary()}")
    say(f"\nThe trained {'adapter' if job.use_peft else 'model'} is in {inert(str(folder))}")
    if args.process_index == 0 and trainer._runlog.report_path.is_file():
        say(f"Its curves and completions are in {inert(str(trainer._runlog.report_path))}")
    if args.push_to_hub:
        from_hub = job.datasets is None and job.dataset_name and not Path(job.dataset_name).expanduser().exists()
        trainer.push_to_hub(dataset_name=job.dataset_name if from_hub else None)


def _devices(args: GRPOConfig) -> str:
    return str(args.device) if args.world_size == 1 else f"{args.world_size} {args.device.type} processes"


def _notify_once(sentence: str, args: GRPOConfig) -> None:
    if args.process_index == 0:
        notify(sentence)


def _config(job: Job, values: dict[str, Any]) -> GRPOConfig:
    if "output_dir" not in values:
        values = {**values, "output_dir": str(_output_folder(_resume(values.get("resume_from_checkpoint"))))}
    args = GRPOConfig(**(arithmetic.settings(values) if job.is_demo else values))
    loading = {
        "dtype": job.dtype or "auto",
        "revision": job.model_revision,
        "attn_implementation": job.attn_implementation,
    }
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
    if resume is True or resume == "auto":
        raise UsageError("--resume_from_checkpoint true or auto needs --output_dir, the folder of the run to continue.")
    if resume:
        return Path(resume).parent
    folders = (Path("grpokit-output") / f"run-{number}" for number in count(1))
    return next(folder for folder in folders if not folder.exists() or is_restart(folder))


def _check_output(args: GRPOConfig, checkpoint: Path | None) -> None:
    """The trainer refuses this too, but only once the model is loaded."""
    run = Path(args.output_dir or ".")
    continues = checkpoint is not None and checkpoint.resolve().parent == run.resolve()
    if (earlier := checkpoints.earlier_output(run)) and not continues and not args.overwrite_output_dir:
        resume = " continue it with --resume_from_checkpoint auto," if checkpoints.listed(run) else ""
        raise UsageError(
            f"--output_dir already holds a run ({earlier}). Choose another folder,{resume} "
            "or replace it with --overwrite_output_dir."
        )


def _resume(value: str | None) -> str | bool | None:
    words: dict[str, str | bool] = {"true": True, "false": False, "auto": "auto"}
    return words.get(str(value).lower(), value)


def _datasets(job: Job, args: GRPOConfig, wanted: Sequence[str]) -> tuple[Named, Named | None]:
    if job.is_demo:
        if job.eval_dataset_name is not None:
            raise UsageError("--eval_dataset_name needs --dataset_name, the data to train on.")
        load_config(job.model_name_or_path, args)
        chat = replace(job, as_chat=load_tokenizer(job.model_name_or_path, args, None).chat_template is not None)
        training, held_out = (name_columns(rows, "The arithmetic task", chat) for rows in arithmetic.problems())
        return training, held_out
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    if job.eval_dataset_name is not None and not evaluates:
        raise UsageError("--eval_dataset_name has no effect without --eval_strategy. Set it to steps or epoch.")
    splits = [job.dataset_train_split, *([job.dataset_test_split] if evaluates and not job.eval_dataset_name else [])]
    if job.datasets is not None:
        loaded = load_mixture(job, splits, args.seed if args.data_seed is None else args.data_seed, wanted)
    elif len(splits) > 1 and Path(str(job.dataset_name)).expanduser().is_file():
        raise UsageError(f"{job.dataset_name} has no test split to evaluate on. Name a file with --eval_dataset_name.")
    else:
        loaded = [load_rows(str(job.dataset_name), split, job, wanted) for split in splits]
    if job.eval_dataset_name:
        loaded.append(load_rows(job.eval_dataset_name, job.dataset_test_split, job, wanted))
    return loaded[0], loaded[1] if evaluates else None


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

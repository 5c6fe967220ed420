"""From flags to a config and a trainer, for `train`, `check` and `eval`."""

import re
from typing import Any

import torch
from transformers import get_scheduler
from transformers.integrations import get_reporting_integration_callbacks

from grpokit.cli import arithmetic
from grpokit.cli.adapters import check_lora, lora_config, quantization_config
from grpokit.cli.job import Job
from grpokit.cli.printing import warn
from grpokit.cli.task import Task, load_task
from grpokit.config import GRPOConfig
from grpokit.config.settings import mapping
from grpokit.errors import UsageError
from grpokit.trainer import GRPOTrainer

_BUILT_IN_METRICS = re.compile(
    r"(reward|reward_std|rewards|loss|entropy|kl|completions|frac_reward_zero_std|(pass|maj)@\d+)(/.*)?"
)
# For a command that must leave no trace of a run.
UNRECORDED: dict[str, object] = {"report_to": [], "push_to_hub": False, "hub_model_id": None}


def make_config(job: Job, values: dict[str, Any]) -> GRPOConfig:
    if job.is_demo:
        values = arithmetic.settings(values)
    values = {"fetch_image_urls": False} | values  # A data file may be a stranger's.
    args = GRPOConfig(**values)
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


def task_and_trainer(job: Job, args: GRPOConfig) -> tuple[Task, GRPOTrainer]:
    """The flags are checked before the data loads, and the data before the weights."""
    adapter = lora_config(job)
    quantization = quantization_config(job, args)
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
        **task.agent,
    )
    warn_of_plain_text(task, trainer)
    return task, trainer


def warn_of_plain_text(task: Task, trainer: GRPOTrainer) -> None:
    if not task.is_chat and getattr(trainer.processing_class, "chat_template", None):
        warn("The prompts go in as plain text. --as_chat would use the model's chat template.")

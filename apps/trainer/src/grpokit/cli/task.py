"""Load the rows and the rewards that the flags name."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from grpokit.cli import arithmetic
from grpokit.cli.agents import agent_arguments
from grpokit.cli.job import Job
from grpokit.cli.printing import warn
from grpokit.cli.rewards import load_reward
from grpokit.config import GRPOConfig
from grpokit.config.settings import data_seed
from grpokit.data.files.columns import Record
from grpokit.data.files.loading import first_row, load_rows, name_columns
from grpokit.data.files.mixture import load_mixture
from grpokit.data.files.row_stream import RowStream
from grpokit.data.files.table import Table
from grpokit.data.prompts import EMPTY_PROMPT
from grpokit.data.streams import GivenRows
from grpokit.errors import UsageError
from grpokit.model.places import load_config
from grpokit.model.tokenizer import load_tokenizer
from grpokit.scoring.loading import load_reward_model

Rows = Table | RowStream

_OWN_TASKS = Table.of([{"prompt": EMPTY_PROMPT}] * 32)  # on which to evaluate an environment that has no dataset


@dataclass(frozen=True)
class Task:
    """The rows that a command works on, and their rewards."""

    name: str
    rewards: list[Callable[..., object]]
    rows: GivenRows | None  # None if an environment makes up its own tasks
    held_out: GivenRows | None
    is_chat: bool
    agent: dict[str, Any]  # arguments of the trainer

    def __str__(self) -> str:
        if isinstance(self.rows, Table):
            return f"{self.name} ({len(self.rows):,} prompts)"
        return self.name if self.rows is None else f"{self.name} (streamed)"


def load_task(job: Job, args: GRPOConfig, evaluating: bool = False) -> Task:
    """With `evaluating`, its rows are the held-out ones."""
    names = job.reward_funcs or []
    if not names and not job.reward_model_name_or_path and not job.environment_factory:
        names = ["answer_reward"]
    rewards = [load_reward(name, args.max_completion_length) for name in names]
    for sentence in job.idle_settings():
        warn(sentence)
    wanted = [name for reward in rewards for name in inspect.signature(reward).parameters]
    agent = agent_arguments(job)
    if job.tools or job.environment_factory:
        job = replace(job, as_chat=True)
    name = job.dataset_name or job.environment_factory or "arithmetic"
    if job.datasets:
        name = "the mixture"
    rows: Rows | None
    if evaluating:
        name = job.eval_dataset_name or name
        rows = _held_out(job, args, wanted)
        held_out = None
    else:
        rows, held_out = _datasets(job, args, wanted)
    first = first_row(_OWN_TASKS if rows is None else rows, name)
    _check_answers(names, rewards, first, name)
    if job.reward_model_name_or_path:
        rewards.insert(0, _reward_model(job, args, first["prompt"]))
    is_chat = not isinstance(first["prompt"], str)
    return Task(name, rewards, rows, held_out, is_chat, agent)


def _datasets(job: Job, args: GRPOConfig, wanted: Sequence[str]) -> tuple[Rows | None, Rows | None]:
    evaluates = args.eval_strategy != "no" or args.eval_on_start
    if not job.has_data:
        if job.eval_dataset_name is not None:
            raise UsageError("--eval_dataset_name needs --dataset_name, the data to train on.")
        return _arithmetic(job, args) if job.is_demo else (None, _OWN_TASKS if evaluates else None)
    if job.eval_dataset_name is not None and not evaluates:
        raise UsageError("--eval_dataset_name has no effect without --eval_strategy. Set it to steps or epoch.")
    splits = [job.dataset_train_split]
    if evaluates and not job.eval_dataset_name:
        splits.append(job.dataset_test_split)
    if job.datasets is not None:
        loaded = load_mixture(job, splits, data_seed(args), wanted)
    elif len(splits) > 1 and Path(str(job.dataset_name)).expanduser().is_file():
        raise UsageError(f"{job.dataset_name} has no test split to evaluate on. Name a file with --eval_dataset_name.")
    else:
        loaded = [load_rows(str(job.dataset_name), split, job, wanted) for split in splits]
    if job.eval_dataset_name:
        loaded.append(load_rows(job.eval_dataset_name, job.dataset_test_split, job, wanted))
    if evaluates:
        return loaded[0], loaded[1]
    return loaded[0], None


def _held_out(job: Job, args: GRPOConfig, wanted: Sequence[str]) -> Table | RowStream:
    if job.eval_dataset_name:
        return load_rows(job.eval_dataset_name, job.dataset_test_split, job, wanted)
    if job.datasets is not None:
        return load_mixture(job, [job.dataset_train_split, job.dataset_test_split], data_seed(args), wanted)[1]
    if not job.dataset_name:
        return _arithmetic(job, args)[1] if job.is_demo else _OWN_TASKS
    if Path(job.dataset_name).expanduser().is_file():
        warn(f"{job.dataset_name} may be what the model was trained on. Name held-out rows with --eval_dataset_name.")
    return load_rows(job.dataset_name, job.dataset_test_split, job, wanted)


def _arithmetic(job: Job, args: GRPOConfig) -> tuple[Table | RowStream, Table | RowStream]:
    load_config(job.model_name_or_path, args)
    chat = replace(job, as_chat=load_tokenizer(job.model_name_or_path, args, None).chat_template is not None)
    training, held_out = (name_columns(Table.of(rows), "The arithmetic task", chat) for rows in arithmetic.problems())
    return training, held_out


def _check_answers(names: Sequence[str], rewards: Sequence[Callable[..., object]], row: Record, task: str) -> None:
    for name, reward in zip(names, rewards, strict=True):
        wanted = inspect.signature(reward).parameters.get("solution")
        if wanted and wanted.default is wanted.empty and "solution" not in row:
            raise UsageError(
                f"{name} needs a column of right answers, and {task} has none named solution or answer. "
                "Name it with --answer_column, or choose another reward with --reward_funcs."
            )


def _reward_model(job: Job, args: GRPOConfig, prompt: object) -> Callable[..., object]:
    load_config(job.model_name_or_path, args)  # A wrong name should not wait for another model's weights.
    reward = load_reward_model(str(job.reward_model_name_or_path), None, args)
    if prompt and isinstance(prompt, list):  # Its chat template may be missing, or reject these roles.
        reward([prompt], [[{"role": "assistant", "content": "."}]])
    return reward

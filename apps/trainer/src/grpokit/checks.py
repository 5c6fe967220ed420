"""Check and load what a trainer is given, the quick checks first."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import PeftConfig

from grpokit.build import Plugins
from grpokit.checkpoint import resume as resuming
from grpokit.config import GRPOConfig, settings
from grpokit.data.prompts import PromptReader, Rows, UntokenizedReader, check_dataset, prompt_limit
from grpokit.data.schedule import schedule_of
from grpokit.data.streams import is_stream, preview
from grpokit.distributed.launch import check_launch
from grpokit.model.places import Model, is_adapter, load_config
from grpokit.model.tokenizer import load_tokenizer
from grpokit.rollout.agents import Agent
from grpokit.scoring.scorer import check_columns
from grpokit.update import checks as guards


def config_for(model: Model | str, args: GRPOConfig | None) -> GRPOConfig:
    if args is None:
        name = model if isinstance(model, str) else model.config.name_or_path
        return GRPOConfig(f"{Path(name).name or 'model'}-GRPO")
    if not isinstance(args, GRPOConfig):
        kind = f"{type(args).__module__}.{type(args).__name__}"
        raise TypeError(f"args is a {kind}. Build it with `from grpokit import GRPOConfig`.")
    args.settle()
    return args


def check_arguments(
    args: GRPOConfig,
    model: Model | str,
    peft_config: PeftConfig | None,
    agent: Agent | None,
    rollout_func: object,
    compute_metrics: object,
) -> None:
    check_launch(args)
    adapter = peft_config is not None or is_adapter(model, args)
    guards.check_combination(args, adapter, agent is not None, rollout_func)
    guards.check_function("compute_metrics", compute_metrics, "the evaluation's samples")
    resuming.check_same_kind(Path(args.output_dir or "."), adapter, "Choose another output_dir.")


def check_rows(rows: Rows, name: str, plugins: Plugins, args: GRPOConfig) -> None:
    agent = plugins.agent
    (agent.check_rows if agent else check_dataset)(rows, name)
    if plugins.rollout_func is None:  # which may add any argument
        columns = [] if args.remove_unused_columns else list(rows[0])
        check_columns(plugins.rewards, [*columns, *(agent.reward_arguments if agent else ())])


def checked_reader(
    model: Model | str, tokenizer: Any, train: Any, evaluation: Any, plugins: Plugins, args: GRPOConfig
) -> PromptReader:
    """The reader of these datasets, once their rows have passed. It loads the tokenizer, and no weights."""
    if is_stream(train):
        schedule_of(args, None)
    evaluations = evaluation.values() if isinstance(evaluation, Mapping) else [evaluation]
    named = [("train_dataset", train), *(("eval_dataset", rows) for rows in evaluations)]
    datasets = [(name, preview(rows)) for name, rows in named if rows is not None]
    for name, rows in datasets:
        check_rows(rows, name, plugins, args)
    config = load_config(model, args)
    reader = (UntokenizedReader if plugins.rollout_func else PromptReader)(
        tokenizer=load_tokenizer(model, args, tokenizer),
        template_kwargs=settings.mapping(args.chat_template_kwargs),
        keep_columns=not args.remove_unused_columns,
        max_tokens=prompt_limit(config, max(args.max_completion_length, args.eval_max_completion_length or 0)),
    )
    reader = plugins.agent.reader(reader) if plugins.agent else reader
    for _, rows in datasets:
        reader.check_lengths(rows)
    return reader

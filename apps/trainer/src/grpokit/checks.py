"""Check and load what a trainer is given, the quick checks first."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftConfig
from transformers import Trainer

from grpokit.checkpoint.lock import check_writable
from grpokit.checkpoint.resume import check_same_kind
from grpokit.config import GRPOConfig, settings
from grpokit.data.images.messages import COLUMNS as IMAGE_COLUMNS
from grpokit.data.images.opening import Opener
from grpokit.data.images.processing import ImageReader
from grpokit.data.prompts import PromptReader, UntokenizedReader, prompt_limit
from grpokit.data.rows import DatasetRows, check_dataset
from grpokit.data.schedule import Schedule, schedule_of
from grpokit.data.streams import Stream, is_stream, preview, whole
from grpokit.data.training import TrainingData
from grpokit.distributed.launch import check_launch
from grpokit.distributed.partition import check_same_data
from grpokit.distributed.ranks import ranks_of
from grpokit.model.multimodal import takes_images
from grpokit.model.places import Model, is_adapter, load_config
from grpokit.model.tokenizer import load_processor, load_tokenizer
from grpokit.plugins import Plugins
from grpokit.rollout.agents import Agent
from grpokit.scoring.loading import check_columns
from grpokit_models import Images

# Hooks of TRL's trainer and of transformers' that nothing here calls.
_UNUSED_HOOKS = (
    "compute_loss",
    "prediction_step",
    "_calculate_rewards",
    "_compute_loss",
    "_generate",
    "_generate_and_score_completions",
    "_generate_single_turn",
    "_get_per_token_logps_and_entropies",
    "_get_train_sampler",
    "_prepare_inputs",
)


def check_overrides(trainer_class: type) -> None:
    for name in _UNUSED_HOOKS:
        if getattr(trainer_class, name, None) is not getattr(Trainer, name, None):
            raise TypeError(
                f"{trainer_class.__name__} overrides {name}, which grpokit never calls. "
                "Move that logic into policy_loss_func, advantage_func, rollout_func, a reward or a callback."
            )


def config_for(model: Model | str, args: GRPOConfig | None) -> GRPOConfig:
    if args is None:
        name = model if isinstance(model, str) else model.config.name_or_path
        args = GRPOConfig(f"{Path(name).name or 'model'}-GRPO")
    if not isinstance(args, GRPOConfig):
        kind = f"{type(args).__module__}.{type(args).__name__}"
        raise TypeError(f"args is a {kind}. Build it with `from grpokit import GRPOConfig`.")
    args.settle()
    # A script may put the time or a random name into it, and each rank would then have its own.
    args.output_dir = ranks_of(args).all_gather(args.output_dir)[0]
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
    _check_combination(args, adapter, agent is not None, rollout_func)
    _check_function("compute_metrics", compute_metrics, "the evaluation's samples")
    ranks_of(args).on_main(lambda: check_writable(Path(args.output_dir or ".")))
    check_same_kind(Path(args.output_dir or "."), adapter, "Choose another output_dir.")


def settle_best_metric(args: GRPOConfig, eval_dataset: object) -> None:
    """The metrics of named datasets carry their names."""
    if not isinstance(eval_dataset, Mapping) or args.metric_for_best_model not in ("reward", "eval_reward"):
        return
    choices = [f"{name}_reward" for name in eval_dataset]
    if len(choices) != 1:
        raise ValueError(f"Say which dataset decides: set metric_for_best_model to one of {', '.join(choices)}.")
    args.metric_for_best_model = choices[0]


def training_schedule(dataset: Any, args: GRPOConfig) -> Schedule:
    if dataset is None:
        raise ValueError("There is nothing to train on. Pass train_dataset to GRPOTrainer.")
    return schedule_of(args, None if is_stream(dataset) else len(dataset))


def training_data(dataset: Any, reader: PromptReader, plugins: Plugins, args: GRPOConfig) -> TrainingData:
    schedule = training_schedule(dataset, args)
    check_same_data(schedule.prompts, ranks_of(args))
    if is_stream(dataset):  # Its rows are checked as they arrive.
        dataset = Stream(dataset, schedule, partial(check_rows, plugins=plugins, args=args))
    return TrainingData(dataset, schedule, reader)


def evaluation_rows(dataset: Any, plugins: Plugins, args: GRPOConfig) -> DatasetRows:
    if dataset is None:
        raise ValueError("There is nothing to evaluate on. Pass eval_dataset to GRPOTrainer or to evaluate.")
    rows = whole(dataset)
    check_rows(rows, "eval_dataset", plugins, args)
    check_same_data(len(rows), ranks_of(args))
    return rows


def check_rows(rows: DatasetRows, name: str, plugins: Plugins, args: GRPOConfig) -> None:
    columns: list[str] = []
    if plugins.agent:
        plugins.agent.check_rows(rows, name)
        columns += plugins.agent.reward_arguments
    else:
        check_dataset(rows, name)
    columns += [name for name in rows[0] if name in IMAGE_COLUMNS or not args.remove_unused_columns]
    if plugins.rollout_func is None:  # which may add any argument
        check_columns(plugins.rewards, columns)


def checked_reader(
    model: Model | str, processing: Any, train: Any, evaluation: Any, plugins: Plugins, args: GRPOConfig
) -> tuple[PromptReader, Images | None]:
    """The reader of these datasets, once their rows have passed, and a sample of their images. It loads no weights."""
    if is_stream(train):
        schedule_of(args, None)
    named = [("train_dataset", train)]
    if isinstance(evaluation, Mapping):
        named += [("eval_dataset", rows) for rows in evaluation.values()]
    else:
        named.append(("eval_dataset", evaluation))
    datasets = [(name, preview(rows)) for name, rows in named if rows is not None]
    for name, rows in datasets:
        check_rows(rows, name, plugins, args)
    config = load_config(model, args)
    kind = UntokenizedReader if plugins.rollout_func else PromptReader
    tokenizer = load_tokenizer(model, args, processing)
    processor = partial(load_processor, model, args, processing, tokenizer) if takes_images(config) else None
    reader = kind(
        tokenizer=tokenizer,
        images=ImageReader(Opener(args.max_image_pixels, args.fetch_image_urls), processor),
        template_kwargs=settings.mapping(args.chat_template_kwargs),
        looks_ahead=getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"),
        keep_columns=not args.remove_unused_columns,
        max_tokens=prompt_limit(config, max(args.max_completion_length, args.eval_max_completion_length or 0)),
    )
    samples = [sample for name, rows in datasets if (sample := reader.check_images(rows, name))]
    if plugins.agent:
        reader = plugins.agent.reader(reader)
    for _, rows in datasets:
        reader.check_lengths(rows)
    return reader, next(iter(samples), None)


def _check_function(name: str, given: object, takes: str) -> None:
    if given is not None and not callable(given):
        raise TypeError(f"{name} is a {type(given).__name__}. Pass a function of {takes}.")


def _check_combination(args: GRPOConfig, adapter: bool, has_agent: bool, rollout_func: object) -> None:
    if args.sync_ref_model and adapter:
        raise ValueError(
            "sync_ref_model cannot mix adapters, whose factors multiply. Drop it, or train the full model."
        )
    _check_function("rollout_func", rollout_func, "the prompts and the trainer")
    if rollout_func is not None and settings.for_evaluation(args):
        raise ValueError(
            "eval_temperature and its like cannot change how rollout_func samples. Drop them, and choose inside it."
        )
    if rollout_func is not None and has_agent:
        raise ValueError(
            "rollout_func replaces the rollout in which tools and environments run. "
            "Call them inside it, and mark their tokens in env_mask."
        )

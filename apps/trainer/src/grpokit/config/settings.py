"""Check a `GRPOConfig`, and read it into each stage's own small record."""

from __future__ import annotations

import copy
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch

from grpokit.data.schedule import Schedule
from grpokit_generation import SamplingConfig
from grpokit_loss import Objective, PolicyTokens

if TYPE_CHECKING:
    from grpokit.config import GRPOConfig

PolicyLossFunc = Callable[[PolicyTokens], torch.Tensor]

_SMALLEST_COUNT = {
    "ref_model_sync_steps": 1,
    "num_generations": 2,
    "max_completion_length": 1,
    "num_iterations": 1,
    "dynamic_sampling_max_rounds": 1,
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "seed": 0,
}
_OPTIONAL_COUNTS = {
    "num_generations_eval": 1,
    "generation_batch_size": 1,
    "steps_per_generation": 1,
    "token_budget": 1,
    "reward_workers": 1,
    "reward_chunk_size": 1,
    "eval_max_completion_length": 1,
    "max_tool_calling_iterations": 0,
}
_NOT_NEGATIVE = ("learning_rate", "weight_decay", "epsilon", "num_train_epochs", "entropy_coef_delta")
_FINITE = ("entropy_coef", "entropy_coef_min", "entropy_coef_max", "entropy_target")
_SHARES = ("ref_model_mixup_alpha", "top_entropy_quantile")
_CHOICES = {
    "scale_rewards": ("group", "batch", "none"),
    "loss_backend": ("auto", "triton", "torch", "liger"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
# Settings that have an `eval_` twin, and their names in generation_kwargs.
_EVALUATED_APART = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "max_completion_length": "max_new_tokens",
}
_MAPPINGS = ("model_init_kwargs", "generation_kwargs", "chat_template_kwargs", "activation_checkpointing_kwargs")


def check_json(args: GRPOConfig) -> None:
    """transformers parses these fields, and its error does not say which one is broken."""
    for name in args._VALID_DICT_FIELDS:
        if isinstance(text := getattr(args, name, None), str) and text.startswith("{"):
            try:
                json.loads(text)
            except json.JSONDecodeError as error:
                raise ValueError(f'{name}={text!r} is not valid JSON ({error.msg}). Write {{"key": value}}.') from error


def check_values(args: GRPOConfig) -> None:
    """Raise a ValueError that names the first bad field."""
    optional = {name: least for name, least in _OPTIONAL_COUNTS.items() if getattr(args, name) is not None}
    for name, smallest in (_SMALLEST_COUNT | optional).items():
        value = getattr(args, name)
        if isinstance(value, bool) or not isinstance(value, int) or value < smallest:
            raise ValueError(f"{name}={value!r} is not valid. Use a whole number of at least {smallest}.")
    for name in _NOT_NEGATIVE:
        value = getattr(args, name)
        if not _is_finite(value) or value < 0:
            raise ValueError(f"{name}={value!r} is not valid. Use a number of at least 0.")
    for name, choices in _CHOICES.items():
        if getattr(args, name) not in choices:
            raise ValueError(f"{name}={getattr(args, name)!r} is not known. Use one of: {', '.join(choices)}.")
    for name in _MAPPINGS:
        if not isinstance(getattr(args, name), dict | None):
            raise ValueError(f'{name}={getattr(args, name)!r} is not a mapping. Write it as {{"key": value}}.')
    for name in ("max_memory_gib", "max_cache_gib", "reward_timeout"):
        if (value := getattr(args, name)) is not None and not (_is_finite(value) and value > 0):
            raise ValueError(f"{name}={value!r} is not valid. Use a number above 0.")
    if args.reward_chunk_size and not args.reward_workers:
        raise ValueError(
            f"reward_chunk_size={args.reward_chunk_size} spreads a group over workers, and there are none. "
            "Set reward_workers, or drop reward_chunk_size."
        )
    _check_checkpointing(args)
    _check_terms(args)
    _check_best_metric(args)
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs == 0):
        raise ValueError("max_steps or num_train_epochs is 0, which leaves nothing to train. Use a positive number.")
    if not all(map(_is_finite, args.reward_weights or ())):
        raise ValueError(f"reward_weights={args.reward_weights!r} is not valid. Use a list of finite numbers.")
    objective(args)
    sampling(args, stop_token_ids=())
    try:
        sampling(for_evaluation(args) or args, stop_token_ids=())
    except (TypeError, ValueError) as error:
        raise type(error)(f"eval_{error}".replace("set top_k=1", "use 0")) from None


def _check_terms(args: GRPOConfig) -> None:
    for name in (*_FINITE, *(["router_aux_loss_coef"] if args.router_aux_loss_coef is not None else [])):
        if not _is_finite(value := getattr(args, name)):
            raise ValueError(f"{name}={value!r} is not valid. Use a finite number.")
    for name in _SHARES:
        if not (_is_finite(value := getattr(args, name)) and 0 <= value <= 1):
            raise ValueError(f"{name}={value!r} is not valid. Use a number from 0 to 1.")
    if args.entropy_coef_min > args.entropy_coef_max:
        raise ValueError(f"entropy_coef_min={args.entropy_coef_min} is above entropy_coef_max. Lower it.")
    if args.sync_ref_model and not args.beta:
        raise ValueError("sync_ref_model has no reference to move while beta is 0. Set beta, or drop sync_ref_model.")
    if args.loss_backend == "liger":
        lacking = {
            "top_entropy_quantile": args.top_entropy_quantile < 1,
            **{name: getattr(args, name) for name in ("entropy_coef", "use_adaptive_entropy", "cast_lm_head_to_fp32")},
        }
        for name in (name for name, asked in lacking.items() if asked):
            raise ValueError(f"loss_backend='liger' does not support {name}. Use the default loss backend.")


def _check_best_metric(args: GRPOConfig) -> None:
    size = eval_group_size(args)
    known = [*(f"pass@{k}" for k in reported_ks(size)), *[f"maj@{size}"] * (size > 1)]
    if (asked := re.search(r"(pass|maj)@\d+", args.metric_for_best_model or "")) and asked[0] not in known:
        raise ValueError(f"metric_for_best_model names {asked[0]}, and groups of {size} give: {', '.join(known)}.")


def _check_checkpointing(args: GRPOConfig) -> None:
    layers, every = args.checkpointed_layers, mapping(args.activation_checkpointing_kwargs).get("every_n_layers", 1)
    if layers not in ("auto", "all") and not (isinstance(layers, int) and layers >= 0):
        raise ValueError(f"checkpointed_layers={layers!r} is not valid. Use auto, all or a number of layers.")
    if isinstance(layers, int) and layers and not args.activation_checkpointing:
        raise ValueError(f"checkpointed_layers={layers} needs checkpointing, which is switched off. Drop one setting.")
    if not isinstance(every, int) or every < 1 or (every > 1 and layers != "all"):
        raise ValueError(f"every_n_layers={every!r} is not valid. Use 1 or more, and leave checkpointed_layers unset.")


def checkpointed_layers(args: GRPOConfig, layers: int) -> int | None:
    """How many of a model's layers the user wants checkpointed, or None to let memory decide."""
    if not args.activation_checkpointing:
        return 0
    if args.checkpointed_layers == "all":
        return len(range(0, layers, mapping(args.activation_checkpointing_kwargs).get("every_n_layers", 1)))
    return min(args.checkpointed_layers, layers) if isinstance(args.checkpointed_layers, int) else None


def objective(args: GRPOConfig, policy_loss_func: PolicyLossFunc | None = None) -> Objective:
    """Raises with the config's names for the fields, where the loss has others."""
    shared = {field.name: getattr(args, field.name) for field in fields(Objective) if hasattr(args, field.name)}
    corrected, cap = args.use_vllm and args.vllm_importance_sampling_correction, args.vllm_importance_sampling_cap
    try:
        return Objective(
            **shared,
            epsilon_low=args.epsilon,
            sampler_correction=args.vllm_importance_sampling_mode if corrected else None,
            sampler_clip_min=args.vllm_importance_sampling_clip_min,
            sampler_clip_max=args.vllm_importance_sampling_clip_max if cap is None else cap,
            policy_loss_func=policy_loss_func,
        )
    except (TypeError, ValueError) as error:
        message = str(error).replace("sampler_correction", "sampler_mode")
        raise type(error)(message.replace("sampler_", "vllm_importance_sampling_")) from None


def sampling(args: GRPOConfig, stop_token_ids: Sequence[int]) -> SamplingConfig:
    """The one record that both sampler and scorer read. Stop ids in `generation_kwargs` replace the model's."""
    extra = mapping(args.generation_kwargs)
    return SamplingConfig(
        max_new_tokens=args.max_completion_length,
        temperature=args.temperature,
        top_k=args.top_k or 0,
        top_p=args.top_p,
        min_p=args.min_p,
        repetition_penalty=args.repetition_penalty,
        stop_token_ids=() if "eos_token_id" in extra else tuple(stop_token_ids),
        generation_kwargs=extra,
        cache_implementation=args.cache_implementation,
    )


def for_evaluation(args: GRPOConfig) -> GRPOConfig | None:
    """A copy that samples as evaluation does, or None if that is as in training."""
    changes = {name: value for name in _EVALUATED_APART if (value := getattr(args, f"eval_{name}")) is not None}
    if changes.get("temperature") == 0:
        changes |= {"temperature": 1.0, "top_k": 1}
    if not changes:
        return None
    replaced = {_EVALUATED_APART[name] for name in changes}
    extra = {key: value for key, value in mapping(args.generation_kwargs).items() if key not in replaced}
    changed = copy.copy(args)
    vars(changed).update(changes, generation_kwargs=extra)
    return changed


def schedule(args: GRPOConfig, prompts: int | None) -> Schedule:
    """`prompts` is None for a stream, which counts as one epoch that is just long enough."""
    assert args.steps_per_generation is not None
    slot = args.per_device_train_batch_size * args.world_size
    if streamed := prompts is None:
        if args.max_steps <= 0:
            raise ValueError("A streaming train_dataset has no length to count epochs by. Set max_steps.")
        slots = args.max_steps * args.gradient_accumulation_steps
        rollouts = math.ceil(slots / (args.steps_per_generation * args.num_iterations))
        prompts = rollouts * args.steps_per_generation * slot // args.num_generations
    assert prompts is not None
    return Schedule(
        prompts=prompts,
        group_size=args.num_generations,
        rows_per_batch=slot,
        processes=args.world_size,
        batches_per_rollout=args.steps_per_generation,
        batches_per_step=args.gradient_accumulation_steps,
        iterations=args.num_iterations,
        seed=args.seed,
        data_seed=data_seed(args),
        shuffle=args.shuffle_dataset,
        streamed=streamed,
    )


def data_seed(args: GRPOConfig) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def eval_group_size(args: GRPOConfig) -> int:
    return args.num_generations_eval or args.num_generations


def reported_ks(size: int) -> list[int]:
    return sorted({size, *(2**power for power in range(size.bit_length()))})


def autocast_dtype(args: GRPOConfig) -> torch.dtype | None:
    return torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None


def mapping(value: dict[str, Any] | str | None) -> dict[str, Any]:
    """A copy of a mapping field. The text form that its type allows has been parsed by now."""
    assert not isinstance(value, str)
    return dict(value or {})


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

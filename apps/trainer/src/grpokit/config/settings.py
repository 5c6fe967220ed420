"""Read the flat config into each stage's own small record."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import torch

from grpokit.config.fields import Fields, Options
from grpokit.retries import Retries
from grpokit_generation import SamplingConfig
from grpokit_loss import Objective, PolicyTokens

PolicyLossFunc = Callable[[PolicyTokens], torch.Tensor]
Config = TypeVar("Config", bound=Fields)

# Settings that have an `eval_` twin, and their names in generation_kwargs.
_EVALUATED_APART = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "max_completion_length": "max_new_tokens",
}


def objective(args: Fields, policy_loss_func: PolicyLossFunc | None = None) -> Objective:
    """Raises with the config's names for the fields, where the loss has others."""
    shared = {field.name: getattr(args, field.name) for field in fields(Objective) if hasattr(args, field.name)}
    correction = None
    if args.use_vllm and args.vllm_importance_sampling_correction:
        correction = args.vllm_importance_sampling_mode
    clip_max = args.vllm_importance_sampling_cap
    if clip_max is None:
        clip_max = args.vllm_importance_sampling_clip_max
    try:
        return Objective(
            **shared,
            epsilon_low=args.epsilon,
            sampler_correction=correction,
            sampler_clip_min=args.vllm_importance_sampling_clip_min,
            sampler_clip_max=clip_max,
            policy_loss_func=policy_loss_func,
        )
    except (TypeError, ValueError) as error:
        message = str(error).replace("sampler_correction", "sampler_mode")
        raise type(error)(message.replace("sampler_", "vllm_importance_sampling_")) from None


def sampling(args: Fields, stop_token_ids: Sequence[int]) -> SamplingConfig:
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


def for_evaluation(args: Config) -> Config | None:
    """A copy that samples as evaluation does, or None if that is as in training."""
    twins = {name: getattr(args, f"eval_{name}") for name in _EVALUATED_APART}
    changes = {name: value for name, value in twins.items() if value is not None}
    if not changes:
        return None
    if changes.get("temperature") == 0:
        changes |= {"temperature": 1.0, "top_k": 1}
    changed = copy.copy(args)
    extra = mapping(args.generation_kwargs)
    for name, value in changes.items():
        setattr(changed, name, value)
        extra.pop(_EVALUATED_APART[name], None)
    changed.generation_kwargs = extra
    return changed


def checkpointed_layers(args: Fields, layers: int) -> int | None:
    """How many of a model's layers the user wants checkpointed, or None to let memory decide."""
    if not args.activation_checkpointing:
        return 0
    if args.checkpointed_layers == "all":
        every = mapping(args.activation_checkpointing_kwargs).get("every_n_layers", 1)
        return len(range(0, layers, every))
    if isinstance(args.checkpointed_layers, int):
        return min(args.checkpointed_layers, layers)
    return None


def retries(args: Fields) -> Retries:
    return Retries(args.max_retries, args.retry_seconds)


def data_seed(args: Fields) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def eval_group_size(args: Fields) -> int:
    return args.num_generations_eval or args.num_generations


def reported_ks(size: int) -> list[int]:
    """The k of each pass@k that groups of this size give: the powers of two, and the size."""
    powers = {2**power for power in range(size.bit_length())}
    return sorted(powers | {size})


def autocast_dtype(args: Fields) -> torch.dtype | None:
    if args.fp16:
        return torch.float16
    if args.bf16:
        return torch.bfloat16
    return None


def mapping(value: Options) -> dict[str, Any]:
    """A copy of a mapping field. The text form that its type allows has been parsed by now."""
    assert not isinstance(value, str)
    return dict(value or {})

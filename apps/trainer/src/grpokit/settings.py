"""Check a `GRPOConfig`, and read it into each stage's own small record."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from grpokit.schedule import Schedule
from grpokit_generation import SamplingConfig
from grpokit_loss import Advantages, Objective, group_advantages

if TYPE_CHECKING:
    from grpokit.config import GRPOConfig

_SMALLEST_COUNT = {
    "num_generations": 2,
    "max_completion_length": 1,
    "num_iterations": 1,
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "seed": 0,
}
_OPTIONAL_COUNTS = ("num_generations_eval", "generation_batch_size", "steps_per_generation", "token_budget")
_NOT_NEGATIVE = ("learning_rate", "weight_decay", "epsilon", "num_train_epochs")
_CHOICES = {"scale_rewards": ("group", "batch", "none"), "loss_backend": ("auto", "triton", "torch", "liger")}
_MAPPINGS = ("model_init_kwargs", "generation_kwargs", "chat_template_kwargs", "activation_checkpointing_kwargs")

# Fields of TrainingArguments that would be ignored or would change the training unseen, and what to do instead.
_REFUSED = {
    "auto_find_batch_size": "It would break up groups. Lower token_budget to save memory.",
    "deepspeed": "Training runs in one process on one device.",
    "fsdp": "Training runs in one process on one device.",
    "label_smoothing_factor": "GRPO has no labels to smooth.",
    "neftune_noise_alpha": "Noise would make the scored policy differ from the sampled one.",
    "torch_compile": "Decoding already runs in CUDA graphs, and the update's shapes change at every step.",
    "bf16_full_eval": "Evaluation runs in the precision of training; set bf16.",
    "fp16_full_eval": "Evaluation runs in the precision of training; set fp16.",
}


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
    optional = {name: 1 for name in _OPTIONAL_COUNTS if getattr(args, name) is not None}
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
    for name, advice in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"{name} is not supported; leave it unset. {advice}")
    for name in ("max_memory_gib", "max_cache_gib"):
        if (value := getattr(args, name)) is not None and not (_is_finite(value) and value > 0):
            raise ValueError(f"{name}={value!r} is not valid. Use a number above 0.")
    _check_checkpointing(args)
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs == 0):
        raise ValueError("max_steps or num_train_epochs is 0, which leaves nothing to train. Use a positive number.")
    if not all(map(_is_finite, args.reward_weights or ())):
        raise ValueError(f"reward_weights={args.reward_weights!r} is not valid. Use a list of finite numbers.")
    objective(args)
    sampling(args, stop_token_ids=())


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


def refuse_given(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"GRPOTrainer does not support {name}. Leave it out, or use TRL for this run.")


def objective(args: GRPOConfig) -> Objective:
    return Objective(
        loss_type=args.loss_type,
        epsilon_low=args.epsilon,
        epsilon_high=args.epsilon_high,
        delta=args.delta,
        beta=args.beta,
        importance_sampling_level=args.importance_sampling_level,
        use_bias_correction_kl=args.use_bias_correction_kl,
        max_completion_length=args.max_completion_length,
    )


def advantages(args: GRPOConfig) -> Callable[[torch.Tensor, int, Sequence[float]], Advantages]:
    return lambda scores, size, weights: group_advantages(scores, size, weights=weights, scale=args.scale_rewards)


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


def schedule(args: GRPOConfig, prompts: int) -> Schedule:
    assert args.steps_per_generation is not None
    return Schedule(
        prompts=prompts,
        group_size=args.num_generations,
        rows_per_slot=args.per_device_train_batch_size,
        slots_per_rollout=args.steps_per_generation,
        slots_per_step=args.gradient_accumulation_steps,
        iterations=args.num_iterations,
        seed=args.seed,
        data_seed=args.seed if args.data_seed is None else args.data_seed,
        shuffle=args.shuffle_dataset,
    )


def eval_group_size(args: GRPOConfig) -> int:
    return args.num_generations_eval or args.num_generations


def autocast_dtype(args: GRPOConfig) -> torch.dtype | None:
    return torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None


def mapping(value: dict[str, Any] | str | None) -> dict[str, Any]:
    """A copy of a mapping field. The text form that its type allows has been parsed by now."""
    assert not isinstance(value, str)
    return dict(value or {})


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)

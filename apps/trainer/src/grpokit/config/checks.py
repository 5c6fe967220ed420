"""Refuse a config that cannot run. Each error names the field, its value and the fix."""

import json
import re
from collections.abc import Iterable
from typing import get_type_hints

import torch

from grpokit.config.fields import FINITE, INHERITED_BOUNDS, Bound, Fields
from grpokit.config.settings import eval_group_size, for_evaluation, mapping, objective, reported_ks, sampling
from grpokit.config.sharding import accelerate_uses

_BOUNDS: dict[str, Bound] = INHERITED_BOUNDS | {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Fields, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
_CHOICES = {
    "scale_rewards": ("group", "batch", "none"),
    "loss_backend": ("auto", "triton", "torch", "liger"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
_MAPPINGS = (
    "model_init_kwargs",
    "generation_kwargs",
    "chat_template_kwargs",
    "activation_checkpointing_kwargs",
    "lr_scheduler_kwargs",
)


def check_json(args: Fields, names: Iterable[str]) -> None:
    """transformers parses these fields, and its error does not say which one is broken."""
    for name in names:
        text = getattr(args, name, None)
        if isinstance(text, str) and text.startswith("{"):
            try:
                json.loads(text)
            except json.JSONDecodeError as error:
                raise ValueError(f'{name}={text!r} is not valid JSON ({error.msg}). Write {{"key": value}}.') from error


def check_driver(args: Fields) -> None:
    """torch counts GPUs without starting CUDA, so it also sees those that it cannot use."""
    if args.use_cpu or accelerate_uses("CPU") or torch.cuda.is_available():
        return
    if torch.cuda.device_count() > 0:
        raise ValueError(
            f"This machine has a GPU, but torch {torch.__version__} cannot start CUDA, most likely because the "
            "driver is too old for it. Update the driver, or install a torch built for the CUDA version that "
            "`nvidia-smi` shows. To run on the CPU instead, set use_cpu."
        )


def check_values(args: Fields) -> None:
    """Raise for the first bad field."""
    _check_each_field(args)
    _check_combinations(args)
    _check_checkpointing(args)
    _check_liger(args)
    _check_best_metric(args)
    objective(args)
    _check_sampling(args)


def _check_each_field(args: Fields) -> None:
    for name, bound in _BOUNDS.items():
        value = getattr(args, name)
        is_unset = value is None and getattr(Fields, name) is None
        if not is_unset and not bound.admits(value):
            raise ValueError(f"{name}={value!r} is not valid. Use {bound.description}.")
    for name, choices in _CHOICES.items():
        if getattr(args, name) not in choices:
            raise ValueError(f"{name}={getattr(args, name)!r} is not known. Use one of: {', '.join(choices)}.")
    for name in _MAPPINGS:
        if not isinstance(getattr(args, name), dict | None):
            raise ValueError(f'{name}={getattr(args, name)!r} is not a mapping. Write it as {{"key": value}}.')
    if not all(FINITE.admits(weight) for weight in args.reward_weights or ()):
        raise ValueError(f"reward_weights={args.reward_weights!r} is not valid. Use a list of finite numbers.")


def _check_combinations(args: Fields) -> None:
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs == 0):
        raise ValueError("max_steps or num_train_epochs is 0, which leaves nothing to train. Use a positive number.")
    if args.reward_chunk_size and not args.reward_workers:
        raise ValueError(
            f"reward_chunk_size={args.reward_chunk_size} spreads a group over workers, and there are none. "
            "Set reward_workers, or drop reward_chunk_size."
        )
    if args.entropy_coef_min > args.entropy_coef_max:
        raise ValueError(f"entropy_coef_min={args.entropy_coef_min} is above entropy_coef_max. Lower it.")
    if args.sync_ref_model and not args.beta:
        raise ValueError("sync_ref_model has no reference to move while beta is 0. Set beta, or drop sync_ref_model.")


def _check_checkpointing(args: Fields) -> None:
    layers = args.checkpointed_layers
    is_count = isinstance(layers, int) and layers >= 0
    if not is_count and layers not in ("auto", "all"):
        raise ValueError(f"checkpointed_layers={layers!r} is not valid. Use auto, all or a number of layers.")
    if is_count and layers and not args.activation_checkpointing:
        raise ValueError(f"checkpointed_layers={layers} needs checkpointing, which is switched off. Drop one setting.")
    every = mapping(args.activation_checkpointing_kwargs).get("every_n_layers", 1)
    if not isinstance(every, int) or every < 1 or (every > 1 and layers != "all"):
        raise ValueError(f"every_n_layers={every!r} is not valid. Use 1 or more, and leave checkpointed_layers unset.")


def _check_liger(args: Fields) -> None:
    if args.loss_backend != "liger":
        return
    lacking = {
        "top_entropy_quantile": args.top_entropy_quantile < 1,
        "entropy_coef": args.entropy_coef != 0,
        "use_adaptive_entropy": args.use_adaptive_entropy,
        "cast_lm_head_to_fp32": args.cast_lm_head_to_fp32,
    }
    for name, is_asked in lacking.items():
        if is_asked:
            raise ValueError(f"loss_backend='liger' does not support {name}. Use the default loss backend.")


def _check_best_metric(args: Fields) -> None:
    size = eval_group_size(args)
    known = [f"pass@{k}" for k in reported_ks(size)]
    if size > 1:
        known.append(f"maj@{size}")
    asked = re.search(r"(pass|maj)@\d+", args.metric_for_best_model or "")
    if asked and asked[0] not in known:
        raise ValueError(f"metric_for_best_model names {asked[0]}, and groups of {size} give: {', '.join(known)}.")


def _check_sampling(args: Fields) -> None:
    sampling(args, stop_token_ids=())
    try:
        sampling(for_evaluation(args) or args, stop_token_ids=())
    except (TypeError, ValueError) as error:
        raise type(error)(f"eval_{error}".replace("set top_k=1", "use 0")) from None

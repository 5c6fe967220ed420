"""From the user's reward functions and reward models to one `Rewards`."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from grpokit.config import GRPOConfig, settings
from grpokit_rewards import RewardModel, Rewards

RewardFunc = Callable[..., object] | str | os.PathLike[str]  # a function, or a reward model or its name


_ALWAYS_OFFERED = (
    *("prompts", "completions", "completion_ids", "raw_prompts", "raw_completions"),
    *("trainer_state", "log_extra", "log_metric"),
)
_POLICY_ONLY = ("revision", "subfolder")  # of `model_init_kwargs`: they point into the policy's repository


def load_rewards(
    funcs: RewardFunc | Sequence[RewardFunc] | None,
    processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None,
    args: GRPOConfig,
    added: Sequence[Callable[..., object]],
) -> Rewards:
    """`added` are the environments' rewards: they come last, with weight 1."""
    given = _listed(funcs)
    weights = [1.0] * len(given) if args.reward_weights is None else args.reward_weights
    tokenizers = [None] * len(given) if processing_classes is None else _listed(processing_classes)
    if len(weights) != len(given):
        raise ValueError(f"reward_weights has {len(weights)} values for {len(given)} reward functions. Give one each.")
    if len(tokenizers) != len(given):
        raise ValueError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(given)} reward functions. "
            "Give one each, with None for a function or for a model's own tokenizer."
        )
    loaded = []
    for func, tokenizer in zip(given, tokenizers, strict=True):
        if isinstance(func, str | os.PathLike | torch.nn.Module):
            func = load_reward_model(func, tokenizer, args)
        loaded.append(func)
    timeout = None if args.reward_workers else args.reward_timeout  # The pool keeps the time itself.
    return Rewards([*loaded, *added], [*weights, *[1.0] * len(added)], timeout=timeout)


def load_reward_model(
    model: str | os.PathLike[str] | torch.nn.Module, tokenizer: PreTrainedTokenizerBase | None, args: GRPOConfig
) -> RewardModel:
    options = {
        name: item for name, item in settings.mapping(args.model_init_kwargs).items() if name not in _POLICY_ONLY
    }
    return RewardModel(
        model,
        tokenizer,
        device=args.device,
        autocast_dtype=settings.autocast_dtype(args),
        chat_template_kwargs=settings.mapping(args.chat_template_kwargs),
        model_kwargs={"trust_remote_code": args.trust_remote_code, **options},
    )


def check_columns(rewards: Rewards, columns: Collection[str]) -> None:
    rewards.check([*_ALWAYS_OFFERED, *(column for column in columns if column not in ("prompt", "completion"))])


def _listed(value: object) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return list(value)
    return [value]

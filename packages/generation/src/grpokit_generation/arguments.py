"""Checks of what a caller passes to a sampler."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from grpokit_generation.config import MAX_DRAFT, checked_integer
from grpokit_models import Placed, check_placed, unwrap


def checked_model(model: nn.Module) -> Any:
    """The transformers model itself. PEFT's wrapper hands `generate` on to it, and DDP's does not."""
    if isinstance(model, PreTrainedModel) or hasattr(model, "get_base_model"):
        inner = unwrap(model)
        if inner.can_generate() and not inner.config.is_encoder_decoder:
            return inner
    raise TypeError(
        f"model must be a transformers causal language model or a PEFT model of one, got {type(model).__name__}. "
        "Load it with AutoModelForCausalLM, and pass it without a DDP or compile wrapper."
    )


def checked_prompt(index: int, prompt: Any, model: Any) -> list[int]:
    try:
        tokens = [operator.index(token) for token in (prompt.tolist() if hasattr(prompt, "tolist") else prompt)]
    except TypeError:
        raise TypeError(
            f"prompts[{index}] must be a sequence of token ids, got {prompt!r:.60}. Tokenize each prompt first."
        ) from None
    if not tokens:
        raise ValueError(f"prompts[{index}] is empty. Give it at least one token, such as the BOS token.")
    embedded = getattr(model.get_input_embeddings(), "num_embeddings", 0)  # Mllama's placeholder is past its head.
    vocab_size = max(embedded, model.config.get_text_config().vocab_size)
    if min(tokens) < 0 or max(tokens) >= vocab_size:
        raise ValueError(
            f"prompts[{index}] holds token id {min(tokens) if min(tokens) < 0 else max(tokens)}, but the model's ids "
            f"run from 0 to {vocab_size - 1}. Use the model's own tokenizer."
        )
    return tokens


def checked_images(images: Sequence[Placed] | None, prompts: list[list[int]], model: Any) -> list[Placed]:
    if images is None:
        return [()] * len(prompts)
    if len(images) != len(prompts):
        raise ValueError(f"There are {len(images)} entries in images for {len(prompts)} prompts. Give () for none.")
    if any(images) and model.config.get_text_config() is model.config and not hasattr(model.config, "vision_config"):
        raise ValueError(f"A prompt has images, and {type(model).__name__} has no vision tower. Load the whole model.")
    for index, (prompt, placed) in enumerate(zip(prompts, images, strict=True)):
        check_placed(prompt, placed, f"prompts[{index}]")
        if placed and prompt[-1] == getattr(model.config, "image_token_id", None):
            raise ValueError(f"prompts[{index}] ends inside an image. Put text after it.")
    return list(map(tuple, images))


def one_each(name: str, values: Any, prompts: int) -> list[int]:
    try:
        checked = [operator.index(value) for value in values]
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, one a prompt, got {values!r:.60}.") from None
    if len(checked) != prompts:
        raise ValueError(f"There are {len(checked)} {name} for {prompts} prompts. Give one a prompt.")
    return checked


def check_positions(model: Any, longest_prompt: int, max_new_tokens: int) -> None:
    """Reading past a table of learned positions would end the CUDA context with a device-side assertion."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or longest_prompt + max_new_tokens <= limit:
        return
    for name, module in model.get_decoder().named_modules():  # A vision tower's positions do not count.
        if isinstance(module, nn.Embedding) and ("wpe" in name or "position" in name):
            raise ValueError(
                f"A prompt of {longest_prompt} tokens and max_new_tokens={max_new_tokens} exceed the model's {limit} "
                "learned positions. Shorten the prompt or lower max_new_tokens."
            )


def checked_limits(max_cache_bytes: Any, max_rows: Any, draft_tokens: Any) -> tuple[int | None, int | None]:
    if draft_tokens is not None and checked_integer("draft_tokens", draft_tokens, 0) > MAX_DRAFT:
        raise ValueError(f"draft_tokens must be at most {MAX_DRAFT}, got {draft_tokens}. None chooses by itself.")
    return (
        None if max_cache_bytes is None else checked_integer("max_cache_bytes", max_cache_bytes, 1),
        None if max_rows is None else checked_integer("max_rows", max_rows, 1),
    )

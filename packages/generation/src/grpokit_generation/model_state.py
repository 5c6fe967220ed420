"""Putting a model into the state that sampling needs, and back."""

from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel


def language_model(model: nn.Module) -> Any:
    """The transformers model itself. PEFT puts LoRA layers inside it, so they still apply."""
    inner = getattr(model, "get_base_model", lambda: model)()
    if not isinstance(inner, PreTrainedModel) or not inner.can_generate() or inner.config.is_encoder_decoder:
        raise TypeError(
            f"model must be a transformers causal language model or a PEFT model of one, got {type(model).__name__}. "
            "Load it with AutoModelForCausalLM, and pass it without a DDP or compile wrapper."
        )
    return inner


def replace(stack: ExitStack, entries: MutableMapping[str, Any], name: str, value: Any) -> None:
    """Set an entry until the stack closes."""
    if name in entries:
        stack.callback(entries.__setitem__, name, entries[name])
    else:
        stack.callback(entries.pop, name)
    entries[name] = value


@contextmanager
def sampling_mode(model: nn.Module, device: torch.device, autocast_dtype: torch.dtype | None) -> Iterator[None]:
    """No gradients, no dropout, no checkpointing (which eval mode turns off), and no autocast but ours."""
    with ExitStack() as stack:
        for module in model.modules():
            if module.training:
                replace(stack, vars(module), "training", False)
            # accelerate's wrapper would turn the cast cache back on and copy all logits to float32.
            if "_original_forward" in vars(module):
                replace(stack, vars(module), "forward", module._original_forward)
        # Tensors made in a caller's inference mode could not be updated by a later call outside it.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        enabled = autocast_dtype is not None
        stack.enter_context(torch.autocast(device.type, autocast_dtype, enabled=enabled, cache_enabled=False))
        yield


@contextmanager
def attention_set_to(modules: Iterable[nn.Module], implementation: str) -> Iterator[None]:
    configs = (vars(module).get("config") for module in modules)
    with ExitStack() as stack:
        for config in {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values():
            replace(stack, vars(config), "_attn_implementation_internal", implementation)
        yield


@contextmanager
def without_generation_defaults(model: nn.Module) -> Iterator[None]:
    """`generate` fills every unset option from the model's own generation config, so hide that."""
    with ExitStack() as stack:
        for module in model.modules():
            if "generation_config" in vars(module):
                replace(stack, vars(module), "generation_config", GenerationConfig())
        yield

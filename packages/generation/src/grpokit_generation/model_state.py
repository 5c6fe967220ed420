"""Putting a model into the state that sampling needs, and back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from transformers import GenerationConfig

from grpokit_models import eval_mode, patch


@contextmanager
def sampling_mode(model: nn.Module, device: torch.device, autocast_dtype: torch.dtype | None) -> Iterator[None]:
    """No gradients, no dropout, no checkpointing (which eval mode turns off), and no autocast but ours."""
    with eval_mode(model), ExitStack() as stack:
        for module in model.modules():
            # accelerate's wrapper would turn the cast cache back on and copy all logits to float32.
            if "_original_forward" in vars(module):
                patch(stack, vars(module), "forward", module._original_forward)
        # Tensors made in a caller's inference mode could not be updated by a later call outside it.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        enabled = autocast_dtype is not None
        stack.enter_context(torch.autocast(device.type, autocast_dtype, enabled=enabled, cache_enabled=False))
        yield


@contextmanager
def without_generation_defaults(model: nn.Module) -> Iterator[None]:
    """`generate` fills every unset option from the model's own generation config, so hide that."""
    with ExitStack() as stack:
        for module in model.modules():
            if "generation_config" in vars(module):
                patch(stack, vars(module), "generation_config", GenerationConfig())
        yield

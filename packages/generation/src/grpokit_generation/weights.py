"""The weights as decoding reads them: low-precision copies, lean LoRA layers, and whether a graph still fits them."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from grpokit_models import Lora, experts_modules, patch, read_lora, weight_count

_SHARED: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()  # by all samplers of a model


def lasting_copy(
    owner: Hashable, source: Tensor, dtype: torch.dtype, layout: torch.memory_format = torch.preserve_format
) -> Tensor:
    """Unfilled memory for `source` in another type. It is the same for each call while any sampler holds it."""
    key = owner, dtype, source.device, source.shape
    if (copy := _SHARED.get(key)) is None:
        empty = torch.empty_like(source, dtype=dtype, memory_format=layout)
        _SHARED[key] = copy = nn.Parameter(empty, requires_grad=False)
    return copy


class LowPrecisionWeights:
    """Copies of the matmul weights in the autocast type. They keep their addresses, as graphs need."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._copies: list[Tensor] = []

    def swap_in(self, stack: ExitStack, modules: Sequence[nn.Module]) -> None:
        """Refresh the copies and let the modules use them until the stack closes. Tied embeddings stay as they are."""
        copies: list[Tensor] = []
        sources: list[Tensor] = []
        for module in modules:
            if type(module) not in (nn.Linear, Conv1D):
                continue
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dtype != torch.float32:
                    continue
                copy = lasting_copy((module, name), weight, self._dtype)
                copies.append(copy)
                sources.append(weight)
                patch(stack, module._parameters, name, copy)
        if copies:
            torch._foreach_copy_(copies, sources)
        self._copies = copies


def _lora_forward(base: nn.Module, lora: Lora, inputs: Tensor) -> Tensor:
    down, up, scale = lora
    inputs = inputs.to(down.dtype)
    output = base(inputs)
    output.view(-1, len(up)).addmm_(linear(inputs, down).view(-1, len(down)), up.T, alpha=scale)
    return output


def swap_in_lean_lora(stack: ExitStack, modules: Sequence[Any], dtype: torch.dtype) -> None:
    """Add each plain adapter in two kernels instead of PEFT's four. Anything unusual keeps PEFT's forward."""
    for module in modules:
        lora = read_lora(module)
        if lora and lora.down.dtype == lora.up.dtype == module.base_layer.weight.dtype == dtype:
            patch(stack, vars(module), "forward", partial(_lora_forward, module.base_layer, lora))


def weights_read(model: Any) -> tuple[int, int]:
    """How many every step reads, and the experts'. Embeddings and towers are neither."""
    decoder = model.get_decoder()
    modules = [module for module in decoder.modules() if not isinstance(module, nn.Embedding)]
    if output_head := model.get_output_embeddings():
        modules.append(output_head)
    weights = sum(weight_count(weight) for module in modules for weight in module.parameters(recurse=False))
    experts = sum(weight_count(weight) for module in experts_modules(decoder) for weight in module.parameters())
    return weights - experts, experts


def fingerprint(modules: Sequence[Any]) -> Hashable:
    """What a captured graph has baked in. Values written in place do not change it."""
    marks: list[Hashable] = []
    for module in modules:
        marks.append(id(module))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                marks.append((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
        if hasattr(type(module), "disable_adapters") and not callable(module.disable_adapters):
            state = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
            marks.append(repr([getattr(module, name, None) for name in state]))
    return tuple(marks)

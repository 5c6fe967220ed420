"""The weights as decoding reads them: low-precision copies, lean LoRA layers, and whether a graph still fits them."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from grpokit_generation.model_state import replace

_SHARED: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()  # by all samplers of a model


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
                key = module, name, self._dtype, weight.device, weight.shape
                if (copy := _SHARED.get(key)) is None:
                    _SHARED[key] = copy = nn.Parameter(torch.empty_like(weight, dtype=self._dtype), requires_grad=False)
                copies.append(copy)
                sources.append(weight)
                replace(stack, module._parameters, name, copy)
        if copies:
            torch._foreach_copy_(copies, sources)
        self._copies = copies


class Adapter(NamedTuple):
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Linear(NamedTuple):
    """All that a linear layer computes with."""

    weight: Tensor
    bias: Tensor | None = None
    adapter: Adapter | None = None

    @property
    def rank(self) -> int:
        return self.adapter.down.shape[0] if self.adapter else 0


def is_lora(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear" and type(module).__module__ == "peft.tuners.lora.layer"


def plain_adapter(module: Any, dtype: torch.dtype) -> Adapter | None:
    """The one active adapter of a LoRA layer, or None if there is anything unusual about it."""
    active = [name for name in module.active_adapters if name in module.lora_A]
    if len(active) != 1 or module.disable_adapters or module.merged or module.lora_variant or "forward" in vars(module):
        return None
    down, up = module.lora_A[active[0]], module.lora_B[active[0]]
    plain = up.bias is None and down.weight.dtype == up.weight.dtype == module.base_layer.weight.dtype == dtype
    return Adapter(down.weight, up.weight, float(module.scaling[active[0]])) if plain else None


def _lora_forward(base: nn.Module, adapter: Adapter, inputs: Tensor) -> Tensor:
    down, up, scale = adapter
    inputs = inputs.to(down.dtype)
    output = base(inputs)
    output.view(-1, len(up)).addmm_(linear(inputs, down).view(-1, len(down)), up.T, alpha=scale)
    return output


def swap_in_lean_lora(stack: ExitStack, modules: Sequence[Any], dtype: torch.dtype) -> None:
    """Add each plain adapter in two kernels instead of PEFT's four. Anything unusual keeps PEFT's forward."""
    for module in filter(is_lora, modules):
        if adapter := plain_adapter(module, dtype):
            replace(stack, vars(module), "forward", partial(_lora_forward, module.base_layer, adapter))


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

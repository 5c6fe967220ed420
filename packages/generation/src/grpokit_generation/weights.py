"""The weights as decoding reads them: low-precision copies, lean LoRA layers, and whether a graph still fits them."""

from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any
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

    def swap_in(self, stack: ExitStack, model: nn.Module) -> None:
        """Refresh the copies and let the modules use them until the stack closes. Tied embeddings stay as they are."""
        copies = []
        for module in model.modules():
            if type(module) not in (nn.Linear, Conv1D):
                continue
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight.dtype != torch.float32:
                    continue
                key = module, name, self._dtype, weight.device, weight.shape
                if (copy := _SHARED.get(key)) is None:
                    _SHARED[key] = copy = nn.Parameter(torch.empty_like(weight, dtype=self._dtype), requires_grad=False)
                copies.append(copy.copy_(weight))
                replace(stack, module._parameters, name, copy)
        self._copies = copies


def _lora_forward(base: nn.Module, down: Tensor, up: Tensor, scale: float, inputs: Tensor) -> Tensor:
    inputs = inputs.to(down.dtype)
    output = base(inputs)
    output.view(-1, len(up)).addmm_(linear(inputs, down).view(-1, len(down)), up.T, alpha=scale)
    return output


def swap_in_lean_lora(stack: ExitStack, model: nn.Module, dtype: torch.dtype) -> None:
    """Add each plain adapter in two kernels instead of PEFT's four. Anything unusual keeps PEFT's forward."""
    module: Any
    for module in model.modules():
        if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
            continue
        active = [name for name in module.active_adapters if name in module.lora_A]
        if len(active) != 1 or module.disable_adapters or module.merged or module.lora_variant:
            continue
        down, up = module.lora_A[active[0]], module.lora_B[active[0]]
        plain = up.bias is None and "forward" not in vars(module)
        if plain and down.weight.dtype == up.weight.dtype == module.base_layer.weight.dtype == dtype:
            forward = partial(_lora_forward, module.base_layer, down.weight, up.weight, module.scaling[active[0]])
            replace(stack, vars(module), "forward", forward)


def fingerprint(model: nn.Module) -> Hashable:
    """What a captured graph has baked in. Values written in place do not change it."""
    marks: list[Hashable] = []
    module: Any
    for module in model.modules():
        marks.append(id(module))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                marks.append((tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()))
        if hasattr(type(module), "disable_adapters") and not callable(module.disable_adapters):
            state = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
            marks.append(repr([getattr(module, name, None) for name in state]))
    return tuple(marks)

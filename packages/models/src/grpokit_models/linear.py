"""Reading a linear layer and its LoRA adapter. The tensors are the module's own, not copies."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpokit_models.stock import is_altered


class Lora(NamedTuple):
    """It adds `scale * x @ down.T @ up.T`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    lora: Lora | None = None

    @property
    def rank(self) -> int:
        return self.lora.down.shape[0] if self.lora else 0


def read_linear(module: Any) -> Linear | None:
    """All that the module computes with, or None if it is quantised, sharded, altered or has another adapter."""
    if _is_dense(module):
        return Linear(module.weight, module.bias)
    lora = read_lora(module)
    if lora is None or not _is_dense(module.base_layer):
        return None
    weight = module.base_layer.weight
    if lora.down.dtype != weight.dtype and not torch.is_autocast_enabled(weight.device.type):
        return None  # PEFT then computes the adapter in its own, wider type.
    return Linear(weight, module.base_layer.bias, lora)


def read_lora(module: Any) -> Lora | None:
    """The adapter of a PEFT linear layer, if exactly one is active and it is plain LoRA with no dropout in force."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    if is_altered(module) or module.disable_adapters or module.merged or module.lora_variant:
        return None
    active = [name for name in module.active_adapters if name in module.lora_A]
    if len(active) != 1:
        return None
    name = active[0]
    down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    if is_altered(dropout) or (dropout.training and type(dropout) is not nn.Identity):
        return None
    if not (_is_dense(down) and _is_dense(up)) or up.bias is not None:
        return None
    return Lora(down.weight, up.weight, float(module.scaling[name]))


def is_eight_bit(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear8bitLt" and type(module).__module__.startswith("bitsandbytes.")


def _is_dense(module: nn.Module) -> bool:
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and not is_altered(module)

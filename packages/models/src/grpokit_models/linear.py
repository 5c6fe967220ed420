"""Reading a linear layer and its LoRA adapter. The tensors are the module's own, not copies."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpokit_models.four_bit import FourBit, read_four_bit
from grpokit_models.stock import is_altered

_LORA_LAYERS = (("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit"))


class Lora(NamedTuple):
    """It adds `scale * x @ down.T @ up.T`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Linear(NamedTuple):
    weight: Tensor | FourBit  # [outputs, inputs]
    bias: Tensor | None = None
    lora: Lora | None = None

    @property
    def rank(self) -> int:
        return self.lora.down.shape[0] if self.lora else 0


def read_linear(module: Any) -> Linear | None:
    """All that the module computes with, or None if it is in 8 bits, sharded, altered or has another adapter."""
    lora = read_lora(module)
    base = module.base_layer if lora else module
    weight = base.weight if _is_dense(base) else read_four_bit(base)
    if weight is None:
        return None
    if lora and lora.down.dtype != weight.dtype and not torch.is_autocast_enabled(lora.down.device.type):
        return None  # PEFT then computes the adapter in its own, wider type.
    return Linear(weight, base.bias, lora)


def read_lora(module: Any) -> Lora | None:
    """The adapter of a PEFT linear layer, if exactly one is active and it is plain LoRA with no dropout in force."""
    if (type(module).__module__, type(module).__name__) not in _LORA_LAYERS:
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

"""A frozen weight in bitsandbytes' 4-bit formats. bitsandbytes is imported only once a model has such a layer."""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from grpokit_models.stock import is_altered


@dataclass(frozen=True, slots=True, eq=False)
class FourBit:
    """It has a weight's `shape`, `len`, `requires_grad` and `to`, so code that only multiplies can take either."""

    packed: Tensor
    state: Any  # bitsandbytes' `QuantState`: the scales and the format
    dtype: torch.dtype  # that the layer computes in
    requires_grad: ClassVar[bool] = False

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.state.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def to(self, dtype: torch.dtype) -> Tensor:
        """A dense copy, rounded once."""
        from bitsandbytes.functional import dequantize_4bit

        state = copy.copy(self.state)
        state.dtype = dtype
        return dequantize_4bit(self.packed, state)

    def project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`. For few rows, bitsandbytes makes no dense copy."""
        from bitsandbytes import matmul_4bit

        return matmul_4bit(x, self.packed.t(), self.state, bias=bias)  # Before 0.50 it must be transposed.


def read_four_bit(module: Any) -> FourBit | None:
    """None for any other layer, and for one that is altered or not quantised yet."""
    if (type(module).__module__, type(module).__name__) != ("bitsandbytes.nn.modules", "Linear4bit"):
        return None
    state = getattr(module.weight, "quant_state", None)
    if is_altered(module) or state is None or getattr(state, "packing_format_for_cpu", False):
        return None
    if tuple(state.shape) != (module.out_features, module.in_features):
        return None
    packed, device = module.weight.data.view(-1, 1), module.weight.device.type
    if torch.is_autocast_enabled(device):
        return FourBit(packed, state, torch.get_autocast_dtype(device))
    # Otherwise the layer casts its input to another type, and its output back.
    return FourBit(packed, state, state.dtype) if module.compute_dtype in (None, state.dtype) else None


def weight_count(weight: Tensor) -> int:
    """Of a parameter, whether or not its weights are packed."""
    state = getattr(weight, "quant_state", None)
    return weight.numel() if state is None else torch.Size(state.shape).numel()

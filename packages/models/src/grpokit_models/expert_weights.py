"""Reading a mixture's `experts` module and its LoRA adapters. The tensors are views of the module's own.

Shapes: E experts, W the hidden size, and I the width inside an expert.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpokit_models.linear import Lora, read_linear
from grpokit_models.stock import is_altered, is_hooked, is_stock_code, is_stock_module

STACKED_WEIGHTS = ("gate_up_proj", "down_proj")


class Gate(NamedTuple):
    """Of a gate `g` and a value `v`, an expert makes `g * sigmoid(g * (slope + cubic * g**2)) * (v + shift)`."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float | None = None  # It first caps the gate from above, and the value from both sides.
    interleaved: bool = False  # Whether gates and values alternate. Otherwise all the gates come first.


_SILU = Gate()
_TANH_GELU = Gate(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class Stacked(NamedTuple):
    """A linear layer for each expert. Every tensor, the adapter's too, has E as its first dimension."""

    weight: Tensor  # [E, outputs, inputs], with either of the last two contiguous
    bias: Tensor | None = None
    lora: Lora | None = None


class ExpertWeights(NamedTuple):
    gate_up: Stacked  # from W to 2I
    down: Stacked  # from I to W
    gate: Gate


class StandIn(partial[Tensor]):
    """A fast path's `forward` for an experts module. It computes the same, so the module still counts as stock."""


def experts_modules(model: nn.Module) -> list[Any]:
    """The modules that the blocks call as `experts(hidden, top_k_index, top_k_weights)`, with any adapter around."""
    found = [module._modules.get("experts") for module in model.modules()]
    return [module for module in found if module is not None and hasattr(_nested(module)[-1], "_apply_gate")]


def read_experts(module: Any) -> ExpertWeights | None:
    """All that its `forward` computes with, or None if it is quantised, sharded, altered or has another adapter."""
    nested = _nested(module)
    *adapters, base = nested
    if not _is_stock(nested) or (gate := _read_gate(base)) is None:
        return None
    weights = {name: _read_stacked(base, name) for name in STACKED_WEIGHTS}
    for adapter in adapters:
        if adapter.merged and adapter.disable_adapters:  # Its forward would first unmerge it.
            return None
        if adapter.merged or adapter.disable_adapters or not (active := _active_names(adapter)):
            continue
        stacked = weights.get(adapter.parameter_name)
        if stacked is None or stacked.lora or len(active) > 1:
            return None
        if (lora := _read_adapter(adapter, active[0], stacked.weight)) is None:
            return None
        weights[adapter.parameter_name] = stacked._replace(lora=lora)
    gate_up, down = weights.values()
    if gate_up is None or down is None or gate_up.weight.dtype != down.weight.dtype:
        return None
    return ExpertWeights(gate_up, down, gate)


def map_tensors(weights: ExpertWeights, change: Callable[[Tensor], Tensor]) -> ExpertWeights:
    def changed(stacked: Stacked) -> Stacked:
        weight, bias, lora = stacked
        lora = lora and Lora(change(lora.down), change(lora.up), lora.scale)
        return Stacked(change(weight), None if bias is None else change(bias), lora)

    return ExpertWeights(changed(weights.gate_up), changed(weights.down), weights.gate)


def _nested(module: Any) -> list[Any]:
    """PEFT wraps the module once for each weight that it adapts. The outermost comes first."""
    modules = [module]
    while (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "ParamWrapper"):
        module = module.base_layer
        modules.append(module)
    return modules


def _is_stock(nested: list[Any]) -> bool:
    """Hooks on the outermost module still run around a stand-in."""
    outermost, base = nested[0], nested[-1]
    if any(map(is_hooked, nested[1:])) or any(map(is_altered, nested[1:-1])):
        return False
    stands_in = isinstance(vars(outermost).get("forward"), StandIn)
    if outermost is not base and "forward" in vars(outermost) and not stands_in:
        return False
    if not (stands_in and outermost is base) and not is_stock_module(base, "", hooks_allowed=True):
        return False
    if not is_stock_code(type(base).forward) or not getattr(base, "has_gate", False):
        return False
    if getattr(base, "has_post_expert_norm", False) or getattr(base, "_is_expert_parallel", False):
        return False
    implementations = sys.modules["transformers.integrations.moe"].ALL_EXPERTS_FUNCTIONS
    return is_stock_code(implementations.get(base.config._experts_implementation, type(base).forward))


def _read_gate(base: Any) -> Gate | None:
    if "_apply_gate" in vars(base) or not is_stock_code(function := type(base)._apply_gate):
        return None
    if function.__qualname__ == "GptOssExperts._apply_gate":
        return Gate(slope=float(base.alpha), shift=1.0, limit=float(base.limit), interleaved=True)
    if function.__name__ != "_default_apply_gate":
        return None
    activation = getattr(base, "act_fn", None)
    if not isinstance(activation, nn.Module):
        return _SILU if activation is torch.nn.functional.silu else None
    if is_stock_module(activation, "SiLU"):
        return _SILU
    return _TANH_GELU if is_stock_module(activation, "GELUTanh") else None


def _read_stacked(base: Any, name: str) -> Stacked | None:
    weight, bias = base._parameters.get(name), base._parameters.get(f"{name}_bias")
    if type(weight) is not nn.Parameter or weight.ndim != 3 or not weight.is_contiguous():
        return None
    if not weight.is_floating_point() or weight.element_size() < 2:
        return None
    if base.has_bias and type(bias) is not nn.Parameter:
        return None
    return Stacked(weight.mT if base.is_transposed else weight, bias if base.has_bias else None)


def _active_names(adapter: Any) -> list[str]:
    return [name for name in adapter.active_adapters if name in adapter.lora_A]


def _read_adapter(adapter: Any, name: str, weight: Tensor) -> Lora | None:
    """PEFT keeps all experts in two matrices: the first ordered by expert and then rank, the second the other way."""
    down, up = (linear and linear.weight for linear in map(read_linear, (adapter.lora_A[name], adapter.lora_B[name])))
    experts, outputs, inputs = weight.shape
    if not (isinstance(down, Tensor) and isinstance(up, Tensor)) or (len(up), down.shape[1]) != (outputs, inputs):
        return None
    by_expert = up.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return Lora(down.unflatten(0, (experts, -1)), by_expert, float(adapter.scaling[name]))

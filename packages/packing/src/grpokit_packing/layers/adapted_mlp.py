"""A frozen gated MLP with LoRA on gate, up and down, whose adapters touch the wide tensors only inside its gating.

The gates and values are saved without their adapters' share, and their product is not.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpokit_models import Linear
from grpokit_packing.layers import adapted_gating
from grpokit_packing.layers.adapters import Joined, joined_weights
from grpokit_packing.layers.linear import project


def serves(linears: Sequence[Linear], dtype: torch.dtype) -> bool:
    tensors = [tensor for linear in linears for tensor in (linear.weight, linear.bias) if tensor is not None]
    rank = linears[0].rank
    alike = all(linear.rank == rank for linear in linears)
    return alike and adapted_gating.holds(rank, dtype) and not any(tensor.requires_grad for tensor in tensors)


def forward(x: Tensor, linears: Sequence[Linear], activation: str) -> tuple[Tensor, Joined, list[Tensor]]:
    gate, up, down = linears
    first_down, first_up = joined_weights([gate, up], x.dtype)
    first = Joined(first_down, first_up, x @ first_down.T)
    last_down, last_up = joined_weights([down], x.dtype)
    gates = project(x, [gate], None)
    values = project(x, [up], None)
    gated, last_low = adapted_gating.forward(gates, values, first, last_down.contiguous(), activation)
    last = Joined(last_down, last_up, last_low)
    return gated, last, [gates, values, *first, *last]


def backward(
    grad: Tensor, x: Tensor, linears: Sequence[Linear], activation: str, saved: Sequence[Any]
) -> tuple[Tensor, list[Tensor | None]]:
    gate, up, down = linears
    gates, values = saved[:2]
    first, last = Joined(*saved[2:5]), Joined(*saved[5:])
    grad_last_low = grad @ last.up
    grad_last_up = grad.T @ last.low
    grad_gated = grad @ down.weight.to(x.dtype)
    grads = adapted_gating.backward(grad_gated, gates, values, first, last.down.contiguous(), grad_last_low, activation)
    grad_x = grads.low @ first.down
    grad_x.addmm_(grads.gates, gate.weight.to(x.dtype))
    grad_x.addmm_(grads.values, up.weight.to(x.dtype))
    grad_downs = *(grads.low.T @ x).chunk(2), grads.last_down
    grad_ups = grads.gate_up, grads.value_up, grad_last_up
    gradients: list[Tensor | None] = []
    for linear, grad_down, grad_up in zip(linears, grad_downs, grad_ups, strict=True):
        assert linear.lora
        gradients += [None, None, grad_down, grad_up * linear.lora.scale]
    return grad_x, gradients

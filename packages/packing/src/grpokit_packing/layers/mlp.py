"""A gated MLP of any linear layers: gate, up and down."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from grpokit_models import Linear
from grpokit_packing.layers import gating
from grpokit_packing.layers.adapters import Joined, join, joined_of, tensors_of_joined
from grpokit_packing.layers.linear import project, project_backward


def forward(x: Tensor, linears: Sequence[Linear], activation: str) -> tuple[Tensor, Joined | None, list[Tensor | None]]:
    """The input and the adapter of the last matmul, and what `backward` needs."""
    gate, up, down = linears
    of_gate, of_up = join(x, [gate]), join(x, [up])
    gates = project(x, [gate], of_gate)
    values = project(x, [up], of_up)
    gated = gating.forward(gates, values, activation)
    of_down = join(gated, [down])
    saved = [gates, values, gated if down.weight.requires_grad or down.lora else None]
    for adapters in (of_gate, of_up, of_down):
        saved += tensors_of_joined(adapters)
    return gated, of_down, saved


def backward(
    grad: Tensor,
    x: Tensor,
    linears: Sequence[Linear],
    activation: str,
    saved: Sequence[Any],
    totals: Sequence[Tensor | None],
) -> tuple[Tensor, list[Tensor | None]]:
    """From the gradient of the MLP's output, those of `x` and of `tensors_of(linears)`."""
    gate, up, down = linears
    gates, values, gated = saved[:3]
    of_gate, of_up, of_down = (joined_of(saved[first : first + 3]) for first in (3, 6, 9))
    grad_gated, grad_down = project_backward(grad, gated, [down], of_down, totals[2])
    grad_gates, grad_values = gating.backward(grad_gated, gates, values, activation, out=grad_gated)
    grad_x, grad_gate = project_backward(grad_gates, x, [gate], of_gate, totals[0])
    grad_x, grad_up = project_backward(grad_values, x, [up], of_up, totals[1], grad_x)
    return grad_x, grad_gate + grad_up + grad_down

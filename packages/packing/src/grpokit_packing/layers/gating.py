"""`activation(gates) * values` of dense tensors of one shape, forward and backward."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

_BLOCK = tl.constexpr(1024)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """The activation, and its slope."""
    if ACTIVATION == "sigmoid":
        value = tl.sigmoid(x)
        slope = value * (1 - value)
    elif ACTIVATION == "silu":
        opening = tl.sigmoid(x)
        value, slope = x * opening, opening * (1 + x * (1 - opening))
    else:
        tl.static_assert(ACTIVATION == "gelu_pytorch_tanh")
        cubic = 0.044715 * x * x
        opening = tl.sigmoid(1.5957691216057308 * x * (1 + cubic))  # (1 + tanh y) / 2 = sigmoid(2y)
        value, slope = x * opening, opening * (1 + x * (1 - opening) * 1.5957691216057308 * (1 + 3 * cubic))
    return value, slope


@triton.jit
def _gate(gates_ptr, values_ptr, out_ptr, count, ACTIVATION: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    opened, _ = activate(tl.load(gates_ptr + offsets, offsets < count).to(tl.float32), ACTIVATION)
    values = tl.load(values_ptr + offsets, offsets < count).to(tl.float32)
    tl.store(out_ptr + offsets, opened * values, offsets < count)


@triton.jit
def _gate_backward(grad_ptr, gates_ptr, values_ptr, grad_gates_ptr, grad_values_ptr, count, ACTIVATION: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    grad = tl.load(grad_ptr + offsets, offsets < count).to(tl.float32)
    opened, slope = activate(tl.load(gates_ptr + offsets, offsets < count).to(tl.float32), ACTIVATION)
    values = tl.load(values_ptr + offsets, offsets < count).to(tl.float32)
    tl.store(grad_gates_ptr + offsets, grad * values * slope, offsets < count)
    tl.store(grad_values_ptr + offsets, grad * opened, offsets < count)


def forward(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    out = torch.empty_like(gates)
    _gate[_grid(gates)](gates, values, out, gates.numel(), activation, enable_fp_fusion=True)
    return out


def backward(grad: Tensor, gates: Tensor, values: Tensor, activation: str, out: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the gates and of the values. The first goes to `out`, which may be `grad`."""
    grad_values = torch.empty_like(values)
    _gate_backward[_grid(gates)](
        grad, gates, values, out, grad_values, gates.numel(), activation, enable_fp_fusion=True
    )
    return out, grad_values


def gate(gates: Tensor, values: Tensor, activation: str) -> Tensor:
    return _Gate.apply(gates.contiguous(), values.contiguous(), activation)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.activation = activation
        return forward(gates, values, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, values = ctx.saved_tensors
        return *backward(grad.contiguous(), gates, values, ctx.activation, torch.empty_like(gates)), None


def _grid(gates: Tensor) -> tuple[int]:
    return (-(-gates.numel() // _BLOCK.value),)

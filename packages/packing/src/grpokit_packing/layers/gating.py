"""SwiGLU, forward and backward: `silu(gates) * values`, of [T, I]."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = tl.constexpr(1024)


@triton.jit
def _gate(gates_ptr, values_ptr, out_ptr, count):
    offsets = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    gates = tl.load(gates_ptr + offsets, offsets < count).to(tl.float32)
    values = tl.load(values_ptr + offsets, offsets < count).to(tl.float32)
    tl.store(out_ptr + offsets, gates * tl.sigmoid(gates) * values, offsets < count)


@triton.jit
def _gate_backward(grad_ptr, gates_ptr, values_ptr, grad_values_ptr, count):
    offsets = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    grad = tl.load(grad_ptr + offsets, offsets < count).to(tl.float32)
    gates = tl.load(gates_ptr + offsets, offsets < count).to(tl.float32)
    values = tl.load(values_ptr + offsets, offsets < count).to(tl.float32)
    opening = tl.sigmoid(gates)
    tl.store(grad_ptr + offsets, grad * values * opening * (1 + gates * (1 - opening)), offsets < count)
    tl.store(grad_values_ptr + offsets, grad * gates * opening, offsets < count)


def forward(gates: Tensor, values: Tensor) -> Tensor:
    out = torch.empty_like(gates)
    _gate[_grid(gates)](gates, values, out, gates.numel(), enable_fp_fusion=True)
    return out


def backward(grad: Tensor, gates: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the gates, which overwrite `grad`, and of the values."""
    grad_values = torch.empty_like(values)
    _gate_backward[_grid(gates)](grad, gates, values, grad_values, gates.numel(), enable_fp_fusion=True)
    return grad, grad_values


def _grid(gates: Tensor) -> tuple[int]:
    return (-(-gates.numel() // _BLOCK.value),)

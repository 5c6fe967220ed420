"""The experts' forward and backward pass, as grouped matmuls over pairs of token and expert.

A pair's share scales the down matmul's input rather than its output. The share's gradient then needs no expert's
output, so of all that has a row for each pair, only the gates and values are saved. No sum uses atomics.
Shapes: T tokens, each sent to K of E experts, and W the hidden size.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from grpokit_models import ExpertWeights, Gate, Stacked, compute_dtype
from grpokit_packing.devices import kernels_serve
from grpokit_packing.experts import rowwise
from grpokit_packing.experts.groups import ALIGNMENT, Groups


class _Matrices(NamedTuple):
    """Of one `Stacked`, or their gradients."""

    weight: Any  # [E, outputs, inputs]
    down: Any = None  # [E, rank, inputs]
    up: Any = None  # [E, outputs, rank]


def grouped_experts(x: Tensor, routes: Tensor, shares: Tensor, weights: ExpertWeights) -> Tensor:
    """What `grpokit_models.mix_experts` computes, in autocast's type if that is on."""
    dtype = compute_dtype(weights.gate_up.weight.dtype, x.device)
    gate_up, down, gate = weights
    scales = [stacked.lora.scale if stacked.lora else 0.0 for stacked in (gate_up, down)]
    tensors = gate_up.bias, *_matrices(gate_up), *_matrices(down)
    with torch.autocast(x.device.type, enabled=False):
        out = _Experts.apply(routes, gate, scales, dtype, x, shares.contiguous(), *tensors)
        if down.bias is None:
            return out
        by_expert = x.new_zeros((len(x), len(down.bias))).scatter_add(1, routes.long(), shares.to(x.dtype))
        return torch.addmm(out, by_expert, down.bias.to(x.dtype))


def _rowwise(device: torch.device, dtype: torch.dtype) -> ModuleType:
    if dtype == torch.float64 or not kernels_serve(device):
        return rowwise
    from grpokit_packing.experts import kernels

    return kernels


def _matrices(stacked: Stacked) -> _Matrices:
    return _Matrices(stacked.weight, stacked.lora.down, stacked.lora.up) if stacked.lora else _Matrices(stacked.weight)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        routes: Tensor,
        gate: Gate,
        scales: list[float],
        dtype: torch.dtype,
        x: Tensor,
        shares: Tensor,
        bias: Tensor | None,
        *tensors: Tensor | None,
    ) -> Tensor:
        first, second = _Matrices(*tensors[:3]), _Matrices(*tensors[3:])
        groups, between = Groups.of(routes, len(first.weight)), _rowwise(x.device, dtype)
        narrow = x.to(dtype)
        joint = _project(groups.spread(narrow), first, scales[0], groups)
        parts = _project(between.gate_forward(joint, bias, shares, groups, gate), second, scales[1], groups)
        ctx.gate, ctx.scales = gate, scales
        ctx.save_for_backward(
            narrow if any(ctx.needs_input_grad[7:10]) else None, joint, shares, bias, *tensors, *groups
        )
        return between.collect(parts, groups, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, joint, shares, bias, *tensors = ctx.saved_tensors
        first, second, groups = _Matrices(*tensors[:3]), _Matrices(*tensors[3:6]), Groups(*tensors[6:])
        needs_first, needs_second = _Matrices(*ctx.needs_input_grad[7:10]), _Matrices(*ctx.needs_input_grad[10:])
        between, around_gate = _rowwise(grad.device, joint.dtype), (joint, bias, shares, groups, ctx.gate)
        with torch.autocast(grad.device.type, enabled=False):
            inputs = between.gate_forward(*around_gate) if any(needs_second) else None
            flowing = groups.spread(grad.to(joint.dtype))
            flowing, of_second = _project_backward(flowing, inputs, second, needs_second, ctx.scales[1], groups)
            flowing, grad_shares = between.gate_backward(flowing, *around_gate)
            grad_bias = None
            if ctx.needs_input_grad[6]:
                grad_bias = groups.outer(flowing.new_ones((len(flowing), ALIGNMENT)), flowing)[:, 0]
            inputs = groups.spread(x) if any(needs_first) else None
            flowing, of_first = _project_backward(flowing, inputs, first, needs_first, ctx.scales[0], groups)
            grad_x = between.collect(flowing, groups, grad.dtype)
        return None, None, None, None, grad_x, grad_shares, grad_bias, *of_first, *of_second


def _project(x: Tensor, matrices: _Matrices, scale: float, groups: Groups) -> Tensor:
    """Nothing is added in place, since selective checkpointing may keep a matmul's result."""
    out = groups.matmul(x, matrices.weight.to(x.dtype).mT)
    if matrices.down is None:
        return out
    down, up = _adapter(matrices, x.dtype)
    return out.add(groups.matmul(groups.matmul(x, down.mT), up.mT), alpha=scale)


def _project_backward(
    grad: Tensor, x: Any, matrices: _Matrices, needs: _Matrices, scale: float, groups: Groups
) -> tuple[Tensor, _Matrices]:
    """The gradient of `x`, which may be None if no matrix needs its own, and those of the matrices."""
    grad_x = groups.matmul(grad, matrices.weight.to(grad.dtype))
    grad_weight = grad_down = grad_up = None
    if needs.weight:  # In the weight's own layout, which autograd can keep without a copy.
        grad_weight = groups.outer(grad, x) if matrices.weight.is_contiguous() else groups.outer(x, grad).mT
    if matrices.down is not None:
        rank = matrices.down.shape[1]
        down, up = _adapter(matrices, grad.dtype)
        grad_low = groups.matmul(grad, up) * scale
        grad_x += groups.matmul(grad_low, down)
        if needs.down:
            grad_down = groups.outer(grad_low, x)[:, :rank]
        if needs.up:
            grad_up = groups.outer(grad, groups.matmul(x, down.mT) * scale)[:, :, :rank]
    return grad_x, _Matrices(grad_weight, grad_down, grad_up)


def _adapter(matrices: _Matrices, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Dense, and with a rank that `grouped_mm` takes. They are made again for the backward pass, rather than kept."""
    spare = -matrices.down.shape[1] % ALIGNMENT
    down, up = matrices.down.to(dtype), matrices.up.to(dtype)
    if spare:
        down, up = pad(down, (0, 0, 0, spare)), pad(up, (0, spare))
    return down.contiguous(), up.contiguous()

"""The work between the experts' matmuls, with one pass over memory for each function of `rowwise`."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_models import Gate
from grpokit_packing.experts.groups import Groups

_BLOCK = tl.constexpr(256)  # One warp takes a row, in 16 bytes a thread.
_SUMMED = tl.constexpr(1024)


@triton.jit
def _halves(row_ptr, start, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr):
    """A block of a row's gates and of its values, in fp32."""
    if INTERLEAVED:
        columns = 2 * start + tl.arange(0, 2 * _BLOCK)
        gates, values = tl.split(tl.reshape(tl.load(row_ptr + columns, columns < 2 * WIDTH, 0.0), (_BLOCK, 2)))
    else:
        columns = start + tl.arange(0, _BLOCK)
        gates = tl.load(row_ptr + columns, columns < WIDTH, 0.0)
        values = tl.load(row_ptr + WIDTH + columns, columns < WIDTH, 0.0)
    return gates.to(tl.float32), values.to(tl.float32)


@triton.jit
def _inputs(joint_ptr, bias_ptr, experts_ptr, row, start, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr):
    gates, values = _halves(joint_ptr + row * (2 * WIDTH), start, WIDTH, INTERLEAVED)
    if bias_ptr is not None:
        gate_bias, value_bias = _halves(bias_ptr + tl.load(experts_ptr + row) * (2 * WIDTH), start, WIDTH, INTERLEAVED)
        gates += gate_bias
        values += value_bias
    return gates, values


@triton.jit
def _capped(gates, values, LIMIT: tl.constexpr):
    if LIMIT is not None:
        # An overflow in float16 must stay visible to the loss scaler.
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
    return gates, values


@triton.jit
def _gate_experts(
    joint_ptr, bias_ptr, shares_ptr, pairs_ptr, experts_ptr, out_ptr, WIDTH: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, SHIFT: tl.constexpr, LIMIT: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    share = tl.load(shares_ptr + tl.load(pairs_ptr + row)).to(tl.float32)
    for start in range(0, WIDTH, _BLOCK):
        gates, values = _inputs(joint_ptr, bias_ptr, experts_ptr, row, start, WIDTH, INTERLEAVED)
        gates, values = _capped(gates, values, LIMIT)
        gated = gates * tl.sigmoid(gates * (SLOPE + CUBIC * gates * gates)) * (values + SHIFT)
        columns = start + tl.arange(0, _BLOCK)
        tl.store(out_ptr + row * WIDTH + columns, gated * share, columns < WIDTH)


@triton.jit
def _gate_experts_backward(
    grad_ptr, joint_ptr, bias_ptr, shares_ptr, pairs_ptr, experts_ptr, grad_joint_ptr, grad_shares_ptr,
    WIDTH: tl.constexpr,
    SLOPE: tl.constexpr, CUBIC: tl.constexpr, SHIFT: tl.constexpr, LIMIT: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    pair = tl.load(pairs_ptr + row)
    share = tl.load(shares_ptr + pair).to(tl.float32)
    target_ptr = grad_joint_ptr + row * (2 * WIDTH)
    grad_share = tl.zeros([_BLOCK], tl.float32)
    for start in range(0, WIDTH, _BLOCK):
        columns = start + tl.arange(0, _BLOCK)
        grad = tl.load(grad_ptr + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
        raw_gates, raw_values = _inputs(joint_ptr, bias_ptr, experts_ptr, row, start, WIDTH, INTERLEAVED)
        gates, values = _capped(raw_gates, raw_values, LIMIT)
        opening = tl.sigmoid(gates * (SLOPE + CUBIC * gates * gates))
        grad_share += grad * gates * opening * (values + SHIFT)
        slope = opening * (1 + gates * (1 - opening) * (SLOPE + 3 * CUBIC * gates * gates))
        grad_gates = grad * share * slope * (values + SHIFT)
        grad_values = grad * share * gates * opening
        if LIMIT is not None:
            grad_gates = tl.where(raw_gates > LIMIT, 0.0, grad_gates)
            grad_values = tl.where(tl.abs(raw_values) > LIMIT, 0.0, grad_values)
        if INTERLEAVED:
            both = 2 * start + tl.arange(0, 2 * _BLOCK)
            tl.store(target_ptr + both, tl.interleave(grad_gates, grad_values), both < 2 * WIDTH)
        else:
            tl.store(target_ptr + columns, grad_gates, columns < WIDTH)
            tl.store(target_ptr + WIDTH + columns, grad_values, columns < WIDTH)
    tl.store(grad_shares_ptr + pair, tl.sum(grad_share, 0))


@triton.jit
def _collect(parts_ptr, rows_ptr, out_ptr, WIDTH: tl.constexpr, K: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _SUMMED + tl.arange(0, _SUMMED)
    total = tl.zeros([_SUMMED], tl.float32)
    for choice in tl.static_range(K):
        row = tl.load(rows_ptr + token * K + choice).to(tl.int64)
        total += tl.load(parts_ptr + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)


def gate_forward(joint: Tensor, bias: Tensor | None, shares: Tensor, groups: Groups, gate: Gate) -> Tensor:
    out = joint.new_empty((len(joint), joint.shape[1] // 2))
    _gate_experts[(len(joint),)](
        joint, bias, shares, groups.pairs, groups.experts, out, **_settings(joint, gate), enable_fp_fusion=True
    )
    return out


def gate_backward(
    grad: Tensor, joint: Tensor, bias: Tensor | None, shares: Tensor, groups: Groups, gate: Gate
) -> tuple[Tensor, Tensor]:
    grad_joint, grad_shares = torch.empty_like(joint), torch.empty_like(shares)
    _gate_experts_backward[(len(joint),)](
        grad, joint, bias, shares, groups.pairs, groups.experts, grad_joint, grad_shares, **_settings(joint, gate),
        enable_fp_fusion=True,
    )  # fmt: skip
    return grad_joint, grad_shares


def collect(parts: Tensor, groups: Groups, dtype: torch.dtype) -> Tensor:
    (tokens, choices), width = groups.rows.shape, parts.shape[1]
    out = parts.new_empty((tokens, width), dtype=dtype)
    _collect[tokens, -(-width // _SUMMED.value)](parts, groups.rows, out, WIDTH=width, K=choices, enable_fp_fusion=True)
    return out


def _settings(joint: Tensor, gate: Gate) -> dict[str, Any]:
    constants = {name.upper(): value for name, value in gate._asdict().items()}
    return {"WIDTH": joint.shape[1] // 2, **constants, "num_warps": 1}

"""Queries, keys and values from their joint matmul [T, (H + 2G) * D], with per-head RMS norms and RoPE, and back."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

Norms = tuple[Tensor | None, Tensor | None]  # of the queries and the keys


@triton.jit
def _tile(COUNT: tl.constexpr, DIM: tl.constexpr):
    """Offsets and mask of the first halves of COUNT heads."""
    heads = tl.arange(0, triton.next_power_of_2(COUNT))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM // 2))[None, :]
    return heads * DIM + dims, (heads < COUNT) & (dims < DIM // 2)


@triton.jit
def _load(ptr, COUNT: tl.constexpr, DIM: tl.constexpr):
    offsets, inside = _tile(COUNT, DIM)
    low, high = tl.load(ptr + offsets, inside, 0.0), tl.load(ptr + offsets + DIM // 2, inside, 0.0)
    return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def _store(ptr, low, high, COUNT: tl.constexpr, DIM: tl.constexpr):
    offsets, inside = _tile(COUNT, DIM)
    tl.store(ptr + offsets, low, inside)
    tl.store(ptr + offsets + DIM // 2, high, inside)


@triton.jit
def _mean(low, high, DIM: tl.constexpr):
    return tl.sum(low + high, 1, keep_dims=True) / DIM


@triton.jit
def _turn(raw_ptr, out_ptr, cos, sin, norm_ptr, eps, COUNT: tl.constexpr, DIM: tl.constexpr):
    low, high = _load(raw_ptr, COUNT, DIM)
    if norm_ptr is not None:
        scale, weight = tl.rsqrt(_mean(low * low, high * high, DIM) + eps), _load(norm_ptr, 1, DIM)
        low, high = low * scale * weight[0], high * scale * weight[1]
    _store(out_ptr, low * cos[0] - high * sin[0], high * cos[1] + low * sin[1], COUNT, DIM)


@triton.jit
def _turn_back(
    grad_ptr, out_ptr, raw_ptr, cos, sin, norm_ptr, sums_ptr, eps, COUNT: tl.constexpr, DIM: tl.constexpr
):  # fmt: skip
    low, high = _load(grad_ptr, COUNT, DIM)
    low, high = low * cos[0] + high * sin[1], high * cos[1] - low * sin[0]
    if norm_ptr is not None:
        raw, weight = _load(raw_ptr, COUNT, DIM), _load(norm_ptr, 1, DIM)
        scale = tl.rsqrt(_mean(raw[0] * raw[0], raw[1] * raw[1], DIM) + eps)
        unit_low, unit_high = raw[0] * scale, raw[1] * scale
        _store(sums_ptr, tl.sum(low * unit_low, 0, True), tl.sum(high * unit_high, 0, True), 1, DIM)
        low, high = low * weight[0], high * weight[1]
        along = _mean(low * unit_low, high * unit_high, DIM)
        low, high = scale * (low - unit_low * along), scale * (high - unit_high * along)
    _store(out_ptr, low, high, COUNT, DIM)


@triton.jit
def _rotate(
    joint_ptr, q_ptr, k_ptr, v_ptr, cos_ptr, sin_ptr, query_norm_ptr, key_norm_ptr, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * DIM
    cos, sin = _load(cos_ptr + start, 1, DIM), _load(sin_ptr + start, 1, DIM)
    joint_ptr += start * (HEADS + 2 * KV_HEADS)
    low, high = _load(joint_ptr + (HEADS + KV_HEADS) * DIM, KV_HEADS, DIM)
    _turn(joint_ptr, q_ptr + start * HEADS, cos, sin, query_norm_ptr, eps, HEADS, DIM)
    _turn(joint_ptr + HEADS * DIM, k_ptr + start * KV_HEADS, cos, sin, key_norm_ptr, eps, KV_HEADS, DIM)
    _store(v_ptr + start * KV_HEADS, low, high, KV_HEADS, DIM)


@triton.jit
def _rotate_backward(
    out_ptr, q_ptr, k_ptr, v_ptr, cos_ptr, sin_ptr, query_norm_ptr, key_norm_ptr, eps, joint_ptr, sums_ptr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(0).to(tl.int64) * DIM
    cos, sin = _load(cos_ptr + start, 1, DIM), _load(sin_ptr + start, 1, DIM)
    queries, sums_ptr = start * (HEADS + 2 * KV_HEADS), sums_ptr + 2 * start
    keys, q_ptr, k_ptr = queries + HEADS * DIM, q_ptr + start * HEADS, k_ptr + start * KV_HEADS
    low, high = _load(v_ptr + start * KV_HEADS, KV_HEADS, DIM)
    _turn_back(q_ptr, out_ptr + queries, joint_ptr + queries, cos, sin, query_norm_ptr, sums_ptr, eps, HEADS, DIM)
    _turn_back(k_ptr, out_ptr + keys, joint_ptr + keys, cos, sin, key_norm_ptr, sums_ptr + DIM, eps, KV_HEADS, DIM)
    _store(out_ptr + keys + KV_HEADS * DIM, low, high, KV_HEADS, DIM)


def forward(joint: Tensor, cos: Tensor, sin: Tensor, norms: Norms, eps: float, counts: Sequence[int]) -> list[Tensor]:
    _, tokens, dim = cos.shape
    heads = [joint.new_empty((tokens, count, dim)) for count in counts]
    _rotate[(tokens,)](joint, *heads, cos, sin, *norms, eps, **_sizes(heads), enable_fp_fusion=True)
    return heads


def backward(
    grads: Sequence[Tensor], joint: Tensor | None, cos: Tensor, sin: Tensor, norms: Norms, eps: float
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """The gradients of the joint matmul and of the norms. Only norms need `joint` itself."""
    _, tokens, dim = cos.shape
    grads = [grad.contiguous() for grad in grads]
    out = grads[0].new_empty((tokens, sum(grad.shape[1] for grad in grads) * dim))
    sums = None if joint is None else out.new_empty((tokens, 2, dim), dtype=torch.float32)
    for_norms = (out, out) if joint is None else (joint, sums)  # The kernel does arithmetic on these pointers.
    _rotate_backward[(tokens,)](out, *grads, cos, sin, *norms, eps, *for_norms, **_sizes(grads), enable_fp_fusion=True)
    return out, (None, None) if sums is None else sums.sum(0).unbind()


def _sizes(heads: Sequence[Tensor]) -> dict[str, Any]:
    _, count, dim = heads[0].shape
    return {"HEADS": count, "KV_HEADS": heads[1].shape[1], "DIM": dim, "num_warps": 2 if count * dim <= 2048 else 4}

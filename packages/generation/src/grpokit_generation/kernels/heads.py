"""Queries, keys and values from the parts of their joint matmul: the sum, the per-head RMS norm and RoPE."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.kernels.residual import sum_parts


class RawHeads(NamedTuple):
    parts: Tensor  # [splits, rows, (heads + 2 * kv_heads) * head_dim]
    cos: Tensor  # [1, rows, head_dim]
    sin: Tensor
    query_norm: Tensor | None
    key_norm: Tensor | None
    eps: float


@triton.jit
def _tabulate(positions_ptr, frequencies_ptr, gain, cos_ptr, sin_ptr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    row, dims = tl.program_id(0), tl.arange(0, BLOCK)
    frequencies = tl.load(frequencies_ptr + dims % (DIM // 2)).to(tl.float32)
    angles = tl.load(positions_ptr + row).to(tl.float32) * frequencies
    tl.store(cos_ptr + row * DIM + dims, tl.cos(angles) * gain, dims < DIM)
    tl.store(sin_ptr + row * DIM + dims, tl.sin(angles) * gain, dims < DIM)


def rotation(positions: Tensor, frequencies: Tensor, gain: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cosines and sines [1, rows, head_dim] of transformers' rotary embedding, which takes nine kernels."""
    rows, dim = len(positions), 2 * len(frequencies)
    cos, sin = positions.new_empty((2, 1, rows, dim), dtype=dtype)
    _tabulate[(rows,)](
        positions, frequencies, float(gain), cos, sin, DIM=dim, BLOCK=triton.next_power_of_2(dim), enable_fp_fusion=True
    )
    return cos, sin


@triton.jit
def load_rotation(cos_ptr, sin_ptr, row, dims, DIM: tl.constexpr):
    cos = tl.load(cos_ptr + row * DIM + dims, dims < DIM, 0.0).to(tl.float32)
    sin = tl.load(sin_ptr + row * DIM + dims, dims < DIM, 0.0).to(tl.float32)
    return cos, tl.where(dims < DIM // 2, -sin, sin)


@triton.jit
def rotated(starts, dims, inside, stride, cos, sin, norm_ptr, eps, DIM: tl.constexpr, PARTS: tl.constexpr):
    """The heads at `starts`, which broadcasts with `dims`. Each entry turns with the one half a head away."""
    partners = tl.where(dims < DIM // 2, DIM // 2, -(DIM // 2)) + dims
    own, other = sum_parts(starts + dims, inside, stride, PARTS), sum_parts(starts + partners, inside, stride, PARTS)
    if norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(own * own, -1, keep_dims=True) / DIM + eps)
        own *= scale * tl.load(norm_ptr + dims, dims < DIM, 0.0).to(tl.float32)
        other *= scale * tl.load(norm_ptr + partners, dims < DIM, 0.0).to(tl.float32)
    return own * cos + other * sin


@triton.jit
def _finish_heads(
    parts_ptr, cos_ptr, sin_ptr, query_norm_ptr, key_norm_ptr, eps, out_ptr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    start, stride = (row * tl.num_programs(1) + head) * DIM, tl.num_programs(0) * tl.num_programs(1) * DIM
    wait_for_inputs(PDL)
    cos, sin = load_rotation(cos_ptr, sin_ptr, row, dims, DIM)
    if head < HEADS:
        values = rotated(parts_ptr + start, dims, dims < DIM, stride, cos, sin, query_norm_ptr, eps, DIM, PARTS)
    elif head < HEADS + KV_HEADS:
        values = rotated(parts_ptr + start, dims, dims < DIM, stride, cos, sin, key_norm_ptr, eps, DIM, PARTS)
    else:
        values = sum_parts(parts_ptr + start + dims, dims < DIM, stride, PARTS)
    tl.store(out_ptr + start + dims, values, dims < DIM)


def finish_heads(raw: RawHeads, kv_heads: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Query, key and value, each [1, heads, rows, head_dim]. Decode attention does this itself."""
    splits, rows, width = raw.parts.shape
    dim = raw.cos.shape[-1]
    heads = width // dim - 2 * kv_heads
    out = raw.parts.new_empty((1, rows, width // dim, dim), dtype=dtype)
    _finish_heads[rows, width // dim](
        *raw, out, HEADS=heads, KV_HEADS=kv_heads, DIM=dim, PARTS=splits, BLOCK=triton.next_power_of_2(dim),
        num_warps=1, **pdl_options(out.device), enable_fp_fusion=True,
    )  # fmt: skip
    return out.transpose(1, 2).split([heads, kv_heads, kv_heads], dim=1)

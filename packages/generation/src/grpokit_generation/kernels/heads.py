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
def _partners(dims, DIM: tl.constexpr):
    """Each entry turns with the one half a head away."""
    return (dims + DIM // 2) % DIM


@triton.jit
def load_rotation(cos_ptr, sin_ptr, norm_ptr, row, dims, DIM: tl.constexpr):
    """The factors of an entry and of its partner, with the norm's weights. Both are 0 without `cos_ptr`."""
    cos, sin = 0.0, 0.0
    if cos_ptr is not None:
        cos = tl.load(cos_ptr + row * DIM + dims, dims < DIM, 0.0).to(tl.float32)
        sin = tl.load(sin_ptr + row * DIM + dims, dims < DIM, 0.0).to(tl.float32)
        sin = tl.where(dims < DIM // 2, -sin, sin)
    if norm_ptr is not None:
        cos *= tl.load(norm_ptr + dims, dims < DIM, 0.0).to(tl.float32)
        sin *= tl.load(norm_ptr + _partners(dims, DIM), dims < DIM, 0.0).to(tl.float32)
    return cos, sin


@triton.jit
def load_heads(starts, dims, inside, stride, DIM: tl.constexpr, PARTS: tl.constexpr):
    """The parts of the heads at `starts`, which broadcasts with `dims`, each followed by its entries' partners.

    Nothing is computed here, so that a kernel's loads can all be in flight at once.
    """
    loaded = (tl.load(starts + dims, inside, 0.0),)  # type: tuple
    for part in tl.static_range(PARTS):
        if part:
            loaded += (tl.load(starts + part * stride + dims, inside, 0.0),)
        loaded += (tl.load(starts + part * stride + _partners(dims, DIM), inside, 0.0),)
    return loaded


@triton.jit
def rotated(loaded, turn, eps, DIM: tl.constexpr, PARTS: tl.constexpr, NORMED: tl.constexpr):
    """With no `PARTS`, the heads are finished already."""
    heads = loaded[0].to(tl.float32)
    if PARTS:
        own, other = heads, loaded[1].to(tl.float32)
        for part in tl.static_range(1, PARTS):
            own, other = own + loaded[2 * part], other + loaded[2 * part + 1]
        cos, sin = turn
        heads = own * cos + other * sin
        if NORMED:
            heads *= tl.rsqrt(tl.sum(own * own, -1, keep_dims=True) / DIM + eps)
    return heads


@triton.jit
def _finish_heads(
    parts_ptr, cos_ptr, sin_ptr, query_norm_ptr, key_norm_ptr, eps, out_ptr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    start, stride = (row * tl.num_programs(1) + head) * DIM, tl.num_programs(0) * tl.num_programs(1) * DIM
    wait_for_inputs(PDL)
    loaded = load_heads(parts_ptr + start, dims, dims < DIM, stride, DIM, PARTS)
    if head < HEADS:
        turn = load_rotation(cos_ptr, sin_ptr, query_norm_ptr, row, dims, DIM)
        values = rotated(loaded, turn, eps, DIM, PARTS, query_norm_ptr is not None)
    elif head < HEADS + KV_HEADS:
        turn = load_rotation(cos_ptr, sin_ptr, key_norm_ptr, row, dims, DIM)
        values = rotated(loaded, turn, eps, DIM, PARTS, key_norm_ptr is not None)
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

"""Queries, keys and values from the parts of their joint matmul: the sum, the RMS norms and RoPE."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.kernels.residual import sum_parts
from grpokit_models import AttentionWeights, Norm


class RawHeads(NamedTuple):
    parts: Tensor  # [splits, rows, (heads + 2 * kv_heads) * head_dim]
    cos: Tensor  # [1, rows, head_dim]
    sin: Tensor
    query_norm: Tensor | None
    key_norm: Tensor | None
    eps: float
    offset: float = 0.0  # of both norms' weights


@triton.jit
def _tabulate(positions_ptr, frequencies_ptr, gain, cos_ptr, sin_ptr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    row, dims = tl.program_id(0), tl.arange(0, BLOCK)
    frequencies = tl.load(frequencies_ptr + dims % (DIM // 2)).to(tl.float32)
    angles = tl.load(positions_ptr + row).to(tl.float32) * frequencies
    tl.store(cos_ptr + row * DIM + dims, tl.cos(angles) * gain, dims < DIM)
    tl.store(sin_ptr + row * DIM + dims, tl.sin(angles) * gain, dims < DIM)


def rotation(positions: Tensor, frequencies: Tensor, gain: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cosines and sines [1, rows, turned channels] of transformers' rotary embedding."""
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
def load_rotation(cos_ptr, sin_ptr, norm_ptr, norm_offset, row, dims, DIM: tl.constexpr):
    """The factors of an entry and of its partner, with the norm's weights. Both are 0 without `cos_ptr`."""
    cos, sin = 0.0, 0.0
    if cos_ptr is not None:
        cos = tl.load(cos_ptr + row * DIM + dims, dims < DIM, 0.0).to(tl.float32)
        sin = tl.load(sin_ptr + row * DIM + dims, dims < DIM, 0.0).to(tl.float32)
        sin = tl.where(dims < DIM // 2, -sin, sin)
    if norm_ptr is not None:
        cos *= norm_offset + tl.load(norm_ptr + dims, dims < DIM, 0.0).to(tl.float32)
        sin *= norm_offset + tl.load(norm_ptr + _partners(dims, DIM), dims < DIM, 0.0).to(tl.float32)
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
def _finish(
    raw_ptr, out_ptr, stride, cos_ptr, sin_ptr, norm_ptr, eps, offset, COUNT: tl.constexpr, STEP: tl.constexpr,
    DIM: tl.constexpr, TURNED: tl.constexpr, PARTS: tl.constexpr, NORM_WIDTH: tl.constexpr,
):  # fmt: skip
    """`COUNT` heads that lie `STEP` apart. RoPE turns their first `TURNED` channels."""
    heads, dims = tl.arange(0, triton.next_power_of_2(COUNT))[:, None], tl.arange(0, triton.next_power_of_2(DIM))[None]
    inside = (heads < COUNT) & (dims < DIM)
    own = sum_parts(raw_ptr + heads * STEP + dims, inside, stride, PARTS)
    weights = heads * DIM * (NORM_WIDTH > DIM)
    scale = 1.0
    if NORM_WIDTH:
        squares = tl.sum(own * own, 1, keep_dims=True)
        if NORM_WIDTH > DIM:
            squares = tl.sum(squares, 0, keep_dims=True)
        scale = tl.rsqrt(squares / NORM_WIDTH + eps)
    if norm_ptr is not None:
        own *= offset + tl.load(norm_ptr + weights + dims, inside, 0.0).to(tl.float32)
    if TURNED:
        turns, partners = dims < TURNED, _partners(dims, TURNED)
        other = sum_parts(raw_ptr + heads * STEP + partners, inside & turns, stride, PARTS)
        if norm_ptr is not None:
            other *= offset + tl.load(norm_ptr + weights + partners, inside & turns, 0.0).to(tl.float32)
        cos, sin = (
            tl.load(cos_ptr + dims, turns, 1.0).to(tl.float32),
            tl.load(sin_ptr + dims, turns, 0.0).to(tl.float32),
        )
        own = own * cos + other * tl.where(dims < TURNED // 2, -sin, sin)
    tl.store(out_ptr + heads * DIM + dims, own * scale, inside)


@triton.jit
def _finish_heads(
    parts_ptr, part_stride, stride, cos_ptr, sin_ptr, query_norm_ptr, key_norm_ptr, eps, offset, out_ptr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, QUERY_STEP: tl.constexpr, TURNED: tl.constexpr,
    PARTS: tl.constexpr, QUERY_NORM: tl.constexpr, KEY_NORM: tl.constexpr, VALUE_NORM: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program finishes one token's queries, its keys or its values."""
    row, kind = tl.program_id(0).to(tl.int64), tl.program_id(1)
    queries, out_ptr = parts_ptr + row * stride, out_ptr + row * (HEADS + 2 * KV_HEADS) * DIM
    keys, cos_ptr, sin_ptr = queries + HEADS * QUERY_STEP, cos_ptr + row * TURNED, sin_ptr + row * TURNED
    wait_for_inputs(PDL)
    if kind == 0:
        _finish(
            queries, out_ptr, part_stride, cos_ptr, sin_ptr, query_norm_ptr, eps, offset,
            HEADS, QUERY_STEP, DIM, TURNED, PARTS, QUERY_NORM,
        )  # fmt: skip
    elif kind == 1:
        _finish(
            keys, out_ptr + HEADS * DIM, part_stride, cos_ptr, sin_ptr, key_norm_ptr, eps, offset,
            KV_HEADS, DIM, DIM, TURNED, PARTS, KEY_NORM,
        )  # fmt: skip
    else:
        _finish(
            keys + KV_HEADS * DIM, out_ptr + (HEADS + KV_HEADS) * DIM, part_stride, cos_ptr, sin_ptr, None, eps, offset,
            KV_HEADS, DIM, DIM, 0, PARTS, VALUE_NORM,
        )  # fmt: skip


def finish_heads(
    parts: Tensor, weights: AttentionWeights, cos: Tensor, sin: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    """Query, key and value, each [rows, heads, head_dim]."""
    splits, rows, _ = parts.shape
    dim = weights.head_dim
    query_step = dim * (1 + weights.gated)
    heads, kv_heads = len(weights.query.weight) // query_step, len(weights.key.weight) // dim
    query_norm, eps, offset = weights.query_norm or Norm(None, 0.0)
    key_norm = weights.key_norm.weight if weights.key_norm else None
    query_width, key_width = (0 if weight is None else len(weight) for weight in (query_norm, key_norm))
    out = parts.new_empty((rows, heads + 2 * kv_heads, dim), dtype=dtype)
    _finish_heads[rows, 3](
        parts, *parts.stride()[:2], cos, sin, query_norm, key_norm, eps, offset, out,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, QUERY_STEP=query_step, TURNED=cos.shape[-1], PARTS=splits,
        QUERY_NORM=query_width, KEY_NORM=key_width, VALUE_NORM=dim * weights.value_norm,
        num_warps=4 if heads * dim <= 1024 else 8, **pdl_options(out.device), enable_fp_fusion=True,
    )  # fmt: skip
    return list(out.split([heads, kv_heads, kv_heads], dim=1))

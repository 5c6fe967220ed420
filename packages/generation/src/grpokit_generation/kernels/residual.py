"""What lies between a decoder layer's matrix products. Each kernel also sums the parts of the product before it."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.chaining import chaining, wait_for_inputs


@triton.jit
def _sum_parts(pointers, mask, stride, PARTS: tl.constexpr):
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask, 0.0)
    return total


@triton.jit
def _add_and_normalise(
    stream_ptr, parts_ptr, weight_ptr, out_ptr, eps,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    wait_for_inputs(CHAINED)
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    stream = tl.load(stream_ptr + offsets, inside, 0.0)
    stream += _sum_parts(parts_ptr + offsets, inside, tl.num_programs(0) * WIDTH, PARTS)
    tl.store(stream_ptr + offsets, stream, inside)
    tl.store(out_ptr + offsets, stream * tl.rsqrt(tl.sum(stream * stream, 0) / WIDTH + eps) * weight, inside)


@triton.jit
def _finish_heads(
    parts_ptr, out_ptr, cos_ptr, sin_ptr, query_bias_ptr, key_bias_ptr, value_bias_ptr, query_norm_ptr, key_norm_ptr,
    eps, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    dims = tl.arange(0, BLOCK)
    inside = dims < DIM // 2
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    rotated = dims < tl.where(is_value, 0, DIM // 2)
    offsets, stride = (row * tl.num_programs(1) + head) * DIM + dims, tl.num_programs(0) * tl.num_programs(1) * DIM
    wait_for_inputs(CHAINED)
    cos = tl.load(cos_ptr + row * DIM + dims, rotated, 1.0).to(tl.float32)
    sin = tl.load(sin_ptr + row * DIM + dims, rotated, 0.0).to(tl.float32)
    low = _sum_parts(parts_ptr + offsets, inside, stride, PARTS)
    high = _sum_parts(parts_ptr + offsets + DIM // 2, inside, stride, PARTS)
    if query_bias_ptr is not None:
        bias_ptr = query_bias_ptr + head * DIM
        if is_value:
            bias_ptr = value_bias_ptr + (head - HEADS - KV_HEADS) * DIM
        elif not is_query:
            bias_ptr = key_bias_ptr + (head - HEADS) * DIM
        low += tl.load(bias_ptr + dims, inside, 0.0).to(tl.float32)
        high += tl.load(bias_ptr + DIM // 2 + dims, inside, 0.0).to(tl.float32)
    if query_norm_ptr is not None:  # noqa: SIM102 - settled at compile time, and the next at run time
        if not is_value:
            norm_ptr = key_norm_ptr
            if is_query:
                norm_ptr = query_norm_ptr
            scale = tl.rsqrt(tl.sum(low * low + high * high, 0) / DIM + eps)
            low *= scale * tl.load(norm_ptr + dims, inside, 0.0).to(tl.float32)
            high *= scale * tl.load(norm_ptr + DIM // 2 + dims, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + offsets, low * cos - high * sin, inside)
    tl.store(out_ptr + offsets + DIM // 2, high * cos + low * sin, inside)


def add_and_normalise(stream: Tensor, parts: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Add parts [splits, rows, width] to the fp32 residual stream in place, and return its RMS norm."""
    rows, width = stream.shape
    out, block = torch.empty_like(stream, dtype=dtype), triton.next_power_of_2(width)
    _add_and_normalise[(rows,)](
        stream, parts, weight, out, eps, WIDTH=width, PARTS=len(parts), BLOCK=block,
        num_warps=max(1, min(16, block // 128)), **chaining(stream.device),
    )  # fmt: skip
    return out


def finish_heads(
    parts: Tensor,
    rotation: tuple[Tensor, Tensor],
    biases: Sequence[Tensor | None],
    norms: Sequence[Tensor | None],
    eps: float,
    kv_heads: int,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """Query, key and value [rows, heads, 1, head_dim] from their joint product: bias, per-head RMS norm and RoPE."""
    (splits, rows, width), dim = parts.shape, rotation[0].shape[-1]
    heads = width // dim - 2 * kv_heads
    out = parts.new_empty((rows, width // dim, 1, dim), dtype=dtype)
    _finish_heads[rows, width // dim](
        parts, out, *rotation, *biases, *norms, eps, HEADS=heads, KV_HEADS=kv_heads, DIM=dim, PARTS=splits,
        BLOCK=triton.next_power_of_2(dim // 2), num_warps=1, **chaining(parts.device),
    )  # fmt: skip
    return out.split([heads, kv_heads, kv_heads], dim=1)

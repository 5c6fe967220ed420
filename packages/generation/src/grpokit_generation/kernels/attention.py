"""A step's attention over the paged cache, in Triton. A program serves one span's query heads that share a key head.

Keys of this step come from its inputs, and never from the cache, so no program reads what this launch writes.
A line is one query head of one token.
"""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.attention import AttentionLayer
from grpokit_generation.cache import Cache, Pool
from grpokit_generation.kernels.heads import RawHeads, load_rotation, rotated
from grpokit_generation.kernels.pdl import pdl_options, prefetch, wait_for_inputs
from grpokit_generation.kernels.records import PAGE
from grpokit_generation.kernels.residual import sum_parts
from grpokit_generation.kernels.spans import (
    BEGIN,
    END,
    FIRST,
    FRESH,
    NO_WINDOW,
    OFFSET,
    OLDEST,
    QUERIES,
    SLOT,
    SPAN,
    SPLIT,
    SPLITS,
    WIDE_QUERIES,
    divide,
)
from grpokit_generation.rows import RowTable
from grpokit_generation.steps import Step

_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_FRESH_KEYS = tl.constexpr(16)
TILE_BYTES = 2**14  # of keys; it keeps the pipeline inside the 99 KiB of shared memory that the smallest GPUs give
_MERGED = 2**13  # values that the merge reads at once
WARPS, STAGES, EARLY, AHEAD = 4, 5, True, 0


@triton.jit
def _scaled(scores, scale, SOFTCAP: tl.constexpr):
    scores = scores * scale
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh, which triton.language lacks.
    return scores


@triton.jit
def _heads(
    starts, tokens, dims, inside, stride, cos_ptr, sin_ptr, norm_ptr, eps, DIM: tl.constexpr, PARTS: tl.constexpr
):
    """Queries or keys. With `cos_ptr`, they are still the `PARTS` of their matmul."""
    if cos_ptr is None:
        heads = tl.load(starts + dims, inside, 0.0)
    else:
        cos, sin = load_rotation(cos_ptr, sin_ptr, tokens, dims, DIM)
        heads = rotated(starts, dims, inside, stride, cos, sin, norm_ptr, eps, DIM, PARTS)
    return heads


@triton.jit
def _add_keys(query, keys, values, visible, peak, mixed, scale, SOFTCAP: tl.constexpr):
    """One turn of the online softmax. Returns the new peak and sum, the keys' weights, and the earlier ones' decay."""
    scores = _scaled(tl.dot(query, tl.trans(keys), input_precision="ieee"), scale, SOFTCAP)
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
    return new_peak, mixed, weights, decay


@triton.jit
def _merge(parts_ptr, splits, count, dims, DIM: tl.constexpr, LINES: tl.constexpr, AT_ONCE: tl.constexpr):
    """The output of `count` lines, from the parts of their splits, in a fixed order."""
    lines = tl.arange(0, LINES)
    peak, total = tl.full([LINES], -1e30, tl.float32), tl.zeros([LINES], tl.float32)
    mixed = tl.zeros([LINES, dims.shape[0]], tl.float32)
    for start in range(0, splits, AT_ONCE):
        parts = start + tl.arange(0, AT_ONCE)[:, None]
        exists = (parts < splits) & (lines < count)[None, :]
        starts = parts_ptr + (parts * tl.num_programs(0) * LINES + lines[None, :]) * (DIM + 4)
        peaks = tl.load(starts + DIM, exists, -1e30, cache_modifier=".cg")
        totals = tl.load(starts + DIM + 1, exists, 0.0, cache_modifier=".cg")
        inside = exists[:, :, None] & (dims < DIM)[None, None, :]
        sums = tl.load(starts[:, :, None] + dims[None, None, :], inside, 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(peaks, 0))
        weights, decay = tl.exp(peaks - new_peak[None, :]), tl.exp(peak - new_peak)
        mixed = mixed * decay[:, None] + tl.sum(sums * weights[:, :, None], 0)
        total, peak = total * decay + tl.sum(totals * weights, 0), new_peak
    return mixed / total[:, None]


@triton.jit
def _finish(
    out_ptr, parts_ptr, arrivals_ptr, span_ptr, peak, total, mixed, dims,
    GROUP: tl.constexpr, DIM: tl.constexpr, LINES: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """Write the output, or a part of it. The last of its splits to arrive merges the parts."""
    kv_head, kv_heads = tl.program_id(0), tl.num_programs(0)
    first, count, splits = tl.load(span_ptr + FIRST), tl.load(span_ptr + QUERIES) * GROUP, tl.load(span_ptr + SPLITS)
    out_ptr += (first * kv_heads + kv_head) * GROUP * DIM
    lines = tl.arange(0, mixed.shape[0])
    inside = (lines < count)[:, None] & (dims < DIM)[None, :]
    if splits == 1:
        heads = lines // GROUP * kv_heads * GROUP + lines % GROUP
        tl.store(out_ptr + heads[:, None] * DIM + dims[None, :], mixed * (1 / total)[:, None], inside)
    else:
        parts_ptr += (tl.program_id(1) * kv_heads + kv_head) * LINES * (DIM + 4)
        starts = parts_ptr + lines * (DIM + 4)
        tl.store(starts[:, None] + dims[None, :], mixed, inside)
        tl.store(starts + DIM, peak, lines < count)
        tl.store(starts + DIM + 1, total, lines < count)
        tl.debug_barrier()  # One thread then releases what all have written.
        arrivals_ptr += first * kv_heads + kv_head
        if tl.atomic_add(arrivals_ptr, 1, sem="acq_rel") == splits - 1:
            tl.store(arrivals_ptr, 0)
            parts_ptr -= tl.load(span_ptr + SPLIT) * kv_heads * LINES * (DIM + 4)
            merged = _merge(parts_ptr, splits, count, dims, DIM, LINES, AT_ONCE)
            few = tl.arange(0, LINES)[:, None]
            targets = out_ptr + (few // GROUP * kv_heads * GROUP + few % GROUP) * DIM + dims[None, :]
            tl.store(targets, merged, (few < count) & (dims < DIM)[None, :])


@triton.jit(do_not_specialize=["layer", "window", "columns"])
def _attend(
    query_ptr, key_ptr, value_ptr, cos_ptr, sin_ptr, query_norm_ptr, key_norm_ptr, eps,
    query_token_stride, query_head_stride, key_token_stride, key_head_stride, value_token_stride, value_head_stride,
    part_stride, out_ptr, parts_ptr, spans_ptr, arrivals_ptr, addresses_ptr, table_ptr, columns, layer, window, scale,
    DTYPE: tl.constexpr, SOFTCAP: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr,
    WIDE: tl.constexpr, LINES: tl.constexpr, BLOCK_LINES: tl.constexpr, BLOCK_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, AT_ONCE: tl.constexpr, EARLY: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    kv_head, span_ptr = tl.program_id(0), spans_ptr + tl.program_id(1) * SPAN
    if cos_ptr is None:  # Any kernel at all may have come before.
        wait_for_inputs(PDL)
    count, first, offset = tl.load(span_ptr + QUERIES), tl.load(span_ptr + FIRST), tl.load(span_ptr + OFFSET)
    begin, end, fresh = tl.load(span_ptr + BEGIN), tl.load(span_ptr + END), tl.load(span_ptr + FRESH)
    oldest = tl.maximum(tl.load(span_ptr + OLDEST), fresh + offset - window + 1)
    is_last = tl.load(span_ptr + SPLIT) == tl.load(span_ptr + SPLITS) - 1
    table_ptr += tl.load(span_ptr + SLOT).to(tl.int64) * columns
    cache_ptr = tl.multiple_of(tl.load(addresses_ptr + layer).to(tl.pointer_type(DTYPE)), 16) + kv_head * 2 * PAGE * DIM
    page_size = tl.num_programs(0).to(tl.int64) * (2 * PAGE * DIM)
    if count == 0:
        if tl.program_id(1) == 0:  # The next kernel waits only for this one.
            wait_for_inputs(PDL)
        return

    lines, dims = tl.arange(0, BLOCK_LINES)[:, None], tl.arange(0, BLOCK_DIM)
    in_dim = (dims < DIM)[None, :]
    later = tl.minimum(lines // GROUP, count - 1) if WIDE else 0  # tokens after the span's first
    queries = query_ptr + (first + later) * query_token_stride + (kv_head * GROUP + lines % GROUP) * query_head_stride
    in_tile = (lines < count * GROUP) & in_dim
    key_ptr += kv_head * key_head_stride
    value_ptr += kv_head * value_head_stride
    if PDL and AHEAD:
        for ahead in tl.static_range(AHEAD):
            if begin + ahead * PAGE < end:
                piece: tl.constexpr = 2 * PAGE * DIM * DTYPE.primitive_bitwidth // 8
                prefetch(cache_ptr + tl.load(table_ptr + begin // PAGE + ahead) * page_size, 1, 0, piece)

    query, new_key = tl.zeros([BLOCK_LINES, BLOCK_DIM], DTYPE), tl.zeros([BLOCK_DIM], DTYPE)
    new_value = new_key
    peak = tl.full([BLOCK_LINES], -1e30, tl.float32)
    totals = tl.zeros([BLOCK_LINES, BLOCK_KEYS], tl.float32)  # summed after the loop, which spares it a barrier
    mixed = tl.zeros([BLOCK_LINES, BLOCK_DIM], tl.float32)
    if not EARLY:
        wait_for_inputs(PDL)
        query = _heads(
            queries,
            first + later,
            dims[None, :],
            in_tile,
            part_stride,
            cos_ptr,
            sin_ptr,
            query_norm_ptr,
            eps,
            DIM,
            PARTS,
        ).to(DTYPE)
        if not WIDE:
            new_key = _heads(
                key_ptr + first * key_token_stride,
                first,
                dims,
                dims < DIM,
                part_stride,
                cos_ptr,
                sin_ptr,
                key_norm_ptr,
                eps,
                DIM,
                PARTS,
            ).to(DTYPE)
            new_value = sum_parts(value_ptr + first * value_token_stride + dims, dims < DIM, part_stride, PARTS).to(
                DTYPE
            )
    for block in range(begin, tl.maximum(end, begin + 1), BLOCK_KEYS):
        # Triton issues the first loads ahead of the loop, so with the wait in here they overlap the kernel before.
        if EARLY:
            if block == begin:
                wait_for_inputs(PDL)
                query = _heads(
                    queries,
                    first + later,
                    dims[None, :],
                    in_tile,
                    part_stride,
                    cos_ptr,
                    sin_ptr,
                    query_norm_ptr,
                    eps,
                    DIM,
                    PARTS,
                ).to(DTYPE)
                if not WIDE:
                    new_key = _heads(
                        key_ptr + first * key_token_stride,
                        first,
                        dims,
                        dims < DIM,
                        part_stride,
                        cos_ptr,
                        sin_ptr,
                        key_norm_ptr,
                        eps,
                        DIM,
                        PARTS,
                    ).to(DTYPE)
                    new_value = sum_parts(
                        value_ptr + first * value_token_stride + dims, dims < DIM, part_stride, PARTS
                    ).to(DTYPE)
        indices = block + tl.arange(0, BLOCK_KEYS)
        held = (indices >= oldest) & (indices < end)
        tile_ptr = cache_ptr + tl.load(table_ptr + block // PAGE) * page_size + (block - block // PAGE * PAGE) * DIM
        places = tl.arange(0, BLOCK_KEYS)[:, None] * DIM + dims[None, :]
        keys = tl.load(tile_ptr + places, held[:, None] & in_dim, 0.0)
        values = tl.load(tile_ptr + PAGE * DIM + places, held[:, None] & in_dim, 0.0)
        visible = held[None, :]
        if WIDE:
            visible &= indices[None, :] > fresh + offset + later - window
        peak, mixed, weights, decay = _add_keys(query, keys, values, visible, peak, mixed, scale, SOFTCAP)
        totals = totals * decay[:, None] + weights
    total = tl.sum(totals, 1)

    if is_last:  # It adds the row's keys of this step, and stores those of the span's own tokens.
        if WIDE:
            for start in tl.range(tl.maximum(offset - window + 1, 0), offset + count, _FRESH_KEYS, num_stages=1):
                offsets = start + tl.arange(0, _FRESH_KEYS)
                tokens = (first - offset + tl.minimum(offsets, offset + count - 1))[:, None]
                exists = (offsets < offset + count)[:, None] & in_dim
                new_keys = _heads(
                    key_ptr + tokens * key_token_stride,
                    tokens,
                    dims[None, :],
                    exists,
                    part_stride,
                    cos_ptr,
                    sin_ptr,
                    key_norm_ptr,
                    eps,
                    DIM,
                    PARTS,
                ).to(DTYPE)
                new_values = sum_parts(
                    value_ptr + tokens * value_token_stride + dims[None, :], exists, part_stride, PARTS
                ).to(DTYPE)
                stored = fresh + offset - first + tokens
                targets = (
                    cache_ptr + tl.load(table_ptr + stored // PAGE) * page_size + stored % PAGE * DIM + dims[None, :]
                )
                tl.store(targets, new_keys, exists & (tokens >= first))
                tl.store(targets + PAGE * DIM, new_values, exists & (tokens >= first))
                distances = offset + later - offsets[None, :]
                seen = (distances >= 0) & (distances < window)
                peak, mixed, shares, fading = _add_keys(query, new_keys, new_values, seen, peak, mixed, scale, SOFTCAP)
                total = total * fading + tl.sum(shares, 1)
        else:
            target = cache_ptr + tl.load(table_ptr + fresh // PAGE) * page_size + fresh % PAGE * DIM + dims
            tl.store(target, new_key, dims < DIM)
            tl.store(target + PAGE * DIM, new_value, dims < DIM)
            own_score = _scaled(tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1), scale, SOFTCAP)
            top = tl.maximum(peak, own_score)
            earlier, newest = tl.exp(peak - top), tl.exp(own_score - top)
            mixed = mixed * earlier[:, None] + newest[:, None] * new_value.to(tl.float32)[None, :]
            total, peak = total * earlier + newest, top
    _finish(out_ptr, parts_ptr, arrivals_ptr, span_ptr, peak, total, mixed, dims, GROUP, DIM, LINES, AT_ONCE)


class StepAttention:
    """Stores each token's key and value, and attends to its row up to it. Padding touches no page, and gets zeros."""

    def __init__(self, cache: Cache, table: RowTable, step: Step) -> None:
        self._cache = cache
        self._wide = step.wide
        self._spans = {pool: divide(pool, table, step) for pool in cache.pools}
        self._outputs: dict[tuple[Pool, int], Tensor] = {}  # Each layer overwrites the last one's.

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[T, heads, 1, head_dim] -> [T, 1, heads, head_dim]"""
        heads = [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (query, key, value)]
        return self._launch(layer, heads, [None] * 5, 1)

    def from_parts(self, layer: AttentionLayer, raw: RawHeads) -> Tensor:
        """The same for heads that are not finished. The kernel just before it must be their matmul."""
        pool = self._cache.pool_of[layer.number]
        joint = raw.parts[0].unflatten(1, (-1, pool.head_dim))
        heads = joint.split([joint.shape[1] - 2 * pool.kv_heads, pool.kv_heads, pool.kv_heads], dim=1)
        return self._launch(layer, heads, raw[1:], len(raw.parts))

    def _launch(self, layer: AttentionLayer, heads: Sequence[Tensor], finishing: Sequence[Any], summed: int) -> Tensor:
        size, count = heads[0].shape[:2]
        pool, dtype = self._cache.pool_of[layer.number], self._cache.dtype
        spans, dim, group = self._spans[pool], pool.head_dim, count // pool.kv_heads
        if (pool, count) not in self._outputs:
            self._outputs[pool, count] = heads[0].new_zeros((size, 1, count, dim), dtype=dtype)
        output = self._outputs[pool, count]
        lines = triton.next_power_of_2(group * (WIDE_QUERIES if self._wide else 1))
        block_dim = max(16, triton.next_power_of_2(dim))
        # A line's part is its weighted sum, then its peak and its total, padded to 16 bytes.
        parts = output.new_empty((len(spans.table), pool.kv_heads, lines, dim + 4), dtype=torch.float32)
        _attend[pool.kv_heads, len(spans.table)](
            *heads, *finishing, *(stride for tensor in heads for stride in tensor.stride()[:2]),
            size * heads[0].stride(0), output, parts, *spans, self._cache.addresses, pool.table, pool.table.shape[1],
            layer.number, min(layer.window or NO_WINDOW, NO_WINDOW), layer.scale,
            DTYPE=_TYPES[dtype], SOFTCAP=float(layer.softcap or 0), GROUP=group, DIM=dim, PARTS=summed,
            WIDE=self._wide, LINES=lines, BLOCK_LINES=max(16, lines), BLOCK_DIM=block_dim,
            BLOCK_KEYS=min(PAGE.value, max(16, TILE_BYTES // (block_dim * dtype.itemsize))),
            AT_ONCE=min(16, max(1, _MERGED // (lines * block_dim))), EARLY=EARLY, AHEAD=AHEAD,
            num_warps=WARPS, num_stages=STAGES, **pdl_options(output.device), enable_fp_fusion=True,
        )  # fmt: skip
        return output

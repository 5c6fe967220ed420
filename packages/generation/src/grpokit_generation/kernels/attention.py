"""A step's attention over the paged cache, in Triton. A program serves one span's query heads that share a key head.

Keys of this step come from its inputs, so no program reads what this launch writes. A layer that borrows its keys
finds those in the cache too, and writes none.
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
from grpokit_generation.kernels.attention_tiles import attention_tiles, lines_for
from grpokit_generation.kernels.gpu import gpu_of
from grpokit_generation.kernels.heads import RawHeads, load_heads, load_rotation, rotated
from grpokit_generation.kernels.merge import PART_EXTRA, merge
from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.kernels.records import PAGE
from grpokit_generation.kernels.residual import sum_parts
from grpokit_generation.kernels.spans import (
    BEGIN,
    END,
    FIRST,
    FRESH,
    LATER_SPLITS,
    NO_WINDOW,
    OFFSET,
    OLDEST,
    QUERIES,
    SLOT,
    SPAN,
    SPLITS,
    divide,
    queries_a_span,
)
from grpokit_generation.rows import RowTable
from grpokit_generation.steps import Step

_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_FRESH_KEYS = tl.constexpr(16)


@triton.jit
def _scaled(scores, scale, SOFTCAP: tl.constexpr):
    scores = scores * scale
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh, which triton.language lacks.
    return scores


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
def _locate(pages, indices, DIM: tl.constexpr):
    """The keys at these indices of the row. Their values lie `PAGE` vectors further on."""
    cache_ptr, table_ptr, page_size = pages
    return cache_ptr + tl.load(table_ptr + indices // PAGE) * page_size + (indices - indices // PAGE * PAGE) * DIM


@triton.jit
def _own_key(
    target, inputs, token, dims, turn, eps,
    DIM: tl.constexpr, PARTS: tl.constexpr, NORMED: tl.constexpr, BORROWS: tl.constexpr,
):  # fmt: skip
    """The key and the value of a row's one token in this step, whose place in the cache is `target`."""
    key_ptr, key_stride, value_ptr, value_stride, part_stride = inputs
    if BORROWS:
        key, value = tl.load(target, dims < DIM, 0.0), tl.load(target + PAGE * DIM, dims < DIM, 0.0)
    else:
        loaded = load_heads(key_ptr + token * key_stride, dims, dims < DIM, part_stride, DIM, PARTS)
        value = sum_parts(value_ptr + token * value_stride + dims, dims < DIM, part_stride, PARTS)
        key = rotated(loaded, turn, eps, DIM, PARTS, NORMED)
    return key.to(target.dtype.element_ty), value.to(target.dtype.element_ty)


@triton.jit
def _add_own_key(query, key, value, peak, total, mixed, scale, SOFTCAP: tl.constexpr):
    score = _scaled(tl.sum(query.to(tl.float32) * key.to(tl.float32)[None, :], 1), scale, SOFTCAP)
    top = tl.maximum(peak, score)
    earlier, newest = tl.exp(peak - top), tl.exp(score - top)
    return top, total * earlier + newest, mixed * earlier[:, None] + newest[:, None] * value.to(tl.float32)[None, :]


@triton.jit
def _add_sinks(sinks, peak, total, mixed):
    top = tl.maximum(peak, sinks)
    earlier = tl.exp(peak - top)
    return top, total * earlier + tl.exp(sinks - top), mixed * earlier[:, None]


@triton.jit
def _add_fresh_keys(
    query, later, span, pages, inputs, cos_ptr, sin_ptr, norm_ptr, eps, norm_offset, peak, total, mixed, window,
    scale, SOFTCAP: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr, BORROWS: tl.constexpr,
):  # fmt: skip
    """Attend to the row's tokens in this step, up to the span's last, and store those of the span."""
    first, count, offset, fresh = span
    key_ptr, key_stride, value_ptr, value_stride, part_stride = inputs
    dims = tl.arange(0, query.shape[1])[None, :]
    for start in tl.range(tl.maximum(offset - window + 1, 0), offset + count, _FRESH_KEYS, num_stages=1):
        offsets = start + tl.arange(0, _FRESH_KEYS)
        tokens = (first - offset + tl.minimum(offsets, offset + count - 1))[:, None]
        exists = (offsets < offset + count)[:, None] & (dims < DIM)
        targets = _locate(pages, fresh + offset - first + tokens, DIM) + dims
        if BORROWS:
            keys, values = tl.load(targets, exists, 0.0), tl.load(targets + PAGE * DIM, exists, 0.0)
        else:
            turn = load_rotation(cos_ptr, sin_ptr, norm_ptr, norm_offset, tokens, dims, DIM)
            loaded = load_heads(key_ptr + tokens * key_stride, dims, exists, part_stride, DIM, PARTS)
            values = sum_parts(value_ptr + tokens * value_stride + dims, exists, part_stride, PARTS).to(query.dtype)
            keys = rotated(loaded, turn, eps, DIM, PARTS, norm_ptr is not None).to(query.dtype)
            tl.store(targets, keys, exists & (tokens >= first))
            tl.store(targets + PAGE * DIM, values, exists & (tokens >= first))
        distances = offset + later - offsets[None, :]
        visible = (distances >= 0) & (distances < window)
        peak, mixed, weights, decay = _add_keys(query, keys, values, visible, peak, mixed, scale, SOFTCAP)
        total = total * decay + tl.sum(weights, 1)
    return peak, total, mixed


@triton.jit
def _write(
    out_ptr, parts_ptr, first, count, splits, peak, total, mixed,
    GROUP: tl.constexpr, DIM: tl.constexpr, MAX_QUERIES: tl.constexpr,
):  # fmt: skip
    """The output, or one of its parts for `merge`."""
    lines, dims = tl.arange(0, mixed.shape[0]), tl.arange(0, mixed.shape[1])[None, :]
    all_heads = tl.num_programs(0) * GROUP
    heads = lines // GROUP * all_heads + tl.program_id(0) * GROUP + lines % GROUP
    exists = lines < count * GROUP
    inside = exists[:, None] & (dims < DIM)
    if splits == 1:
        tl.store(out_ptr + (first * all_heads + heads)[:, None] * DIM + dims, mixed * (1 / total)[:, None], inside)
    else:
        parts = parts_ptr + (tl.program_id(1) * MAX_QUERIES * all_heads + heads) * (DIM + PART_EXTRA)
        tl.store(parts[:, None] + dims, mixed, inside)
        tl.store(parts + DIM, peak, exists)
        tl.store(parts + DIM + 1, total, exists)


@triton.jit(do_not_specialize=["layer", "window", "columns"])
def _attend(
    query_ptr, key_ptr, value_ptr, cos_ptr, sin_ptr, query_norm_ptr, key_norm_ptr, eps, norm_offset,
    query_stride, query_head_stride, key_stride, key_head_stride, value_stride, value_head_stride, part_stride,
    out_ptr, parts_ptr, spans_ptr, addresses_ptr, table_ptr, columns, layer, window, scale, sinks_ptr,
    DTYPE: tl.constexpr, SOFTCAP: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr,
    MAX_QUERIES: tl.constexpr, LINES: tl.constexpr, BLOCK_DIM: tl.constexpr, KEYS: tl.constexpr,
    BORROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With `PARTS`, the heads are still that many parts of their matmul, which was the kernel before."""
    kv_head, span_ptr = tl.program_id(0), spans_ptr + tl.program_id(1) * SPAN
    if not PARTS:
        wait_for_inputs(PDL)
    count, first, offset = tl.load(span_ptr + QUERIES), tl.load(span_ptr + FIRST), tl.load(span_ptr + OFFSET)
    begin, end, fresh = tl.load(span_ptr + BEGIN), tl.load(span_ptr + END), tl.load(span_ptr + FRESH)
    oldest = tl.maximum(tl.load(span_ptr + OLDEST), fresh + offset - window + 1)
    splits, is_last = tl.load(span_ptr + SPLITS), tl.load(span_ptr + LATER_SPLITS) == 0
    cache_ptr = tl.multiple_of(tl.load(addresses_ptr + layer).to(tl.pointer_type(DTYPE)), 16) + kv_head * 2 * PAGE * DIM
    pages = cache_ptr, table_ptr + tl.load(span_ptr + SLOT) * columns, tl.num_programs(0).to(tl.int64) * 2 * PAGE * DIM
    if count == 0:
        if tl.program_id(1) == 0:  # The next kernel waits only for this one.
            wait_for_inputs(PDL)
        return

    WIDE: tl.constexpr = MAX_QUERIES > 1
    NORMED: tl.constexpr = query_norm_ptr is not None
    lines, dims = tl.arange(0, LINES)[:, None], tl.arange(0, BLOCK_DIM)
    in_dim = dims < DIM
    later = tl.minimum(lines // GROUP, count - 1) if WIDE else 0  # than the span's first token
    queries = query_ptr + (first + later) * query_stride + (kv_head * GROUP + lines % GROUP) * query_head_stride
    in_tile = (lines < count * GROUP) & in_dim[None, :]
    key_ptr += kv_head * key_head_stride
    value_ptr += kv_head * value_head_stride
    inputs = key_ptr, key_stride, value_ptr, value_stride, part_stride
    query_turn = load_rotation(cos_ptr, sin_ptr, query_norm_ptr, norm_offset, first + later, dims[None, :], DIM)
    key_turn = load_rotation(cos_ptr, sin_ptr, key_norm_ptr, norm_offset, first, dims, DIM)
    target = _locate(pages, fresh, DIM) + dims

    query, key = tl.zeros([LINES, BLOCK_DIM], DTYPE), tl.zeros([BLOCK_DIM], DTYPE)
    value = key
    # Triton issues the first loads ahead of the loop, so with the wait inside it they overlap the kernel before. Many
    # queries, or very wide ones, would not fit the registers then.
    WAITS_INSIDE: tl.constexpr = LINES * BLOCK_DIM <= 2048 if WIDE else BLOCK_DIM <= 256
    if not WAITS_INSIDE:
        wait_for_inputs(PDL)
        parts = load_heads(queries, dims[None, :], in_tile, part_stride, DIM, PARTS)
        query = rotated(parts, query_turn, eps, DIM, PARTS, NORMED).to(DTYPE)
    peak, mixed = tl.full([LINES], -1e30, tl.float32), tl.zeros([LINES, BLOCK_DIM], tl.float32)
    totals = tl.zeros([LINES, KEYS], tl.float32)  # summed after the loop, which spares it a barrier
    for block in range(begin, tl.maximum(end, begin + 1), KEYS):
        if WAITS_INSIDE and block == begin:
            wait_for_inputs(PDL)
            loaded = load_heads(queries, dims[None, :], in_tile, part_stride, DIM, PARTS)
            if not WIDE:
                key, value = _own_key(target, inputs, first, dims, key_turn, eps, DIM, PARTS, NORMED, BORROWS)
            query = rotated(loaded, query_turn, eps, DIM, PARTS, NORMED).to(DTYPE)
        indices = block + tl.arange(0, KEYS)
        held = (indices >= oldest) & (indices < end)
        tile = _locate(pages, block, DIM) + tl.arange(0, KEYS)[:, None] * DIM + dims[None, :]
        keys = tl.load(tile, held[:, None] & in_dim[None, :], 0.0)
        values = tl.load(tile + PAGE * DIM, held[:, None] & in_dim[None, :], 0.0)
        visible = held[None, :]
        if WIDE:
            visible &= indices[None, :] > fresh + offset + later - window
        peak, mixed, weights, decay = _add_keys(query, keys, values, visible, peak, mixed, scale, SOFTCAP)
        totals = totals * decay[:, None] + weights
    total = tl.sum(totals, 1)

    if is_last:
        if WIDE:
            peak, total, mixed = _add_fresh_keys(
                query, later, (first, count, offset, fresh), pages, inputs, cos_ptr, sin_ptr, key_norm_ptr, eps,
                norm_offset, peak, total, mixed, window, scale, SOFTCAP, DIM, PARTS, BORROWS,
            )  # fmt: skip
        else:
            if not WAITS_INSIDE:
                key, value = _own_key(target, inputs, first, dims, key_turn, eps, DIM, PARTS, NORMED, BORROWS)
            if not BORROWS:
                tl.store(target, key, in_dim)
                tl.store(target + PAGE * DIM, value, in_dim)
            peak, total, mixed = _add_own_key(query, key, value, peak, total, mixed, scale, SOFTCAP)
        if sinks_ptr is not None:  # in one split only, so that `merge` counts them once
            sinks = tl.load(sinks_ptr + kv_head * GROUP + tl.arange(0, LINES) % GROUP).to(tl.float32)
            peak, total, mixed = _add_sinks(sinks, peak, total, mixed)
    _write(out_ptr, parts_ptr, first, count, splits, peak, total, mixed, GROUP, DIM, MAX_QUERIES)


class StepAttention:
    """Stores each token's key and value, and attends to its row up to it. Padding touches no page, and gets zeros."""

    def __init__(self, cache: Cache, table: RowTable, step: Step) -> None:
        self._cache = cache
        self._step = step
        self._spans = {pool: divide(pool, table, step) for pool in cache.key_pools}
        self._outputs: dict[tuple[Pool, int], Tensor] = {}  # Each layer overwrites the last one's.

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[T, heads, 1, head_dim] -> [T, 1, heads, head_dim]"""
        heads = [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (query, key, value)]
        return self._launch(layer, heads, [None] * 6, 0)

    def from_parts(self, layer: AttentionLayer, raw: RawHeads) -> Tensor:
        """The same for heads that are not finished. The kernel just before it must be their matmul.

        A layer that borrows its keys gives only queries.
        """
        pool = self._cache.pool_of[layer.number]
        joint = raw.parts[0].unflatten(1, (-1, pool.head_dim))
        if self._cache.borrows(layer.number):
            return self._launch(layer, [joint] * 3, raw[1:], len(raw.parts))
        heads = joint.split([joint.shape[1] - 2 * pool.kv_heads, pool.kv_heads, pool.kv_heads], dim=1)
        return self._launch(layer, heads, raw[1:], len(raw.parts))

    def _launch(self, layer: AttentionLayer, heads: Sequence[Tensor], finishing: Sequence[Any], summed: int) -> Tensor:
        size, count = heads[0].shape[:2]
        pool, dtype = self._cache.pool_of[layer.number], self._cache.dtype
        spans, dim, group = self._spans[pool], pool.head_dim, count // pool.kv_heads
        if (pool, count) not in self._outputs:
            self._outputs[pool, count] = heads[0].new_zeros((size, 1, count, dim), dtype=dtype)
        output = self._outputs[pool, count]
        queries = queries_a_span(pool, self._step)
        lines = lines_for(group, queries)
        block_dim = max(16, triton.next_power_of_2(dim))
        parts = output.new_empty((len(spans.table), queries, count, dim + PART_EXTRA.value), dtype=torch.float32)
        _attend[pool.kv_heads, len(spans.table)](
            *heads, *finishing, *(stride for tensor in heads for stride in tensor.stride()[:2]),
            size * heads[0].stride(0), output, parts, spans.table, self._cache.addresses, pool.table,
            pool.table.shape[1], layer.number, min(layer.window or NO_WINDOW, NO_WINDOW), layer.scale, layer.sinks,
            DTYPE=_TYPES[dtype], SOFTCAP=float(layer.softcap or 0), GROUP=group, DIM=dim, PARTS=summed,
            MAX_QUERIES=queries, LINES=lines, BLOCK_DIM=block_dim, BORROWS=self._cache.borrows(layer.number),
            **attention_tiles(lines, block_dim, dtype.itemsize, gpu_of(output.device)),
            **pdl_options(output.device), enable_fp_fusion=True,
        )  # fmt: skip
        merge(parts, spans.splits, self._step.offsets, output)
        return output

"""Decode attention in Triton. A program serves one row's query heads that share a key head, over a span of keys."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.attention import Layer
from grpokit_generation.cache import Cache
from grpokit_generation.kernels.chaining import chaining, wait_for_inputs
from grpokit_generation.rows import Rows

MAX_SPLITS = 16
_NO_WINDOW = 2**30
_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _scaled(scores, scale, SOFTCAP: tl.constexpr):
    scores = scores * scale
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh, which triton.language lacks.
    return scores


@triton.jit(do_not_specialize=["layer", "window"])
def _attend(
    query_ptr, key_ptr, value_ptr, out_ptr, stats_ptr, header_ptr,
    position_ptr, prompt_start_ptr, prompt_length_ptr, own_start_ptr, done_ptr,
    query_row_stride, query_head_stride, key_row_stride, key_head_stride, value_row_stride, value_head_stride,
    layer, window, scale,
    DTYPE: tl.constexpr, SOFTCAP: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SPLIT: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    members, dims = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_DIM)
    heads = kv_head * GROUP + members
    in_dim = dims < DIM
    in_tile = (members < GROUP)[:, None] & in_dim[None, :]

    wait_for_inputs(CHAINED)
    live = tl.load(done_ptr + row) == 0
    position = tl.load(position_ptr + row).to(tl.int32)
    prompt_length = tl.load(prompt_length_ptr + row).to(tl.int32)
    prompt_start = tl.load(prompt_start_ptr + row)
    own_offset = tl.load(own_start_ptr + row) - prompt_length
    base = tl.multiple_of(tl.load(header_ptr).to(tl.pointer_type(DTYPE)), 16)
    plane = tl.load(header_ptr + 1) * DIM
    keys_ptr = base + (2 * layer * kv_heads + kv_head) * plane
    values_ptr = keys_ptr + kv_heads * plane

    query_offsets = row * query_row_stride + heads[:, None] * query_head_stride + dims[None, :]
    query = tl.load(query_ptr + query_offsets, in_tile, 0.0).to(DTYPE)
    new_key = tl.load(key_ptr + row * key_row_stride + kv_head * key_head_stride + dims, in_dim, 0.0).to(DTYPE)
    new_value = tl.load(value_ptr + row * value_row_stride + kv_head * value_head_stride + dims, in_dim, 0.0).to(DTYPE)

    # The first split stores the new token and starts from it, so no program reads a slot that this launch writes.
    first = split == 0
    if live & first:
        tl.store(keys_ptr + (own_offset + position) * DIM + dims, new_key, in_dim)
        tl.store(values_ptr + (own_offset + position) * DIM + dims, new_value, in_dim)
    own_score = _scaled(tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1), scale, SOFTCAP)
    peak = tl.where(first, own_score, float("-inf"))
    total = tl.zeros([BLOCK_GROUP], tl.float32) + tl.where(first, 1.0, 0.0)
    mixed = tl.zeros([BLOCK_GROUP, BLOCK_DIM], tl.float32) + tl.where(first, new_value.to(tl.float32), 0.0)[None, :]

    oldest = tl.maximum(position - window + 1, 0)
    span = tl.cdiv(tl.cdiv(position - oldest, splits), BLOCK_KEYS) * BLOCK_KEYS
    begin = oldest + split * span
    end = tl.where(live, tl.minimum(begin + span, position), begin)
    for block in range(begin, end, BLOCK_KEYS):
        tokens = block + tl.arange(0, BLOCK_KEYS)
        visible = tokens < end
        slots = tl.where(tokens < prompt_length, prompt_start, own_offset) + tokens
        offsets = slots[:, None] * DIM + dims[None, :]
        keys = tl.load(keys_ptr + offsets, visible[:, None] & in_dim[None, :], 0.0)
        values = tl.load(values_ptr + offsets, visible[:, None] & in_dim[None, :], 0.0)
        scores = _scaled(tl.dot(query, tl.trans(keys), input_precision="ieee"), scale, SOFTCAP)
        scores = tl.where(visible[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(DTYPE), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    parts = (row * kv_heads * GROUP + heads) * splits + split
    if SPLIT:
        tl.store(stats_ptr + 2 * parts, peak, members < GROUP)
        tl.store(stats_ptr + 2 * parts + 1, total, members < GROUP)
    else:
        mixed = mixed / total[:, None]
    tl.store(out_ptr + parts[:, None] * DIM + dims[None, :], mixed, in_tile)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts_ptr, stats_ptr, out_ptr, splits,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(CHAINED)
    head = tl.program_id(0)
    dims = tl.arange(0, BLOCK_DIM)
    parts = head * splits + tl.arange(0, BLOCK)
    present = tl.arange(0, BLOCK) < splits
    peaks = tl.load(stats_ptr + 2 * parts, present, float("-inf"))
    totals = tl.load(stats_ptr + 2 * parts + 1, present, 0.0)
    mixed = tl.load(parts_ptr + parts[:, None] * DIM + dims[None, :], present[:, None] & (dims < DIM)[None, :], 0.0)
    weights = tl.exp(peaks - tl.max(peaks, 0))
    tl.store(out_ptr + head * DIM + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(totals * weights, 0), dims < DIM)


@cache
def _programs_that_fill(device: torch.device) -> int:
    return 2 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


class DecodeAttention:
    """Stores each row's new key and value, and attends to its prompt and itself. Rows that are done touch no slot."""

    def __init__(self, cache: Cache, rows: Rows, splits: int | None = None) -> None:
        self._cache = cache
        self._rows = rows
        programs = len(rows.position) * cache.shape.kv_heads
        self._splits = splits or max(1, min(MAX_SPLITS, _programs_that_fill(cache.header.device) // programs))

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[rows, heads, 1, head_dim] -> [rows, 1, heads, head_dim]"""
        query, key, value = (tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (query, key, value))
        (size, heads, _, dim), kv_heads = query.shape, key.shape[1]
        rows, splits, dtype = self._rows, self._splits, self._cache.dtype
        output = query.new_empty((size, 1, heads, dim), dtype=dtype)
        parts = query.new_empty((size, heads, splits, dim), dtype=torch.float32) if splits > 1 else output
        stats = query.new_empty((size, heads, splits, 2), dtype=torch.float32) if splits > 1 else None
        block_dim = max(16, triton.next_power_of_2(dim))
        _attend[size, kv_heads, splits](
            query, key, value, parts, stats, self._cache.header,
            rows.position, rows.prompt_start, rows.prompt_length, rows.own_start, rows.done,
            *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
            layer.number, min(layer.window or _NO_WINDOW, _NO_WINDOW), layer.scale,
            DTYPE=_TYPES[dtype], SOFTCAP=float(layer.softcap or 0), GROUP=heads // kv_heads, DIM=dim, SPLIT=splits > 1,
            BLOCK_GROUP=max(16, triton.next_power_of_2(heads // kv_heads)), BLOCK_DIM=block_dim,
            # Tiles of 16 KiB keep the pipeline inside the 99 KiB of shared memory that the smallest GPUs give.
            BLOCK_KEYS=max(16, min(64, 2**14 // (block_dim * dtype.itemsize))), num_warps=4, num_stages=3,
            **chaining(query.device),
        )  # fmt: skip
        if splits > 1:
            _merge[(size * heads,)](
                parts,
                stats,
                output,
                splits,
                DIM=dim,
                BLOCK_DIM=block_dim,
                BLOCK=MAX_SPLITS,
                num_warps=1,
                **chaining(query.device),
            )
        return output

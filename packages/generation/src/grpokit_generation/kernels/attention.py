"""Decode attention in Triton. A program serves one row's query heads that share a key head, over a span of keys."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.attention import AttentionLayer
from grpokit_generation.cache import Cache
from grpokit_generation.kernels.gpu import Gpu, gpu_of
from grpokit_generation.kernels.heads import RawHeads, load_rotation, rotated
from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.kernels.residual import sum_parts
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
    query_ptr, key_ptr, value_ptr, cos_ptr, sin_ptr, query_norm_ptr, key_norm_ptr, eps,
    query_row_stride, query_head_stride, key_row_stride, key_head_stride, value_row_stride, value_head_stride,
    out_ptr, stats_ptr, header_ptr, position_ptr, prompt_start_ptr, prompt_length_ptr, own_start_ptr, done_ptr,
    layer, window, scale,
    DTYPE: tl.constexpr, SOFTCAP: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With `cos_ptr`, the heads are still the `PARTS` of their matmul. With `stats_ptr`, `_merge` must follow."""
    split, kv_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits, kv_heads = tl.num_programs(0), tl.num_programs(1)
    members, dims = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_DIM)
    heads = kv_head * GROUP + members
    in_dim = dims < DIM
    in_tile = (members < GROUP)[:, None] & in_dim[None, :]

    if cos_ptr is None:  # Any kernel at all may have come before.
        wait_for_inputs(PDL)
    live = tl.load(done_ptr + row) == 0
    position = tl.load(position_ptr + row).to(tl.int32)
    prompt_length = tl.load(prompt_length_ptr + row).to(tl.int32)
    prompt_start = tl.load(prompt_start_ptr + row).to(tl.int32)
    own_offset = tl.load(own_start_ptr + row).to(tl.int32) - prompt_length
    base = tl.multiple_of(tl.load(header_ptr).to(tl.pointer_type(DTYPE)), 16)
    plane = tl.load(header_ptr + 1) * DIM
    keys_ptr = base + (2 * layer * kv_heads + kv_head) * plane
    values_ptr = keys_ptr + kv_heads * plane
    oldest = tl.maximum(position - window + 1, 0)
    span = tl.cdiv(tl.cdiv(position - oldest, splits), 16) * 16
    begin = oldest + split * span
    end = tl.where(live, tl.minimum(begin + span, position), begin)

    queries = query_ptr + row * query_row_stride + heads[:, None] * query_head_stride
    key_ptr += row * key_row_stride + kv_head * key_head_stride
    value_ptr += row * value_row_stride + kv_head * value_head_stride
    stride = tl.num_programs(2) * query_row_stride
    if cos_ptr is not None:
        cos, sin = load_rotation(cos_ptr, sin_ptr, row, dims, DIM)

    query, new_key = tl.zeros([BLOCK_GROUP, BLOCK_DIM], DTYPE), tl.zeros([BLOCK_DIM], DTYPE)
    new_value = new_key
    peak = tl.full([BLOCK_GROUP], -1e30, tl.float32)
    totals = tl.zeros([BLOCK_GROUP, BLOCK_KEYS], tl.float32)  # summed after the loop, which spares it a barrier
    mixed = tl.zeros([BLOCK_GROUP, BLOCK_DIM], tl.float32)
    for block in range(begin, tl.maximum(end, begin + 1), BLOCK_KEYS):
        # Triton issues the first loads ahead of the loop, so with the wait in here they overlap the kernel before.
        if block == begin:
            if cos_ptr is None:
                query = tl.load(queries + dims[None, :], in_tile, 0.0).to(DTYPE)
                new_key = tl.load(key_ptr + dims, in_dim, 0.0).to(DTYPE)
                new_value = tl.load(value_ptr + dims, in_dim, 0.0).to(DTYPE)
            else:
                wait_for_inputs(PDL)
                turned = rotated(queries, dims[None, :], in_tile, stride, cos, sin, query_norm_ptr, eps, DIM, PARTS)
                query = turned.to(DTYPE)
                new_key = rotated(key_ptr, dims, in_dim, stride, cos, sin, key_norm_ptr, eps, DIM, PARTS).to(DTYPE)
                new_value = sum_parts(value_ptr + dims, in_dim, stride, PARTS).to(DTYPE)
        tokens = block + tl.arange(0, BLOCK_KEYS)
        visible = tokens < end
        slots = tl.where(tokens < prompt_length, prompt_start, own_offset) + tokens
        offsets = slots.to(tl.int64)[:, None] * DIM + dims[None, :]
        keys = tl.load(keys_ptr + offsets, visible[:, None] & in_dim[None, :], 0.0)
        values = tl.load(values_ptr + offsets, visible[:, None] & in_dim[None, :], 0.0)
        scores = _scaled(tl.dot(query, tl.trans(keys), input_precision="ieee"), scale, SOFTCAP)
        scores = tl.where(visible[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)[:, None]
        totals = totals * decay + weights
        mixed = tl.dot(weights.to(DTYPE), values, mixed * decay, input_precision="ieee")
        peak = new_peak
    total = tl.sum(totals, 1)

    # The last split stores the new token and adds it from registers, so no program reads what this launch writes.
    if split == splits - 1:
        if live:
            stored = (own_offset + position).to(tl.int64) * DIM + dims
            tl.store(keys_ptr + stored, new_key, in_dim)
            tl.store(values_ptr + stored, new_value, in_dim)
        own_score = _scaled(tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1), scale, SOFTCAP)
        top = tl.maximum(peak, own_score)
        earlier, newest = tl.exp(peak - top), tl.exp(own_score - top)
        mixed = mixed * earlier[:, None] + newest[:, None] * new_value.to(tl.float32)[None, :]
        total, peak = total * earlier + newest, top

    parts = (row * kv_heads * GROUP + heads) * splits + split
    if stats_ptr is None:
        mixed = mixed * (1 / total)[:, None]
    else:
        tl.store(stats_ptr + 2 * parts, peak, members < GROUP)
        tl.store(stats_ptr + 2 * parts + 1, total, members < GROUP)
    tl.store(out_ptr + parts[:, None] * DIM + dims[None, :], mixed, in_tile)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts_ptr, stats_ptr, out_ptr, splits,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    head = tl.program_id(0)
    dims = tl.arange(0, BLOCK_DIM)
    parts = head * splits + tl.arange(0, BLOCK)
    present = tl.arange(0, BLOCK) < splits
    peaks = tl.load(stats_ptr + 2 * parts, present, float("-inf"))
    totals = tl.load(stats_ptr + 2 * parts + 1, present, 0.0)
    mixed = tl.load(parts_ptr + parts[:, None] * DIM + dims[None, :], present[:, None] & (dims < DIM)[None, :], 0.0)
    weights = tl.exp(peaks - tl.max(peaks, 0))
    tl.store(out_ptr + head * DIM + dims, tl.sum(mixed * weights[:, None], 0) / tl.sum(totals * weights, 0), dims < DIM)


class Schedule(NamedTuple):
    splits: int  # of a row's keys
    tile_bytes: int  # of keys, in one turn of the loop
    warps: int
    stages: int


def choose_schedule(programs: int, long_rows: bool, gpu: Gpu) -> Schedule:
    """Rows are split until the GPU is full. Short ones that nearly fill it do better without the merge."""
    if gpu.roomy and not long_rows and 0.75 * gpu.sms < programs <= gpu.sms:
        return Schedule(1, 2**15, 8, 3)
    wanted = gpu.sms * (1.5 if gpu.roomy and not long_rows else 2)
    # Tiles of 16 KiB keep the pipeline inside the 99 KiB of shared memory that the smallest GPUs give.
    return Schedule(max(1, min(MAX_SPLITS, int(wanted // programs))), 2**14, 4, 3)


class DecodeAttention:
    """Stores each row's new key and value, and attends to its prompt and itself. Rows that are done touch no slot."""

    def __init__(self, cache: Cache, rows: Rows, splits: int | None = None) -> None:
        self._cache = cache
        self._rows = rows
        programs = len(rows.position) * cache.shape.kv_heads
        schedule = choose_schedule(programs, cache.has_had_long_rows, gpu_of(cache.header.device))
        self._schedule = schedule._replace(splits=splits or schedule.splits)

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[rows, heads, 1, head_dim] -> [rows, 1, heads, head_dim]"""
        heads = [tensor if tensor.stride(3) == 1 else tensor.contiguous() for tensor in (query, key, value)]
        return self._launch(layer, heads, [None] * 5, 1)

    def from_parts(self, layer: AttentionLayer, raw: RawHeads) -> Tensor:
        """The same for heads that are not finished. The kernel just before it must be their matmul."""
        _, kv_heads, dim = self._cache.shape
        joint = raw.parts[0].unflatten(1, (-1, dim))
        heads = joint.split([joint.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        return self._launch(layer, heads, raw[1:], len(raw.parts))

    def _launch(self, layer: AttentionLayer, heads: Sequence[Tensor], finishing: Sequence[Any], summed: int) -> Tensor:
        size, count = heads[0].shape[:2]
        _, kv_heads, dim = self._cache.shape
        splits, tile_bytes, warps, stages = self._schedule
        rows = self._rows
        dtype = self._cache.dtype
        output = heads[0].new_empty((size, 1, count, dim), dtype=dtype)
        parts, stats = output, None
        if splits > 1:
            parts = output.new_empty((size, count, splits, dim), dtype=torch.float32)
            stats = output.new_empty((size, count, splits, 2), dtype=torch.float32)
        block_dim = max(16, triton.next_power_of_2(dim))
        options = pdl_options(output.device)
        _attend[splits, kv_heads, size](
            *heads, *finishing, *(stride for tensor in heads for stride in tensor.stride()[:2]),
            parts, stats, self._cache.header,
            rows.position, rows.prompt_start, rows.prompt_length, rows.own_start, rows.done,
            layer.number, min(layer.window or _NO_WINDOW, _NO_WINDOW), layer.scale,
            DTYPE=_TYPES[dtype], SOFTCAP=float(layer.softcap or 0), GROUP=count // kv_heads, DIM=dim, PARTS=summed,
            BLOCK_GROUP=max(16, triton.next_power_of_2(count // kv_heads)), BLOCK_DIM=block_dim,
            BLOCK_KEYS=max(16, tile_bytes // max(256, block_dim * dtype.itemsize)),
            num_warps=warps, num_stages=stages, **options, enable_fp_fusion=True,
        )  # fmt: skip
        if splits > 1:
            _merge[(size * count,)](
                parts, stats, output, splits, DIM=dim, BLOCK_DIM=block_dim, BLOCK=triton.next_power_of_2(splits),
                num_warps=1, **options, enable_fp_fusion=True,
            )  # fmt: skip
        return output

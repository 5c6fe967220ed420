"""How a step's attention is divided among programs. It is decided on the device, once for all layers of a pool.

Rows end, and differ in length, while a graph replays. So a fixed grid of programs reads its work from a table: each
span is a few tokens of one row, and a run of that row's pages.
"""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.cache import Pool
from grpokit_generation.kernels.attention_tiles import FEWEST_WIDE_QUERIES
from grpokit_generation.kernels.gpu import gpu_of
from grpokit_generation.kernels.records import MAX_DRAFT, PAGE, RECORD, SHARED
from grpokit_generation.rows import RowTable
from grpokit_generation.steps import Step

# A span's fields. An index counts the tokens of a row's pages, from the start of its page table.
FIRST = tl.constexpr(0)  # of its tokens, in the step
QUERIES = tl.constexpr(1)  # how many tokens; 0 for no work
OFFSET = tl.constexpr(2)  # of the first, among its row's tokens in the step
SLOT = tl.constexpr(3)
OLDEST = tl.constexpr(4)  # the index of the prompt's first token
FRESH = tl.constexpr(5)  # the index of the row's first token in the step
BEGIN = tl.constexpr(6)  # the indices that it reads
END = tl.constexpr(7)
LATER_SPLITS = tl.constexpr(8)  # The spans of the same tokens adjoin.
SPLITS = tl.constexpr(9)
SPAN = tl.constexpr(16)

NO_WINDOW = 2**30
_MAX_SPLITS = tl.constexpr(32)
_BLOCK = tl.constexpr(256)
# Costs, in the time that one program takes for a page. They and the next two are fitted to an H100.
_START_COST = tl.constexpr(2.0)
_MERGE_COST = tl.constexpr(1.0)
_RESIDENT = tl.constexpr(2)  # programs on an SM
_SATURATING = tl.constexpr(1.5)  # programs an SM that use all the memory's bandwidth
_PROGRAMS_AN_SM = 6  # in the grid, unless the step has more tokens


class Spans(NamedTuple):
    table: Tensor  # [spans, SPAN]
    splits: Tensor  # [T, 3]: the first span that starts with each token, how many do, and how many tokens they have


@triton.jit
def _best_length(pages, present, kv_heads, capacity, sms):
    """Pages a span, such that the last program ends soonest. Each candidate cuts the longest row evenly."""
    resident, saturating = _RESIDENT * sms, _SATURATING * sms.to(tl.float32)
    cuts = 1 + tl.arange(0, _MAX_SPLITS)
    lengths = tl.cdiv(tl.maximum(tl.max(pages, 0), 1), cuts)
    spans = tl.sum(tl.where(present[None, :], tl.cdiv(tl.maximum(pages, 1)[None, :], lengths[:, None]), 0), 1)
    programs = spans * kv_heads
    longest = lengths + _START_COST
    reading = (tl.sum(pages, 0) * kv_heads + programs * _START_COST) / saturating
    last_wave = (programs + resident - 1) % resident + 1
    costs = tl.maximum(reading + longest * tl.maximum(1 - last_wave / saturating, 0), longest)
    costs = tl.where(spans <= capacity, costs + tl.where(cuts > 1, _MERGE_COST, 0), float("inf"))
    return tl.sum(tl.where(cuts == 1 + tl.argmin(costs, 0), lengths, 0), 0)


@triton.jit(do_not_specialize=["size", "window", "kv_heads", "capacity", "sms"])
def _divide(
    slots_ptr, offsets_ptr, widths_ptr, numbers_ptr, size, records_ptr, spans_ptr, splits_ptr,
    window, kv_heads, capacity, sms,
    MAX_QUERIES: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    tokens = tl.arange(0, TOKENS)
    slots = tl.load(slots_ptr + tokens, tokens < size, 0).to(tl.int32)
    offsets = tl.load(offsets_ptr + tokens, tokens < size, 0).to(tl.int32)
    widths = tl.load(widths_ptr + tokens, tokens < size, 0).to(tl.int32)
    numbers = tl.load(numbers_ptr + tokens, tokens < size, 0).to(tl.int32)
    shared = tl.load(records_ptr + slots * RECORD + SHARED)
    present = (widths > 0) & (offsets % MAX_QUERIES == 0)
    own = tl.cdiv(shared, PAGE) * PAGE
    fresh = own + numbers - offsets
    first_page = tl.maximum(own - shared, own + numbers - window + 1) // PAGE
    pages = tl.where(present, tl.maximum(tl.cdiv(fresh, PAGE) - first_page, 0), 0)

    length = _best_length(pages, present, kv_heads, capacity, sms)
    splits = tl.where(present, tl.cdiv(tl.maximum(pages, 1), length), 0)
    each = tl.cdiv(pages, tl.maximum(splits, 1))
    firsts, queries = tl.cumsum(splits, 0) - splits, tl.minimum(widths - offsets, MAX_QUERIES)
    tl.store(splits_ptr + 3 * tokens, firsts, tokens < size)
    tl.store(splits_ptr + 3 * tokens + 1, splits, tokens < size)
    tl.store(splits_ptr + 3 * tokens + 2, queries, tokens < size)
    for split in range(tl.max(splits, 0)):
        spans, exists = spans_ptr + (firsts + split) * SPAN, split < splits
        begin = (first_page + split * each) * PAGE
        tl.store(spans + FIRST, tokens, exists)
        tl.store(spans + QUERIES, queries, exists)
        tl.store(spans + OFFSET, offsets, exists)
        tl.store(spans + SLOT, slots, exists)
        tl.store(spans + OLDEST, own - shared, exists)
        tl.store(spans + FRESH, fresh, exists)
        tl.store(spans + BEGIN, begin, exists)
        tl.store(spans + END, tl.minimum(begin + each * PAGE, fresh), exists)
        tl.store(spans + LATER_SPLITS, splits - 1 - split, exists)
        tl.store(spans + SPLITS, splits, exists)
    for start in range(tl.sum(splits, 0), capacity, _BLOCK):
        unused = start + tl.arange(0, _BLOCK)
        tl.store(spans_ptr + unused * SPAN + QUERIES, 0, unused < capacity)


def queries_a_span(pool: Pool, step: Step) -> int:
    """A token with all its drafts, unless their heads are too wide for one program's registers."""
    if not step.wide:
        return 1
    has_room = pool.head_dim <= 256 and gpu_of(step.slots.device).tensor_cores
    return 1 + MAX_DRAFT.value if has_room else FEWEST_WIDE_QUERIES


def divide(pool: Pool, table: RowTable, step: Step) -> Spans:
    size, device = len(step.slots), step.slots.device
    sms = gpu_of(device).sms
    capacity = max(size, _PROGRAMS_AN_SM * sms // pool.kv_heads)
    spans = Spans(
        torch.empty(capacity, SPAN.value, dtype=torch.int32, device=device),
        torch.empty(size, 3, dtype=torch.int32, device=device),
    )
    block = max(128, triton.next_power_of_2(size))
    _divide[(1,)](
        step.slots, step.offsets, step.widths, step.numbers, size, table.records, *spans,
        min(pool.shape.window or NO_WINDOW, NO_WINDOW), pool.kv_heads, capacity, sms,
        MAX_QUERIES=queries_a_span(pool, step), TOKENS=block, num_warps=min(16, block // 32),
        enable_fp_fusion=True,
    )  # fmt: skip
    return spans

"""The two ends of a step in Triton: find each row's next tokens, and append those that were drawn."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.kernels.records import (
    CONTEXT,
    COUNT,
    DONE,
    DRAFTED,
    FED,
    GUESSED,
    HITS,
    LOGPROBS,
    MAX_DRAFT,
    RECENT,
    RECORD,
    SHARED,
    TOKENS,
    TRIES,
)
from grpokit_generation.kernels.sampling import draw
from grpokit_generation.rows import RowTable
from grpokit_generation.steps import Step

_BLOCK = tl.constexpr(128)


@triton.jit(do_not_specialize=["size", "text_width", "max_new_tokens"])
def _locate(layout_ptr, out_ptr, size, stride, records_ptr, text_ptr, text_width, max_new_tokens):
    index = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    inside = index < size
    slots = tl.load(layout_ptr + index, inside, 0)
    offsets = tl.load(layout_ptr + size + index, inside, 0)
    records = records_ptr + slots * RECORD
    fed = tl.load(records + FED)
    widths = tl.minimum(tl.load(layout_ptr + 2 * size + index, inside, 0), max_new_tokens - fed)
    live = (tl.load(records + DONE) == 0) & (offsets < widths)
    numbers = tl.where(live, fed + offsets, 0)
    tl.store(out_ptr + index, tl.where(live, widths, 0), inside)
    tl.store(out_ptr + stride + index, numbers, inside)
    tl.store(out_ptr + 2 * stride + index, tl.load(text_ptr + slots * text_width + CONTEXT - 1 + numbers), inside)
    tl.store(out_ptr + 3 * stride + index, tl.where(live, tl.load(records + SHARED) + numbers, 0), inside)


def locate(table: RowTable, layout: Tensor, wide: bool) -> Step:
    slots, offsets, _ = layout
    found = layout.new_empty((4, len(slots) + len(slots) % 2))  # Each vector starts at a multiple of 16 bytes.
    _locate[(triton.cdiv(len(slots), _BLOCK.value),)](
        layout, found, len(slots), found.stride(0), table.records, table.text, table.text.shape[1],
        table.config.max_new_tokens, enable_fp_fusion=True,
    )  # fmt: skip
    widths, numbers, tokens, positions = found[:, : len(slots)]
    return Step(slots, offsets, widths, numbers, tokens, positions, wide)


@triton.jit(do_not_specialize=["size", "text_width", "max_new_tokens", "vocab"])
def _append(
    slots_ptr, offsets_ptr, widths_ptr, size, tokens_ptr, logprobs_ptr,
    records_ptr, text_ptr, text_width, seen_ptr, is_stop_ptr, max_new_tokens, vocab,
    WIDE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A row's first token does the work for the whole row."""
    index = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    slots = tl.load(slots_ptr + index, index < size, 0)
    widths = tl.load(widths_ptr + index, index < size, 0).to(tl.int32)
    first = (widths > 0) & (tl.load(offsets_ptr + index, index < size, 1) == 0)
    records, texts = records_ptr + slots * RECORD, text_ptr + slots * text_width + CONTEXT
    fed, count = tl.load(records + FED), tl.load(records + COUNT)
    tried, tries, hits = tl.load(records + DRAFTED) == count, tl.load(records + TRIES), tl.load(records + HITS)
    wait_for_inputs(PDL)

    going, newest = first, count
    for depth in tl.static_range(1 + MAX_DRAFT * WIDE):
        number = newest + depth
        drawn = first & (number - fed < widths)
        going &= drawn
        token = tl.load(tokens_ptr + index + number - fed, drawn, 0)
        logprob = tl.load(logprobs_ptr + index + number - fed, drawn, 0.0)
        hit = tl.load(texts + number, drawn, -1) == token
        done = (tl.load(is_stop_ptr + token) != 0) | (number + 1 == max_new_tokens)
        tl.debug_barrier()  # Every thread has read what the next lines overwrite.
        tl.store(texts + number, token, drawn)
        tl.store(records + TOKENS + number % RECENT, token, going)
        tl.store(records + LOGPROBS + number % RECENT, logprob.to(tl.int32, bitcast=True), going)
        tl.store(records + DONE, 1, going & done)
        if seen_ptr is not None:
            tl.store(seen_ptr + slots * vocab + token, 1, going)
        if depth == 0:
            tl.store(records + TRIES, tries + 1, going & tried)
            tl.store(records + HITS, hits + 1, going & tried & hit)
        count += going.to(tl.int32)
        going &= hit & ~done
    tl.store(records + COUNT, count, first)
    tl.store(records + GUESSED, fed + widths, first)
    tl.store(records + FED, tl.minimum(fed + widths, count), first)


def advance(table: RowTable, step: Step, logits: Tensor) -> None:
    size, vocab = logits.shape
    tokens, logprobs = draw(table, step, logits)
    seen = None if table.seen is None else table.seen.view(torch.uint8)
    _append[(triton.cdiv(size, _BLOCK.value),)](
        step.slots, step.offsets, step.widths, size, tokens, logprobs,
        table.records, table.text, table.text.shape[1], seen, table.is_stop.view(torch.uint8),
        table.config.max_new_tokens, vocab,
        WIDE=int(step.wide), num_warps=4, **pdl_options(logits.device), enable_fp_fusion=True,
    )  # fmt: skip

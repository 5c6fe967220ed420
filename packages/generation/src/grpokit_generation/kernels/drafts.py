"""Guesses of each row's next tokens in Triton, by the method that `drafts` describes."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation import drafts
from grpokit_generation.kernels.records import (
    CONTEXT,
    COUNT,
    DONE,
    DRAFTED,
    GROUP,
    GUESSED,
    MAX_DRAFT,
    MAX_ROWS,
    RECORD,
)
from grpokit_generation.rows import RowTable

_SOURCES = tl.constexpr(drafts.SOURCES)
_LONGEST_MATCH = tl.constexpr(drafts.LONGEST_MATCH)
_GOOD_MATCH = tl.constexpr(drafts.GOOD_MATCH)
_BLOCK = tl.constexpr(512)


@triton.jit
def _sources(records_ptr, slot):
    """The slots of the row and its next siblings, and where their texts end. That is 0 for those it lacks."""
    others = (slot + tl.arange(0, MAX_ROWS)) % MAX_ROWS
    related = tl.load(records_ptr + others * RECORD + GROUP) == tl.load(records_ptr + slot * RECORD + GROUP)
    ranks = tl.where(related, tl.cumsum(related.to(tl.int32), 0) - 1, -1)
    sources = tl.max(tl.where(ranks[None, :] == tl.arange(0, _SOURCES)[:, None], others[None, :], -1), 1)
    return sources, tl.load(records_ptr + sources * RECORD + COUNT, sources >= 0, -CONTEXT) + CONTEXT


@triton.jit(do_not_specialize=["size", "text_width"])
def _draft(layout_ptr, size, records_ptr, text_ptr, text_width):
    slot = tl.load(layout_ptr + tl.program_id(0)).to(tl.int32)
    record_ptr = records_ptr + slot * RECORD
    if (tl.load(layout_ptr + size + tl.program_id(0)) != 0) | (tl.load(record_ptr + DONE) != 0):
        return
    count = tl.load(record_ptr + COUNT)
    end_ptr = text_ptr + slot.to(tl.int64) * text_width + CONTEXT + count
    sources, ends = _sources(records_ptr, slot)
    texts = text_ptr + sources.to(tl.int64)[:, None] * text_width
    is_own = (sources == slot)[:, None]

    # A score's bits, from the highest: the match's length, whether it is the row's own, its place and its source.
    best = tl.zeros([_SOURCES, _BLOCK], tl.int64)
    for start in range(0, tl.max(ends, 0), _BLOCK):
        places = start + tl.arange(0, _BLOCK)[None, :]
        inside = (places >= tl.where(is_own, _LONGEST_MATCH, CONTEXT)) & (places < ends[:, None])
        matches, lengths = inside, is_own.to(tl.int32) + tl.zeros([_SOURCES, _BLOCK], tl.int32)
        for back in tl.static_range(1, _LONGEST_MATCH + 1):
            matches &= tl.load(texts + places - back, inside, -1) == tl.load(end_ptr - back)
            lengths += 2 * matches.to(tl.int32)
        scores = (lengths.to(tl.int64) << 48) + places.to(tl.int64) * MAX_ROWS + sources[:, None]
        best = tl.maximum(best, tl.where(inside, scores, 0))
    score = tl.max(tl.max(best, 1), 0)
    length, place, source = score >> 49, (score & (2**48 - 1)) // MAX_ROWS, score % MAX_ROWS

    depths = tl.arange(0, MAX_DRAFT + 1)
    available = CONTEXT + tl.load(records_ptr + source * RECORD + COUNT) - place
    kept = tl.where(length >= _GOOD_MATCH, 0, tl.load(record_ptr + GUESSED) - count)
    copied = (depths >= kept) & (depths < tl.where(length > 0, tl.minimum(available, MAX_DRAFT), 0))
    tl.store(end_ptr + depths, tl.load(text_ptr + source * text_width + place + depths, copied), copied)
    tl.store(record_ptr + DRAFTED, count)


def draft(table: RowTable, layout: Tensor) -> None:
    size = layout.shape[1]
    _draft[(size,)](layout, size, table.records, table.text, table.text.shape[1], num_warps=8, enable_fp_fusion=True)

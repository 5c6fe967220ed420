"""Guesses of each row's next tokens, in plain torch. `kernels.drafts` makes the same ones in Triton.

A row's last tokens are looked up in its own text and in its siblings', running or ended, and what followed the longest
match is copied. Without a good match, a row keeps what its last pass drew behind a wrong draft. Those tokens came from
nearly the right context and exactly the right noise, so they hold more often than a lookup where text is erratic.
"""

import torch
from torch import Tensor

from grpokit_generation.config import MAX_DRAFT
from grpokit_generation.rows import CONTEXT, MAX_ROWS, Field, RowTable

SOURCES = 8  # rows of the group that are searched, the row itself included
LONGEST_MATCH = 4
GOOD_MATCH = 2


def draft(table: RowTable, layout: Tensor) -> None:
    """Write `MAX_DRAFT` tokens behind the text of each row in the layout."""
    slots, offsets, _ = layout
    for slot in slots[(offsets == 0) & (table[Field.DONE][slots] == 0)].tolist():
        count, guessed = table.records[slot, [Field.COUNT, Field.GUESSED]].tolist()
        length, _, place, source = max(_best_match(table, slot, other) for other in _sources(table, slot))
        available = CONTEXT + int(table[Field.COUNT][source]) - place
        for depth in range(min(MAX_DRAFT, available) if length else 0):
            if length >= GOOD_MATCH or count + depth >= guessed:
                table.text[slot, CONTEXT + count + depth] = table.text[source, place + depth]
        table[Field.DRAFTED][slot] = count


def _sources(table: RowTable, slot: int) -> list[int]:
    others = (slot + torch.arange(MAX_ROWS, device=table.text.device)) % MAX_ROWS
    groups = table[Field.GROUP]
    return others[groups[others] == groups[slot]][:SOURCES].tolist()


def _best_match(table: RowTable, slot: int, source: int) -> tuple[int, bool, int, int]:
    """Its length, whether it is the row's own, the place after it, and its source. The greatest is the best."""
    end, source_end = (CONTEXT + table[Field.COUNT][[slot, source]]).tolist()
    first = LONGEST_MATCH if source == slot else CONTEXT  # Siblings have the same prompt.
    if first >= source_end:
        return 0, False, 0, source
    windows = table.text[source, first - LONGEST_MATCH : source_end - 1].unfold(0, LONGEST_MATCH, 1)
    lengths = (windows == table.text[slot, end - LONGEST_MATCH : end]).flip(1).cumprod(1).sum(1)
    latest = int((lengths == lengths.max()).nonzero()[-1])
    return int(lengths[latest]), source == slot, first + latest, source

"""One step over the row table in plain torch: find each row's next tokens, and append those that their logits draw.

A step feeds T tokens, one or several a row. Several are a tool's result, a pre-empted row's own text, or drafts.
`kernels.steps` does the same in Triton.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grpokit_generation.config import MAX_DRAFT
from grpokit_generation.draws import draw, filtered_scores, logprobs_of
from grpokit_generation.rows import CONTEXT, EMPTY_SLOT, RECENT, Field, RowTable


class Step(NamedTuple):
    """Parallel int64 vectors [T]. A row's tokens adjoin."""

    slots: Tensor
    offsets: Tensor  # among the row's tokens in this step
    widths: Tensor  # how many those are; 0 for padding, and in a row that is done or past the length cap
    numbers: Tensor  # among the row's own tokens, which is also the index of the token that it draws
    tokens: Tensor
    positions: Tensor
    wide: bool  # whether any row may have several


def lay_out(rows: Iterable[tuple[int, int]], size: int) -> np.ndarray:
    """From each row's slot and width, the first three vectors of a `Step` with this many tokens."""
    slots, widths = np.array(list(rows), dtype=np.int64).reshape(-1, 2).T
    layout = np.zeros((3, size), dtype=np.int64)
    layout[0] = EMPTY_SLOT
    offsets = np.arange(widths.sum()) - np.repeat(widths.cumsum() - widths, widths)
    layout[:, : len(offsets)] = np.repeat(slots, widths), offsets, np.repeat(widths, widths)
    return layout


def locate(table: RowTable, layout: Tensor, wide: bool) -> Step:
    slots, offsets, widths = layout
    records = table.records[slots].long()
    fed = records[:, Field.FED]
    widths = widths.minimum(table.config.max_new_tokens - fed)
    live = (records[:, Field.DONE] == 0) & (offsets < widths)
    numbers = (fed + offsets) * live
    tokens = table.text[slots, CONTEXT - 1 + numbers].long()
    positions = (records[:, Field.SHARED] + numbers) * live
    return Step(slots, offsets, widths * live, numbers, tokens, positions, wide)


def advance(table: RowTable, step: Step, logits: Tensor) -> None:
    """Append the token drawn after each row's newest, and those after each draft that equals the token before it."""
    live = step.widths > 0
    depths = step.numbers - table[Field.COUNT][step.slots]
    drawing = live & (depths >= 0)
    if drawing.any():
        slots, numbers, depths = step.slots[drawing], step.numbers[drawing], depths[drawing]
        tokens, logprobs = _draw(table, slots, numbers, depths, logits if drawing.all() else logits[drawing])
        places = slots, CONTEXT + numbers
        hits = table.text[places] == tokens
        table.text[places] = tokens.int()  # Those that are not appended stay as guesses.
        if depths.any():
            going = torch.ones_like(table.keys, dtype=torch.bool)
            for depth in range(int(depths.max()) + 1):
                kept = (depths == depth) & going[slots]
                going[slots[kept]] = _append(table, slots[kept], tokens[kept], logprobs[kept], hits[kept])
        else:
            _append(table, slots, tokens, logprobs, hits)
    firsts = live & (step.offsets == 0)
    slots, ends = step.slots[firsts], (step.numbers + step.widths)[firsts].int()
    table[Field.GUESSED][slots] = ends
    table[Field.FED][slots] = table[Field.COUNT][slots].minimum(ends)


def draw_all(table: RowTable, step: Step, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The token that each of the step's tokens draws if the drafts before it hold, and its log-prob."""
    return _draw(table, step.slots, step.numbers, step.numbers - table[Field.COUNT][step.slots], logits)


def _draw(table: RowTable, slots: Tensor, numbers: Tensor, depths: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """A token's depth is how many drafts it follows, itself included."""
    seen = None
    if table.seen is not None:
        seen = table.seen[slots]
        for back in range(MAX_DRAFT):
            [rows] = (depths > back).nonzero(as_tuple=True)
            seen[rows, table.text[slots[rows], CONTEXT - 1 + numbers[rows] - back]] = True
    logits = logits.float()
    tokens = draw(filtered_scores(logits, seen, table.config), table.keys[slots], numbers)
    return tokens, logprobs_of(tokens, logits, table.config.temperature)


def _append(table: RowTable, slots: Tensor, tokens: Tensor, logprobs: Tensor, hits: Tensor) -> Tensor:
    """Returns whether each row's next draft holds."""
    counts = table[Field.COUNT][slots]
    tried = table[Field.DRAFTED][slots] == counts
    done = table.is_stop[tokens] | (counts + 1 == table.config.max_new_tokens)
    recent = counts % RECENT
    table.records[slots, Field.TOKENS + recent] = tokens.int()
    table.records[slots, Field.LOGPROBS + recent] = logprobs.view(torch.int32)
    if table.seen is not None:
        table.seen[slots, tokens] = True
    table[Field.COUNT][slots] = counts + 1
    table[Field.DONE][slots] = done.int()
    if tried.any():
        table[Field.TRIES][slots] += tried
        table[Field.HITS][slots] += tried & hits
    return hits & ~done

"""Sort a step's pairs of token and expert by expert, and cut them into blocks of one expert each.

A pair's number is its place among the routes [T, K].
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs

_CHUNK = tl.constexpr(1024)
_LISTED = tl.constexpr(128)  # blocks that are written at once


class Blocks(NamedTuple):
    order: Tensor  # [T * K]: the numbers of the pairs, by expert. The end stays unwritten if there is padding.
    table: Tensor  # [blocks, 3]: the expert, where in `order` the block begins, and where it ends. Some are empty.
    rows: int  # the most pairs in a block


@triton.jit
def experts_of(routes_ptr, widths_ptr, pairs, inside, EXPERTS: tl.constexpr, K: tl.constexpr, PADDED: tl.constexpr):
    """Each pair's expert, or EXPERTS if it has none."""
    experts = tl.load(routes_ptr + pairs, inside, EXPERTS).to(tl.int32)
    live = (experts >= 0) & (experts < EXPERTS)
    if PADDED:
        live &= tl.load(widths_ptr + pairs // K, inside, 0) > 0
    return tl.where(live, experts, EXPERTS)


@triton.jit(do_not_specialize=["total", "rows", "blocks"])
def _sort(
    routes_ptr, widths_ptr, order_ptr, table_ptr, total, rows, blocks,
    EXPERTS: tl.constexpr, K: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program places the pairs and the blocks of one expert, and needs nothing from the others."""
    expert = tl.program_id(0)
    wait_for_inputs(PDL)
    earlier = tl.zeros([_CHUNK], tl.int32)
    for start in range(0, total, _CHUNK):
        pairs = start + tl.arange(0, _CHUNK)
        earlier += (experts_of(routes_ptr, widths_ptr, pairs, pairs < total, EXPERTS, K, PADDED) < expert).to(tl.int32)
    begin = tl.sum(earlier, 0)
    end = begin
    for start in range(0, total, _CHUNK):
        pairs = start + tl.arange(0, _CHUNK)
        mine = experts_of(routes_ptr, widths_ptr, pairs, pairs < total, EXPERTS, K, PADDED) == expert
        tl.store(order_ptr + end + tl.cumsum(mine.to(tl.int32), 0) - 1, pairs, mine)
        end += tl.sum(mine.to(tl.int32), 0)

    # The earlier experts have at most this many full blocks, and one more for each that may have a pair.
    first = begin // rows + tl.minimum(expert, begin)
    last = tl.where(expert == EXPERTS - 1, blocks, end // rows + tl.minimum(expert + 1, end))
    for start in range(first, last, _LISTED):
        listed = start + tl.arange(0, _LISTED)
        begins = tl.minimum(begin + (listed - first) * rows, end)
        tl.store(table_ptr + 3 * listed, expert, listed < last)
        tl.store(table_ptr + 3 * listed + 1, begins, listed < last)
        tl.store(table_ptr + 3 * listed + 2, tl.minimum(begins + rows, end), listed < last)


def sort_into_blocks(routes: Tensor, widths: Tensor | None, experts: int, rows: int) -> Blocks:
    """A token whose width is 0 is left out."""
    total = routes.numel()
    blocks = total // rows + min(experts, total)
    order = routes.new_empty(total, dtype=torch.int32)
    table = routes.new_empty((blocks, 3), dtype=torch.int32)
    _sort[(experts,)](
        routes, widths, order, table, total, rows, blocks, EXPERTS=experts, K=routes.shape[1],
        PADDED=widths is not None, **pdl_options(routes.device), enable_fp_fusion=True,
    )  # fmt: skip
    return Blocks(order, table, rows)

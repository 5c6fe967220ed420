"""The attention output of tokens whose keys were split among several spans."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import let_next_start, pdl_options, wait_for_inputs

# A part is one query head's weighted sum over one span, then its peak score and its total weight, padded to 16 bytes.
PART_EXTRA = tl.constexpr(4)
_VALUES_AT_ONCE = 2048


@triton.jit
def _merge(
    parts_ptr, splits_ptr, offsets_ptr, out_ptr,
    MAX_QUERIES: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, AT_ONCE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, heads, token = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    later = tl.load(offsets_ptr + token).to(tl.int32) % MAX_QUERIES if MAX_QUERIES > 1 else 0
    splits_ptr += 3 * (token - later)
    first_span, splits, queries = tl.load(splits_ptr), tl.load(splits_ptr + 1), tl.load(splits_ptr + 2)
    if (splits < 2) | (later >= queries):
        if head + token == 0:  # The next kernel waits only for this one.
            let_next_start(PDL)
            wait_for_inputs(PDL)
        return
    wait_for_inputs(PDL)
    dims = tl.arange(0, BLOCK_DIM)
    peak, total, mixed = -1e30, 0.0, tl.zeros([BLOCK_DIM], tl.float32)
    for start in range(0, splits, AT_ONCE):
        numbers = start + tl.arange(0, AT_ONCE)[:, None]
        parts = parts_ptr + (((first_span + numbers) * MAX_QUERIES + later) * heads + head) * (DIM + PART_EXTRA)
        sums = tl.load(parts + dims[None, :], (numbers < splits) & (dims < DIM)[None, :], 0.0)
        peaks = tl.load(parts + DIM, numbers < splits, -1e30)
        totals = tl.load(parts + DIM + 1, numbers < splits, 0.0)
        new_peak = tl.maximum(peak, tl.max(peaks))
        weights, decay = tl.exp(peaks - new_peak), tl.exp(peak - new_peak)
        mixed = mixed * decay + tl.sum(sums * weights, 0)
        total, peak = total * decay + tl.sum(totals * weights), new_peak
    tl.store(out_ptr + (token * heads + head) * DIM + dims, mixed / total, dims < DIM)


def merge(parts: Tensor, splits: Tensor, offsets: Tensor, output: Tensor) -> None:
    """`parts` is [spans, tokens of a span, heads, part]. Tokens that were not split are in `output` already."""
    size, _, heads, dim = output.shape
    block_dim = triton.next_power_of_2(dim)
    _merge[heads, size](
        parts, splits, offsets, output,
        MAX_QUERIES=parts.shape[1], DIM=dim, BLOCK_DIM=block_dim, AT_ONCE=min(16, max(1, _VALUES_AT_ONCE // block_dim)),
        num_warps=1, **pdl_options(output.device), enable_fp_fusion=True,
    )  # fmt: skip

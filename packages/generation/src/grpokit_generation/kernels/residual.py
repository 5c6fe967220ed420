"""The residual stream and its RMS norm, from the parts of the matmul before it."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs


@triton.jit
def sum_parts(pointers, mask, stride, PARTS: tl.constexpr):
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask, 0.0)
    return total


@triton.jit
def _add_and_normalise(
    stream_ptr, parts_ptr, weight_ptr, out_ptr, eps,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    wait_for_inputs(PDL)
    stream = tl.load(stream_ptr + offsets, inside, 0.0)
    stream += sum_parts(parts_ptr + offsets, inside, tl.num_programs(0) * WIDTH, PARTS)
    tl.store(stream_ptr + offsets, stream, inside)
    tl.store(out_ptr + offsets, stream * tl.rsqrt(tl.sum(stream * stream, 0) / WIDTH + eps) * weight, inside)


def add_and_normalise(stream: Tensor, parts: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Add parts [splits, rows, width] to the fp32 residual stream in place, and return its RMS norm."""
    rows, width = stream.shape
    out = torch.empty_like(stream, dtype=dtype)
    block = triton.next_power_of_2(width)
    _add_and_normalise[(rows,)](
        stream, parts, weight, out, eps, WIDTH=width, PARTS=len(parts), BLOCK=block,
        num_warps=max(1, min(16, block // 128)), **pdl_options(stream.device), enable_fp_fusion=True,
    )  # fmt: skip
    return out

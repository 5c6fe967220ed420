"""An addition to the residual stream [1, T, W] and its RMS norm [T, W], forward and backward."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 1024  # of the backward kernel, each with its own sum of the weight's gradient


@triton.jit
def _normalise(
    stream_ptr, update_ptr, weight_ptr, sum_ptr, out_ptr, scales_ptr, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, inside = token * WIDTH + columns, columns < WIDTH
    stream = tl.load(stream_ptr + offsets, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    if update_ptr is not None:
        stored = (stream + tl.load(update_ptr + offsets, inside, 0.0).to(tl.float32)).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + offsets, stored, inside)
        stream = stored.to(tl.float32)
    scale = tl.rsqrt(tl.sum(stream * stream, 0) / WIDTH + eps)
    tl.store(scales_ptr + token, scale)
    tl.store(out_ptr + offsets, stream * scale * weight, inside)


@triton.jit(do_not_specialize=["tokens"])
def _normalise_backward(
    grad_ptr, grad_stream_ptr, stream_ptr, weight_ptr, scales_ptr, out_ptr, sums_ptr, tokens,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    grad_weight = tl.zeros([BLOCK], tl.float32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        offsets, scale = tl.cast(token, tl.int64) * WIDTH + columns, tl.load(scales_ptr + token)
        grad = tl.load(grad_ptr + offsets, inside, 0.0).to(tl.float32)
        unit = tl.load(stream_ptr + offsets, inside, 0.0).to(tl.float32) * scale
        grad_stream = tl.load(grad_stream_ptr + offsets, inside, 0.0).to(tl.float32)
        grad_weight += grad * unit
        grad *= weight
        tl.store(out_ptr + offsets, grad_stream + scale * (grad - unit * (tl.sum(grad * unit, 0) / WIDTH)), inside)
    if sums_ptr is not None:
        tl.store(sums_ptr + tl.program_id(0) * WIDTH + columns, grad_weight, inside)


def forward(
    stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """`stream + update`, its norm in `dtype`, and the factor [T] by which the norm scaled each token."""
    _, tokens, width = stream.shape
    total = stream if update is None else torch.empty_like(stream)
    out = stream.new_empty((tokens, width), dtype=dtype)
    scales = stream.new_empty(tokens, dtype=torch.float32)
    _normalise[(tokens,)](stream, update, weight, total, out, scales, eps, **_sizes(width), enable_fp_fusion=True)
    return total, out, scales


def backward(
    grad: Tensor, grad_stream: Tensor, stream: Tensor, weight: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The stream's gradient through the norm plus `grad_stream`, and the weight's, summed in a fixed order."""
    _, tokens, width = stream.shape
    programs = min(tokens, _PROGRAMS)
    out = torch.empty_like(stream)
    sums = scales.new_empty((programs, width)) if weight.requires_grad else None
    operands = grad, grad_stream.contiguous(), stream, weight, scales
    _normalise_backward[(programs,)](*operands, out, sums, tokens, **_sizes(width), enable_fp_fusion=True)
    return out, None if sums is None else sums.sum(0)


def _sizes(width: int) -> dict[str, Any]:
    block = 1 << (width - 1).bit_length()
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(1, min(16, block // 512))}

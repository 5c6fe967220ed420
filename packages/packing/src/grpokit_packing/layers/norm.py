"""An addition to the residual stream [T, W] and its RMS norm, forward and backward."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_models import Norm

_PROGRAMS = 1024  # of the backward kernel, each with its own sum of the weight's gradient


@triton.jit
def _normalise(
    stream_ptr, update_ptr, weight_ptr, offset, sum_ptr, out_ptr, scales_ptr, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, inside = token * WIDTH + columns, columns < WIDTH
    stream = tl.load(stream_ptr + offsets, inside, 0.0).to(tl.float32)
    weight = offset + tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    if update_ptr is not None:
        stored = (stream + tl.load(update_ptr + offsets, inside, 0.0).to(tl.float32)).to(sum_ptr.dtype.element_ty)
        tl.store(sum_ptr + offsets, stored, inside)
        stream = stored.to(tl.float32)
    scale = tl.rsqrt(tl.sum(stream * stream, 0) / WIDTH + eps)
    tl.store(scales_ptr + token, scale)
    tl.store(out_ptr + offsets, stream * scale * weight, inside)


@triton.jit(do_not_specialize=["tokens"])
def _normalise_backward(
    grad_ptr, grad_stream_ptr, stream_ptr, weight_ptr, offset, scales_ptr, out_ptr, sums_ptr, tokens,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = offset + tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    grad_weight = tl.zeros([BLOCK], tl.float32)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        offsets, scale = tl.cast(token, tl.int64) * WIDTH + columns, tl.load(scales_ptr + token)
        grad = tl.load(grad_ptr + offsets, inside, 0.0).to(tl.float32)
        unit = tl.load(stream_ptr + offsets, inside, 0.0).to(tl.float32) * scale
        grad_stream = 0.0
        if grad_stream_ptr is not None:
            grad_stream = tl.load(grad_stream_ptr + offsets, inside, 0.0).to(tl.float32)
        grad_weight += grad * unit
        grad *= weight
        tl.store(out_ptr + offsets, grad_stream + scale * (grad - unit * (tl.sum(grad * unit, 0) / WIDTH)), inside)
    if sums_ptr is not None:
        tl.store(sums_ptr + tl.program_id(0) * WIDTH + columns, grad_weight, inside)


def add_and_normalise(stream: Tensor, update: Tensor | None, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`stream + update`, and its norm in `dtype`. Go on with that sum, and one kernel adds up both gradients."""
    return _AddAndNormalise.apply(stream.contiguous(), None if update is None else update.contiguous(), *norm, dtype)


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    return add_and_normalise(x, None, norm, x.dtype)[1] if norm else x


class _AddAndNormalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, offset: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        tokens, width = stream.shape
        total = stream if update is None else torch.empty_like(stream)
        out = torch.empty_like(stream, dtype=dtype)
        scales = stream.new_empty(tokens, dtype=torch.float32)
        _normalise[(tokens,)](
            stream, update, weight, offset, total, out, scales, eps, **_sizes(width), enable_fp_fusion=True
        )
        ctx.save_for_backward(total, weight, scales)
        ctx.set_materialize_grads(False)
        ctx.offset = offset
        return total, out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        """The weight's gradient is summed in a fixed order."""
        stream, weight, scales = ctx.saved_tensors
        tokens, width = stream.shape
        programs = min(tokens, _PROGRAMS)
        out = torch.empty_like(stream)
        sums = scales.new_empty((programs, width)) if ctx.needs_input_grad[2] else None
        grad = torch.zeros_like(stream) if grad is None else grad.contiguous()
        grad_stream = None if grad_stream is None else grad_stream.contiguous()
        _normalise_backward[(programs,)](
            grad, grad_stream, stream, weight, ctx.offset, scales, out, sums, tokens,
            **_sizes(width), enable_fp_fusion=True,
        )  # fmt: skip
        return out, out if ctx.needs_input_grad[1] else None, None if sums is None else sums.sum(0), None, None, None


def _sizes(width: int) -> dict[str, Any]:
    block = 1 << (width - 1).bit_length()
    return {"WIDTH": width, "BLOCK": block, "num_warps": max(1, min(16, block // 512))}

"""Cut a matmul's result [T, columns] into heads [T, heads, D], with their RMS norms and RoPE, and back."""

# Triton reads annotations as instructions to its compiler, so kernels carry only those.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_models import Norm

_PROGRAMS = 2048  # of the backward kernel, each with its own sum of the weight's gradient


class Heads(NamedTuple):
    """Some of the columns, such as the queries."""

    first: int
    number: int
    step: int  # from one head's first column to the next one's
    norm: Norm | None = None  # of each head, or of all at once if its weight is that wide
    rotated: bool = False


@triton.jit
def _tile(COUNT: tl.constexpr, DIM: tl.constexpr):
    heads, dims = tl.arange(0, triton.next_power_of_2(COUNT))[:, None], tl.arange(0, triton.next_power_of_2(DIM))[None]
    return heads, dims, (heads < COUNT) & (dims < DIM)


@triton.jit
def _mean(tile, DIM: tl.constexpr, NORMED: tl.constexpr):
    total = tl.sum(tile, 1, keep_dims=True)
    if NORMED > DIM:
        total = tl.sum(total, 0, keep_dims=True)
    return total / NORMED


@triton.jit
def _weight(weight_ptr, offset, heads, dims, inside, DIM: tl.constexpr, NORMED: tl.constexpr):
    if weight_ptr is None:
        weight = 1.0
    elif NORMED > DIM:
        weight = offset + tl.load(weight_ptr + heads * DIM + dims, inside, 0.0).to(tl.float32)
    else:
        weight = offset + tl.load(weight_ptr + dims, dims < DIM, 0.0).to(tl.float32)
    return weight


@triton.jit
def _finish(
    raw_ptr, stride, out_ptr, cos_ptr, sin_ptr, weight_ptr, eps, offset,
    COUNT: tl.constexpr, STEP: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, NORMED: tl.constexpr,
):  # fmt: skip
    """A norm spans NORMED channels. Each of a head's first TURNED channels turns with its partner in the other half."""
    token = tl.program_id(0).to(tl.int64)
    heads, dims, inside = _tile(COUNT, DIM)
    starts = raw_ptr + token * stride + heads * STEP
    raw = tl.load(starts + dims, inside, 0.0).to(tl.float32)
    out = raw * _weight(weight_ptr, offset, heads, dims, inside, DIM, NORMED)
    if TURNED:
        turns, partners = dims < TURNED, (dims + TURNED // 2) % TURNED
        other = tl.load(starts + partners, inside & turns, 0.0).to(tl.float32)
        other *= _weight(weight_ptr, offset, heads, partners, inside, DIM, NORMED)
        cos = tl.load(cos_ptr + token * TURNED + dims, turns, 1.0).to(tl.float32)
        sin = tl.load(sin_ptr + token * TURNED + dims, turns, 0.0).to(tl.float32)
        out = out * cos + other * tl.where(dims < TURNED // 2, -sin, sin)
    if NORMED:
        out *= tl.rsqrt(_mean(raw * raw, DIM, NORMED) + eps)
    tl.store(out_ptr + (token * COUNT + heads) * DIM + dims, out, inside)


@triton.jit(do_not_specialize=["tokens"])
def _finish_backward(
    grad_ptr, out_ptr, raw_ptr, stride, sums_ptr, tokens, cos_ptr, sin_ptr, weight_ptr, eps, offset,
    COUNT: tl.constexpr, STEP: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, NORMED: tl.constexpr,
):  # fmt: skip
    heads, dims, inside = _tile(COUNT, DIM)
    weight = _weight(weight_ptr, offset, heads, dims, inside, DIM, NORMED)
    grad_weight = tl.zeros(inside.shape, tl.float32)
    for number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(number, tl.int64)
        starts, columns = grad_ptr + (token * COUNT + heads) * DIM, token * stride + heads * STEP + dims
        grad = tl.load(starts + dims, inside, 0.0).to(tl.float32)
        if NORMED:
            raw = tl.load(raw_ptr + columns, inside, 0.0).to(tl.float32)
        if TURNED:
            turns, partners = dims < TURNED, (dims + TURNED // 2) % TURNED
            other = tl.load(starts + partners, inside & turns, 0.0).to(tl.float32)
            cos = tl.load(cos_ptr + token * TURNED + dims, turns, 1.0).to(tl.float32)
            sin = tl.load(sin_ptr + token * TURNED + partners, turns, 0.0).to(tl.float32)
            grad = grad * cos + other * tl.where(dims < TURNED // 2, sin, -sin)
        if NORMED:
            scale = tl.rsqrt(_mean(raw * raw, DIM, NORMED) + eps)
            unit = raw * scale
            grad_weight += grad * unit
            grad *= weight
            grad = scale * (grad - unit * _mean(grad * unit, DIM, NORMED))
        tl.store(out_ptr + columns, grad, inside)
    if sums_ptr is not None:
        if NORMED > DIM:
            tl.store(sums_ptr + tl.program_id(0) * NORMED + heads * DIM + dims, grad_weight, inside)
        else:
            tl.store(sums_ptr + tl.program_id(0) * DIM + dims, tl.sum(grad_weight, 0, keep_dims=True), dims < DIM)


def cut_heads(
    joint: Tensor, kinds: Sequence[Heads], dim: int, cos: Tensor | None = None, sin: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`kinds` must cover every column once. The tables are [T, turned channels]."""
    weights = [kind.norm.weight if kind.norm else None for kind in kinds]
    return _CutHeads.apply(kinds, dim, joint.contiguous(), cos, sin, *weights)


class _CutHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kinds: Sequence[Heads], dim: int, joint: Tensor, cos: Any, sin: Any, *weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.launches = [(kind.first, _settings(kind, dim, cos)) for kind in kinds]
        ctx.shape = tokens, stride = joint.shape
        ctx.save_for_backward(joint if any(kind.norm for kind in kinds) else None, cos, sin, *weights)
        results = tuple(joint.new_empty((tokens, kind.number, dim)) for kind in kinds)
        for (first, settings), weight, out in zip(ctx.launches, weights, results, strict=True):
            _finish[(tokens,)](joint[:, first:], stride, out, cos, sin, weight, **settings, enable_fp_fusion=True)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        joint, cos, sin, *weights = ctx.saved_tensors
        tokens, stride = ctx.shape
        out, grad_weights = grads[0].new_empty(ctx.shape), []
        for (first, settings), weight, grad, needed in zip(
            ctx.launches, weights, grads, ctx.needs_input_grad[5:], strict=True
        ):
            programs = min(tokens, _PROGRAMS) if needed else tokens
            sums = out.new_empty((programs, len(weight)), dtype=torch.float32) if needed else None
            raw = joint[:, first:] if settings["NORMED"] else None
            _finish_backward[(programs,)](
                grad.contiguous(), out[:, first:], raw, stride, sums, tokens, cos, sin, weight,
                **settings, enable_fp_fusion=True,
            )  # fmt: skip
            grad_weights.append(None if sums is None else sums.sum(0))
        return None, None, out, None, None, *grad_weights


def _settings(kind: Heads, dim: int, cos: Any) -> dict[str, Any]:
    weight, eps, offset = kind.norm or Norm(None, 0.0)
    normed = dim if weight is None else len(weight)
    return {
        "eps": eps,
        "offset": offset,
        "COUNT": kind.number,
        "STEP": kind.step,
        "DIM": dim,
        "TURNED": cos.shape[1] if kind.rotated else 0,
        "NORMED": normed if kind.norm else 0,
        "num_warps": min(16, triton.next_power_of_2(triton.cdiv(kind.number * dim, 512))),
    }

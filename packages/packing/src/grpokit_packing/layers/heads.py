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
def _finish_kind(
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


@triton.jit
def _finish_kind_backward(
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


@triton.jit
def _finish(raw_ptr, stride, out_ptrs, cos_ptr, sin_ptr, weight_ptrs, KINDS: tl.constexpr):
    """One launch for all kinds, since a small pass waits for the host. Each is as `_constants` gives it."""
    for i in tl.static_range(len(KINDS)):
        _finish_kind(raw_ptr + KINDS[i][0], stride, out_ptrs[i], cos_ptr, sin_ptr, weight_ptrs[i], *KINDS[i][1:])


@triton.jit(do_not_specialize=["tokens"])
def _finish_backward(
    grad_ptrs, out_ptr, raw_ptr, stride, sums_ptrs, tokens, cos_ptr, sin_ptr, weight_ptrs, KINDS: tl.constexpr
):
    for i in tl.static_range(len(KINDS)):
        _finish_kind_backward(
            grad_ptrs[i], out_ptr + KINDS[i][0], raw_ptr + KINDS[i][0], stride, sums_ptrs[i], tokens, cos_ptr, sin_ptr,
            weight_ptrs[i], *KINDS[i][1:],
        )  # fmt: skip


def cut_heads(
    joint: Tensor, kinds: Sequence[Heads], dim: int, cos: Tensor | None = None, sin: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`kinds` must cover every column once. The tables are [1, T, turned channels]."""
    weights = [kind.norm.weight if kind.norm else None for kind in kinds]
    return _CutHeads.apply(kinds, dim, joint.contiguous(), cos, sin, *weights)


class _CutHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kinds: Sequence[Heads], dim: int, joint: Tensor, cos: Any, sin: Any, *weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        tokens, stride = ctx.shape = joint.shape
        warps = min(16, 1 << ((max(kind.number for kind in kinds) * dim - 1) // 512).bit_length())
        ctx.settings = {"KINDS": tuple(_constants(kind, dim, cos) for kind in kinds), "num_warps": warps}
        ctx.save_for_backward(joint if any(kind.norm for kind in kinds) else None, cos, sin, *weights)
        results = tuple(joint.new_empty((tokens, kind.number, dim)) for kind in kinds)
        _finish[(tokens,)](joint, stride, results, cos, sin, weights, **ctx.settings, enable_fp_fusion=True)
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        joint, cos, sin, *weights = ctx.saved_tensors
        (tokens, stride), trained = ctx.shape, ctx.needs_input_grad[5:]
        programs = min(tokens, _PROGRAMS) if any(trained) else tokens
        out = grads[0].new_empty(ctx.shape)
        sums = tuple(
            out.new_empty((programs, len(weight)), dtype=torch.float32) if needed else None
            for weight, needed in zip(weights, trained, strict=True)
        )
        raw = out if joint is None else joint  # Only norms read it.
        _finish_backward[(programs,)](
            tuple(grad.contiguous() for grad in grads), out, raw, stride, sums, tokens, cos, sin, tuple(weights),
            **ctx.settings, enable_fp_fusion=True,
        )  # fmt: skip
        return None, None, out, None, None, *(None if parts is None else parts.sum(0) for parts in sums)


def _constants(kind: Heads, dim: int, cos: Any) -> tuple[float, ...]:
    """Its first column, and then the last arguments of `_finish_kind`."""
    weight, eps, offset = kind.norm or Norm(None, 0.0)
    normed = dim if weight is None else weight.shape[0]
    turned = cos.shape[2] if kind.rotated else 0
    return kind.first, eps, offset, kind.number, kind.step, dim, turned, normed if kind.norm else 0

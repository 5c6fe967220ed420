"""RoPE on a vision tower's joint queries, keys and values, in one kernel. Shapes: P patches, H heads of D channels."""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable


@triton.jit
def _rotate(
    x_ptr, out_ptr, cos_ptr, sin_ptr,
    HEADS: tl.constexpr, HALF: tl.constexpr, LINES: tl.constexpr, CHANNELS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    patch, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    heads, channels = tl.arange(0, LINES)[:, None], tl.arange(0, CHANNELS)[None, :]
    places = ((3 * patch + part) * HEADS + heads) * (2 * HALF) + channels
    inside = (heads < HEADS) & (channels < HALF)
    low, high = tl.load(x_ptr + places, inside).to(tl.float32), tl.load(x_ptr + places + HALF, inside).to(tl.float32)
    if part < 2:
        angles, known = patch * (2 * HALF) + channels, channels < HALF
        cos_low, cos_high = tl.load(cos_ptr + angles, known), tl.load(cos_ptr + angles + HALF, known)
        sin_low, sin_high = tl.load(sin_ptr + angles, known), tl.load(sin_ptr + angles + HALF, known)
        if BACKWARD:
            sin_low, sin_high = -sin_high, -sin_low
        low, high = low * cos_low - high * sin_low, high * cos_high + low * sin_high
    tl.store(out_ptr + places, low, inside)
    tl.store(out_ptr + places + HALF, high, inside)


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[P, 3, H, D] with its queries and keys turned, in fp32 and rounded once. The tables are [P, D]."""
    return _Rotation.apply(qkv, cos.float().contiguous(), sin.float().contiguous())


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _launch(qkv, cos, sin, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _launch(grad, cos, sin, backward=True), None, None


def _launch(x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool) -> Tensor:
    x = x.contiguous()
    out, (patches, _, heads, width) = torch.empty_like(x), x.shape
    _rotate[patches, 3](
        x, out, cos, sin, HEADS=heads, HALF=width // 2, LINES=triton.next_power_of_2(heads),
        CHANNELS=triton.next_power_of_2(width // 2), BACKWARD=backward, num_warps=2, enable_fp_fusion=True,
    )  # fmt: skip
    return out

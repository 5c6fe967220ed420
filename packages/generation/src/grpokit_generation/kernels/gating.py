"""Gates, from the parts [splits, T, ...] of the matmul that gives their logits."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from grpokit_generation.kernels.pdl import pdl_options, wait_for_inputs
from grpokit_generation.kernels.residual import normalised, sum_parts
from grpokit_models import Norm

_BLOCK = 1024


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "sigmoid":
        result = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        result = x * tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "gelu_pytorch_tanh")
        result = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh y) / 2 = sigmoid(2y)
    return result


@triton.jit
def _gate(
    logits_ptr, part_stride, logit_stride, logit_head_stride,
    values_ptr, value_part_stride, value_stride, value_head_stride, out_ptr, weight_ptr, eps, offset,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, VALUE_PARTS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    wait_for_inputs(PDL)
    logits = sum_parts(logits_ptr + row * logit_stride + head * logit_head_stride + columns, inside, part_stride, PARTS)
    values_ptr += row * value_stride + head * value_head_stride
    values = sum_parts(values_ptr + columns, inside, value_part_stride, VALUE_PARTS)
    if weight_ptr is not None:
        values = normalised(values, eps, WIDTH) * (offset + tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32))
    tl.store(
        out_ptr + (row * tl.num_programs(1) + head) * WIDTH + columns, activate(logits, ACTIVATION) * values, inside
    )


def gate(logits: Tensor, values: Tensor, activation: str, dtype: torch.dtype, norm: Norm | None = None) -> Tensor:
    """`activation(logits) * norm(values)`, [T, heads, width], from the parts of each."""
    _, rows, heads, width = values.shape
    values = values if values.stride(3) == 1 else values.contiguous()
    out = values.new_empty((rows, heads, width), dtype=dtype)
    block = triton.next_power_of_2(width if norm else min(width, _BLOCK))
    _gate[rows, heads, triton.cdiv(width, block)](
        logits, *logits.stride()[:3], values, *values.stride()[:3], out, *(norm or Norm(None, 0.0)),
        ACTIVATION=activation, WIDTH=width, PARTS=len(logits), VALUE_PARTS=len(values), BLOCK=block,
        num_warps=max(1, min(4, block // 256)), **pdl_options(out.device), enable_fp_fusion=True,
    )  # fmt: skip
    return out


@triton.jit
def _decay_and_strength(
    logits_ptr, part_stride, stride, log_rate_ptr, bias_ptr, log_decay_ptr, beta_ptr,
    HEADS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = heads < HEADS
    rate = tl.exp(tl.load(log_rate_ptr + heads, inside, 0.0).to(tl.float32))
    bias = tl.load(bias_ptr + heads, inside, 0.0).to(tl.float32)
    wait_for_inputs(PDL)
    strength = sum_parts(logits_ptr + row * stride + heads, inside, part_stride, PARTS)
    step = sum_parts(logits_ptr + row * stride + HEADS + heads, inside, part_stride, PARTS) + bias
    small = tl.exp(-tl.abs(step))
    # The slowest heads' steps are so small that 1 + small would round them away.
    softplus = tl.maximum(step, 0.0) + tl.where(
        small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
    tl.store(log_decay_ptr + row * HEADS + heads, -rate * softplus, inside)
    tl.store(beta_ptr + row * HEADS + heads, tl.sigmoid(strength), inside)


def decay_and_strength(logits: Tensor, log_rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The delta rule's `log_decay` and `beta` [T, heads], from beta's logits followed by the decay's steps."""
    splits, rows, _ = logits.shape
    heads = len(log_rate)
    log_decay, beta = (logits.new_empty((rows, heads), dtype=torch.float32) for _ in range(2))
    _decay_and_strength[(rows,)](
        logits, *logits.stride()[:2], log_rate, bias, log_decay, beta,
        HEADS=heads, PARTS=splits, BLOCK=triton.next_power_of_2(heads),
        num_warps=1, **pdl_options(logits.device), enable_fp_fusion=True,
    )  # fmt: skip
    return log_decay, beta

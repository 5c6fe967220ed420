"""A decoder layer on either side of its attention, as two operations with hand-written gradients.

Each takes the residual stream and hands it on, so that its norm's backward kernel adds the stream's own gradient.
Shapes: the stream is [1, T, W], queries are [T, H, D], and keys and values [T, G, D].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_models import AttentionWeights, Linear, Norm
from grpokit_packing.layers import adapted_mlp, mlp, norm, rotation
from grpokit_packing.layers.adapters import Joined, join, joined_of, tensors_of_joined
from grpokit_packing.layers.linear import linears_of, project, project_backward, scales_of, tensors_of, total_of


def before_attention(
    stream: Tensor,
    cos_and_sin: tuple[Tensor, ...],
    input_norm: Norm,
    attention: AttentionWeights,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """The stream, and the queries, keys and values in `dtype`."""
    cos, sin = (part.contiguous() for part in cos_and_sin)
    linears = [attention.query, attention.key, attention.value]
    norms = [one or Norm(None, 0.0) for one in (input_norm, attention.query_norm, attention.key_norm)]
    tensors = *(one.weight for one in norms), *tensors_of(linears)
    eps = input_norm.eps, norms[1].eps
    with torch.cuda.device_of(stream):
        return _BeforeAttention.apply(linears, attention.head_dim, eps, dtype, stream.contiguous(), cos, sin, *tensors)


def after_attention(
    stream: Tensor, mixed: Tensor, mlp_norm: Norm, linears: Sequence[Linear], accumulate: bool
) -> Tensor:
    """The layer's output. `linears` are attention's output, and the MLP's gate, up and down."""
    tensors = stream, mixed, mlp_norm.weight, *tensors_of(linears)
    with torch.cuda.device_of(stream):
        stream, gated, *adapters = _AfterAttention.apply(linears, mlp_norm.eps, accumulate, *tensors)
        return _LastMatmul.apply(stream, gated, linears[-1], joined_of(adapters))


class _BeforeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        linears: list[Linear],
        head_dim: int,
        eps: tuple[float, float],  # of the input's norm, and of the heads'
        dtype: torch.dtype,
        stream: Tensor,
        cos: Tensor,
        sin: Tensor,
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        norm_weight, query_norm, key_norm = tensors[:3]
        _, x, scales = norm.forward(stream, None, norm_weight, eps[0], dtype)
        adapters = join(x, linears)
        joint = project(x, linears, adapters)
        counts = [linear.weight.shape[0] // head_dim for linear in linears]
        heads = rotation.forward(joint, cos, sin, (query_norm, key_norm), eps[1], counts)
        raw = None if query_norm is None else joint
        ctx.save_for_backward(stream, x, scales, cos, sin, raw, *tensors, *tensors_of_joined(adapters))
        ctx.eps = eps[1]
        ctx.lora_scales = scales_of(linears)
        return stream, *heads

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: Tensor, *grad_heads: Tensor) -> tuple[Tensor | None, ...]:
        stream, x, scales, cos, sin, joint, norm_weight, query_norm, key_norm, *tensors = ctx.saved_tensors
        grad_joint, grad_head_norms = rotation.backward(grad_heads, joint, cos, sin, (query_norm, key_norm), ctx.eps)
        linears = linears_of(tensors, ctx.lora_scales)
        grad_x, grad_linears = project_backward(grad_joint, x, linears, joined_of(tensors[-3:]))
        grad_stream, grad_norm = norm.backward(grad_x, grad_stream, stream, norm_weight, scales)
        return None, None, None, None, grad_stream, None, None, grad_norm, *grad_head_norms, *grad_linears


class _AfterAttention(torch.autograd.Function):
    """The forward pass leaves the last matmul to `_LastMatmul`. The backward pass includes it."""

    @staticmethod
    def forward(
        ctx: Any,
        linears: list[Linear],
        eps: float,
        accumulate: bool,
        stream: Tensor,
        mixed: Tensor,
        norm_weight: Tensor,
        *tensors: Any,
    ) -> tuple[Tensor | None, ...]:
        out, *feed_forward = linears
        adapters = join(mixed.flatten(1), [out])
        update = project(mixed.flatten(1), [out], adapters)
        stream, x, scales = norm.forward(stream, update, norm_weight, eps, mixed.dtype)
        ctx.is_adapted = adapted_mlp.serves(feed_forward, x.dtype)
        gated, last_adapters, saved = (adapted_mlp if ctx.is_adapted else mlp).forward(x, feed_forward)
        ctx.save_for_backward(mixed, stream, x, scales, norm_weight, *tensors_of_joined(adapters), *tensors, *saved)
        ctx.lora_scales = scales_of(linears)
        # Under a checkpoint, a saved weight comes back as an alias that has no `grad`.
        ctx.accumulating = [linear.weight for linear in linears] if accumulate else []
        ctx.mark_non_differentiable(gated, *(last_adapters or ()))
        ctx.set_materialize_grads(False)
        return stream, gated, *tensors_of_joined(last_adapters)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad_stream is None:
            return (None,) * len(ctx.needs_input_grad)
        mixed, stream, x, scales, norm_weight, *others = ctx.saved_tensors
        adapters, tensors, saved = joined_of(others[:3]), others[3:19], others[19:]
        out, *feed_forward = linears_of(tensors, ctx.lora_scales)
        grad_stream = grad_stream.contiguous()
        out_total, *totals = [total_of(weight, x.dtype) for weight in ctx.accumulating] or [None] * 4
        if ctx.is_adapted:
            grad_x, grad_mlp = adapted_mlp.backward(grad_stream[0].to(x.dtype), x, feed_forward, saved)
        else:
            grad_x, grad_mlp = mlp.backward(grad_stream[0].to(x.dtype), x, feed_forward, saved, totals)
        grad_stream, grad_norm = norm.backward(grad_x, grad_stream, stream, norm_weight, scales)
        grad_mixed, grad_out = project_backward(
            grad_stream[0].to(x.dtype), mixed.flatten(1), [out], adapters, out_total
        )
        return None, None, None, grad_stream, grad_mixed.view(mixed.shape), grad_norm, *grad_out, *grad_mlp


class _LastMatmul(torch.autograd.Function):
    """It saves nothing, so a checkpoint's second run stops short of it."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, gated: Tensor, down: Linear, adapters: Joined | None) -> Tensor:
        return stream + project(gated, [down], adapters)

    @staticmethod
    def backward(ctx: Any, grad_stream: Tensor) -> tuple[Tensor | None, ...]:
        return grad_stream, None, None, None

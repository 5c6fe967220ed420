"""A decoder layer on either side of its attention, as two operations with hand-written gradients.

Each takes the residual stream and hands it on, so that its norm's backward kernel adds the stream's own gradient.
Shapes: the stream is [1, T, W], queries are [T, H, D], and keys and values [T, G, D].
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_models import AttentionWeights, Linear, MLPWeights
from grpokit_packing.layers import gating, norm, rotation
from grpokit_packing.layers.linear import linears_of, project, project_backward, scales_of, tensors_of


def before_attention(
    stream: Tensor,
    cos_and_sin: tuple[Tensor, ...],
    norm_weight: Tensor,
    eps: float,
    attention: AttentionWeights,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """The stream, and the queries, keys and values in `dtype`."""
    cos, sin = (part.contiguous() for part in cos_and_sin)
    linears = [attention.query, attention.key, attention.value]
    tensors = norm_weight, attention.query_norm, attention.key_norm, *tensors_of(linears)
    with torch.cuda.device_of(stream):
        return _BeforeAttention.apply(linears, attention.head_dim, eps, dtype, stream.contiguous(), cos, sin, *tensors)


def after_attention(
    stream: Tensor, mixed: Tensor, out: Linear, norm_weight: Tensor, eps: float, mlp: MLPWeights
) -> tuple[Tensor, ...]:
    """The stream with attention's output added, and the input of the MLP's last matmul."""
    linears = [out, mlp.gate, mlp.up]
    with torch.cuda.device_of(stream):
        return _AfterAttention.apply(linears, eps, stream, mixed, norm_weight, *tensors_of(linears))


class _BeforeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        linears: list[Linear],
        head_dim: int,
        eps: float,
        dtype: torch.dtype,
        stream: Tensor,
        cos: Tensor,
        sin: Tensor,
        *tensors: Any,
    ) -> tuple[Tensor, ...]:
        norm_weight, query_norm, key_norm = tensors[:3]
        _, x, scales = norm.forward(stream, None, norm_weight, eps, dtype)
        joint = project(x, linears)
        counts = [linear.weight.shape[0] // head_dim for linear in linears]
        heads = rotation.forward(joint, cos, sin, (query_norm, key_norm), eps, counts)
        ctx.save_for_backward(stream, x, scales, cos, sin, None if query_norm is None else joint, *tensors)
        ctx.eps = eps
        ctx.lora_scales = scales_of(linears)
        return stream, *heads

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: Tensor, *grad_heads: Tensor) -> tuple[Tensor | None, ...]:
        stream, x, scales, cos, sin, joint, norm_weight, query_norm, key_norm, *tensors = ctx.saved_tensors
        grad_joint, grad_head_norms = rotation.backward(grad_heads, joint, cos, sin, (query_norm, key_norm), ctx.eps)
        grad_x, grad_linears = project_backward(grad_joint, x, linears_of(tensors, ctx.lora_scales))
        grad_stream, grad_norm = norm.backward(grad_x, grad_stream, stream, norm_weight, scales)
        return None, None, None, None, grad_stream, None, None, grad_norm, *grad_head_norms, *grad_linears


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, linears: list[Linear], eps: float, stream: Tensor, mixed: Tensor, norm_weight: Tensor, *tensors: Any
    ) -> tuple[Tensor, ...]:
        out, gate, up = linears
        update = project(mixed.flatten(1), [out])
        stream, x, scales = norm.forward(stream, update, norm_weight, eps, mixed.dtype)
        gates = project(x, [gate])
        values = project(x, [up])
        ctx.save_for_backward(mixed, stream, x, scales, gates, values, norm_weight, *tensors)
        ctx.lora_scales = scales_of(linears)
        return stream, gating.forward(gates, values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_stream: Tensor, grad_gated: Tensor) -> tuple[Tensor | None, ...]:
        mixed, stream, x, scales, gates, values, norm_weight, *tensors = ctx.saved_tensors
        out, gate, up = linears_of(tensors, ctx.lora_scales)
        grad_gates, grad_values = gating.backward(grad_gated, gates, values)
        grad_x, grad_gate = project_backward(grad_gates, x, [gate])
        grad_x, grad_up = project_backward(grad_values, x, [up], grad_x)
        grad_stream, grad_norm = norm.backward(grad_x, grad_stream, stream, norm_weight, scales)
        grad_mixed, grad_out = project_backward(grad_stream[0].to(mixed.dtype), mixed.flatten(1), [out])
        return None, None, grad_stream, grad_mixed.view(mixed.shape), grad_norm, *grad_out, *grad_gate, *grad_up

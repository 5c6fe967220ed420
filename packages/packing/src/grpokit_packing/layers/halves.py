"""A decoder layer on either side of its attention, as two operations with hand-written gradients.

Each takes the residual stream and hands it on, so that its norm's backward kernel adds the stream's own gradient.
Shapes: the stream is [1, T, W], queries are [T, H, D], and keys and values [T, G, D].
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_packing.layers import gating, norm, rotation
from grpokit_packing.layers.linear import linears_of, project, project_backward, tensors_of
from grpokit_packing.layers.weights import LayerWeights


def before_attention(
    stream: Tensor, cos_and_sin: tuple[Tensor, ...], weights: LayerWeights, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """The stream, and the queries, keys and values in `dtype`."""
    cos, sin = (part.contiguous() for part in cos_and_sin)
    tensors = weights.attention_norm, *weights.head_norms, *tensors_of(weights.heads)
    with torch.cuda.device_of(stream):
        return _BeforeAttention.apply(weights, dtype, stream.contiguous(), cos, sin, *tensors)


def after_attention(stream: Tensor, mixed: Tensor, weights: LayerWeights) -> tuple[Tensor, ...]:
    """The stream with attention's output added, and the input of the MLP's last product."""
    with torch.cuda.device_of(stream):
        return _AfterAttention.apply(weights, stream, mixed, weights.mlp_norm, *tensors_of(weights.others))


class _BeforeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weights: LayerWeights, dtype: torch.dtype, stream: Tensor, cos: Tensor, sin: Tensor, *tensors: Any
    ) -> tuple[Tensor, ...]:
        _, x, scales = norm.forward(stream, None, weights.attention_norm, weights.eps, dtype)
        joint = project(x, weights.heads)
        counts = [linear.weight.shape[0] // weights.head_dim for linear in weights.heads]
        heads = rotation.forward(joint, cos, sin, weights.head_norms, weights.eps, counts)
        ctx.save_for_backward(stream, x, scales, cos, sin, None if tensors[1] is None else joint, *tensors)
        ctx.eps, ctx.scales = weights.eps, [linear.scale for linear in weights.heads]
        return stream, *heads

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_stream: Tensor, *by_heads: Tensor) -> tuple[Tensor | None, ...]:
        stream, x, scales, cos, sin, joint, weight, query_norm, key_norm, *tensors = ctx.saved_tensors
        by_joint, by_head_norms = rotation.backward(by_heads, joint, cos, sin, (query_norm, key_norm), ctx.eps)
        by_x, by_linears = project_backward(by_joint, x, linears_of(tensors, ctx.scales))
        by_stream, by_weight = norm.backward(by_x, by_stream, stream, weight, scales)
        return None, None, by_stream, None, None, by_weight, *by_head_norms, *by_linears


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: LayerWeights, stream: Tensor, mixed: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        out, gate, up = weights.others
        update = project(mixed.flatten(1), [out])
        stream, x, scales = norm.forward(stream, update, weights.mlp_norm, weights.eps, mixed.dtype)
        gates, values = project(x, [gate]), project(x, [up])
        ctx.save_for_backward(mixed, stream, x, scales, gates, values, *tensors)
        ctx.scales = [linear.scale for linear in weights.others]
        return stream, gating.forward(gates, values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_stream: Tensor, by_gated: Tensor) -> tuple[Tensor | None, ...]:
        mixed, stream, x, scales, gates, values, weight, *tensors = ctx.saved_tensors
        out, gate, up = linears_of(tensors, ctx.scales)
        by_gates, by_values = gating.backward(by_gated, gates, values)
        by_x, by_gate = project_backward(by_gates, x, [gate])
        by_x, by_up = project_backward(by_values, x, [up], by_x)
        by_stream, by_weight = norm.backward(by_x, by_stream, stream, weight, scales)
        by_mixed, by_out = project_backward(by_stream[0].to(mixed.dtype), mixed.flatten(1), [out])
        return None, by_stream, by_mixed.view(mixed.shape), by_weight, *by_out, *by_gate, *by_up

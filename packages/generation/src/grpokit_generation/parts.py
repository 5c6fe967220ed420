"""The parts of a fused layer. Each takes its normalised input [T, W] and returns an update [splits, T, W]."""

from typing import Any

from torch import Tensor

from grpokit_generation.attention import AttentionLayer
from grpokit_generation.kernels.gating import decay_and_strength, gate
from grpokit_generation.kernels.heads import RawHeads, finish_heads
from grpokit_generation.kernels.projection import project, project_gated
from grpokit_generation.prefill import PrefillAttention
from grpokit_models import (
    AttentionWeights,
    BorrowerWeights,
    DeltaRule,
    DeltaWeights,
    LayerInputWeights,
    MLPWeights,
    Recurrence,
)


def gated_mlp(x: Tensor, weights: MLPWeights) -> Tensor:
    assert weights.down
    return project(project_gated(x, weights.gate, weights.up, weights.activation), [weights.down])


def attention(
    x: Tensor, weights: AttentionWeights, rotation: tuple[Tensor, Tensor], layer: AttentionLayer, backend: Any
) -> Tensor:
    layer = layer._replace(sinks=weights.sinks)
    joint = project(x, [weights.query, weights.key, weights.value])
    if isinstance(backend, PrefillAttention):
        heads = finish_heads(joint, weights, *rotation, x.dtype)
        mixed = backend(layer, *(tensor.transpose(0, 1)[None] for tensor in heads))
    elif raw := _raw_heads(joint, weights, rotation):
        mixed = backend.from_parts(layer, raw)
    else:
        mixed = backend(layer, *(tensor[:, :, None] for tensor in finish_heads(joint, weights, *rotation, x.dtype)))
    mixed = mixed.reshape(len(x), -1, weights.head_dim)
    if weights.gated:
        by_head = joint[:, :, : len(weights.query.weight)].unflatten(2, (-1, 2, weights.head_dim))
        mixed = gate(by_head[:, :, :, 1], mixed[None], "sigmoid", x.dtype)
    return project(mixed.flatten(1).contiguous(), [weights.out])


def borrowing_attention(
    x: Tensor, weights: BorrowerWeights, rotation: tuple[Tensor, Tensor], layer: AttentionLayer, backend: Any
) -> Tensor:
    """For a step only. A prefill would need its lender's keys, which the cache may not keep."""
    norm, eps, _ = weights.query_norm
    mixed = backend.from_parts(layer, RawHeads(project(x, [weights.query]), *rotation, norm, norm, eps))
    return project(mixed.flatten(1), [weights.out])


def layer_input(x: Tensor, own_input: Tensor, weights: LayerInputWeights) -> Tensor:
    logits = project(x, [weights.gate])[:, :, None]
    gated = gate(logits, own_input.reshape(1, len(x), 1, -1), weights.activation, x.dtype)
    return project(gated[:, 0], [weights.out])


def _raw_heads(joint: Tensor, weights: AttentionWeights, rotation: tuple[Tensor, Tensor]) -> RawHeads | None:
    """Decode attention finishes the usual kind of heads itself, which saves a kernel."""
    if weights.gated or weights.value_norm or rotation[0].shape[-1] != weights.head_dim:
        return None
    if not (weights.query_norm and weights.key_norm):
        return RawHeads(joint, *rotation, None, None, 0.0)
    weight, eps, offset = weights.query_norm
    if weight is None or len(weight) != weights.head_dim:
        return None
    return RawHeads(joint, *rotation, weight, weights.key_norm.weight, eps, offset)


def delta_net(x: Tensor, weights: DeltaWeights, rule: DeltaRule, layer: int, recurrence: Recurrence) -> Tensor:
    joint = project(x, [weights.joint])
    joint = recurrence.convolve(
        layer, joint[0] if len(joint) == 1 else joint.sum(0), weights.conv, weights.conv_bias, silu=True
    )
    keys = rule.key_heads * rule.key_dim
    query, key = joint[:, : 2 * keys].unflatten(1, (2, rule.key_heads, -1)).unbind(1)
    value = joint[:, 2 * keys :].unflatten(1, (rule.value_heads, -1))

    others = project(x, [weights.gate, weights.strength, weights.step])
    gates, logits = others.split([len(weights.gate.weight), 2 * rule.value_heads], dim=2)
    log_decay, beta = decay_and_strength(logits, weights.log_rate, weights.step_bias)
    mixed = recurrence.delta_rule(layer, query, key, value, log_decay, beta)
    gated = gate(gates.unflatten(2, (rule.value_heads, -1)), mixed[None], "silu", x.dtype, weights.norm)
    return project(gated.flatten(1), [weights.out])

"""The parts of a fused layer that mix tokens. Shapes: T tokens, H query heads and G key heads of D channels."""

from typing import Any

import torch
from torch import Tensor

from grpokit_models import (
    RECURRENCE_ARGUMENT,
    Attention,
    AttentionWeights,
    BorrowerWeights,
    DeltaRule,
    DeltaWeights,
    Layer,
    LayerWeights,
    Norm,
    mix_by_delta_rule,
)
from grpokit_packing.attention import attend
from grpokit_packing.layers.gating import gate
from grpokit_packing.layers.heads import Heads, cut_heads
from grpokit_packing.layers.projections import projections

_LENT = "shared_kv_states"  # Keys and values [1, G, T, D] by the type of their layer, where the modules keep them too.


def mix(x: Tensor, layer: Layer, weights: LayerWeights, options: dict[str, Any], accumulate: bool) -> Tensor:
    module, mixer = weights.mixer_module, weights.mixer
    assert mixer
    if isinstance(mixer, DeltaWeights):
        assert isinstance(layer.mixer, DeltaRule)
        mixed = _delta_net(x, layer.mixer, module, mixer, options, accumulate)
    else:
        mixed = _attention(x, layer, module, mixer, options, accumulate)
    return projections(mixed.flatten(1), [mixer.out], accumulate=accumulate)[0]


def _attention(
    x: Tensor,
    layer: Layer,
    module: Any,
    weights: AttentionWeights | BorrowerWeights,
    options: dict[str, Any],
    accumulate: bool,
) -> Tensor:
    assert layer.block
    assert isinstance(layer.mixer, Attention)
    tables = [table.contiguous() for table in options["position_embeddings"]]
    if layer.block.half_tables:
        tables = [torch.cat([table, table], 2) for table in tables]
    dim, sinks, gates = layer.mixer.head_dim, None, []
    if isinstance(weights, BorrowerWeights):
        [joint] = projections(x, [weights.query], accumulate=accumulate)
        [query] = cut_heads(joint, [Heads(0, joint.shape[1] // dim, dim, weights.query_norm, True)], dim, *tables)
        key, value = (lent.squeeze(0).transpose(0, 1).to(x.dtype) for lent in options[_LENT][module.layer_type])
    else:
        [joint] = projections(x, [weights.query, weights.key, weights.value], accumulate=accumulate)
        query, key, value, *gates = cut_heads(joint, _heads_of(weights), dim, *tables)
        sinks = weights.sinks
    if getattr(module, "store_full_length_kv", False):
        options[_LENT][module.layer_type] = key.transpose(0, 1)[None], value.transpose(0, 1)[None]
    layout, window = options["packed_layout"], options["attention_mask"].window
    mixed = attend(
        query, key, value, layout, scale=module.scaling, window=window, softcap=layer.mixer.softcap, sinks=sinks
    )
    return gate(gates[0], mixed, "sigmoid") if gates else mixed


def _heads_of(weights: AttentionWeights) -> list[Heads]:
    """Queries, keys, values, and any gates."""
    dim, queries, keys = weights.head_dim, weights.query.weight.shape[0], weights.key.weight.shape[0]
    step = dim * (1 + weights.gated)
    value_norm = Norm(None, weights.query_norm.eps) if weights.value_norm and weights.query_norm else None
    kinds = [
        Heads(0, queries // step, step, weights.query_norm, rotated=True),
        Heads(queries, keys // dim, dim, weights.key_norm, rotated=True),
        Heads(queries + keys, keys // dim, dim, value_norm),
    ]
    return [*kinds, Heads(dim, queries // step, step)] if weights.gated else kinds


def _delta_net(
    x: Tensor, rule: DeltaRule, module: Any, weights: DeltaWeights, options: dict[str, Any], accumulate: bool
) -> Tensor:
    groups = [weights.joint], [weights.gate], [weights.strength, weights.step]
    joint, gates, logits = projections(x, *groups, accumulate=accumulate)
    mixed = mix_by_delta_rule(rule, module, options[RECURRENCE_ARGUMENT], joint, *logits.chunk(2, 1))
    heads = Heads(0, rule.value_heads, rule.value_dim, weights.norm)
    [normed] = cut_heads(mixed.flatten(1), [heads], rule.value_dim)
    return gate(gates, normed.flatten(1), "silu")

"""Which parts of a model the fused step's kernels can compute. The others run as their own modules."""

from typing import Any

import torch
from torch import Tensor

from grpokit_models import (
    AttentionWeights,
    Block,
    GatedMLP,
    LayerWeights,
    Linear,
    MLPWeights,
    ModelSpec,
    is_hooked,
    is_stock_code,
    is_stock_module,
    read_layer,
)

_MAX_RANK = 64


def fusable_weights(model: Any, spec: ModelSpec, dtype: torch.dtype) -> list[LayerWeights]:
    """Each layer's weights, with None for a part that runs its own module. Empty if there is nothing to fuse."""
    if spec.multimodal or any(layer.block is not Block.LLAMA for layer in spec.layers) or not _joins_are_stock(model):
        return []
    layers = []
    for module, described in zip(model.model.layers, spec.layers, strict=True):
        weights = read_layer(module)
        if weights is None:
            return []
        if not _serves_attention(weights.attention, dtype):
            weights = weights._replace(attention=None)
        if described.mlp != GatedMLP("silu") or not _serves_mlp(weights.mlp, dtype):
            weights = weights._replace(mlp=None)
        layers.append(weights)
    return layers if any(layer.attention or layer.mlp for layer in layers) else []


def _joins_are_stock(model: Any) -> bool:
    """The fused step stands in for everything between the parts, so none of that may be changed or watched."""
    body = model.model
    if any(map(is_hooked, (model, body, body.embed_tokens, model.lm_head, *body.layers))):
        return False
    if not all(is_stock_code(type(layer).forward) for layer in body.layers):
        return False
    return is_stock_module(body.rotary_emb, "RotaryEmbedding") and is_stock_module(body.norm, "RMSNorm")


def _serves_attention(weights: AttentionWeights | None, dtype: torch.dtype) -> bool:
    if weights is None or weights.out.bias is not None:
        return False
    return all(_serves(linear, dtype) for linear in (weights.query, weights.key, weights.value, weights.out))


def _serves_mlp(weights: MLPWeights | None, dtype: torch.dtype) -> bool:
    if weights is None:
        return False
    return all(linear is not None and linear.bias is None and _serves(linear, dtype) for linear in weights)


def _serves(linear: Linear, dtype: torch.dtype) -> bool:
    tensors = [linear.weight]
    if linear.lora:
        tensors += [linear.lora.down, linear.lora.up]
    if linear.rank > _MAX_RANK or linear.weight.shape[1] % 16:
        return False
    return all(tensor.dtype == dtype and _is_aligned(tensor) for tensor in tensors)


def _is_aligned(weight: Tensor) -> bool:
    return weight.is_contiguous() and weight.data_ptr() % 16 == 0

"""Which parts of a model the fused step's kernels can compute. The others run as their own modules."""

from typing import Any

import torch
from torch import Tensor

from grpokit_models import (
    FourBit,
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


def fusable_weights(model: Any, spec: ModelSpec, dtype: torch.dtype) -> list[LayerWeights | None]:
    """Each layer's weights, with None for a layer or a part that runs its own module. Empty if nothing is fused."""
    if not any(layer.block for layer in spec.layers):
        return []
    body = model.get_decoder()
    # A fused layer hands the next one its result past the body, which must therefore do nothing between them.
    if "forward" in vars(body) or not is_stock_code(type(body).forward):
        return []
    if not is_stock_module(body.rotary_emb, "RotaryEmbedding"):
        return []
    layers = []
    for module, described in zip(body.layers, spec.layers, strict=True):
        is_stock = is_stock_code(type(module).forward) and not is_hooked(module)
        weights = read_layer(module, described) if is_stock else None
        layers.append(weights and _served_parts(weights, dtype))
    if spec.borrows_keys and not all(layer and layer.mixer for layer in layers):
        # A module that borrows keys takes them from its lender's module.
        layers = [layer and layer._replace(mixer=None) for layer in layers]
    return layers if any(layer and (layer.mixer or layer.mlp) for layer in layers) else []


def _served_parts(weights: LayerWeights, dtype: torch.dtype) -> LayerWeights | None:
    if not _serves_all(weights.layer_input, dtype):
        return None
    return weights._replace(
        mixer=weights.mixer if _serves_all(weights.mixer, dtype) else None,
        mlp=weights.mlp if _serves_mlp(weights.mlp, dtype) else None,
    )


def _serves_all(part: tuple[object, ...] | None, dtype: torch.dtype) -> bool:
    return all(_serves(linear, dtype) for linear in part or () if isinstance(linear, Linear))


def _serves_mlp(weights: MLPWeights | None, dtype: torch.dtype) -> bool:
    if weights is None:
        return False
    linears = weights.gate, weights.up, weights.down
    return all(linear is not None and linear.bias is None and _serves(linear, dtype) for linear in linears)


def _serves(linear: Linear, dtype: torch.dtype) -> bool:
    weight, _, lora = linear
    if linear.rank > _MAX_RANK or weight.shape[1] % 16:
        return False
    tensors = [weight, lora.down, lora.up] if lora else [weight]
    return all(tensor.dtype == dtype and _is_aligned(tensor) for tensor in tensors)


def _is_aligned(weight: Tensor | FourBit) -> bool:
    return isinstance(weight, FourBit) or (weight.is_contiguous() and weight.data_ptr() % 16 == 0)

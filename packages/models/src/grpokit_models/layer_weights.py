"""Reading the weights of a `Block.LLAMA` layer, for the kernels that stand in for its modules."""

import sys
from typing import Any, NamedTuple

from torch import Tensor

from grpokit_models.linear import Linear, read_linear
from grpokit_models.stock import is_stock_code, is_stock_module

_ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")


class AttentionWeights(NamedTuple):
    query: Linear  # Query, key and value all have a bias, or none has.
    key: Linear
    value: Linear
    out: Linear
    query_norm: Tensor | None  # [head_dim]
    key_norm: Tensor | None
    head_dim: int


class MLPWeights(NamedTuple):
    """Of a `GatedMLP` with SiLU."""

    gate: Linear
    up: Linear
    down: Linear | None  # None if it must run as its own module.


class LayerWeights(NamedTuple):
    """A part is None if it must run as its own module."""

    attention_norm: Tensor
    mlp_norm: Tensor
    eps: float  # of every norm in the layer
    attention: AttentionWeights | None
    mlp: MLPWeights | None


def read_layer(layer: Any) -> LayerWeights | None:
    """None if a norm is not stock. Read again for each pass, since hooks come and go and FSDP replaces the weights."""
    first, second = layer.input_layernorm, layer.post_attention_layernorm
    if not (is_stock_module(first, "RMSNorm") and is_stock_module(second, "RMSNorm")):
        return None
    eps = first.variance_epsilon
    if second.variance_epsilon != eps:
        return None
    return LayerWeights(first.weight, second.weight, eps, _read_attention(layer.self_attn, eps), _read_mlp(layer.mlp))


def _read_attention(module: Any, eps: float) -> AttentionWeights | None:
    if not is_stock_module(module, "Attention") or (module.training and module.attention_dropout):
        return None
    source = sys.modules[type(module).__module__]
    if not all(is_stock_code(getattr(source, name, None)) for name in _ROTARY_FUNCTIONS):
        return None
    query, key, value, out = map(read_linear, (module.q_proj, module.k_proj, module.v_proj, module.o_proj))
    if query is None or key is None or value is None or out is None:
        return None
    if not (query.bias is None) == (key.bias is None) == (value.bias is None):
        return None
    if "q_norm" not in module._modules:
        return AttentionWeights(query, key, value, out, None, None, module.head_dim)
    query_norm, key_norm = module.q_norm, module.k_norm
    if not all(is_stock_module(norm, "RMSNorm") and norm.variance_epsilon == eps for norm in (query_norm, key_norm)):
        return None
    return AttentionWeights(query, key, value, out, query_norm.weight, key_norm.weight, module.head_dim)


def _read_mlp(module: Any) -> MLPWeights | None:
    if not is_stock_module(module, "MLP"):
        return None
    if "act_fn" in module._modules and not is_stock_module(module.act_fn, "SiLU"):  # Liger's MLP has none.
        return None
    gate, up = read_linear(module.gate_proj), read_linear(module.up_proj)
    if gate is None or up is None:
        return None
    return MLPWeights(gate, up, read_linear(module.down_proj))

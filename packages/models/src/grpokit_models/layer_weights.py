"""Reading the weights of a layer with a known `Block`, for the kernels that stand in for its modules."""

import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

from grpokit_models.linear import Linear, read_linear
from grpokit_models.recurrent import is_stock_recurrent, recurrent_module
from grpokit_models.spec import Attention, Block, DeltaRule, GatedMLP, Layer
from grpokit_models.stock import is_stock_code, is_stock_module

_ROTARY_HELPERS = ("rotate_half", "_apply_rotary_emb")
_ATTENTION_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm", "v_norm")
_ACTIVATION_CLASSES = {"silu": "SiLU", "gelu_pytorch_tanh": "GELUTanh"}


class Norm(NamedTuple):
    """An RMS norm that multiplies by `offset + weight`."""

    weight: Tensor | None
    eps: float
    offset: float = 0.0


class AttentionWeights(NamedTuple):
    query: Linear  # Query, key and value all have a bias, or none has.
    key: Linear
    value: Linear
    out: Linear
    query_norm: Norm | None  # of each head, or of all at once if its weight is that wide
    key_norm: Norm | None  # It has the queries' `eps`.
    head_dim: int
    gated: bool = False  # Whether `query` follows each head with the logits of a gate on that head's output.
    sinks: Tensor | None = None
    value_norm: bool = False  # Whether each value has an RMS norm too, with no weight and the queries' `eps`.


class BorrowerWeights(NamedTuple):
    """Of attention that reads an earlier layer's keys and values."""

    query: Linear
    out: Linear
    query_norm: Norm  # of each head


class DeltaWeights(NamedTuple):
    """Of a `DeltaRule` whose projections have no bias."""

    joint: Linear  # queries, keys and values
    gate: Linear  # of the output, through SiLU
    strength: Linear  # beta's logits
    step: Linear  # The log of the decay is `-exp(log_rate) * softplus(step(x) + step_bias)`.
    out: Linear
    conv: Tensor  # [channels, width]
    conv_bias: Tensor | None
    log_rate: Tensor
    step_bias: Tensor
    norm: Norm  # of each head's output


class MLPWeights(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear | None  # None if it must run as its own module.
    activation: str  # "silu" or "gelu_pytorch_tanh"


class LayerInputWeights(NamedTuple):
    """After its MLP, a layer adds `norm(out(activation(gate(stream)) * input))` for an input of its own."""

    gate: Linear
    out: Linear
    norm: Norm
    activation: str


class LayerWeights(NamedTuple):
    """A part is None if it must run as its own module."""

    mixer_module: nn.Module
    mlp_module: nn.Module
    mixer: AttentionWeights | BorrowerWeights | DeltaWeights | None
    mlp: MLPWeights | None
    mixer_norm: Norm
    mlp_norm: Norm
    mixer_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    layer_input: LayerInputWeights | None = None
    scale: Tensor | None = None  # of the layer's whole result


def read_layer(module: Any, layer: Layer) -> LayerWeights | None:
    """None if the block is unknown or a norm is not stock.

    Read again for each pass, since hooks come and go and FSDP replaces the weights.
    """
    block = layer.block
    if block is None:
        return None
    found = [read_norm(getattr(module, name), block.norm_offset) for name in _norm_names(block)]
    norms = [norm for norm in found if norm]
    if len(norms) < len(found):
        return None
    mixer: AttentionWeights | BorrowerWeights | DeltaWeights | None
    if isinstance(layer.mixer, Attention):
        mixer_module = module.self_attn
        read = _read_attention if layer.mixer.keys_from is None else _read_borrower
        mixer = read(mixer_module, block) if _is_plain_attention(mixer_module, block) else None
    else:
        mixer_module = recurrent_module(module, layer.mixer)
        mixer = _read_delta_net(mixer_module) if isinstance(layer.mixer, DeltaRule) else None
    mlp_module = getattr(module, block.name("mlp"))
    mlp = _read_mlp(mlp_module, layer.mlp.activation, block) if isinstance(layer.mlp, GatedMLP) else None
    weights = LayerWeights(mixer_module, mlp_module, mixer, mlp, norms[0], norms[1])
    if block.output_norms:
        weights = weights._replace(mixer_output_norm=norms[2], mlp_output_norm=norms[3])
    if "per_layer_input_gate" in module._modules:
        if (layer_input := _read_layer_input(module, block)) is None:
            return None
        weights = weights._replace(layer_input=layer_input)
    return weights._replace(scale=getattr(module, "layer_scalar", None))


def read_norm(module: Any, offset: float = 0.0) -> Norm | None:
    if not is_stock_module(module, "RMSNorm"):
        return None
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return Norm(getattr(module, "weight", None), eps, offset)


def _norm_names(block: Block) -> list[str]:
    """In the order of `LayerWeights`."""
    if block.output_norms:
        places = "input", "pre_feedforward", "post_attention", "post_feedforward"
        return [block.name(f"{place}_layernorm") for place in places]
    return [block.name("input_layernorm"), block.name("post_attention_layernorm")]


def _is_plain_attention(module: Any, block: Block) -> bool:
    if not is_stock_module(module, "Attention") or not _rotates_as_stock(module):
        return False
    if module._modules.keys() - set(map(block.name, _ATTENTION_MODULES)):
        return False
    drops_out = module.training and getattr(module, "attention_dropout", 0)
    return not (drops_out or getattr(module.config, "clip_qkv", None))


def _read_attention(module: Any, block: Block) -> AttentionWeights | None:
    names = "q_proj", "k_proj", "k_proj" if module.v_proj is None else "v_proj", "o_proj"
    query, key, value, out = (read_linear(getattr(module, block.name(name))) for name in names)
    if query is None or key is None or value is None or out is None:
        return None
    if not (query.bias is None) == (key.bias is None) == (value.bias is None):
        return None
    sinks = getattr(module, "sinks", None)
    weights = AttentionWeights(query, key, value, out, None, None, module.head_dim, block.gated_attention, sinks)
    if block.name("q_norm") not in module._modules:
        return weights
    query_norm, key_norm = (read_norm(getattr(module, block.name(f"{kind}_norm")), block.norm_offset) for kind in "qk")
    if query_norm is None or key_norm is None or query_norm.eps != key_norm.eps:
        return None
    value_norm = "v_norm" in module._modules
    if value_norm and read_norm(module.v_norm) != Norm(None, query_norm.eps):
        return None
    return weights._replace(query_norm=query_norm, key_norm=key_norm, value_norm=value_norm)


def _read_borrower(module: Any, block: Block) -> BorrowerWeights | None:
    query, out, norm = read_linear(module.q_proj), read_linear(module.o_proj), read_norm(module.q_norm)
    if query is None or out is None or norm is None or block.norm_offset:
        return None
    return BorrowerWeights(query, out, norm)


def _read_layer_input(module: Any, block: Block) -> LayerInputWeights | None:
    gate, out = read_linear(module.per_layer_input_gate), read_linear(module.per_layer_projection)
    norm = read_norm(module.post_per_layer_input_norm, block.norm_offset)
    kinds = [name for name, kind in _ACTIVATION_CLASSES.items() if is_stock_module(module.act_fn, kind)]
    if gate is None or out is None or norm is None or not kinds:
        return None
    return LayerInputWeights(gate, out, norm, kinds[0])


def _rotates_as_stock(attention: nn.Module) -> bool:
    source = vars(sys.modules[type(attention).__module__])
    helpers = [source[name] for name in _ROTARY_HELPERS if name in source]
    return all(map(is_stock_code, [source.get("apply_rotary_pos_emb"), *helpers]))


def _read_delta_net(module: Any) -> DeltaWeights | None:
    if not is_stock_recurrent(module, DeltaRule) or "in_proj_qkv" not in module._modules:
        return None
    modules = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a, module.out_proj
    linears = [linear for linear in map(read_linear, modules) if linear and linear.bias is None]
    norm = read_norm(module.norm)
    if len(linears) < len(modules) or norm is None or getattr(module.norm, "activation", "silu") != "silu":
        return None
    joint, gate, strength, step, out = linears
    conv = module.conv1d
    return DeltaWeights(
        joint, gate, strength, step, out, conv.weight[:, 0], conv.bias, module.A_log, module.dt_bias, norm
    )


def _read_mlp(module: Any, activation: str, block: Block) -> MLPWeights | None:
    if not is_stock_module(module, "MLP") or activation not in _ACTIVATION_CLASSES:
        return None
    # Liger's MLP has no such module.
    if "act_fn" in module._modules and not is_stock_module(module.act_fn, _ACTIVATION_CLASSES[activation]):
        return None
    gate, up, down = (read_linear(getattr(module, block.name(f"{name}_proj"))) for name in ("gate", "up", "down"))
    if gate is None or up is None:
        return None
    return MLPWeights(gate, up, down, activation)

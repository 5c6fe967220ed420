"""Read a decoder layer's weights, if its modules compute just what the fused layer does."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpokit_packing.layers.linear import Linear

_KNOWN_CODE = ("transformers.", "torch.", "liger_kernel.", "kernels.", "grpokit_packing.")
_ROTARY_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")


class LayerWeights(NamedTuple):
    attention_norm: Tensor
    mlp_norm: Tensor
    head_norms: tuple[Tensor | None, Tensor | None]
    eps: float
    head_dim: int
    heads: list[Linear]  # query, key and value
    others: list[Linear]  # attention's output, gate and up


def read_layer(layer: Any) -> LayerWeights | None:
    """Called for each pass, since hooks come and go and FSDP replaces the weights."""
    attention, mlp = layer.self_attn, layer.mlp
    head_norms = [attention.q_norm, attention.k_norm] if "q_norm" in attention._modules else []
    norms = [layer.input_layernorm, layer.post_attention_layernorm, *head_norms]
    activations = [mlp.act_fn] if "act_fn" in mlp._modules else []  # Liger's MLP has none.
    kinds = {"Attention": [attention], "MLP": [mlp], "RMSNorm": norms, "SiLU": activations}
    if not all(_is_stock(module, kind) for kind, modules in kinds.items() for module in modules):
        return None
    source = sys.modules[type(attention).__module__]
    if not all(is_known(getattr(source, name, None)) for name in _ROTARY_FUNCTIONS):
        return None
    if (attention.training and attention.attention_dropout) or len({norm.variance_epsilon for norm in norms}) > 1:
        return None
    modules = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj, mlp.gate_proj, mlp.up_proj
    linears = [linear for module in modules if (linear := _read_linear(module))]
    if len(linears) < len(modules) or len({linear.bias is None for linear in linears[:3]}) > 1:
        return None
    first, second, query_norm, key_norm, *_ = *(norm.weight for norm in norms), None, None
    sizes = norms[0].variance_epsilon, attention.head_dim
    return LayerWeights(first, second, (query_norm, key_norm), *sizes, linears[:3], linears[3:])


def _read_linear(module: Any) -> Linear | None:
    if _is_plain_linear(module):
        return Linear(module.weight, module.bias)
    is_lora = (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")
    if not is_lora or _is_altered(module) or module.disable_adapters or module.merged or module.lora_variant:
        return None
    active = [name for name in module.active_adapters if name in module.lora_A]
    if len(active) != 1:
        return None
    base, down, up = module.base_layer, module.lora_A[active[0]], module.lora_B[active[0]]
    dropout = module.lora_dropout[active[0]]
    drops = _is_altered(dropout) or (dropout.training and type(dropout) is not nn.Identity)
    if drops or not all(map(_is_plain_linear, (base, down, up))) or up.bias is not None:
        return None
    if down.weight.dtype != base.weight.dtype and not torch.is_autocast_enabled(base.weight.device.type):
        return None  # PEFT then computes the adapter in its own, wider type.
    return Linear(base.weight, base.bias, down.weight, up.weight, module.scaling[active[0]])


def _is_plain_linear(module: Any) -> bool:
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and not _is_altered(module)


def _is_stock(module: nn.Module, kind: str) -> bool:
    """Liger also patches instances, with methods that compute the same."""
    own = vars(module).get("forward")
    patched = own is not None and not _origin(own).startswith("liger_kernel.")
    return kind in type(module).__name__ and is_known(type(module).forward) and not patched and not _is_hooked(module)


def is_known(function: Any) -> bool:
    """Whether it, and all that it wraps, is the code of torch, transformers, their kernels or this package."""
    wrapped = getattr(function, "__wrapped__", None)
    return _origin(function).startswith(_KNOWN_CODE) and (wrapped is None or is_known(wrapped))


def _origin(function: Any) -> str:
    """Not its `__module__`, which `functools.wraps` copies."""
    return str(getattr(function, "__globals__", {}).get("__name__") or type(function).__module__)


def _is_altered(module: nn.Module) -> bool:
    return "forward" in vars(module) or _is_hooked(module)


def _is_hooked(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)

"""A forward pass for Llama-shaped models in a few kernels a layer, reading the modules' own weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpokit_generation.attention import Layer, PrefillAttention
from grpokit_generation.weights import Linear, is_lora, plain_adapter

# Pre-norm RMS layers with a SiLU-gated MLP and RoPE over whole heads. The probe checks the rest.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# With more rows a product is bound by arithmetic, where cuBLAS and so the stock modules do better.
MOST_ROWS = 256
# A prefill has no graph, so up to this size the stock modules take longer to launch than to run.
MOST_PROMPT_TOKENS = 4096
_MOST_RANK = 64
_KNOWN_CODE = ("transformers.", "torch.nn.", "liger_kernel.")


class Block(NamedTuple):
    """One decoder layer's weights."""

    attention_norm: Tensor
    mlp_norm: Tensor
    head_norms: tuple[Tensor | None, Tensor | None]
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    gate: Linear
    up: Linear
    down: Linear


def read_blocks(model: Any, modules: Sequence[nn.Module], dtype: torch.dtype) -> list[Block] | None:
    """None unless the model is exactly what `fused_forward` computes: no quantisation, hook or custom module."""
    if model.config.model_type not in FAMILIES or model.config.hidden_act != "silu":
        return None
    if any(module._forward_hooks or module._forward_pre_hooks for module in modules):
        return None
    rotary = model.model.rotary_emb
    if "forward" in vars(rotary) or not _is_stock(type(rotary).forward):
        return None
    blocks = [_read_block(layer, dtype) for layer in model.model.layers]
    return [block for block in blocks if block] if all(blocks) else None


def _is_stock(function: Any) -> bool:
    """Judged by its globals and those of all that it wraps, since `functools.wraps` copies `__module__`."""
    origin, wrapped = getattr(function, "__globals__", {}).get("__name__", ""), getattr(function, "__wrapped__", None)
    return origin.startswith(("transformers.", "torch.")) and (wrapped is None or _is_stock(wrapped))


def _read_block(layer: Any, dtype: torch.dtype) -> Block | None:
    attention, mlp = layer.self_attn, layer.mlp
    parts = layer, *layer.children(), *attention.children(), *mlp.children()
    if not all(type(part).__module__.startswith(_KNOWN_CODE) or is_lora(part) for part in parts):
        return None
    heads = attention.q_proj, attention.k_proj, attention.v_proj
    others = attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
    linears = [linear for module in (*heads, *others) if (linear := _read_linear(module, dtype))]
    if [linear.bias is not None for linear in linears] not in ([False] * 7, [True] * 3 + [False] * 4):
        return None
    head_norms = (attention.q_norm.weight, attention.k_norm.weight) if hasattr(attention, "q_norm") else (None, None)
    return Block(layer.input_layernorm.weight, layer.post_attention_layernorm.weight, head_norms, *linears)


def _read_linear(module: Any, dtype: torch.dtype) -> Linear | None:
    adapter = None
    if is_lora(module):
        adapter, module = plain_adapter(module, dtype), module.base_layer
        if adapter is None or len(adapter.down) > _MOST_RANK or not all(map(_is_dense, adapter[:2])):
            return None
    if type(module) is not nn.Linear or "forward" in vars(module):
        return None
    weight = module.weight
    usable = weight.dtype == dtype and _is_dense(weight) and weight.shape[1] % 16 == 0
    return Linear(weight, module.bias, adapter) if usable else None


def _is_dense(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_contiguous() and weight.data_ptr() % 16 == 0


def fused_forward(
    model: Any, blocks: Sequence[Block], layers: Sequence[Layer], tokens: Tensor, positions: Tensor, attention: Any
) -> Tensor:
    """The logits after each row's newest token, or with a `PrefillAttention` after each prompt: [rows, vocabulary]."""
    from grpokit_generation.kernels.heads import RawHeads, finish_heads, rotation
    from grpokit_generation.kernels.projection import project, project_gated
    from grpokit_generation.kernels.residual import add_and_normalise

    body, kv_heads, eps = model.model, model.config.num_key_value_heads, model.config.rms_norm_eps
    dtype, prefill = blocks[0].query.weight.dtype, isinstance(attention, PrefillAttention)
    update = body.embed_tokens(tokens)[None]
    cos, sin = rotation(positions, body.rotary_emb.inv_freq, body.rotary_emb.attention_scaling, update.dtype)
    stream = torch.zeros_like(update[0], dtype=torch.float32)
    for block, layer in zip(blocks, layers, strict=True):
        x = add_and_normalise(stream, update, block.attention_norm, eps, dtype)
        raw = RawHeads(project(x, [block.query, block.key, block.value]), cos, sin, *block.head_norms, eps)
        mixed = attention(layer, *finish_heads(raw, kv_heads, dtype)) if prefill else attention.from_parts(layer, raw)
        update = project(mixed.reshape(len(tokens), -1).contiguous(), [block.out])

        x = add_and_normalise(stream, update, block.mlp_norm, eps, dtype)
        update = project(project_gated(x, block.gate, block.up), [block.down])
    x = add_and_normalise(stream, update, body.norm.weight, eps, dtype)
    return model.lm_head(x[attention.last] if prefill else x)

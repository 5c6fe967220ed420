"""A decode step for Llama-shaped models in eight or nine kernels a layer, reading the modules' own weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from grpokit_generation.attention import Layer
from grpokit_generation.rows import Rows

# Pre-norm RMS layers with a SiLU-gated MLP and RoPE over whole heads. The probe checks the rest.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# With more rows a product is bound by arithmetic, where cuBLAS and so the stock modules do better.
MOST_ROWS = 256


def can_fuse(model: Any, dtype: torch.dtype) -> bool:
    """Whether the model is exactly what `fused_step` computes: no adapter, quantisation, hook or custom module."""
    if model.config.model_type not in FAMILIES or model.config.hidden_act != "silu":
        return False
    for module in model.modules():
        if module._forward_hooks or module._forward_pre_hooks:
            return False
    for layer in model.model.layers:
        if not all(type(part).__module__.startswith(_KNOWN_CODE) for part in layer.modules()):
            return False
        attention, mlp = layer.self_attn, layer.mlp
        heads = attention.q_proj, attention.k_proj, attention.v_proj
        others = attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
        if not all(_is_plain(linear, dtype) for linear in (*heads, *others)):
            return False
        if len({linear.bias is None for linear in heads}) > 1 or any(linear.bias is not None for linear in others):
            return False
    return True


_KNOWN_CODE = ("transformers.", "torch.nn.", "liger_kernel.")


def _is_plain(linear: Any, dtype: torch.dtype) -> bool:
    if type(linear) is not nn.Linear or type(linear.weight) is not nn.Parameter or "forward" in vars(linear):
        return False
    weight = linear.weight
    return weight.dtype == dtype and weight.is_contiguous() and weight.shape[1] % 16 == weight.data_ptr() % 16 == 0


def fused_step(
    model: Any, rows: Rows, layers: Sequence[Layer], attend: Callable[..., Tensor], dtype: torch.dtype
) -> Tensor:
    """The logits after each row's newest token: [rows, vocabulary]."""
    from grpokit_generation.kernels.elementwise import add_and_normalise, finish_heads
    from grpokit_generation.kernels.projection import project, project_gated

    body, kv_heads, eps = model.model, model.config.num_key_value_heads, model.config.rms_norm_eps
    update = body.embed_tokens(rows.token)[None]
    cos, sin = (part.contiguous() for part in body.rotary_emb(update, rows.position[None]))
    stream = torch.zeros_like(update[0], dtype=torch.float32)
    for block, layer in zip(body.layers, layers, strict=True):
        attention, mlp = block.self_attn, block.mlp
        linears = attention.q_proj, attention.k_proj, attention.v_proj
        norms = [getattr(attention, name).weight if hasattr(attention, name) else None for name in ("q_norm", "k_norm")]

        x = add_and_normalise(stream, update, block.input_layernorm.weight, eps, dtype)
        parts = project(x, [linear.weight for linear in linears])
        heads = finish_heads(parts, (cos, sin), [linear.bias for linear in linears], norms, eps, kv_heads, dtype)
        update = project(attend(layer, *heads).flatten(1), [attention.o_proj.weight])

        x = add_and_normalise(stream, update, block.post_attention_layernorm.weight, eps, dtype)
        update = project(project_gated(x, mlp.gate_proj.weight, mlp.up_proj.weight), [mlp.down_proj.weight])
    return model.lm_head(add_and_normalise(stream, update, body.norm.weight, eps, dtype))

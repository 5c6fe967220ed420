"""A forward pass through Llama-style layers in a few kernels each, reading the modules' own weights.

Shapes: T tokens, a step's or the prompts' end to end, and W the hidden size. An update is [splits, T, W],
and the kernel that adds it to the residual stream sums the splits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpokit_generation.attention import AttentionLayer
from grpokit_generation.interface import AttentionPass
from grpokit_generation.prefill import PrefillAttention
from grpokit_models import AttentionWeights, LayerWeights, MLPWeights, ModelSpec


class FusedStep:
    def __init__(self, model: Any, spec: ModelSpec, weights: Sequence[LayerWeights], dtype: torch.dtype) -> None:
        self._model = model
        self._spec = spec
        self._weights = weights
        self._dtype = dtype

    def __call__(self, layers: Sequence[AttentionLayer], tokens: Tensor, positions: Tensor, backend: Any) -> Tensor:
        """The head's input: [T, W]."""
        from grpokit_generation.kernels.heads import rotation
        from grpokit_generation.kernels.residual import add_and_normalise

        body = self._model.model
        prefill = isinstance(backend, PrefillAttention)
        batch_shape = (1, len(tokens), -1) if prefill else (len(tokens), 1, -1)  # as the stock modules expect it
        update = body.embed_tokens(tokens)[None]
        cos, sin = rotation(positions, body.rotary_emb.inv_freq, body.rotary_emb.attention_scaling, update.dtype)
        stream = torch.zeros_like(update[0], dtype=torch.float32)
        for module, weights, layer in zip(body.layers, self._weights, layers, strict=True):
            x = add_and_normalise(stream, update, weights.attention_norm, weights.eps, self._dtype)
            if weights.attention:
                update = _attention(x, weights.attention, weights.eps, cos, sin, layer, backend)
            else:
                output, _ = module.self_attn(
                    hidden_states=x.view(batch_shape),
                    position_embeddings=(cos.view(batch_shape), sin.view(batch_shape)),
                    attention_mask=None,
                    position_ids=positions.view(batch_shape[:2]),
                    grpokit_pass=AttentionPass(backend, self._spec, earlier=layers[: layer.number]),
                )
                update = _as_update(output)

            x = add_and_normalise(stream, update, weights.mlp_norm, weights.eps, self._dtype)
            update = _mlp(x, weights.mlp) if weights.mlp else _as_update(module.mlp(x.view(batch_shape)))
        return add_and_normalise(stream, update, body.norm.weight, body.norm.variance_epsilon, self._dtype)


def _attention(
    x: Tensor, weights: AttentionWeights, eps: float, cos: Tensor, sin: Tensor, layer: AttentionLayer, backend: Any
) -> Tensor:
    from grpokit_generation.kernels.heads import RawHeads, finish_heads
    from grpokit_generation.kernels.projection import project

    joint = project(x, [weights.query, weights.key, weights.value])
    raw = RawHeads(joint, cos, sin, weights.query_norm, weights.key_norm, eps)
    if isinstance(backend, PrefillAttention):
        kv_heads = weights.key.weight.shape[0] // weights.head_dim
        mixed = backend(layer, *finish_heads(raw, kv_heads, x.dtype))
    else:
        mixed = backend.from_parts(layer, raw)
    return project(mixed.reshape(len(x), -1).contiguous(), [weights.out])


def _mlp(x: Tensor, weights: MLPWeights) -> Tensor:
    from grpokit_generation.kernels.projection import project, project_gated

    assert weights.down
    return project(project_gated(x, weights.gate, weights.up), [weights.down])


def _as_update(output: Tensor) -> Tensor:
    return output.reshape(1, -1, output.shape[-1]).contiguous()

"""A decoder layer from fused parts. A part that is not known runs as its own module between the others.

Shapes: T tokens and W the hidden size. Each part takes its normalised input [T, W], and returns an update [T, W].
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from grpokit_models import Layer, LayerInputWeights, LayerWeights, compute_dtype
from grpokit_packing.layers.feed_forward import gated_mlp
from grpokit_packing.layers.gating import gate
from grpokit_packing.layers.mixers import mix
from grpokit_packing.layers.norm import add_and_normalise, normalise
from grpokit_packing.layers.projections import projections


def run_layer(
    layer: Layer, weights: LayerWeights, inputs: Sequence[Tensor], options: dict[str, Any], accumulate: bool
) -> Tensor:
    """`inputs` and `options` are the arguments of the layer's own `forward`."""
    stream = inputs[0].squeeze(0)
    dtype = compute_dtype(stream.dtype, stream.device)

    stream, x = add_and_normalise(stream, None, weights.mixer_norm, dtype if weights.mixer else stream.dtype)
    if weights.mixer:
        update = mix(x, layer, weights, options, accumulate)
    else:
        update = _as_update(weights.mixer_module(hidden_states=x[None], **options))
    update = normalise(update, weights.mixer_output_norm)

    stream, x = add_and_normalise(stream, update, weights.mlp_norm, dtype if weights.mlp else stream.dtype)
    update = gated_mlp(x, weights.mlp, accumulate) if weights.mlp else _as_update(weights.mlp_module(x[None]))
    stream = stream + normalise(update, weights.mlp_output_norm)

    if weights.layer_input:
        stream = stream + _layer_input(stream.to(dtype), inputs[1].squeeze(0), weights.layer_input, accumulate)
    if weights.scale is not None:
        stream = stream * weights.scale.to(stream.dtype)
    return stream[None]


def _layer_input(x: Tensor, own_input: Tensor, weights: LayerInputWeights, accumulate: bool) -> Tensor:
    [gates] = projections(x, [weights.gate], accumulate=accumulate)
    [update] = projections(gate(gates, own_input, weights.activation), [weights.out], accumulate=accumulate)
    return normalise(update, weights.norm)


def _as_update(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return (result[0] if isinstance(result, tuple) else result).flatten(0, -2)

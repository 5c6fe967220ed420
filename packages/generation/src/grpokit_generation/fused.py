"""Decoder layers in a few kernels each, which read the modules' own weights.

The model's own forward still embeds the tokens, calls the layers and applies the head. Between fused layers the
residual stream stays here in float32, and the tensor that the model passes along is only a placeholder.

Shapes: T tokens, a step's or the prompts' end to end, and W the hidden size. An update is [splits, T, W],
and the kernel that adds it to the residual stream sums the splits.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpokit_generation.attention import AttentionLayer
from grpokit_generation.interface import AttentionPass
from grpokit_generation.kernels.heads import rotation
from grpokit_generation.kernels.residual import Stream
from grpokit_generation.parts import attention, borrowing_attention, delta_net, gated_mlp, layer_input
from grpokit_generation.support import Unsupported
from grpokit_models import (
    RECURRENCE_ARGUMENT,
    Attention,
    AttentionWeights,
    BorrowerWeights,
    DeltaRule,
    DeltaWeights,
    LayerWeights,
    ModelSpec,
    patch,
    read_norm,
)


class FusedStep:
    def __init__(self, model: Any, spec: ModelSpec, weights: Sequence[LayerWeights | None], dtype: torch.dtype) -> None:
        self.body = model.get_decoder()
        self.spec = spec
        self.weights = weights
        self.dtype = dtype
        block = next(layer.block for layer in spec.layers if layer.block)
        self._last_norm_module = getattr(self.body, block.name("norm"))
        self.last_norm = read_norm(self._last_norm_module, block.norm_offset) if weights[-1] else None
        pairs = zip(weights, spec.layers, strict=True)
        self._fuses_all_attention = all(
            fused and fused.mixer for fused, layer in pairs if isinstance(layer.mixer, Attention)
        )

    @contextmanager
    def active(self, asked: Sequence[AttentionLayer], positions: Tensor) -> Iterator[None]:
        """For one forward pass. `asked` is what the attention modules asked for when they last ran themselves."""
        current = _Pass(self, asked, positions.flatten())
        with ExitStack() as stack:
            for number, (module, weights) in enumerate(zip(self.body.layers, self.weights, strict=True)):
                if weights:
                    patch(stack, vars(module), "forward", partial(current.layer, number, weights))
            if self.last_norm:
                patch(stack, vars(self._last_norm_module), "forward", current.last_norm)
            if self._fuses_all_attention:  # Then no module reads the tables, which take nine kernels or more.
                patch(stack, vars(self.body.rotary_emb), "forward", lambda *_, **__: None)
            yield


class _Pass:
    def __init__(self, step: FusedStep, asked: Sequence[AttentionLayer], positions: Tensor) -> None:
        self._step = step
        attending = [number for number, layer in enumerate(step.spec.layers) if isinstance(layer.mixer, Attention)]
        self._asked = dict(zip(attending, asked, strict=True))
        self._positions = positions
        self._rotations: dict[str, tuple[Tensor, Tensor]] = {}
        self._streams: dict[Tensor, Stream] = {}  # by its placeholder, while a fused layer's result is on its way

    def layer(
        self, number: int, weights: LayerWeights, hidden_states: Tensor, *own_input: Tensor, **options: Any
    ) -> Tensor:
        step = self._step
        follows_fused = number > 0 and step.weights[number - 1]
        stream = self._take(hidden_states) if follows_fused else Stream(hidden_states.flatten(0, 1))
        if isinstance(weights.mixer, AttentionWeights | BorrowerWeights):
            # Attention reads it before it waits for the kernel ahead.
            self._rotation(number, hidden_states.dtype)

        x = stream.read(weights.mixer_norm, step.dtype)
        stream.add(self._mix(number, weights, x, hidden_states, options), weights.mixer_output_norm)
        x = stream.read(weights.mlp_norm, step.dtype)
        update = gated_mlp(x, weights.mlp) if weights.mlp else _as_update(weights.mlp_module(x.view_as(hidden_states)))
        norm = weights.mlp_output_norm
        if weights.layer_input:
            stream.add(update, norm)
            update = layer_input(stream.read(None, step.dtype), own_input[0], weights.layer_input)
            norm = weights.layer_input.norm
        stream.add(update, norm, weights.scale)

        following = step.weights[number + 1] if number + 1 < len(step.weights) else step.last_norm
        if following is None:
            return stream.read(None, hidden_states.dtype).view_as(hidden_states)
        self._streams[hidden_states] = stream
        return hidden_states

    def last_norm(self, hidden_states: Tensor) -> Tensor:
        return self._take(hidden_states).read(self._step.last_norm, self._step.dtype).view_as(hidden_states)

    def _take(self, placeholder: Tensor) -> Stream:
        if placeholder not in self._streams:
            raise Unsupported("the model changes its hidden states between its layers")
        return self._streams.pop(placeholder)

    def _mix(self, number: int, weights: LayerWeights, x: Tensor, like: Tensor, options: dict[str, Any]) -> Tensor:
        if isinstance(weights.mixer, AttentionWeights | BorrowerWeights):
            current: AttentionPass = options["grpokit_pass"]
            current.layers.append(self._asked[number])
            arguments = self._rotation(number, like.dtype), self._asked[number], current.backend
            if isinstance(weights.mixer, BorrowerWeights):
                return borrowing_attention(x, weights.mixer, *arguments)
            return attention(x, weights.mixer, *arguments)
        if isinstance(weights.mixer, DeltaWeights):
            rule = self._step.spec.layers[number].mixer
            assert isinstance(rule, DeltaRule)
            return delta_net(x, weights.mixer, rule, number, options[RECURRENCE_ARGUMENT])
        return _as_update(weights.mixer_module(hidden_states=x.view_as(like), **options))

    def _rotation(self, number: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A model may have one table for each type of layer."""
        body = self._step.body
        rotary = body.rotary_emb
        prefix = "" if hasattr(rotary, "inv_freq") else f"{body.config.layer_types[number]}_"
        if prefix not in self._rotations:
            frequencies, gain = getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")
            self._rotations[prefix] = rotation(self._positions, frequencies, gain, dtype)
        return self._rotations[prefix]


def _as_update(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    output = result[0] if isinstance(result, tuple) else result
    return output.reshape(1, -1, output.shape[-1]).contiguous()

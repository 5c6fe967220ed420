"""Recurrent layers with their mixing of tokens handed to a fast path. Their projections and norms stay modules.

transformers does not derive a text's boundaries from its positions in these layers, so packed texts would leak into
each other. Shapes: T tokens, however the model has batched them, and C channels.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from grpokit_models.describe import describe
from grpokit_models.patching import patch, unwrap
from grpokit_models.spec import DeltaRule, Mixer, Recurrent, ShortConv
from grpokit_models.stock import is_hooked, is_stock_module

# The one keyword argument that every family hands down to these layers. It tells them which text a token belongs to.
RECURRENCE_ARGUMENT = "seq_idx"
_MODULES: dict[type, tuple[str, str]] = {DeltaRule: ("linear_attn", "GatedDeltaNet"), ShortConv: ("conv", "ShortConv")}


class Recurrence(Protocol):
    """Knows which tokens come before each token, and holds whatever state those have left."""

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        """A causal convolution of each channel of `x` [T, C]. The last column of `weight` meets the token itself."""

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        """What `gated_delta_rule` computes, from the same arguments."""


def reason_against_recurrent_layers(model: nn.Module) -> str | None:
    for mixer, module in _recurrent_modules(model):
        if not is_stock_recurrent(module, type(mixer), hooks_allowed=True):
            return f"its {type(module).__name__} runs custom code"
    return None


def is_stock_recurrent(module: nn.Module, kind: type[Recurrent], *, hooks_allowed: bool = False) -> bool:
    """Whether it runs stock code, or did until `recurrent_layers` took it over."""
    if isinstance(forward := vars(module).get("forward"), partial) and forward.func is _forward:
        return hooks_allowed or not is_hooked(module)
    return is_stock_module(module, _MODULES[kind][1], hooks_allowed=hooks_allowed)


@contextmanager
def recurrent_layers(model: nn.Module) -> Iterator[None]:
    """Inside, the model must be called with a `Recurrence` as its `RECURRENCE_ARGUMENT`, if it has such layers."""
    with ExitStack() as stack:
        for mixer, module in _recurrent_modules(model):
            mix = _short_conv if isinstance(mixer, ShortConv) else partial(_delta_net, mixer)
            patch(stack, vars(module), "forward", partial(_forward, partial(mix, module)))
        yield


def recurrent_projections(model: nn.Module) -> set[str]:
    """How the names of the recurrent layers' linear modules end, such as `conv.in_proj`."""
    return {
        f"{_MODULES[type(mixer)][0]}.{name}"
        for mixer, module in _recurrent_modules(model)
        for name, child in module.named_children()
        if isinstance(child, nn.Linear)
    }


def recurrent_module(layer: nn.Module, mixer: Mixer) -> nn.Module:
    return getattr(layer, _MODULES[type(mixer)][0])


def _recurrent_modules(model: nn.Module) -> Iterator[tuple[Recurrent, Any]]:
    inner = unwrap(model)
    for number, layer in enumerate(describe(inner.config).layers):
        if isinstance(layer.mixer, Recurrent):
            yield layer.mixer, recurrent_module(inner.get_decoder().layers[number], layer.mixer)


def _forward(mix: Callable[[Recurrence, Tensor], Tensor], hidden_states: Tensor, **options: Any) -> Tensor:
    recurrence = options.get(RECURRENCE_ARGUMENT)
    if recurrence is None or isinstance(recurrence, Tensor):
        raise ValueError(
            "A recurrent layer was not told where each text starts. While grpokit packs or samples, call the model "
            "only with the inputs that it gives."
        )
    return mix(recurrence, hidden_states.flatten(0, -2)).unflatten(0, hidden_states.shape[:-1])


def _short_conv(module: Any, recurrence: Recurrence, x: Tensor) -> Tensor:
    gate_in, gate_out, values = module.in_proj(x).chunk(3, dim=-1)
    conv = module.conv
    mixed = recurrence.convolve(module.layer_idx, gate_in * values, conv.weight[:, 0], conv.bias, silu=False)
    return module.out_proj(gate_out * mixed)


def mix_by_delta_rule(
    mixer: DeltaRule, module: Any, recurrence: Recurrence, joint: Tensor, strength: Tensor, step: Tensor
) -> Tensor:
    """From a layer's projections, as `_delta_inputs` names them, to its heads [T, V, Dv] ahead of their norm."""
    joint = recurrence.convolve(module.layer_idx, joint, module.conv1d.weight[:, 0], module.conv1d.bias, silu=True)
    keys = mixer.key_heads * mixer.key_dim
    query, key, value = joint.split([keys, keys, mixer.value_heads * mixer.value_dim], dim=1)
    query, key = (heads.unflatten(1, (mixer.key_heads, -1)) for heads in (query, key))
    value = value.unflatten(1, (mixer.value_heads, -1))
    log_decay = -module.A_log.float().exp() * softplus(step.float() + module.dt_bias)
    return recurrence.delta_rule(module.layer_idx, query, key, value, log_decay, strength.sigmoid())


def _delta_net(mixer: DeltaRule, module: Any, recurrence: Recurrence, x: Tensor) -> Tensor:
    joint, gate, strength, step = _delta_inputs(mixer, module, x)
    mixed = mix_by_delta_rule(mixer, module, recurrence, joint, strength, step)
    normed = module.norm(mixed.reshape(-1, mixer.value_dim), gate.reshape(-1, mixer.value_dim))
    return module.out_proj(normed.view(len(x), -1))


def _delta_inputs(mixer: DeltaRule, module: Any, x: Tensor) -> tuple[Tensor, ...]:
    """Queries, keys and values side by side, the output's gate, and the logits of beta and of the decay's step."""
    if hasattr(module, "in_proj_qkv"):
        return module.in_proj_qkv(x), module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
    # Otherwise two projections hold them all, key head by key head.
    values = mixer.value_heads // mixer.key_heads * mixer.value_dim
    by_head = module.in_proj_qkvz(x).unflatten(1, (mixer.key_heads, -1))
    *parts, gate = by_head.split([mixer.key_dim, mixer.key_dim, values, values], dim=2)
    strength, step = module.in_proj_ba(x).unflatten(1, (mixer.key_heads, -1)).chunk(2, dim=2)
    return torch.cat([part.flatten(1) for part in parts], dim=1), gate, strength.flatten(1), step.flatten(1)

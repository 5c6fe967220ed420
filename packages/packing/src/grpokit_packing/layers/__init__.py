"""Run Llama-shaped decoder layers on packs in fewer kernels, on the modules' own weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from grpokit_models import (
    AttentionWeights,
    Block,
    GatedMLP,
    Layer,
    LayerWeights,
    describe,
    is_stock_code,
    patch,
    read_layer,
    reason_against_triton,
    unwrap,
)
from grpokit_packing.attention import attend
from grpokit_packing.devices import kernels_serve
from grpokit_packing.interface import PackedAttentionMask
from grpokit_packing.layout import Layout
from grpokit_packing.probe import probe_change


class FusedLayers:
    """Faster decoder layers for a model that takes packs. Build it under the autocast that training uses.

    `unsupported_reason` is None, or why `active` leaves the model as it is.
    """

    def __init__(self, model: nn.Module) -> None:
        inner = unwrap(model)
        try:
            self.unsupported_reason = _obstacle(inner)
        except Exception as error:  # A patched model may lack any part that its family has.
            self.unsupported_reason = f"inspecting the layers raised {type(error).__name__}: {error}"
        self._layers: WeakKeyDictionary[nn.Module, tuple[type, Layer]] = WeakKeyDictionary()
        if self.unsupported_reason is None:
            self._layers.update({module: (type(module), layer) for module, layer in _layers_of(inner)})
            self.unsupported_reason = probe_change(model, self.active)

    @contextmanager
    def active(self, *, accumulate: bool = False) -> Iterator[None]:
        """Under activation checkpointing, the block must hold the backward pass too.

        With `accumulate`, matmuls add to the `grad` that a weight already has. That bypasses autograd, so it suits only
        a plain `backward()`, and neither `torch.autograd.grad` nor torch's DDP wrapper.
        """
        # Classes are patched, since checkpointing may own an instance's `forward`. FSDP gives a layer a second class.
        first_classes = (kind for kind, _ in self._layers.values())
        classes: set[Any] = set() if self.unsupported_reason else {*first_classes, *map(type, self._layers)}
        forwards = {kind: self._forward_for(kind, accumulate) for kind in classes if is_stock_code(kind.forward)}
        with ExitStack() as stack:
            for kind, forward in forwards.items():
                patch(stack, kind, "forward", forward)
            yield

    def _forward_for(self, kind: Any, accumulate: bool) -> Any:
        stock = kind.forward

        @wraps(stock)
        def forward(layer: nn.Module, *args: Any, **options: Any) -> Any:
            fits = layer in self._layers and len(args) == 1 and _is_usual(args[0], options)
            if not fits or (weights := _read_whole_layer(layer, self._layers[layer][1])) is None:
                return stock(layer, *args, **options)
            rotation = options["position_embeddings"]
            window = options["attention_mask"].window
            return _fused_forward(layer, weights, args[0], rotation, options["packed_layout"], window, accumulate)

        # Newer transformers wrap each subclass's `forward` in their own checkpointing, which must stay outside.
        return vars(type(kind.__name__, (kind,), {"forward": forward}))["forward"]


def _obstacle(model: Any) -> str | None:
    if not kernels_serve(model.device):
        return "they need an NVIDIA GPU" if torch.version.hip else reason_against_triton(model.device)
    spec = describe(model.config)
    if spec.multimodal or any(layer.block != Block() or layer.mlp != GatedMLP("silu") for layer in spec.layers):
        return "they serve llama-style layers with SiLU, in text-only models"
    if model.get_output_embeddings() is None:
        return f"{type(model).__name__} has no language-model head"
    if model.dtype == torch.float64:
        return "the kernels do not compute in float64"
    if not any(is_stock_code(type(pair[0]).forward) and _read_whole_layer(*pair) for pair in _layers_of(model)):
        return "every layer has a hook, custom code, quantized weights or an adapter other than plain LoRA in its dtype"
    return None


def _layers_of(model: Any) -> Iterator[tuple[nn.Module, Layer]]:
    return zip(model.model.layers, describe(model.config).layers, strict=True)


def _read_whole_layer(module: nn.Module, layer: Layer) -> LayerWeights | None:
    """The hand-written gradients span attention and the MLP, so a layer with any unknown part runs its own modules."""
    weights = read_layer(module, layer)
    return weights if weights and weights.mixer and weights.mlp and weights.mlp.down else None


def _is_usual(hidden: Tensor, options: dict[str, Any]) -> bool:
    """Any other call goes to the stock layer, whose attention says if something is wrong with it."""
    layout, mask = options.get("packed_layout"), options.get("attention_mask")
    if layout is None or not (isinstance(mask, PackedAttentionMask) and mask.causal):
        return False
    cached = any(options.get(name) is not None for name in ("cache", "past_key_values"))
    learns_rotation = any(part.requires_grad for part in options["position_embeddings"])
    # Selective checkpointing is such a mode. It keeps matmuls that the adapters here add to in place.
    watched = torch._C._len_torch_dispatch_stack() > 0
    return hidden.shape[:2] == (1, layout.size) and not (cached or learns_rotation or watched)


def _fused_forward(
    layer: Any,
    weights: LayerWeights,
    hidden: Tensor,
    rotation: tuple[Tensor, ...],
    layout: Layout,
    window: int | None,
    accumulate: bool,
) -> Tensor:
    from grpokit_packing.layers.halves import after_attention, before_attention

    assert isinstance(weights.mixer, AttentionWeights)
    assert weights.mlp
    assert weights.mlp.down
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    stream, q, k, v = before_attention(hidden, rotation, weights.mixer_norm, weights.mixer, dtype)
    mixed = attend(q, k, v, layout, scale=layer.self_attn.scaling, window=window, softcap=None)
    linears = weights.mixer.out, weights.mlp.gate, weights.mlp.up, weights.mlp.down
    return after_attention(stream, mixed, weights.mlp_norm, linears, accumulate)

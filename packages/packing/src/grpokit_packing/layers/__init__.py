"""Run decoder layers on packs in fewer kernels, on the modules' own weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from grpokit_models import (
    RECURRENCE_ARGUMENT,
    Attention,
    Layer,
    LayerWeights,
    describe,
    is_stock_code,
    patch,
    read_layer,
    reason_against_triton,
    unwrap,
)
from grpokit_packing.devices import kernels_serve
from grpokit_packing.interface import PackedAttentionMask
from grpokit_packing.probe import probe_change
from grpokit_packing.recurrence import PackedRecurrence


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
            if layer in self._layers:
                _, described = self._layers[layer]
                weights = _fusable_weights(layer, described)
                if weights and _is_usual(described, weights, args, options):
                    return _fused_forward(described, weights, args, options, accumulate)
            return stock(layer, *args, **options)

        # Newer transformers wrap each subclass's `forward` in their own checkpointing, which must stay outside.
        return vars(type(kind.__name__, (kind,), {"forward": forward}))["forward"]


def _obstacle(model: Any) -> str | None:
    if not kernels_serve(model.device):
        return "they need an NVIDIA GPU" if torch.version.hip else reason_against_triton(model.device)
    if not any(layer.block for layer in describe(model.config).layers):
        return "it is not known how this family's layers join their parts"
    if model.get_output_embeddings() is None:
        return f"{type(model).__name__} has no language-model head"
    if model.dtype == torch.float64:
        return "the kernels do not compute in float64"
    if not any(is_stock_code(type(pair[0]).forward) and _fusable_weights(*pair) for pair in _layers_of(model)):
        return (
            "every layer has a hook, custom code, a quantization other than bitsandbytes' 4 bits, "
            "or an adapter other than plain LoRA in its dtype"
        )
    return None


def _layers_of(model: Any) -> Iterator[tuple[nn.Module, Layer]]:
    return zip(model.get_decoder().layers, describe(model.config).layers, strict=True)


def _fusable_weights(module: nn.Module, layer: Layer) -> LayerWeights | None:
    """None if both the mixer and the MLP must run as their own modules."""
    weights = read_layer(module, layer)
    if weights and weights.mlp and weights.mlp.down is None:
        weights = weights._replace(mlp=None)
    return weights if weights and (weights.mixer or weights.mlp) else None


def _is_usual(layer: Layer, weights: LayerWeights, args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Any other call goes to the stock layer, whose mixer says if something is wrong with it."""
    layout, mask = options.get("packed_layout"), options.get("attention_mask")
    if isinstance(layer.mixer, Attention):
        is_packed = isinstance(mask, PackedAttentionMask) and mask.causal
    else:
        is_packed = isinstance(options.get(RECURRENCE_ARGUMENT), PackedRecurrence)
    tensors = [argument for argument in args if argument is not None]
    if layout is None or not is_packed or len(tensors) != 1 + bool(weights.layer_input):
        return False
    cached = any(options.get(name) is not None for name in ("cache", "past_key_values"))
    learns_rotation = any(part.requires_grad for part in options.get("position_embeddings") or ())
    # Selective checkpointing is such a mode. It keeps matmuls that the adapters here add to in place.
    watched = torch._C._len_torch_dispatch_stack() > 0
    return args[0].shape[:2] == (1, layout.size) and not (cached or learns_rotation or watched)


def _fused_forward(
    layer: Layer, weights: LayerWeights, args: Sequence[Tensor], options: dict[str, Any], accumulate: bool
) -> Tensor:
    from grpokit_packing.layers.block import run_layer  # It imports Triton.

    with torch.cuda.device_of(args[0]):
        return run_layer(layer, weights, args, options, accumulate)

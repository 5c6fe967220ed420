"""Plug packed attention and packed recurrent layers into a transformers model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from grpokit_models import (
    RECURRENCE_ARGUMENT,
    Attention,
    ImageLayout,
    ModelSpec,
    Recurrent,
    attention_implementation,
    compute_dtype,
    describe,
    fast_tower,
    reason_against_recurrent_layers,
    recurrent_layers,
    unwrap,
)
from grpokit_packing.attention import attend
from grpokit_packing.layout import Layout
from grpokit_packing.mask import PackMask
from grpokit_packing.recurrence import PackedRecurrence

IMPLEMENTATION = "grpokit_packed"
_JOINED = "packed_images"  # An argument which says that an enclosing block has put the images in.

# Models hand their keyword arguments down to attention. Any tensor but these may change the scores.
_BYSTANDERS = frozenset({"position_ids", "cache_position", "num_items_in_batch", "logits_to_keep", "labels"})


@contextmanager
def packed_attention(model: nn.Module) -> Iterator[None]:
    """Make `model` take packs. Under activation checkpointing, the block must hold the backward pass too."""
    from transformers import AttentionInterface, AttentionMaskInterface

    inner = unwrap(model)
    spec = describe(inner.config)
    recurrent = any(isinstance(layer.mixer, Recurrent) for layer in spec.layers)
    # transformers does not set this flag on every recurrent family whose attention can be replaced.
    if not inner._supports_attention_backend and not recurrent:
        raise ValueError(f"{type(inner).__name__} does not let its attention be replaced. Run this model unpacked.")
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
    with ExitStack() as stack:
        stack.enter_context(attention_implementation(inner, IMPLEMENTATION))
        if recurrent:
            _pack_recurrent_layers(stack, inner, spec)
        elif spec.images and spec.images.blocks_in_windows:
            # The wrapper's own masks would have a pattern for images, which packed attention applies itself.
            hook = partial(_with_masks, _ready_masks(inner, spec))
            stack.enter_context(inner.base_model.register_forward_pre_hook(hook, with_kwargs=True))
        if spec.images:
            stack.enter_context(fast_tower(inner, spec.images))
        if spec.multimodal:
            join = partial(_with_images, inner)
            stack.enter_context(inner.get_decoder().register_forward_pre_hook(join, with_kwargs=True))
        else:
            stack.enter_context(inner.base_model.register_forward_pre_hook(_refuse_images, with_kwargs=True))
        yield


def _pack_recurrent_layers(stack: ExitStack, model: Any, spec: ModelSpec) -> None:
    if reason := spec.reason_against_shared_prompts() or reason_against_recurrent_layers(model):
        raise ValueError(f"{type(model).__name__} cannot take packs, as {reason}. Run this model unpacked.")
    stack.enter_context(recurrent_layers(model))
    hook = partial(_with_recurrence, _ready_masks(model, spec))
    stack.enter_context(model.get_decoder().register_forward_pre_hook(hook, with_kwargs=True))


def _ready_masks(model: Any, spec: ModelSpec) -> dict[str, Any]:
    """One for each type of layer."""
    layer_types = model.get_decoder().config.layer_types
    # A recurrent layer that is recomputed outside the block reads its mask, and raises.
    masks: dict[str, Any] = dict.fromkeys(layer_types, PackMask.of(torch.empty(1, 2, device="cpu")))
    for layer_type, layer in zip(layer_types, spec.layers, strict=False):
        if isinstance(layer.mixer, Attention):
            masks[layer_type] = PackedAttentionMask(layer.mixer.window, causal=True)
    return masks


def _with_masks(masks: dict[str, Any], wrapper: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    if kwargs.get("mm_token_type_ids") is not None:
        raise ValueError("The model got a pack and mm_token_type_ids. Give the images to pack() instead.")
    return args, kwargs | {"attention_mask": masks}


def _with_images(model: Any, decoder: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
    layout = kwargs.get("packed_layout")
    if layout is None or not any(layout.images) or kwargs.get(_JOINED):
        return None
    images = ImageLayout(model, layout.runs())
    layout.image_blocks = images.blocks
    return args, images.join(kwargs) | {_JOINED: True}


def _refuse_images(model: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    if (layout := kwargs.get("packed_layout")) and any(layout.images):
        raise ValueError(
            f"The pack holds images, and {type(model).__name__} has no vision tower. Load the whole model."
        )


def _with_recurrence(masks: dict[str, Any], decoder: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
    """Ready masks keep the decoder from reading the pack's own, which still stops any other recurrent model."""
    layout = kwargs.get("packed_layout")
    if layout is None:
        raise ValueError("The model got no pack. Inside packed_attention, call model(**pack.model_inputs()).")
    return args, kwargs | {"attention_mask": masks, RECURRENCE_ARGUMENT: PackedRecurrence(layout, decoder.device)}


class PackedAttentionMask:
    """Stands in for a mask, so that each layer gets the window that the model's own mask would have applied."""

    def __init__(self, window: int | None, causal: bool) -> None:
        self.window = window
        self.causal = causal

    def __getitem__(self, index: object) -> "PackedAttentionMask":
        """A model may cut its masks to the queries that it keeps. Attention checks that those are all."""
        return self


def _describe_mask(
    *, mask_function: Callable, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> PackedAttentionMask:
    from transformers.masking_utils import causal_mask_function

    # transformers sets `use_vmap` when the model overlays a pattern of its own.
    causal = not use_vmap and (local_size is not None or mask_function is causal_mask_function)
    return PackedAttentionMask(local_size, causal)


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, H, T, D]
    key: Tensor,  # [1, G, T, D]
    value: Tensor,  # [1, G, T, D]
    attention_mask: Any,
    *,
    packed_layout: Layout | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # [H]: sinks
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    if packed_layout is None:
        raise ValueError("Attention got no pack. Inside packed_attention, call model(**pack.model_inputs()).")
    if query.shape[0] != 1 or not query.shape[2] == key.shape[2] == packed_layout.size:
        raise ValueError(
            f"Attention got {query.shape[0]} x {key.shape[2]} tokens for a pack of 1 x {packed_layout.size}. "
            "Pass pack.model_inputs() unchanged, with no cache."
        )
    _refuse_other_attention(module, attention_mask, dropout, others)
    # Under autocast, rotary embeddings and norms leave queries and keys in fp32, while values are already cast.
    dtype = compute_dtype(value.dtype, query.device)
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(dtype) for tensor in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    out = attend(q, k, v, packed_layout, scale=scale, window=attention_mask.window, softcap=softcap, sinks=s_aux)
    return out[None], None


def _refuse_other_attention(module: nn.Module, mask: Any, dropout: float, others: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(f"Attention dropout is {dropout}, and packed attention has none. Set it to 0.")
    if not (isinstance(mask, PackedAttentionMask) and mask.causal and getattr(module, "is_causal", True)):
        raise ValueError(f"{type(module).__name__} is not plain causal attention. Run this model unpacked.")
    for name, argument in others.items():
        if isinstance(argument, Tensor) and name not in _BYSTANDERS:
            raise ValueError(f"Packed attention cannot apply the tensor `{name}`. Run this model unpacked.")

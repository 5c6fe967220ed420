"""Decide whether a model gives the same numbers packed as unpacked."""

from typing import Any

from torch import nn

from grpokit_models import Images, describe, reason_against_adapters, reason_against_recurrent_layers, unwrap
from grpokit_packing.probe import probe_images, probe_packing


def unsupported_reason(model: nn.Module, images: Images | None = None) -> str | None:
    """Say why `model` cannot take packs, or return None if it can.

    This runs a few tiny forward passes, on the model's device and under the caller's autocast. It also tries
    `images`, a sample of those that the packs will hold.
    """
    try:
        inner = unwrap(model)
    except TypeError:
        return f"{type(model).__name__} is not a transformers model"
    # A short probe cannot see what changes only far into a sequence, so the model's parts must also be known.
    try:
        reason = _against_parts(inner) or reason_against_adapters(model) or _against_dropout(inner)
    except Exception as error:  # Configs and adapters of unknown kinds fail in any way they like.
        return f"inspecting it raised {type(error).__name__}: {error}"
    return reason or probe_packing(model) or (probe_images(model, images) if images else None)


def _against_parts(model: Any) -> str | None:
    spec = describe(model.config)
    if spec.cross_attention:
        return "it has cross-attention"
    if reason := spec.reason_against_shared_prompts():
        return reason
    for body in (model.base_model, model.get_decoder()):
        if not type(body).__module__.startswith("transformers.models."):
            return f"{type(body).__name__} is custom code, not transformers' own"
    if model.get_output_embeddings() is None:
        return f"{type(model).__name__} has no language-model head"
    return reason_against_recurrent_layers(model)


def _against_dropout(model: Any) -> str | None:
    # The modules hold the rates in force; the config keeps its values when a trainer turns dropout off.
    for module in model.get_decoder().modules():
        for name in ("attention_dropout", "attn_dropout"):
            dropout = getattr(module, name, None)
            rate = getattr(dropout, "p", dropout)
            if module.training and rate:
                return f"its attention dropout is {rate}, and packed attention has none"
    return None

"""Decide whether a model gives the same numbers packed as unpacked."""

from typing import Any

from torch import nn

from grpokit_packing.interface import transformers_model
from grpokit_packing.probe import probe

# A short probe cannot see what changes only far into a sequence, so an architecture must also be known.
# The tests compare each of these with its unpacked gradient.
MODEL_TYPES = frozenset(
    {
        *("cohere", "cohere2", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2", "gpt_neox", "granite"),
        *("granitemoe", "llama", "ministral", "mistral", "mixtral", "olmo", "olmo2", "olmo3", "olmoe", "phi", "phi3"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
    }
)
# Multimodal models that hand text to their language model unchanged. That must be of one of the types above.
WRAPPERS = frozenset({"gemma3", "llava", "mistral3"})
_FIXED_ROPE_TYPES = frozenset({"default", "linear", "llama3", "proportional", "yarn"})
_LAYER_TYPES = frozenset({"full_attention", "sliding_attention"})
_TOKENWISE_ADAPTERS = frozenset({"ADALORA", "IA3", "LOHA", "LOKR", "LORA", "VERA"})


def unsupported_reason(model: nn.Module) -> str | None:
    """Say why `model` cannot take packs, or return None if it can.

    This runs a few tiny forward passes, on the model's device and under the caller's autocast.
    """
    try:
        inner = transformers_model(model)
    except TypeError:
        return f"{type(model).__name__} is not a transformers model"
    try:
        reason = (
            _config_reason(inner.config.get_text_config())
            or _type_reason(inner)
            or _adapter_reason(model)
            or _dropout_reason(inner)
        )
    except Exception as error:  # Configs and adapters of unknown kinds fail in any way they like.
        return f"inspecting it raised {type(error).__name__}: {error}"
    return reason or probe(model)


def _config_reason(config: Any) -> str | None:
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or not getattr(config, "is_causal", True):
        return "its attention is bidirectional"
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        return "it has cross-attention"
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        return f"it has layers other than plain attention: {', '.join(sorted(others))}"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if (kind := parameters.get("rope_type", "default")) not in _FIXED_ROPE_TYPES:
            return f"its {kind!r} rotary embedding may depend on the longest sequence in the batch"
    return None


def _type_reason(model: Any) -> str | None:
    config = model.config.get_text_config() if model.config.model_type in WRAPPERS else model.config
    if config.model_type not in MODEL_TYPES:
        return f"the {config.model_type!r} architecture is not among those known to work on packs"
    for body in (model.base_model, model.get_decoder()):
        if not type(body).__module__.startswith("transformers.models."):
            return f"{type(body).__name__} is custom code, not transformers' own"
    if model.get_output_embeddings() is None:
        return f"{type(model).__name__} has no language-model head"
    return None


def _adapter_reason(model: nn.Module) -> str | None:
    for config in (config for module in model.modules() for config in getattr(module, "peft_config", {}).values()):
        if getattr(config, "alora_invocation_tokens", None):
            return "its activated LoRA adapter depends on where a sequence starts"
        if config.peft_type not in _TOKENWISE_ADAPTERS:
            return f"its adapter ({type(config).__name__}) is not known to act on each token alone"
    return None


def _dropout_reason(model: Any) -> str | None:
    # The modules hold the rates in force; the config keeps its values when a trainer turns dropout off.
    for module in (module for module in model.get_decoder().modules() if module.training):
        for name in ("attention_dropout", "attn_dropout"):
            dropout = getattr(module, name, None)
            if rate := getattr(dropout, "p", dropout):
                return f"its attention dropout is {rate}, and packed attention has none"
    return None

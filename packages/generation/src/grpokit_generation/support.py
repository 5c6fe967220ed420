"""What rules the engine out before it is tried. A short probe cannot see everything, so the unknown is unsupported."""

from typing import Any, cast

from torch import nn

from grpokit_generation.config import SamplingConfig
from grpokit_generation.model_state import language_model

# Each of these is tested against its own forward. Their layers depend on position only through `position_ids`.
FAMILIES = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "olmo2",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "smollm3",
    "starcoder2",
)
# Multimodal models that hand text to their language model unchanged. That must be of one of the families.
WRAPPERS = ("gemma3", "llava", "mistral3")
_FIXED_ROPE = {"default", "linear", "llama3", "yarn"}


class Unsupported(Exception):
    """The engine cannot serve this model. The message is the reason."""


def reason_against_engine(model: nn.Module, config: SamplingConfig) -> str | None:
    if config.cache_implementation not in (None, "static"):
        return f"cache_implementation={config.cache_implementation!r} asks for one of transformers' caches"
    if config.generation_kwargs:
        return f"only transformers implements generation_kwargs {sorted(config.generation_kwargs)}"
    inner = language_model(model)
    try:
        return _against_architecture(inner.config) or _against_adapters(model) or _against_placement(inner)
    except Exception as error:  # Configs and adapters of unknown kinds fail in any way they like.
        return f"the engine could not inspect this model: {error!r:.300}"


def reason_against_graphs(model: nn.Module) -> str | None:
    """What is known to wait for the host inside a step. Anything else that does shows when a capture is tried."""
    for module in model.modules():
        if is_eight_bit(module) and cast(Any, module).state.threshold > 0:
            return "8-bit layers read their outliers on the host, which a graph cannot hold. 4-bit layers do not"
    return None


def is_eight_bit(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear8bitLt" and type(module).__module__.startswith("bitsandbytes.")


def _against_architecture(model_config: Any) -> str | None:
    config = model_config.get_text_config()
    if varying := getattr(config, "per_layer_attributes", None):
        return f"the model's layers differ in {', '.join(sorted(varying))}"
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"the model has layers of type {', '.join(sorted(other))}"
    if any(getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts")):
        return "the model routes tokens to experts"
    family = config.model_type if model_config.model_type in WRAPPERS else model_config.model_type
    if family not in FAMILIES:
        return f"the engine does not know the architecture {family!r}"
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [entry for entry in rope.values() if isinstance(entry, dict)]
    if other := {entry.get("rope_type", "default") for entry in per_layer_type or [rope]} - _FIXED_ROPE:
        return f"RoPE of type {', '.join(sorted(other))} may depend on the sequence's length"
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        return "the model's attention is not causal"
    return None


def _against_adapters(model: nn.Module) -> str | None:
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA":
            return f"the engine serves LoRA adapters only, and this is a {type(adapter).__name__}"
        if getattr(adapter, "alora_invocation_tokens", None):
            return "activated LoRA depends on where its invocation tokens stand"
    return None


def _against_placement(model: nn.Module) -> str | None:
    parameters = list(model.parameters())
    if len({parameter.device for parameter in parameters}) > 1 or parameters[0].is_meta:
        return "the model's weights are not all on one device"
    if any(hasattr(parameter, "device_mesh") for parameter in parameters):
        return "the model's weights are sharded"
    return None

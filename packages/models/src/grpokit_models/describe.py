"""From a transformers config and its family to a `ModelSpec`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from grpokit_models.family import Family, Wrapper
from grpokit_models.head import describe_head
from grpokit_models.registry import FAMILIES, WRAPPERS
from grpokit_models.sizes import key_shape, layer_configs
from grpokit_models.spec import (
    MLP,
    Attention,
    DeltaRule,
    Experts,
    GatedMLP,
    ImageParts,
    Layer,
    Mixer,
    ModelSpec,
    OtherMLP,
    ShortConv,
    UnknownMixer,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_ATTENTION_LAYERS = (None, "full_attention", "sliding_attention")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_KEY_SHAPE = {"head_dim", "num_key_value_heads"}
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "proportional", "yarn")


def describe(config: "PreTrainedConfig") -> ModelSpec:
    """What a model with this config is made of. Whatever the registry does not vouch for is described as unknown."""
    text_config = config.get_text_config()
    name = text_config.model_type if config.model_type in WRAPPERS else config.model_type
    wrapper = WRAPPERS.get(config.model_type)
    family = wrapper.text if wrapper and wrapper.text and wrapper.text.model_type == name else FAMILIES.get(name)
    configs = layer_configs(text_config)
    layer_types = getattr(text_config, "layer_types", None) or [None] * len(configs)
    # A config that was cut down to fewer layers may still list the types of all.
    pairs = zip(configs, layer_types, strict=False)
    layers = [_layer(family, index, *pair) for index, pair in enumerate(pairs)]
    bidirectional = getattr(text_config, "use_bidirectional_attention", None)
    overridden = set(getattr(text_config, "per_layer_attributes", None) or ())
    return ModelSpec(
        name=name,
        layers=tuple(layers),
        head=describe_head(config, getattr(text_config, "vocab_size", None)),
        multimodal=text_config is not config,
        causal=getattr(text_config, "is_causal", True) and bidirectional in (None, False, "vision"),
        cross_attention=text_config.is_encoder_decoder or getattr(text_config, "add_cross_attention", False),
        length_dependent_rope=length_dependent_rope(config),
        per_layer_settings=tuple(sorted(overridden - _KEY_SHAPE)),
        images=_images(wrapper, family, bidirectional),
    )


def length_dependent_rope(config: "PreTrainedConfig") -> str | None:
    """The type of the model's rotary embedding, if a row's neighbours in a batch may change it."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in (rope, *per_layer_type):
        rope_type = parameters.get("rope_type", "default")
        if rope_type not in _FIXED_ROPE_TYPES:
            return rope_type
    return None


def _images(wrapper: Wrapper | None, family: Family | None, bidirectional: object) -> ImageParts | None:
    if wrapper is None or family is None:
        return None
    if wrapper.blocks_on_request and bidirectional != "vision":
        return replace(wrapper.images, blocks_in_windows=False, blocks_everywhere=False)
    return wrapper.images


def _layer(family: Family | None, index: int, config: "PreTrainedConfig", layer_type: str | None) -> Layer:
    mlp = _mlp(family, index, config)
    block = family.block if family else None
    if family and family.mlp is not Experts and isinstance(mlp, Experts):
        block = None  # Experts in a dense family stand beside its MLP, with norms of their own.
    return Layer(block, _mixer(family, index, config, layer_type), mlp)


def _mixer(family: Family | None, index: int, config: "PreTrainedConfig", layer_type: str | None) -> Mixer:
    recurrent = family.recurrent if family else None
    if recurrent is ShortConv and layer_type == "conv":
        return ShortConv(config.hidden_size, config.conv_L_cache)
    if recurrent is DeltaRule and layer_type == "linear_attention" and config.hidden_act in ("silu", "swish"):
        return _delta_rule(config)
    if layer_type not in _ATTENTION_LAYERS:
        return UnknownMixer(layer_type)
    if family is None:
        return UnknownMixer(None)
    slides = family.sliding_window and layer_type != "full_attention"
    window = config.sliding_window if slides else None
    softcap = config.attn_logit_softcapping if family.attention_softcap else None
    lender = _lender(index, config) if family.borrowed_keys else None
    return Attention(*key_shape(config), window, softcap, family.sinks, lender)


def _lender(index: int, config: "PreTrainedConfig") -> int | None:
    """The last layer of the same type that has keys of its own, for a layer that has none."""
    owners = config.num_hidden_layers - config.num_kv_shared_layers
    if index < owners:
        return None
    types = config.layer_types
    return max((number for number in range(owners) if types[number] == types[index]), default=None)


def _delta_rule(config: "PreTrainedConfig") -> DeltaRule:
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    conv = ShortConv(2 * key_heads * key_dim + value_heads * value_dim, config.linear_conv_kernel_dim)
    return DeltaRule(conv, key_heads, value_heads, key_dim, value_dim)


def _mlp(family: Family | None, index: int, config: "PreTrainedConfig") -> MLP:
    dense_layers = getattr(config, "mlp_only_layers", None) or ()
    if index in dense_layers or (index + 1) % (getattr(config, "decoder_sparse_step", None) or 1):
        return OtherMLP()
    for name in _EXPERT_COUNTS:
        if (count := getattr(config, name, None)) and getattr(config, "enable_moe_block", True):
            return Experts(count)
    if family and family.mlp is GatedMLP:
        return GatedMLP(getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu"))
    return OtherMLP()

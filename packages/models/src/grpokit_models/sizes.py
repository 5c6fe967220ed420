"""The sizes of a model's keys and values, read from a config of any architecture without raising."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def cached_values_per_token(config: "PreTrainedConfig") -> int:
    """How many numbers a token's keys and values are, over all layers. For an unknown family it is an estimate."""
    text_config = config.get_text_config()
    shapes = [key_shape(layer) for layer in layer_configs(text_config)]
    # The last layers may borrow the keys and values of earlier ones.
    owners = max(1, len(shapes) - _size(text_config, "num_kv_shared_layers"))
    return sum(2 * kv_heads * head_dim for kv_heads, head_dim in shapes[:owners])


def layer_configs(text_config: "PreTrainedConfig") -> list["PreTrainedConfig"]:
    if getattr(text_config, "is_heterogeneous", False):
        return list(text_config.per_layer_config)
    return [text_config] * (_size(text_config, "num_hidden_layers") or 1)


def key_shape(layer_config: "PreTrainedConfig") -> tuple[int, int]:
    """The number of key heads, and their width."""
    heads = _size(layer_config, "num_attention_heads") or 1
    head_dim = _size(layer_config, "head_dim") or _size(layer_config, "hidden_size") // heads or 1
    return _size(layer_config, "num_key_value_heads") or heads, head_dim


def _size(config: "PreTrainedConfig", name: str) -> int:
    """The largest if the config lists several, and 0 if it has no such number."""
    try:
        value = getattr(config, name)
        return int(max(value) if isinstance(value, list | tuple) else value)
    except Exception:  # Some configs raise from a property for what does not apply to them.
        return 0

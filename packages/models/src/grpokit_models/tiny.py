"""A tiny random model of any registered family, for tests and examples."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch

from grpokit_models.registry import FAMILIES, WRAPPERS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large enough that attention is far from uniform, so that a wrong position or key shows.
    "initializer_range": 0.15,
    # A random model with a tied head only repeats its last token.
    "tie_word_embeddings": False,
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_VISION |= {"depth": 1, "num_heads": 1, "out_hidden_size": 32}  # as Qwen names them
_IMAGE_TOKEN = 33


def tiny_config(model_type: str, /, **settings: Any) -> "PreTrainedConfig":
    """`settings` change the language model's config. A type that is not registered gets only the common sizes."""
    from transformers import AutoConfig

    wrapper = WRAPPERS.get(model_type)
    if wrapper is None:
        return AutoConfig.for_model(model_type, **_text_settings(model_type, settings))
    own = wrapper.text.tiny if wrapper.text else {}
    text = _text_settings(wrapper.tiny_text, {"model_type": wrapper.tiny_text, **own, **settings})
    extra = deepcopy(dict(wrapper.tiny))
    vision = {**_VISION, "model_type": wrapper.tiny_vision, **extra.pop("vision_config", {})}
    return AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision,
        image_token_id=_IMAGE_TOKEN,
        initializer_range=text["initializer_range"],
        tie_word_embeddings=text["tie_word_embeddings"],
        **extra,
    )


def tiny_model(model_type: str, /, **settings: Any) -> "PreTrainedModel":
    """In float32 and eval mode, with eager attention and experts, and with the same weights at every call."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    auto_class = AutoModelForImageTextToText if model_type in WRAPPERS else AutoModelForCausalLM
    config = tiny_config(model_type, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = auto_class.from_config(config, attn_implementation="eager", experts_implementation="eager")
    return model.eval()


def _text_settings(model_type: str, settings: dict[str, Any]) -> dict[str, Any]:
    family = FAMILIES.get(model_type)
    return deepcopy({**_TEXT, **(family.tiny if family else {}), **settings})

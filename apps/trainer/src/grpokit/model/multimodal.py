"""Models that wrap a language model together with encoders of images or sound."""

import json
from collections.abc import Mapping
from typing import Any

import transformers
from torch import nn
from transformers import PretrainedConfig

from grpokit_checkpointing import checkpointable_layers

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


def is_multimodal(config: PretrainedConfig) -> bool:
    return config.get_text_config() is not config


def causal_class(config: PretrainedConfig) -> Any:
    """The class that `AutoModelForCausalLM` builds from it, or None."""
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def auto_class(config: PretrainedConfig) -> Any:
    """The class that loads all of a checkpoint, or None. `AutoModelForCausalLM` may take only its language model."""
    kind, remote = type(config), getattr(config, "auto_map", None) or {}
    causal = causal_class(config)
    if causal is not None and causal.__name__ in (config.architectures or ()):
        return transformers.AutoModelForCausalLM
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in remote:
        return transformers.AutoModelForImageTextToText
    if kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM if causal is not None or remote else None


def text_paths(model: Any) -> dict[str, str]:
    """Where a multimodal model keeps the two parts of a text-only one, by their paths in the text-only one."""
    paths = {module: name for name, module in model.named_modules()}
    decoder = paths[model.get_input_embeddings()].rpartition(".")[0]
    return {"model.": f"{decoder}.", "lm_head.": f"{paths[model.get_output_embeddings()]}."}


def encoder_weights(model: Any) -> set[nn.Parameter]:
    """The weights that text never reaches."""
    if not is_multimodal(model.config):
        return set()
    text = tuple(text_paths(model).values())
    return {weight for name, weight in model.named_parameters() if not name.startswith(text)}


def layers_of(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """Those of the language model, and those of the encoders."""
    layers = checkpointable_layers(model)
    if not is_multimodal(model.config):
        return layers, []
    text = set(model.get_decoder().modules())
    return [layer for layer in layers if layer in text], [layer for layer in layers if layer not in text]


def takes_images(config: PretrainedConfig) -> bool:
    return is_multimodal(config) or hasattr(config, "vision_config")


def processor_template(files: Mapping[str, bytes]) -> str | None:
    """Older checkpoints keep the chat template with the processor, where a tokenizer does not look."""
    for name in ("chat_template.json", "processor_config.json"):
        if template := json.loads(files.get(name, b"{}")).get("chat_template"):
            return str(template)
    return None

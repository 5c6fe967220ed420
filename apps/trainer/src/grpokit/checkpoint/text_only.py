"""Migration: a checkpoint that holds only the language model of a multimodal one resumes into the whole.

grpokit 0.1.0 wrote those for Qwen3.5 and its like. Text never moves the encoders, so nothing is missing.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import safe_open

from grpokit.checkpoint.adapter_names import PEFT_PREFIX
from grpokit.model.multimodal import encoder_weights, is_multimodal, text_paths


def is_text_only(folder: Path, model: Any) -> bool:
    if not is_multimodal(model.config):
        return False
    if (config := folder / "config.json").is_file():
        return bool(json.loads(config.read_text()).get("model_type") != model.config.model_type)
    if not (adapter := folder / "adapter_model.safetensors").is_file():
        return False
    with safe_open(adapter, "pt") as file:
        names = set(file.keys())
    layers = f"{PEFT_PREFIX}model.layers."
    return any(name.startswith(layers) and whole_name(name, model) not in names for name in names)


def whole_name(name: str, model: Any) -> str:
    prefix = PEFT_PREFIX if isinstance(model, PeftModel) else ""
    for part, path in text_paths(model).items():
        if name.startswith(prefix + part):
            return path + name.removeprefix(prefix + part)
    return name


def stored_names(folder: Path, model: Any) -> dict[str, str]:
    """For each of the model's weights that the checkpoint's run had, its name there."""
    names = [name for name, _ in model.named_parameters()]
    if not is_text_only(folder, model):
        return {name: name for name in names}
    prefix = PEFT_PREFIX if isinstance(model, PeftModel) else ""
    return {
        name: prefix + part + name.removeprefix(path)
        for part, path in text_paths(model).items()
        for name in names
        if name.startswith(path)
    }


@contextmanager
def as_stored(optimizer: Any, folder: Path, model: Any) -> Iterator[None]:
    """The optimizer as the checkpoint's run had it, for loading its state."""
    absent = encoder_weights(model) if is_text_only(folder, model) else set()
    before = [group["params"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["params"] = [weight for weight in group["params"] if weight not in absent]
    try:
        yield
    finally:
        for group, weights in zip(optimizer.param_groups, before, strict=True):
            group["params"] = weights

"""Let one adapter file serve both classes of a checkpoint such as Qwen3.5's: the whole model and its language model.

Their layers have different paths, and PEFT leaves an adapter without effect where the paths do not match. So each of
the language model's tensors is stored under both. Loaders ignore the copy that does not fit.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from grpokit.model.multimodal import auto_class, causal_class, is_multimodal, text_paths
from grpokit.model.places import Model

PEFT_PREFIX = "base_model.model."


def other_paths(model: Model, stored_in: Path | None) -> Mapping[str, str]:
    """From the paths in a transformers model to those in its checkpoint's other class. Empty if there is none."""
    if is_multimodal(model.config):
        causal = causal_class(model.config)
        if causal is None or causal is type(model):
            return {}
        return {path: part for part, path in text_paths(model).items()}
    with suppress(OSError, ValueError), torch.device("meta"):
        if stored_in and is_multimodal(config := AutoConfig.from_pretrained(stored_in, trust_remote_code=False)):
            return text_paths(auto_class(config).from_config(config))
    return {}


def add_copies(file: Path, paths: Mapping[str, str]) -> None:
    tensors = load_file(file)
    copies = {
        PEFT_PREFIX + other + name.removeprefix(PEFT_PREFIX + own): tensor.clone()
        for own, other in paths.items()
        for name, tensor in tensors.items()
        if name.startswith(PEFT_PREFIX + own)
    }
    draft = file.with_suffix(".new")  # The tensors may still be mapped from the file.
    save_file(copies | tensors, draft, {"format": "pt"})
    draft.replace(file)


def targets_in_both(model: Model, targets: Sequence[str], paths: Mapping[str, str]) -> list[str]:
    """An adapter's `target_modules`, which may be whole paths, with what it takes to match in the other class."""
    others = [
        other + name.removeprefix(own)
        for own, other in paths.items()
        for name, module in model.named_modules()
        if isinstance(module, BaseTunerLayer) and name.startswith(own)
    ]
    endings = tuple(f".{target}" for target in targets)
    return [*targets, *(name for name in others if not f".{name}".endswith(endings))]


def without_copies(names: Collection[str], own: Collection[str]) -> list[str]:
    """Of the stored names, all but the copies of the model's `own`."""
    endings = {_ending(name) for name in names if name in own}
    return [name for name in names if name in own or _ending(name) not in endings]


def _ending(name: str) -> str:
    return re.sub(r"^.*?\.(?=layers\.|embed_tokens\.|norm\.|lm_head\.)", "", name)

"""Bring an adapter, however it was given, into one form: a `PeftModel` whose training is all saved."""

import copy
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from grpokit_models import recurrent_projections, unwrap

logger = logging.getLogger("grpokit")

BASE_FOLDER = "grpokit_base"  # beside an adapter whose base model exists nowhere else


def has_adapter(model: Any) -> bool:
    return isinstance(model, PeftModel) or getattr(model, "_hf_peft_config_loaded", False)


def add_adapter(model: Any, config: PeftConfig) -> Any:
    """PEFT objects only if no target matches, so a misspelt one among others would leave its layers frozen."""
    given, names = getattr(config, "target_modules", None), [f".{name}" for name, _ in model.named_modules()]
    absent = {target for target in given or () if not any(name.endswith(f".{target}") for name in names)}
    whole = list(getattr(config, "modules_to_save", None) or ())
    adapted: Any = get_peft_model(model, with_default_targets(model, config))
    # It turns the older names of fused experts into target_parameters.
    kept = getattr(adapted.active_peft_config, "target_modules", None) or ()
    unknown = [] if isinstance(given, str) else sorted(absent.intersection(kept))
    unknown += [saved for saved in whole if not any(name.endswith(saved) for name in names)]
    if unknown:
        logger.warning("The adapter names %s, and the model has no such module. Check the spelling.", unknown)
    return adapted


def with_default_targets(model: Any, config: PeftConfig) -> PeftConfig:
    """Where PEFT has no default: the language model's queries and values, and its recurrent layers' projections."""
    if not isinstance(config, LoraConfig) or config.target_modules is not None or config.target_parameters:
        return config
    recurrent = recurrent_projections(model)
    usual = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type)
    if usual and not recurrent:  # PEFT does not find its own default for Mixtral.
        return replace(config, target_modules=usual if isinstance(usual, str) else list(usual))
    decoder = model.get_decoder()
    found = {name.rpartition(".")[2] for name, _ in decoder.named_modules()}
    targets = [*(name for name in ("q_proj", "v_proj", "qkv_proj") if name in found), *recurrent]
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    outside = (name for name, _ in model.named_modules() if not name.startswith(prefix))
    if any(name.rpartition(".")[2] in targets for name in outside):  # such as in a vision tower
        return replace(config, target_modules=rf"{re.escape(prefix)}\..*\.({'|'.join(map(re.escape, targets))})")
    return replace(config, target_modules=targets or None)


def continue_adapter(model: Any) -> Any:
    """For a model into which transformers has loaded an adapter: the same model as a `PeftModel` that trains it."""
    name = _only_active(model.active_adapters())
    config, weights = copy.deepcopy(model.peft_config[name]), dict(model.named_parameters())
    _remove_adapter_layers(model)
    del model.peft_config
    model._hf_peft_config_loaded = config.inference_mode = False
    initialization = getattr(config, "init_lora_weights", None)
    if changes_base(config):  # That has happened once already.
        config.init_lora_weights = True
    with warnings.catch_warnings(action="ignore"):  # PEFT notes that the base's name may have changed.
        adapted = get_peft_model(model, config, name)
    if initialization is not None:
        config.init_lora_weights = initialization
    for path, weight in model.named_parameters():
        if weight is not weights[path]:
            weight.data.copy_(weights[path].data)
    return adapted


def forget_stored_adapter_names(model: Any) -> None:
    """After loading an adapter, transformers would save the base's weights under its names, which nothing loads."""
    base = unwrap(model)
    conversions = getattr(base, "_weight_conversions", None) or ()
    if any("base_model" in pattern for conversion in conversions for pattern in conversion.source_patterns):
        base._weight_conversions = None


def check_adapter(model: PeftModel) -> None:
    """Raise unless the saved adapter will hold all that is trained."""
    if model.active_peft_config.is_prompt_learning:
        raise ValueError("Prompt and prefix tuning are not supported. Use an adapter such as LoRA.")
    name = _only_active(model.active_adapters)
    check_unmerged(model)
    saved = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    memory = {tensor.data_ptr() for tensor in saved.values() if hasattr(tensor, "data_ptr")}
    for path, weight in model.named_parameters():
        if weight.requires_grad and name not in path.split(".") and weight.data_ptr() not in memory:
            raise ValueError(
                f"{path} is trainable, but only the adapter is saved, so its training would be lost. Freeze it, or "
                "name its module in the adapter's modules_to_save. To train all weights, call merge_and_unload() and "
                "then requires_grad_(True)."
            )


def check_unmerged(model: PeftModel) -> None:
    if any(isinstance(module, BaseTunerLayer) and module.merged for module in model.modules()):
        raise ValueError("The adapter is merged into the weights. Call unmerge_adapter() first.")


def has_adapter_layers(model: nn.Module) -> bool:
    return any(isinstance(module, BaseTunerLayer) for module in model.modules())


def changes_base(config: Any) -> bool:
    """PiSSA and its like move a part of the base's weights into the adapter."""
    initialization = getattr(config, "init_lora_weights", True)
    return isinstance(initialization, str) and initialization not in ("gaussian", "orthogonal", "eva")


@contextmanager
def base_alone(model: Any) -> Iterator[Any]:
    """The transformers model, without the layers of any adapter."""
    base = unwrap(model)
    removed = _remove_adapter_layers(base)
    try:
        yield base
    finally:
        for parent, name, layer in removed:
            setattr(parent, name, layer)


def _remove_adapter_layers(parent: nn.Module) -> list[tuple[nn.Module, str, nn.Module]]:
    removed: list[tuple[nn.Module, str, nn.Module]] = []
    for name, child in list(parent.named_children()):
        plain: Any = child
        while isinstance(plain, BaseTunerLayer | AuxiliaryTrainingWrapper):
            plain = plain.get_base_layer() if isinstance(plain, BaseTunerLayer) else plain.original_module
        if plain is not child:
            setattr(parent, name, plain)
            removed.append((parent, name, child))
        removed += _remove_adapter_layers(plain)
    return removed


def _only_active(names: list[str]) -> str:
    if len(names) != 1:
        raise ValueError(
            f"The adapters {names} are active together, and no one saved adapter would give the trained policy. "
            "Merge those that stay fixed with merge_and_unload(), and then add the one to train."
        )
    return names[0]

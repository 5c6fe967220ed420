"""Load a checkpoint's weights into the model that is being trained, all of them or none."""

import copy
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from transformers import AutoModelForCausalLM

from grpokit.checkpoint.adapter_names import without_copies
from grpokit.checkpoint.text_only import is_text_only, whole_name
from grpokit.model.multimodal import encoder_weights
from grpokit.model.origin import stored_tensors
from grpokit.model.precision import HALF, fits_in


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    try:
        (_load_adapter if isinstance(model, PeftModel) else _load_whole)(model, folder)
    except (KeyError, RuntimeError) as error:
        raise ValueError(
            f"{folder} is another model's checkpoint. Build the trainer as for its run. "
            f"Cause: {' '.join(str(error).split()):.300}"
        ) from error


def _load_adapter(model: Any, folder: Path) -> None:
    name = model.active_adapters[0]
    saved = load_peft_weights(str(folder / name if (folder / name).is_dir() else folder), "cpu")
    own = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    if is_text_only(folder, model):
        saved = {whole_name(key, model): tensor for key, tensor in saved.items()}
    else:
        saved = {key: saved[key] for key in without_copies(saved, own)}
        if len(saved) < len(own):
            raise KeyError("its adapter covers fewer layers")
    for key, tensor in saved.items():
        if key in own and own[key].dtype in HALF and not fits_in(tensor, own[key].dtype):
            raise ValueError(
                f"{folder} holds {key} in {tensor.dtype}, and this run's {own[key].dtype} would round its training "
                "away. Resume with the first run's dtype and fp16, or give that folder as the model of a new run."
            )
    result: Any = set_peft_model_state_dict(model, saved, name)
    if unused := result.unexpected_keys:
        raise KeyError(f"this model has no {unused[0]}")


def _load_whole(model: Any, folder: Path) -> None:
    saved, own = stored_tensors(folder), model.state_dict(keep_vars=True)
    text_only = is_text_only(folder, model)
    needed = set(model.parameters()) - (encoder_weights(model) if text_only else set())
    if not needed <= {own[name] for name in saved if name in own}:
        saved = {name: tensor.detach for name, tensor in _converted(model, folder, text_only).items()}
    for name in saved.keys() & own.keys():
        if (tensor := saved[name]()).shape != own[name].shape:
            raise RuntimeError(f"{name} has the shape {list(tensor.shape)}, and not {list(own[name].shape)}")
        own[name].copy_(tensor)


def _converted(model: Any, folder: Path, text_only: bool) -> dict[str, torch.Tensor]:
    """transformers saves Mixtral, GPT-NeoX and others under other names, which only `from_pretrained` converts."""
    options = {"dtype": model.dtype, "use_kernels": False, "output_loading_info": True}
    if not text_only:
        options["config"] = copy.deepcopy(model.config)
    loader: Any = AutoModelForCausalLM if text_only else type(model)
    loaded, report = loader.from_pretrained(folder, **options)
    if report["missing_keys"]:
        raise KeyError(f"it lacks {min(report['missing_keys'])}")
    return {whole_name(name, model) if text_only else name: tensor for name, tensor in loaded.state_dict().items()}

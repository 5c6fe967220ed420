"""Load the model, and make it ready to train."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoModelForCausalLM

from grpokit.config import GRPOConfig, settings
from grpokit.distributed.tensors import is_sharded
from grpokit.model import adapters, multimodal, mxfp4, precision
from grpokit.model.identity import Identity, identify
from grpokit.model.origin import Origin
from grpokit.model.places import HUB_OPTIONS, Model, Place, base_place, is_adapter, load_config, place_of

logger = logging.getLogger("grpokit")

_QUANTIZED = "Quantized weights cannot be trained. Add an adapter with peft_config (--use_peft)."


@dataclass(frozen=True, kw_only=True)
class Loaded:
    model: Model
    origin: Origin  # of the model, or of an adapter's base
    untouched: bool  # whether it came straight from there
    identity: Identity


def load_model(given: Model | str, args: GRPOConfig, peft_config: PeftConfig | None, quantization: Any) -> Loaded:
    """`given` is a model or an adapter: its folder, its Hub id or the object."""
    by_name, adapted = isinstance(given, str), is_adapter(given, args)
    if adapted and peft_config is not None:
        raise ValueError(
            "The model already has an adapter. Drop peft_config (--use_peft) to go on training it. For a new adapter "
            "on top of it, load it as a PeftModel and call merge_and_unload() first."
        )
    base = base_place(given, args)
    if by_name:
        model = _from_pretrained(given, args, quantization, trains_adapter=adapted or peft_config is not None)
    else:
        model = _taken_over(given, warn=bool(args.model_init_kwargs) or quantization is not None)
    if not hasattr(model, "generate") or model.config.is_encoder_decoder:
        raise TypeError(f"{type(model).__name__} is not a causal language model. Load it with AutoModelForCausalLM.")
    if any(map(is_sharded, model.parameters())):
        raise ValueError("The model is already sharded. Save it with save_model, and pass that folder.")
    mxfp4.finish_unpacking(model)
    adapters.forget_stored_adapter_names(model)
    origin = Origin(base.name, base.options)
    name = given if by_name else base.name
    if origin.revision not in (None, "main"):
        name += f"@{origin.revision}"
    identity = identify(model, name, adapter_by_name=by_name and adapted)
    if peft_config is not None:
        model = adapters.add_adapter(model, peft_config)
    _check_trainable(model)
    _prepare(model, args)
    return Loaded(model=model, origin=origin, untouched=by_name, identity=identity)


def loading_options(name: str, args: GRPOConfig, quantization: Any, trains_adapter: bool) -> dict[str, Any]:
    """The arguments of `from_pretrained`, for the model or for an adapter's base."""
    base, config = base_place(name, args), load_config(name, args)
    options = {key: value for key, value in settings.mapping(args.model_init_kwargs).items() if key not in HUB_OPTIONS}
    options |= base.loading_options
    options.setdefault("dtype", options.pop("torch_dtype", torch.float32))
    if options.get("use_kernels") is None:  # Hub kernels need the network, and would displace the fused layers.
        options["use_kernels"] = options.get("kernel_config") is not None
    if quantization is not None:
        if options.get("quantization_config") is not None:
            raise ValueError("quantization_config is both an argument and in model_init_kwargs. Drop one of them.")
        options["quantization_config"] = quantization
    asked = options.get("quantization_config")
    if asked is not None and not mxfp4.unpacks(asked):
        if not trains_adapter:
            raise ValueError(_QUANTIZED)
        options.setdefault("device_map", {"": args.device})  # Some quantized weights cannot move once loaded.
    elif unpacking := mxfp4.unpacking(config):
        options["quantization_config"] = unpacking
    return options


def model_class(name: str, args: GRPOConfig) -> Any:
    """On any other class than the one that it was trained on, an adapter's layers have other names and stay unused."""
    if base_place(name, args).name != name:
        adapter = place_of(name, args)
        stored = load_peft_weights(adapter.name, "cpu", **adapter.options)
        if {key.partition(".layers.")[0] for key in stored if ".layers." in key} == {"base_model.model.model"}:
            return AutoModelForCausalLM
    return multimodal.auto_class(load_config(name, args))


def _from_pretrained(name: str, args: GRPOConfig, quantization: Any, trains_adapter: bool) -> Model:
    place, base = place_of(name, args), base_place(name, args)
    options = loading_options(name, args, quantization, trains_adapter)
    model = model_class(name, args).from_pretrained(base.name, **options)
    if base.name != name:
        model = _with_stored_adapter(model, place, base)
    elif adapters.has_adapter(model):
        model = adapters.continue_adapter(model)
    if isinstance(model, PeftModel) and model.dtype in precision.HALF:
        renamed = getattr(model, "_checkpoint_conversion_mapping", None)
        precision.load_unrounded(model, load_peft_weights(name, "cpu", key_mapping=renamed, **place.options))
    return model


def _with_stored_adapter(model: Model, adapter: Place, base: Place) -> Model:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            return PeftModel.from_pretrained(model, adapter.name, is_trainable=True, **adapter.options)
        except (RuntimeError, UserWarning) as error:
            raise ValueError(
                f"The adapter {adapter.name!r} does not fit its base {base.name!r}. Correct base_model_name_or_path in "
                f"its adapter_config.json. Cause: {' '.join(str(error).split()):.300}"
            ) from error


def _taken_over(model: Model, warn: bool) -> Model:
    if warn:
        logger.warning("model_init_kwargs and quantization_config have no effect on a model that is already loaded.")
    if getattr(model, "use_kernels", False) and hasattr(model, "reset_kernels"):
        model.reset_kernels()  # transformers would fetch Hub kernels as soon as the model is on a GPU.
    if adapters.has_adapter(model) and not isinstance(model, PeftModel):
        return adapters.continue_adapter(model)
    return model


def _prepare(model: Model, args: GRPOConfig) -> None:
    for module in model.modules():
        # In eval mode on some CPUs, bitsandbytes would repack these weights into a form that has no backward pass.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
    text_config = model.config.get_text_config()
    if getattr(text_config, "attn_logit_softcapping", None) and text_config._attn_implementation == "sdpa":
        model.set_attn_implementation("eager")  # SDPA drops the soft-cap, and every path must compute the same model.
    precision.prepare(model, args)


def _check_trainable(model: Model) -> None:
    if isinstance(model, PeftModel):
        adapters.check_adapter(model)
    elif getattr(model, "is_quantized", False):
        raise ValueError(_QUANTIZED)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        fix = "Load the adapter with is_trainable=True" if isinstance(model, PeftModel) else "Call requires_grad_(True)"
        raise ValueError(f"No parameter of the model is trainable. {fix}.")

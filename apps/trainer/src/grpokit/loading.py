"""Load the model and its tokenizer, and make them ready to train."""

import logging
import os
from typing import Any

import torch
from jinja2 import TemplateError
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedTokenizerBase,
)

from grpokit import settings
from grpokit.config import GRPOConfig
from grpokit.parallel.tensors import is_sharded

# A transformers causal language model, or a PEFT model around one. The two share no useful base class.
Model = Any

logger = logging.getLogger("grpokit")

_QUANTIZED = "Quantized weights cannot be trained. Add an adapter with peft_config (--use_peft)."
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


def load_config(model: Model | str, args: GRPOConfig) -> PretrainedConfig:
    """The model's config. A wrong name fails here, after one small file and before any weights are fetched."""
    if not isinstance(model, str):
        return model.config
    if os.path.isfile(os.path.join(model, "adapter_config.json")):
        raise ValueError(
            f"{model!r} holds an adapter, not a model. Resume its run with resume_from_checkpoint, or pass "
            "PeftModel.from_pretrained(base, folder, is_trainable=True)."
        )
    try:
        config = AutoConfig.from_pretrained(model, **_hub_options(args))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot load the model {model!r}. Give a folder that holds config.json, or a Hub id such as "
            f"'HuggingFaceTB/SmolLM2-135M-Instruct' (`hf auth login` opens private ones). Cause: {_first_line(error)}"
        ) from error
    if config.is_encoder_decoder or not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map")):
        raise ValueError(f"{model!r} is a {config.model_type} model. Choose a causal (decoder-only) language model.")
    return config


def load_tokenizer(model: Model | str, args: GRPOConfig, given: Any) -> PreTrainedTokenizerBase:
    """The given tokenizer, a processor's, or the one stored with the model."""
    tokenizer = getattr(given, "tokenizer", given) if given is not None else _stored_tokenizer(model, args)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TypeError(f"processing_class is a {type(given).__name__}. Pass a tokenizer from AutoTokenizer.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _stored_tokenizer(model: Model | str, args: GRPOConfig) -> PreTrainedTokenizerBase:
    name = model if isinstance(model, str) else model.config.name_or_path
    fix = "Save one there, or pass it as processing_class."
    if not name:
        raise ValueError("The model was not loaded from a folder or the Hub. Pass its tokenizer as processing_class.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **_hub_options(args))
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load a tokenizer from {name!r}. {fix} Cause: {_first_line(error)}") from error
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise ValueError(f"{name!r} holds no tokenizer files. {fix}")
    return tokenizer


def load_model(model: Model | str, args: GRPOConfig, peft_config: PeftConfig | None, quantization: Any) -> Model:
    if isinstance(model, str):
        model = from_pretrained(model, args, quantization, adapter=peft_config is not None)
    elif args.model_init_kwargs or quantization is not None:
        logger.warning("model_init_kwargs and quantization_config have no effect on a model that is already loaded.")
    if peft_config is not None:
        if isinstance(model, PeftModel):
            raise ValueError("The model already has an adapter. Drop peft_config, or call merge_and_unload() first.")
        model = _adapted(model, peft_config)
    _check_trainable(model)
    for module in model.modules():
        # In eval mode on some CPUs, bitsandbytes would repack these weights into a form that has no backward pass.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
    text_config = model.config.get_text_config()
    if getattr(text_config, "attn_logit_softcapping", None) and text_config._attn_implementation == "sdpa":
        model.set_attn_implementation("eager")  # SDPA drops the soft-cap, and every path must compute the same model.
    _widen(model, (torch.float16, torch.bfloat16) if args.fp16 else (torch.float16,))
    return model


def from_pretrained(name: str, args: GRPOConfig, quantization: Any, adapter: bool) -> Model:
    options = {**_hub_options(args), **settings.mapping(args.model_init_kwargs)}
    options.setdefault("dtype", options.pop("torch_dtype", torch.float32))
    if quantization is not None:
        if options.get("quantization_config") is not None:
            raise ValueError("quantization_config is both an argument and in model_init_kwargs. Drop one of them.")
        options["quantization_config"] = quantization
    if options.get("quantization_config") is not None:
        if not adapter:
            raise ValueError(_QUANTIZED)
        options.setdefault("device_map", {"": args.device})  # Some quantized weights cannot move once loaded.
    return AutoModelForCausalLM.from_pretrained(name, **options)


def stop_token_ids(model: Model, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Every end-of-sequence token of the tokenizer and the checkpoint, and the chat template's end of turn."""
    declared = getattr(model.generation_config, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, *(declared if isinstance(declared, list | tuple) else [declared])]
    return [token for token in dict.fromkeys([*ids, _end_of_turn(tokenizer)]) if token is not None]


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The special token that the template puts straight after an assistant's words."""
    if tokenizer.chat_template is None:
        return None
    words = "grpokit-marker"
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": words}]
    try:
        after = str(tokenizer.apply_chat_template(chat, tokenize=False)).partition(words)[2].lstrip()
    except TemplateError:
        return None
    special = [
        i for i, token in tokenizer.added_tokens_decoder.items() if token.special and after.startswith(token.content)
    ]
    return special[0] if special else None


def _adapted(model: Model, config: PeftConfig) -> Model:
    """PEFT objects only if no target matches, so a misspelt one among others would leave its layers frozen."""
    given, names = getattr(config, "target_modules", None), [f".{name}" for name, _ in model.named_modules()]
    absent = {target for target in given or () if not any(name.endswith(f".{target}") for name in names)}
    whole = list(getattr(config, "modules_to_save", None) or ())
    adapted: Model = get_peft_model(model, config)
    # It turns the older names of fused experts into target_parameters.
    kept = getattr(adapted.active_peft_config, "target_modules", None) or ()
    unknown = [] if isinstance(given, str) else sorted(absent.intersection(kept))
    unknown += [saved for saved in whole if not any(name.endswith(saved) for name in names)]
    if unknown:
        logger.warning("The adapter names %s, and the model has no such module. Check the spelling.", unknown)
    return adapted


def _check_trainable(model: Model) -> None:
    if not hasattr(model, "generate") or model.config.is_encoder_decoder:
        raise TypeError(f"{type(model).__name__} is not a causal language model. Load it with AutoModelForCausalLM.")
    if any(map(is_sharded, model.parameters())):
        raise ValueError("The model is already sharded. Save it with save_model, and pass that folder.")
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        raise ValueError("Prompt and prefix tuning are not supported. Use an adapter such as LoRA.")
    if getattr(model, "is_quantized", False) and not isinstance(model, PeftModel):
        raise ValueError(_QUANTIZED)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        fix = "Load the adapter with is_trainable=True" if isinstance(model, PeftModel) else "Call requires_grad_(True)"
        raise ValueError(f"No parameter of the model is trainable. {fix}.")


def _widen(model: Model, dtypes: tuple[torch.dtype, ...]) -> None:
    """Hold trained weights in fp32 where their gradients would underflow, or could not be unscaled."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if any(parameter.dtype in dtypes for parameter in trainable):
        for parameter in trainable if isinstance(model, PeftModel) else model.parameters():
            parameter.data = parameter.data.float()


def _hub_options(args: GRPOConfig) -> dict[str, Any]:
    given = settings.mapping(args.model_init_kwargs)
    options = {name: given[name] for name in _HUB_OPTIONS if given.get(name) is not None}
    return {**options, "trust_remote_code": given.get("trust_remote_code", args.trust_remote_code)}


def _first_line(error: Exception) -> str:
    advice = " If you trust that code, set trust_remote_code." if "trust_remote_code=True" in str(error) else ""
    return str(error).strip().partition("\n")[0] + advice

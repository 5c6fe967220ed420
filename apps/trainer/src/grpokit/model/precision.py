"""Which trained weights are held in fp32, and what lets them run beside a base in half precision."""

import logging
from collections.abc import Mapping

import torch
from peft import PeftModel, set_peft_model_state_dict
from torch import Tensor, nn

from grpokit.config import GRPOConfig, settings
from grpokit.config.sharding import sharding
from grpokit.model.places import Model
from grpokit_checkpointing import autocast
from grpokit_models import probe_tokens, run_probe

logger = logging.getLogger("grpokit")

HALF = (torch.float16, torch.bfloat16)
_PROBE_TOKENS = 16
_OVERFLOW = "this model's activations overflow float16"


def prepare(model: Model, args: GRPOConfig) -> None:
    """Give the weights their dtypes, and the config the autocast that they need."""
    widen(model, args)
    _reconcile(model, args)
    if args.fp16 and _overflows(model, args):
        _leave_fp16(model, args)
    if args.fp16 and args.fp16_is_default and model.dtype == torch.bfloat16:
        logger.warning("This GPU computes in fp16, so bfloat16 weights are slow. Load them with --dtype float16.")


def _overflows(model: Model, args: GRPOConfig) -> bool:
    """Gemma 3 is known for that."""

    def check() -> str | None:
        tokens = probe_tokens(model, 1, _PROBE_TOKENS)
        first = getattr(model.config.get_text_config(), "bos_token_id", None)
        if isinstance(first, int) and 0 <= first < len(model.get_input_embeddings().weight):
            tokens[0, 0] = first  # Its activations are often the largest.
        logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
        return None if logits.isfinite().all() else _OVERFLOW

    if model.device.type == "cpu" and not sharding(args) and not hasattr(model, "hf_device_map"):
        model.to(args.device)  # The Trainer would do so next.
    with autocast(model.device, torch.float16):
        return run_probe(model, check) == _OVERFLOW


def _leave_fp16(model: Model, args: GRPOConfig) -> None:
    if not args.fp16_is_default:
        logger.warning("In a trial pass, %s. If training fails, load float32 weights and set fp16=False.", _OVERFLOW)
        return
    if model.dtype == torch.float16:
        raise ValueError(f"Drop --dtype, or the dtype in model_init_kwargs, to load float32 weights: {_OVERFLOW}.")
    logger.warning("fp16 is off, which is slower: %s.", _OVERFLOW)
    args.fp16, args.mixed_precision = False, "no"
    for module in model.modules():
        if vars(module).get("compute_dtype") == torch.float16:  # A 4-bit layer casts its own input.
            module.compute_dtype = model.config.quantization_config.bnb_4bit_compute_dtype = model.dtype
    _reconcile(model, args)


def widen(model: Model, args: GRPOConfig) -> None:
    """Hold trained weights in fp32 where their gradients would underflow, or could not be unscaled."""
    dtypes = HALF if args.fp16 else (torch.float16,)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if any(parameter.dtype in dtypes for parameter in trainable):
        for parameter in trainable if isinstance(model, PeftModel) else model.parameters():
            parameter.data = parameter.data.float()


def load_unrounded(model: PeftModel, stored: Mapping[str, Tensor]) -> None:
    """Load an adapter again. PEFT has rounded its whole modules and its biases to the base's dtype."""
    dtypes = {weight: weight.dtype for weight in model.parameters() if weight.requires_grad and weight.dtype in HALF}
    for weight in dtypes:
        weight.data = weight.data.float()
    set_peft_model_state_dict(model, dict(stored), model.active_adapters[0])
    # A run that trained them in half precision must resume in it.
    if all(fits_in(weight, dtype) for weight, dtype in dtypes.items()):
        for weight, dtype in dtypes.items():
            weight.data = weight.data.to(dtype)


def fits_in(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


def _reconcile(model: Model, args: GRPOConfig) -> None:
    """LoRA's matrices cast their own inputs. Any other fp32 weight on a half-precision base needs autocast."""
    if not isinstance(model, PeftModel) or model.dtype not in HALF:
        return
    others = (weight for name, weight in model.named_parameters() if weight.requires_grad and "lora_" not in name)
    mixed = any(weight.dtype == torch.float32 for weight in others)
    if mixed and settings.autocast_dtype(args) is None:
        args.mixed_precision = "fp16" if model.dtype == torch.float16 else "bf16"
        setattr(args, args.mixed_precision, True)
        logger.info("%s is on, as the adapter trains fp32 weights on a %s base.", args.mixed_precision, model.dtype)
    if args.device.type == "cpu" and (mixed or settings.autocast_dtype(args) not in (None, model.dtype)):
        for module in model.modules():
            if isinstance(module, nn.LayerNorm):  # A CPU's autocast skips it, and only fp32 weights take any input.
                module.float()

"""Which trained weights are held in fp32, and what lets them run beside a base in half precision."""

import logging
from collections.abc import Mapping

import torch
from peft import PeftModel, set_peft_model_state_dict
from torch import Tensor, nn

from grpokit.config import GRPOConfig, settings
from grpokit.model.places import Model

logger = logging.getLogger("grpokit")

HALF = (torch.float16, torch.bfloat16)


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


def reconcile(model: Model, args: GRPOConfig) -> None:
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

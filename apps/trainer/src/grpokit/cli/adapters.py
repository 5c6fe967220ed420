"""The LoRA and quantization settings that the flags describe."""

import copy
import re
import warnings
from contextlib import suppress
from importlib.util import find_spec

import torch
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig

from grpokit.cli.job import Job
from grpokit.config import GRPOConfig
from grpokit.data.files.columns import listing
from grpokit.errors import UsageError
from grpokit.model.adapters import with_default_targets
from grpokit.model.multimodal import auto_class
from grpokit.model.places import is_adapter, load_config


def lora_config(job: Job) -> LoraConfig | None:
    if not job.use_peft:
        return None
    targets = job.lora_target_modules or []
    # PEFT reads a pattern, or all-linear, only from a bare string.
    is_pattern = len(targets) == 1 and re.search(r"[^\w.]", targets[0])
    return LoraConfig(
        task_type=job.lora_task_type,
        r=job.lora_r,
        lora_alpha=job.lora_alpha,
        lora_dropout=0.0 if job.lora_target_parameters else job.lora_dropout,  # PEFT has none for parameters.
        target_modules=targets[0] if is_pattern else job.lora_target_modules,
        target_parameters=job.lora_target_parameters,
        modules_to_save=job.lora_modules_to_save,
        use_rslora=job.use_rslora,
        use_dora=job.use_dora,
    )


def check_lora(adapter: LoraConfig, job: Job, args: GRPOConfig) -> None:
    """Try the adapter on the model's layout, which needs no weights. Any other fault is left to the real model."""
    config = load_config(job.model_name_or_path, args)
    refusal = None
    with suppress(Exception), warnings.catch_warnings(action="ignore"), torch.device("meta"):
        layout = auto_class(config).from_config(config, trust_remote_code=False)
        try:
            get_peft_model(layout, with_default_targets(layout, copy.deepcopy(adapter)))
        except (ValueError, re.error) as error:
            refusal = " ".join(str(error).split())
            layers = {name.rpartition(".")[2]: None for name, part in layout.named_modules() if _is_matrix(part)}
    if refusal:
        raise UsageError(f"The --lora flags do not fit the model, whose layers are {listing(layers)}. {refusal:.400}")


def _is_matrix(module: torch.nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def quantization_config(job: Job, args: GRPOConfig) -> BitsAndBytesConfig | None:
    if not job.load_in_4bit and not job.load_in_8bit:
        return None
    if job.load_in_4bit and job.load_in_8bit:
        raise UsageError("--load_in_4bit and --load_in_8bit are both set. Keep one.")
    flag = "--load_in_4bit" if job.load_in_4bit else "--load_in_8bit"
    if not job.use_peft and not is_adapter(job.model_name_or_path, args):
        raise UsageError(f"{flag} freezes the weights. Add --use_peft, to train an adapter on them.")
    if find_spec("bitsandbytes") is None:
        raise UsageError(f"{flag} needs bitsandbytes. Run `pip install bitsandbytes`.")
    if job.load_in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True)
    dtype: str | torch.dtype | None = job.dtype
    if dtype in (None, "auto"):
        dtype = torch.float16 if args.fp16 else load_config(job.model_name_or_path, args).dtype
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_type=job.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=job.use_bnb_nested_quant,
        bnb_4bit_quant_storage=job.bnb_4bit_quant_storage,
    )

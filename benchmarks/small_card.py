"""What makes a large card stand in for a small one. It shows what fits and what runs, not how fast such a card is."""

import gc
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel


def in_four_bits(model: PreTrainedModel) -> PreTrainedModel:
    """NF4, loaded as transformers loads it from a folder. Pass the only reference, so that the dense model is freed."""
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=model.dtype)
    options: dict[str, Any] = {"config": model.config, "dtype": model.dtype, "device_map": {"": model.device}}
    quantized = type(model).from_pretrained(
        None, state_dict=model.state_dict(), quantization_config=quantization, **options
    )
    del model
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return quantized


def cap_memory(gib: float) -> None:
    """For the rest of this process, and for any library in it."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(gib * 2**30 / torch.cuda.mem_get_info()[1])


def choose_as_a_t4() -> None:
    """For the rest of this process, grpokit takes a T4's paths. Triton and bitsandbytes still target the real card."""
    if not torch.cuda.is_available():
        return
    import triton

    triton.runtime.driver.active.get_current_target()  # Its driver keeps the real function from here on.
    vars(torch.cuda).update(
        get_device_capability=lambda device=None: (7, 5),
        is_bf16_supported=lambda including_emulation=True: including_emulation,
    )

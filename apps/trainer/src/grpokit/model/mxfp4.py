"""Experts that were published in MXFP4 are trained unpacked, since that format's kernels have no backward pass."""

from typing import Any

import torch
from transformers import PretrainedConfig
from transformers.utils.quantization_config import Mxfp4Config

from grpokit_models import experts_modules, unwrap


def unpacking(config: PretrainedConfig) -> Mxfp4Config | None:
    """The quantization setting to load a model with. transformers would take those kernels wherever it finds them."""
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    return Mxfp4Config(dequantize=True) if method == "mxfp4" else None


def unpacks(quantization: object) -> bool:
    return isinstance(quantization, Mxfp4Config) and quantization.dequantize


def finish_unpacking(model: Any) -> None:
    """transformers 5.17 leaves such experts in bfloat16, whatever was asked for, and would drop them on saving."""
    base = unwrap(model)
    conversions = getattr(base, "_weight_conversions", None) or []
    others = [one for one in conversions if not any(map(_is_unpacking, getattr(one, "operations", ())))]
    if len(others) == len(conversions):
        return
    base._weight_conversions = others
    for experts in experts_modules(base):
        for name, weight in experts.named_parameters():
            if weight.dtype == torch.bfloat16 and name.endswith("_proj"):
                weight.data = weight.data.to(base.dtype)


def _is_unpacking(operation: object) -> bool:
    return type(operation).__name__ == "Mxfp4Dequantize"

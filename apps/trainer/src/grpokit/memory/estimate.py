"""Refuse a job that cannot fit before its weights load, from a model of the same shapes on the meta device."""

import copy
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from torch import nn
from transformers import BitsAndBytesConfig, PretrainedConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from grpokit.config import GRPOConfig, settings
from grpokit.config.sharding import sharding
from grpokit.memory.footprint import lasting_bytes, transient_bytes
from grpokit.memory.planner import GIB, USABLE, capacity_of, has_hard_limit
from grpokit.model import adapters, mxfp4, precision
from grpokit.model.loading import loading_options, model_class
from grpokit.model.places import HUB_OPTIONS, Model, is_adapter, load_config, place_of

logger = logging.getLogger("grpokit")

# Any other argument of `from_pretrained` may change the model's shapes, or spread it over devices.
_KNOWN_OPTIONS = {*HUB_OPTIONS, "dtype", "torch_dtype", "quantization_config", "trust_remote_code", "use_kernels"}
_KNOWN_OPTIONS |= {"attn_implementation", "experts_implementation"}
_BLOCK = 64  # 4-bit weights that share a scale
_PACKED = "_grpokit_packed"


@dataclass(frozen=True, kw_only=True)
class Sizes:
    lasting: int
    transient: int
    weights: int  # of the whole model, however it is sharded

    @property
    def total(self) -> int:
        return self.lasting + self.transient


@dataclass(frozen=True, kw_only=True)
class Layout:
    """All that decides the shapes and dtypes of a model that is given by name."""

    name: str
    args: GRPOConfig
    dtype: torch.dtype
    adapter: PeftConfig | None
    quantization: BitsAndBytesConfig | None

    def sizes(self) -> Sizes:
        model, args = self._on_meta(), self.args
        shards = args.world_size if sharding(args) else None
        return Sizes(
            lasting=lasting_bytes(model, args, shards, args.device),
            transient=transient_bytes(model, shards),
            weights=sum(weight.nbytes for weight in model.parameters()),
        )

    def cheaper(self) -> Iterator[tuple[str, str, "Layout"]]:
        """Each builds on the last, and comes with its flags and its arguments in Python."""
        layout, args = self, self.args
        if layout.dtype not in precision.HALF:
            if args.fp16 or (args.device.type == "cuda" and not args.bf16):
                layout = replace(layout, dtype=torch.float16, args=copy.copy(args))
                layout.args.fp16 = True
                yield "--dtype float16 --fp16", "a dtype in model_init_kwargs, fp16", layout
            else:
                layout = replace(layout, dtype=torch.bfloat16)
                yield "--dtype bfloat16", "a dtype in model_init_kwargs", layout
        if layout.adapter is None:
            layout = replace(layout, adapter=LoraConfig(r=16))
            yield "--use_peft", "peft_config", layout
        has_4_bits = layout.quantization and layout.quantization.load_in_4bit
        if not (has_4_bits or sharding(args) or _stored_quantization(load_config(self.name, args))):
            flags = "--load_in_4bit in place of --load_in_8bit" if layout.quantization else "--load_in_4bit"
            yield flags, "quantization_config", replace(layout, quantization=BitsAndBytesConfig(load_in_4bit=True))

    def _on_meta(self) -> Model:
        config, loader = load_config(self.name, self.args), model_class(self.name, self.args)
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            model = loader.from_config(config, dtype=self.dtype, trust_remote_code=False)
            if self.quantization:  # A mark survives PEFT's copying, and PEFT needs the plain shapes.
                for layer in _quantized_layers(model, self.quantization):
                    setattr(layer, _PACKED, True)
            if self.adapter:
                model = get_peft_model(model, adapters.with_default_targets(model, copy.deepcopy(self.adapter)))
            for layer in model.modules():
                if self.quantization and _PACKED in vars(layer):
                    size = _packed_bytes(layer.weight.numel(), self.quantization)
                    layer.weight = nn.Parameter(torch.empty(size, dtype=torch.uint8), requires_grad=False)
        precision.widen(model, self.args)
        return model


def check_before_loading(
    model: Model | str, args: GRPOConfig, peft_config: PeftConfig | None, quantization: Any, trains: bool
) -> None:
    """It counts only what `Planner.check_fit` would count too, so it refuses no job that would have run."""
    if not (trains and isinstance(model, str) and has_hard_limit(args.device, args)):
        return
    try:
        layout = layout_of(model, args, peft_config, quantization)
        refusal = layout and _refusal(layout, capacity_of(args.device, args))
    except Exception:  # Loading explains a wrong setting, and some models cannot be built without their weights.
        logger.debug("The job's memory cannot be estimated.", exc_info=True)
        return
    if refusal:
        raise ValueError(refusal)


def layout_of(name: str, args: GRPOConfig, peft_config: PeftConfig | None, quantization: Any) -> Layout | None:
    """None if only loading the model can tell."""
    config, place, adapter = load_config(name, args), place_of(name, args), peft_config
    if not settings.mapping(args.model_init_kwargs).keys() <= _KNOWN_OPTIONS:
        return None
    if place.trust_remote_code and getattr(config, "auto_map", None):
        return None
    if is_adapter(name, args):
        adapter = PeftConfig.from_pretrained(name, **place.options)
        adapter.inference_mode = False
    options = loading_options(name, args, quantization, trains_adapter=adapter is not None)
    dtype = config.dtype if options["dtype"] == "auto" else options["dtype"]
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    asked = options.get("quantization_config")
    if mxfp4.unpacks(asked):
        asked = None
    elif stored := _stored_quantization(config):
        if stored.get("quant_method") != "bitsandbytes":
            return None
        asked = BitsAndBytesConfig.from_dict(stored)
    if not isinstance(dtype, torch.dtype) or not isinstance(asked, BitsAndBytesConfig | None):
        return None
    return Layout(name=name, args=args, dtype=dtype, adapter=adapter, quantization=asked)


def _stored_quantization(config: PretrainedConfig) -> dict[str, Any] | None:
    return getattr(config, "quantization_config", getattr(config.get_text_config(), "quantization_config", None))


def _refusal(layout: Layout, capacity: float) -> str | None:
    sizes = layout.sizes()
    if sizes.total <= capacity:
        return None
    return (
        f"This job needs at least {sizes.total / GIB:.3g} GiB for weights, gradients and optimizer state, and "
        f"{capacity / GIB:.3g} GiB are available. The model's weights take {sizes.weights / GIB:.3g} GiB. "
        f"{_advice(layout, capacity)}"
    )


def _advice(layout: Layout, capacity: float) -> str:
    flags, arguments, least = [], [], ""
    for flag, argument, cheaper in layout.cheaper():
        flags.append(flag)
        arguments.append(argument)
        need = cheaper.sizes().total
        if need <= USABLE * capacity:
            return (
                f"With `{' '.join(flags)}` (in Python: {', '.join(arguments)}) it would need {need / GIB:.3g} GiB, "
                f"and leave {(capacity - need) / GIB:.3g} GiB for activations and the rollout's cache."
            )
        least = f"Even with `{' '.join(flags)}` it would need {need / GIB:.3g} GiB before activations. "
    return f"{least}Use a smaller model, more memory, or fsdp on more GPUs."


def _quantized_layers(model: Model, quantization: BitsAndBytesConfig) -> list[nn.Module]:
    kept = HfQuantizer.get_modules_to_not_convert(
        model, quantization.llm_int8_skip_modules, model._keep_in_fp32_modules
    )
    return [
        layer
        for name, layer in model.named_modules()
        if (type(layer) is nn.Linear or isinstance(layer, Conv1D)) and should_convert_module(name, kept)
    ]


def _packed_bytes(weights: int, quantization: BitsAndBytesConfig) -> int:
    if quantization.load_in_8bit:
        return weights
    return weights // 2 + weights // _BLOCK * (1 if quantization.bnb_4bit_use_double_quant else 4)

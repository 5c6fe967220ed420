"""Find what a run saved, and load it on the CPU with the weights that it was trained on."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig

from grpokit.checkpoint import folders
from grpokit.checkpoint.placing import holds_model
from grpokit.checkpoint.start import FILE_NAME, Start, load_start
from grpokit.config import GRPOConfig
from grpokit.model.loading import Loaded, load_model
from grpokit.model.origin import Origin, stored_tensors
from grpokit.model.places import Model, base_place, first_line, is_adapter, load_config

logger = logging.getLogger("grpokit")


@dataclass(frozen=True, kw_only=True)
class Source:
    folder: Path
    loaded: Loaded
    start: Start | None
    quantization: BitsAndBytesConfig | None  # applied on loading; a base may also be stored quantized
    exact_dtype: torch.dtype  # holds the trained policy without rounding
    args: GRPOConfig  # how to find its files

    @property
    def is_adapter(self) -> bool:
        return isinstance(self.loaded.model, PeftModel)


def load_source(run: Path, quantization: BitsAndBytesConfig | None, trust_remote_code: bool) -> Source:
    folder = _saved_in(run)
    start, args = load_start(folder), _settings(trust_remote_code)
    adapter = is_adapter(str(folder), args)
    if quantization is not None and (start or not adapter):
        reason = f"{folder / FILE_NAME} says how it was trained" if start else f"{folder} holds no adapter"
        raise ValueError(f"Drop --load_in_4bit: {reason}.")
    if adapter and start and start.quantization:
        if start.quantization.get("quant_method") != "bitsandbytes":
            raise _cannot_dequantize(start.quantization.get("quant_method"))
        quantization = BitsAndBytesConfig.from_dict(start.quantization)
    if quantization is not None and find_spec("bitsandbytes") is None:
        raise ImportError("The adapter's base is quantized, which needs bitsandbytes. Run `pip install bitsandbytes`.")
    loaded = _load(str(folder), start if adapter else None, quantization, trust_remote_code)
    return Source(
        folder=folder,
        loaded=loaded,
        start=start,
        quantization=quantization,
        exact_dtype=torch.float32 if adapter else _stored_dtype(folder),
        args=args,
    )


def initial_model(source: Source) -> Model | None:
    """The model that the run began with. None if that is the adapter's base, or is not to be had."""
    if source.start is None or not source.start.model.name:
        return None
    first = source.start.model
    if source.is_adapter and first.adapter is None and set(first.checksums) & set(source.loaded.identity.checksums):
        return None
    try:
        loaded = _load(first.name, source.start, source.quantization, source.args.trust_remote_code)
    except (OSError, ValueError, SafetensorError) as error:
        logger.warning("The run began with %s, which does not load. %s", first.name, first_line(error))
        return None
    if loaded.identity.adapter != first.adapter or not set(first.checksums) & set(loaded.identity.checksums):
        logger.warning("%s does not hold the weights that the run began with.", first.name)
        return None
    return loaded.model


def _saved_in(run: Path) -> Path:
    if not run.is_dir():
        raise ValueError(f"{run} is not a folder. Name a run's output_dir, a checkpoint or an adapter's folder.")
    checkpoints = list(folders.listed(run).values())
    if not holds_model(run) and not checkpoints:
        raise ValueError(f"{run} holds no model, adapter or checkpoint. Name the output_dir of a run that saved one.")
    folder = run if holds_model(run) else checkpoints[-1]
    if (folder / folders.MANIFEST).exists() and (reason := folders.fault(folder)):
        raise ValueError(
            f"{folder} is damaged: {reason}. Name another checkpoint. If you edited it on purpose, delete its "
            f"{folders.MANIFEST}."
        )
    return folder


def _settings(trust_remote_code: bool, **loading: object) -> GRPOConfig:
    return GRPOConfig(use_cpu=True, bf16=False, trust_remote_code=trust_remote_code, model_init_kwargs=loading)


def _load(name: str, start: Start | None, quantization: BitsAndBytesConfig | None, trust_remote_code: bool) -> Loaded:
    revision = None
    if "@" in name and not Path(name).is_dir():
        name, _, revision = name.rpartition("@")
    args = _settings(trust_remote_code, revision=revision)
    method = (getattr(load_config(name, args), "quantization_config", None) or {}).get("quant_method")
    if method not in (None, "bitsandbytes", "mxfp4"):
        raise _cannot_dequantize(method)
    if start and (quantization or start.dtype != "float32"):
        dtype = getattr(torch, start.dtype)
    else:  # Widening changes no value. Without it the weights stay mapped from their files.
        base = base_place(name, args)
        dtype = _stored_dtype(Origin(base.name, base.options).folder)
    args = _settings(trust_remote_code, revision=revision, dtype=dtype)
    loaded = load_model(name, args, None, None if method == "bitsandbytes" else quantization)
    loaded.model.eval()
    return loaded


def _stored_dtype(folder: Path | None) -> torch.dtype:
    """The narrowest that holds all of a model's weights. Its config may name a narrower one."""
    dtypes: set[torch.dtype] = set()
    with suppress(OSError):  # A Hub model's weights may have yet to be fetched.
        tensors = (read() for read in stored_tensors(folder).values()) if folder else ()
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32


def _cannot_dequantize(method: object) -> ValueError:
    return ValueError(
        f"The base is quantized with {method}, and only bitsandbytes and MXFP4 weights can be merged into. "
        "Serve the adapter on that base instead."
    )

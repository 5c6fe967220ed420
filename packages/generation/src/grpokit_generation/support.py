"""What rules the engine out before it is tried. A short probe cannot see everything, so the unknown is unsupported."""

from typing import Any, cast

import torch
from torch import nn

from grpokit_generation.cache import Cache
from grpokit_generation.config import SamplingConfig
from grpokit_models import (
    ModelSpec,
    describe,
    is_eight_bit,
    reason_against_adapters,
    reason_against_recurrent_layers,
    reason_against_triton,
    unwrap,
)

_TURING = (7, 5)  # There, the matmuls with dense weights go to cuBLAS.


class Unsupported(Exception):
    """The engine cannot serve this model. The message is the reason."""


def reason_against_engine(model: nn.Module, config: SamplingConfig) -> str | None:
    if config.cache_implementation not in (None, "static"):
        return f"cache_implementation={config.cache_implementation!r} asks for one of transformers' caches"
    if config.generation_kwargs:
        return f"only transformers implements generation_kwargs {sorted(config.generation_kwargs)}"
    inner = unwrap(model)
    try:
        return (
            _against_parts(describe(inner.config))
            or reason_against_recurrent_layers(inner)
            or reason_against_adapters(model, served=["LORA"])
            or _against_placement(inner)
        )
    except Exception as error:  # Configs and adapters of unknown kinds fail in any way they like.
        return f"the engine could not inspect this model: {error!r:.300}"


def reason_against_kernels(config: Any, cache: Cache) -> str | None:
    if cache.dtype == torch.float64:
        return "the kernels do not compute in float64"
    if reason := reason_against_triton(cache.device, _TURING):
        return reason
    from grpokit_generation.kernels.attention_tiles import fits_without_tensor_cores
    from grpokit_generation.kernels.gpu import gpu_of

    gpu = gpu_of(cache.device)
    if gpu.tensor_cores:
        return None
    for pool in cache.key_pools:
        group = config.get_text_config().num_attention_heads // pool.kv_heads
        if not fits_without_tensor_cores(group, pool.head_dim, cache.dtype.itemsize, gpu):
            return f"{group} query heads of {pool.head_dim} channels do not fit this GPU's shared memory"
    return None


def reason_against_graphs(model: nn.Module) -> str | None:
    """What is known to wait for the host inside a step. Anything else that does shows when a capture is tried."""
    for module in model.modules():
        if is_eight_bit(module) and cast(Any, module).state.threshold > 0:
            return "8-bit layers read their outliers on the host, which a graph cannot hold. 4-bit layers do not"
    return None


def _against_parts(spec: ModelSpec) -> str | None:
    if spec.per_layer_settings:
        return f"the model's layers differ in {', '.join(spec.per_layer_settings)}"
    return spec.reason_against_shared_prompts()


def _against_placement(model: nn.Module) -> str | None:
    parameters = list(model.parameters())
    if len({parameter.device for parameter in parameters}) > 1 or parameters[0].is_meta:
        return "the model's weights are not all on one device"
    if any(hasattr(parameter, "device_mesh") for parameter in parameters):
        return "the model's weights are sharded"
    return None

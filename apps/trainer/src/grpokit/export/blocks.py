"""Hold a model in fp32 one block at a time, to run it or to merge its adapter. The model is left as it was."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from grpokit_models import patch

_WRAPPERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)


@contextmanager
def computing_in_fp32(model: nn.Module, rounding: torch.dtype = torch.float32) -> Iterator[None]:
    """Arithmetic in half precision would drown the effect of a short training. The weights go through `rounding`."""
    blocks = set(_blocks(model).values())
    with ExitStack() as stack, ExitStack() as running:
        _widen(stack, model, blocks, rounding)
        for block in blocks:
            widening = block.register_forward_pre_hook(lambda module, _: _widen(running, module, (), rounding))
            stack.enter_context(widening)
            stack.enter_context(block.register_forward_hook(lambda *_: running.close()))
        yield


def merged_parts(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """The weights of the plain model in fp32, with any adapter merged: each block, and then all the rest."""
    blocks = _blocks(model)
    for name, block in blocks.items():
        parent, _, number = name.rpartition(".")
        with ExitStack() as stack:
            _widen(stack, block)
            plain = _merged(stack, block, skip=set())
            patch(stack, model.get_submodule(parent)._modules, number, plain)
            yield plain.state_dict(prefix=f"{name}.")
    with ExitStack() as stack:
        _widen(stack, model, skip=set(blocks.values()))
        _merged(stack, model, skip=set(blocks.values()))
        done = tuple(f"{name}." for name in blocks)
        yield {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(done)}


def _blocks(module: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost numbered layers."""
    if isinstance(module, nn.ModuleList):
        return {prefix + number: block for number, block in module.named_children()}
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        if not isinstance(child, _WRAPPERS):
            found |= _blocks(child, f"{prefix}{name}.")
    return found


def _widen(
    stack: ExitStack, module: nn.Module, skip: Collection[nn.Module] = (), rounding: torch.dtype = torch.float32
) -> None:
    """Each module gets copies of its own, so that merging into a tied weight leaves its twin alone."""
    for name, weight in module._parameters.items():
        if weight is not None and weight.is_floating_point():
            wide = weight.to(rounding, copy=True).float()
            patch(stack, module._parameters, name, nn.Parameter(wide, requires_grad=False))
    for name, child in module.named_children():
        if _is_quantized(child):
            patch(stack, module._modules, name, _dequantized(child))
        if child not in skip:
            _widen(stack, getattr(module, name), skip, rounding)


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module).__module__.startswith("bitsandbytes.")


def _dequantized(layer: Any) -> nn.Linear:
    plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    plain.weight, plain.bias = nn.Parameter(dequantize_module_weight(layer)), layer.bias
    return plain


def _merged(stack: ExitStack, module: nn.Module, skip: set[nn.Module]) -> nn.Module:
    if isinstance(module, _WRAPPERS):
        for layer in module.modules():
            if isinstance(layer, BaseTunerLayer):
                patch(stack, vars(layer), "merged_adapters", [])
                patch(stack, vars(layer), "_caches", {})
        module = _merge_layer(module)
    for name, child in module.named_children():
        if child not in skip:
            patch(stack, module._modules, name, _merged(stack, child, skip))
    return module


def _merge_layer(layer: Any) -> Any:
    try:
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        if type(layer).__module__ == "peft.tuners.lora.bnb":
            lora.Linear.merge(layer)  # Its own method would quantize the sum, which undoes the training.
        elif type(layer).__module__.endswith(".bnb"):
            raise NotImplementedError("on quantized weights, only LoRA and its variants can")
        else:
            layer.merge()
    except (NotImplementedError, RuntimeError) as error:
        cause = str(error).rstrip(".")
        raise ValueError(f"This adapter cannot be merged ({cause}). Serve it on its base instead.") from error
    return layer.get_base_layer()

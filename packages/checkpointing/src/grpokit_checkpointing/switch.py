"""Turning checkpointing on, off, and off for a while."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from .intercept import get_handler, set_handler
from .layers import LayerChoice, choose_layers, require_module
from .recompute import Recompute, WithoutCache


def enable_checkpointing(
    model: nn.Module,
    *,
    reentrant: bool = False,
    layers: LayerChoice = None,
    offload: bool = False,
    pin_memory: bool = True,
    **checkpoint_kwargs: Any,
) -> None:
    """Recompute layers in the backward pass, whenever gradients are on, in train and eval mode alike.

    `layers` is None for all of `checkpointable_layers(model)`, a count of the first ones, indices, or modules.
    `offload` keeps the layers' inputs in host memory. `pin_memory` makes that faster, but torch rounds each pinned
    block up to a power of two and keeps it. `checkpoint_kwargs` are transformers' `use_reentrant` and `every_n_layers`,
    and the options of `torch.utils.checkpoint.checkpoint`.

    This replaces any earlier setting, transformers' own included.
    """
    require_module(model)
    stride = checkpoint_kwargs.pop("every_n_layers", 1)
    if type(stride) is not int or stride < 1:
        raise ValueError(f"every_n_layers={stride!r} is not a stride: pass an integer, 1 or more.")
    recompute = _validated(reentrant, offload, pin_memory, checkpoint_kwargs)
    chosen = set(choose_layers(model, layers)[::stride])

    disable_checkpointing(model)
    _install(model, chosen, recompute)


def disable_checkpointing(model: nn.Module) -> None:
    """Turn off this package's checkpointing and transformers' own."""
    require_module(model)
    for module in model.modules():
        set_handler(module, None)
        if _checkpoints_itself(module):
            vars(module)["gradient_checkpointing"] = False


@contextmanager
def suspend_checkpointing(model: nn.Module) -> Iterator[None]:
    """For generation: `use_cache` is on and checkpointing of either kind is off until the block ends."""
    require_module(model)
    configs: dict[int, Any] = {}  # by identity: most modules share one, and reading it is slow
    with ExitStack() as restore:
        for module in model.modules():
            if (handler := get_handler(module)) is not None:
                restore.callback(set_handler, module, handler)
                set_handler(module, None)
            if _checkpoints_itself(module):
                _override(restore, module, "gradient_checkpointing", False)
            configs |= {id(config): config for config in map(vars(module).get, ("config", "generation_config"))}
        for config in configs.values():
            if getattr(config, "use_cache", None) is False:
                _override(restore, config, "use_cache", True)
        yield


def _override(restore: ExitStack, owner: object, name: str, value: object) -> None:
    restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _checkpoints_itself(module: nn.Module) -> bool:
    # Not `getattr`: PEFT's wrappers forward unknown names to the model inside them.
    return vars(module).get("gradient_checkpointing") is True


def _install(module: nn.Module, chosen: set[nn.Module], recompute: Recompute) -> bool:
    """Returns whether the module holds a chosen layer whose decoder, the one to create a cache, is further out."""
    if module in chosen:
        set_handler(module, recompute)
        return True
    seeking = [_install(child, chosen, recompute) for child in module.children()]
    if not any(seeking):
        return False
    parameters = inspect.signature(type(module).forward).parameters
    if "use_cache" not in parameters:
        return True
    by_keyword = parameters["use_cache"].kind is inspect.Parameter.KEYWORD_ONLY
    set_handler(module, WithoutCache(None if by_keyword else list(parameters).index("use_cache") - 1))
    return False


def _validated(reentrant: bool, offload: bool, pin_memory: bool, options: dict[str, Any]) -> Recompute:
    use_reentrant = options.pop("use_reentrant", None)
    if use_reentrant is None:
        use_reentrant = reentrant
    switches = {"reentrant": reentrant, "use_reentrant": use_reentrant, "offload": offload, "pin_memory": pin_memory}
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name}={value!r} is not a switch: pass True or False.")
    if reentrant and not use_reentrant:
        raise ValueError("reentrant=True contradicts use_reentrant=False: pass only one of them.")

    known = {"preserve_rng_state"}
    if not use_reentrant:
        known |= {p.name for p in inspect.signature(checkpoint).parameters.values() if p.kind is p.KEYWORD_ONLY}
    if unknown := sorted(options.keys() - known):
        raise ValueError(
            f"{'Reentrant' if use_reentrant else 'Non-reentrant'} checkpointing has no option {', '.join(unknown)}. "
            f"It takes {', '.join(sorted(known | {'every_n_layers', 'layers', 'offload', 'use_reentrant'}))}."
        )
    return Recompute(use_reentrant, offload, pin_memory, options)

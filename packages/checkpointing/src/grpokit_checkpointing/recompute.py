"""Running one layer under `torch.utils.checkpoint`."""

import copy
import warnings
from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Recompute:
    """Calls a layer so that only its inputs are kept for the backward pass."""

    reentrant: bool
    offload: bool
    pin_memory: bool
    torch_options: dict[str, Any]

    def __call__(
        self, layer: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if any(_is_cache(value) for value in (*args, *kwargs.values())):
            warnings.warn(
                f"{type(layer).__name__} was given a key-value cache with gradients on. Recomputation would write to "
                "the cache twice, so this call is not checkpointed. Pass no cache to save the memory.",
                stacklevel=2,
            )
            return forward(*args, **kwargs)

        call, tensors = _lift_tensors(forward, args, kwargs, nested=self.reentrant)
        if not any(t.requires_grad for t in tensors) and not any(p.requires_grad for p in layer.parameters()):
            return forward(*args, **kwargs)
        with torch.autograd.graph.save_on_cpu(pin_memory=self.pin_memory) if self.offload else nullcontext():
            if not self.reentrant:
                return checkpoint(call, *tensors, use_reentrant=False, **self.torch_options)
            shared = _shared_tensors(args, kwargs)
            output = _reentrant_checkpoint(call, tensors, self.torch_options)
        if _shared_tensors(args, kwargs).keys() - shared.keys():
            raise ValueError(
                f"{type(layer).__name__} stores tensors in a dict or list that it was given, and reentrant "
                "checkpointing would lose their gradients. Set use_reentrant to False."
            )
        return output


@dataclass(frozen=True)
class WithoutCache:
    """Calls a decoder with `use_cache=False` while gradients are on, so that its config need not change."""

    position: int | None

    def __call__(
        self, decoder: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if torch.is_grad_enabled() and not any(_is_cache(value) for value in (*args, *kwargs.values())):
            if self.position is not None and self.position < len(args):
                args = (*args[: self.position], False, *args[self.position + 1 :])
            else:
                kwargs = {**kwargs, "use_cache": False}
        return forward(*args, **kwargs)


def _is_cache(value: object) -> bool:
    return any(base.__name__.endswith("Cache") for base in type(value).__mro__)


def _shared_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, Tensor]:
    """The tensors in mutable arguments, through which some layers pass results on to later ones."""
    containers = [value for value in (*args, *kwargs.values()) if isinstance(value, Mapping | list)]
    leaves, _ = tree_flatten([list(value.values() if isinstance(value, Mapping) else value) for value in containers])
    return {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}


def _lift_tensors(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, nested: bool
) -> tuple[Callable[..., Any], list[Tensor]]:
    """Restate a call as a function of positional tensors, the only inputs that torch tracks and offloads.

    Lifted are the tensors that need gradients, and the first tensor, from which torch learns the device. Masks and
    positions stay put: every layer shares them, so offloading would only multiply them.
    """
    names, positional = list(kwargs), len(args)
    values = [*args, *kwargs.values()]
    tensors: list[Tensor] = []
    gaps = []
    for index, value in enumerate(values):
        leaves, structure = tree_flatten(value) if nested else ([value], None)
        slots = []
        for slot, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and (leaf.requires_grad or not tensors):
                tensors.append(leaf)
                slots.append(slot)
                leaves[slot] = None
        if slots:
            gaps.append((index, leaves, slots, structure))
            values[index] = None

    # What layers store in a dict holds their graphs, which hold this call. Autograd hides that cycle from the garbage
    # collector, so a pass with no backward would never be freed. Hence only the first call gets the dict itself.
    first, values = [values], _with_copied_dicts(values)

    def call(*lifted: Tensor) -> Any:
        supply, filled = iter(lifted), first.pop() if first else _with_copied_dicts(values)
        for index, leaves, slots, structure in gaps:
            whole = [next(supply) if slot in slots else leaf for slot, leaf in enumerate(leaves)]
            filled[index] = whole[0] if structure is None else tree_unflatten(whole, structure)
        return forward(*filled[:positional], **dict(zip(names, filled[positional:], strict=True)))

    return call, tensors


def _with_copied_dicts(values: list[Any]) -> list[Any]:
    return [copy.copy(value) if isinstance(value, dict | UserDict) else value for value in values]


def _reentrant_checkpoint(call: Callable[..., Any], tensors: list[Tensor], options: dict[str, Any]) -> Any:
    structures = []

    def flat_call(anchor: Tensor, *lifted: Tensor) -> tuple[Any, ...]:
        leaves, structure = tree_flatten(call(*lifted))
        structures.append(structure)
        return anchor.clone(), *leaves

    # torch runs a reentrant backward only if an input needs a gradient, which none does after frozen embeddings, and
    # fails if no output needs one. An empty tensor passed through satisfies both.
    anchor = torch.empty(0, device=tensors[0].device if tensors else None, requires_grad=True)
    _, *leaves = checkpoint(flat_call, anchor, *tensors, use_reentrant=True, **options)
    return tree_unflatten(leaves, structures[0])

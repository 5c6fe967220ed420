"""The attention mask of a pack, which stops any attention but the packed one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# What transformers and distributed wrappers do with a mask before they know whose attention it is for.
_DESCRIBING = frozenset({"__get__", "__hash__", "__len__", "dim", "is_floating_point", "numel", "size"})
_MOVING = frozenset({"clone", "contiguous", "cpu", "cuda", "detach", "pin_memory", "record_stream", "to", "view"})
# Printing, pickling, and the experts' balancing loss, which flattens the mask to count tokens.
_READING = frozenset({"__format__", "__reduce_ex__", "__repr__", "reshape"})


class PackMask(Tensor):
    """All ones, [1, T]. Packed attention never reads it, and any other would take the pack for one long text."""

    @classmethod
    def of(cls, input_ids: Tensor) -> "PackMask":
        return torch.ones_like(input_ids, dtype=torch.bool).as_subclass(cls)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in _DESCRIBING or name in _MOVING:
            return super().__torch_function__(func, types, args, kwargs)
        if name in _READING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        raise ValueError(
            "This model would treat the pack as one long text. Call it inside `with packed_attention(model):`, "
            "and only if unsupported_reason(model) is None."
        )

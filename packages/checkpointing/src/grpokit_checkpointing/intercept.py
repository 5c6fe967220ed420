"""Putting a function in front of one module's `forward`.

The module keeps its class, its place and its state-dict keys, and its hooks (FSDP's among them) stay outside.
"""

import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

# (module, its own forward, args, kwargs) -> output
Handler = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_ATTRIBUTE = "_grpokit_forward"


class _Forward:
    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None, handler: Handler | None) -> None:
        # A cycle would keep a deleted model's memory until the next garbage collection.
        self.module: Callable[[], Any] = weakref.ref(module)
        self.replaced = replaced
        self.handler = handler

    def __reduce__(self) -> tuple[Any, ...]:
        # A deep copy must call the copied module, not the original.
        return type(self), (self.module(), self.replaced, self.handler)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._own_forward())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.handler is None:
            return self._own_forward()(*args, **kwargs)
        return self.handler(self.module(), self._own_forward(), args, kwargs)

    def _own_forward(self) -> Callable[..., Any]:
        module = self.module()
        return self.replaced or MethodType(type(module).forward, module)


def get_handler(module: nn.Module) -> Handler | None:
    forward = vars(module).get(_ATTRIBUTE)
    return None if forward is None else forward.handler


def set_handler(module: nn.Module, handler: Handler | None) -> None:
    attributes = vars(module)
    forward = attributes.get(_ATTRIBUTE)
    if forward is None:
        if handler is not None:
            attributes["forward"] = attributes[_ATTRIBUTE] = _Forward(module, attributes.get("forward"), handler)
        return
    forward.handler = handler
    # If another library has wrapped `forward` since, ours stays beneath theirs and passes calls through.
    on_top = attributes.get("forward") is forward
    if handler is None and on_top:
        del attributes["forward"], attributes[_ATTRIBUTE]
        if forward.replaced is not None:
            attributes["forward"] = forward.replaced

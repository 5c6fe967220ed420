"""Finding the transformers model inside its wrappers, and changing a model for the length of a block."""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

Namespace = MutableMapping[str, Any]

_ABSENT = object()


def unwrap(model: nn.Module) -> Any:
    """The transformers model inside PEFT's, DDP's or any other wrapper. LoRA layers lie inside it, and still apply."""
    from transformers import PreTrainedModel

    if isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                return module
    raise TypeError(f"model is a {type(model).__name__}. Pass a transformers model, or a module that wraps one.")


def patch(stack: ExitStack, owner: Namespace | type, name: str, value: object) -> None:
    """Set a class's attribute, or an entry of a namespace such as `vars(module)`, until the stack closes."""
    entries = vars(owner) if isinstance(owner, type) else owner
    stack.callback(_write, owner, name, entries.get(name, _ABSENT))
    _write(owner, name, value)


def _write(owner: Namespace | type, name: str, value: object) -> None:
    if isinstance(owner, type):
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    elif value is _ABSENT:
        owner.pop(name, None)
    else:
        owner[name] = value


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Each module gets its own mode back."""
    with ExitStack() as stack:
        for module in model.modules():
            if module.training:
                patch(stack, vars(module), "training", False)
        yield


@contextmanager
def attention_implementation(model: nn.Module, name: str) -> Iterator[None]:
    """Switch the language model to an implementation in transformers' `AttentionInterface`."""
    # `set_attn_implementation` walks every module and reads source files, which is too slow for every micro-batch.
    inner = unwrap(model)
    with ExitStack() as stack:
        for config in (inner.config, inner.base_model.config):  # They differ if a user has replaced the first.
            patch(stack, vars(config.get_text_config()), "_attn_implementation_internal", name)
        yield


@dataclass(frozen=True)
class Patches:
    """What another library does to a model for good, made reversible."""

    entries: tuple[tuple[Namespace, str, object], ...] = ()

    @classmethod
    def record(cls, model: nn.Module, change: Callable[[], object]) -> "Patches":
        """Run `change`, note what it set on the modules and in their modeling files, and put everything back."""
        modules = list(model.modules())
        files = {sys.modules[type(module).__module__] for module in modules}
        snapshots = [(vars(owner), dict(vars(owner))) for owner in (*modules, *files)]
        entries = []
        try:
            change()
        finally:
            for namespace, before in snapshots:
                for name, value in list(namespace.items()):
                    original = before.get(name, _ABSENT)
                    if value is not original:
                        entries.append((namespace, name, value))
                        _write(namespace, name, original)
        return cls(tuple(entries))

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            for namespace, name, value in self.entries:
                patch(stack, namespace, name, value)
            yield

"""Liger's layer kernels, in force only while grpokit runs the model.

Liger patches a model's modules and the globals of its modeling file for good. That would break the same architecture
on a CPU later in the process, so the patches are recorded here once, undone, and switched on when needed.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torch import nn

_ABSENT = object()

Patch = tuple[dict[str, Any], str, Any]  # a namespace, a name in it, and a value


@dataclass(frozen=True)
class LayerKernels:
    patches: tuple[Patch, ...] = ()

    @contextmanager
    def active(self) -> Iterator[None]:
        undo = [(space, name, space.get(name, _ABSENT)) for space, name, _ in self.patches]
        try:
            _write(self.patches)
            yield
        finally:
            _write(undo)


def liger_gap(model_type: str) -> str | None:
    """Why Liger has no layers for this architecture, or None if it has."""
    if find_spec("liger_kernel") is None or find_spec("triton") is None:
        return "liger-kernel and triton are not both installed"
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    return None if model_type in MODEL_TYPE_TO_APPLY_LIGER_FN else f"Liger has none for {model_type!r} models"


def record_liger(model: nn.Module, options: Mapping[str, Any]) -> LayerKernels:
    """Let Liger patch a transformers model, note what it changed, and put everything back."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    modules = list(model.modules())
    files = {sys.modules[type(module).__module__] for module in modules}
    before = [(vars(owner), dict(vars(owner))) for owner in (*modules, *files)]
    try:
        # Liger's losses would replace the model's forward, and the head is ours.
        _apply_liger_kernel_to_instance(
            model, **{**options, "cross_entropy": False, "fused_linear_cross_entropy": False}
        )
    finally:
        changes = [
            (space, name, value, old.get(name, _ABSENT))
            for space, old in before
            for name, value in space.items()
            if old.get(name, _ABSENT) is not value
        ]
        _write([(space, name, original) for space, name, _, original in changes])
    return LayerKernels(tuple((space, name, value) for space, name, value, _ in changes))


def _write(patches: tuple[Patch, ...] | list[Patch]) -> None:
    for space, name, value in patches:
        if value is _ABSENT:
            space.pop(name, None)
        else:
            space[name] = value

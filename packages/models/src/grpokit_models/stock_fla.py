"""transformers' own layers call fla wherever it is installed, also where it cannot run or is the thing on trial."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from grpokit_models.patching import Patches
from grpokit_models.triton_trial import reason_against_triton


def without_fla(model: nn.Module) -> Patches:
    """While they are active, the model's own layers run transformers' torch code, as if fla were not installed."""
    if sys.modules.get("fla") is None:
        return Patches()
    files = sorted({type(module).__module__ for module in model.modules()})
    entries = [
        (vars(sys.modules[file]), name, function)
        for file in files
        if file.startswith("transformers.models.")
        for name, function in _torch_functions(file).items()
    ]
    return Patches(tuple(entries))


def without_failing_fla(model: nn.Module) -> Patches:
    """`without_fla` on a CPU, where transformers 5.17 calls it, and on a GPU where it cannot run or has no backward."""
    patches = without_fla(model)
    device = next(model.parameters()).device
    if not patches.entries or reason_against_triton(device):
        return patches
    triton = tuple(int(part) for part in version("triton").partition("+")[0].split(".")[:3] if part.isdigit())
    refuses = torch.cuda.get_device_capability(device)[0] == 9 and triton < (3, 7, 1)
    return patches if refuses else Patches()


@cache
def _torch_functions(file: str) -> dict[str, Callable[..., Any]]:
    """transformers keeps both implementations only in the closure of its dispatcher."""
    found = {}
    for name, value in vars(sys.modules[file]).items():
        # With the `kernels` package, a module stands in for the dispatcher.
        dispatcher = _closure(type(value).forward).get("func") if isinstance(value, nn.Module) else value
        choices = _closure(dispatcher)
        if "torch_function" in choices and getattr(choices.get("implementation"), "__module__", "").startswith("fla."):
            found[name] = _with_known_keywords(choices["torch_function"])
    return found


def _closure(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function) or function.__closure__ is None:
        return {}
    return dict(inspect.getclosurevars(function).nonlocals)


def _with_known_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """As the dispatcher does, drop the keywords that are meant for fla."""
    known = inspect.signature(function).parameters

    def call(*args: Any, **options: Any) -> Any:
        return function(*args, **{name: value for name, value in options.items() if name in known})

    return call

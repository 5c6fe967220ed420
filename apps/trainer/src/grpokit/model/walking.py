"""Walks over a model for every step, in which the device waits. torch's own spend most of their time on names."""

from torch import nn


def modules_of(model: nn.Module) -> list[nn.Module]:
    """In the order of `model.modules()`, but a shared module is listed at each use."""
    found = []
    waiting: list[nn.Module | None] = [model]
    while waiting:
        if (module := waiting.pop()) is not None:
            found.append(module)
            waiting += reversed(module._modules.values())
    return found


def parameters_with_gradient(model: nn.Module) -> list[nn.Parameter]:
    parameters = (parameter for module in modules_of(model) for parameter in module._parameters.values())
    return list(dict.fromkeys(one for one in parameters if one is not None and one.grad is not None))


def clear_gradients(model: nn.Module) -> None:
    for parameter in parameters_with_gradient(model):
        parameter.grad = None

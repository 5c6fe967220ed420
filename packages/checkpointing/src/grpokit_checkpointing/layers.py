"""Finding a model's layers and choosing among them."""

from collections.abc import Callable, Iterable, Iterator

from torch import nn

LayerChoice = int | Iterable[int] | Iterable[nn.Module] | None


def checkpointable_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that `enable_checkpointing` counts and indexes, in the order in which the model defines them.

    These are the blocks that transformers marks for checkpointing or, where there are none, the members of the
    outermost `ModuleList`s and `Sequential`s that have parameters.
    """
    require_module(model)
    layers = list(_outermost(model, _is_transformers_layer))
    if not layers:
        stacks = _outermost(model, lambda module: isinstance(module, nn.ModuleList | nn.Sequential))
        members = (member for stack in stacks for child in stack.children() for member in _outermost(child, _runs))
        layers = [member for member in members if next(member.parameters(), None) is not None]
    return list(dict.fromkeys(layers))


def choose_layers(model: nn.Module, choice: LayerChoice) -> list[nn.Module]:
    if choice is None or type(choice) is int:
        layers = _found_layers(model) if choice != 0 else []
        if choice is not None and not 0 <= choice <= len(layers):
            raise ValueError(f"layers={choice} is out of range: pass a count from 0 to {len(layers)}, or None for all.")
        # The first layers, because the later ones' activations are freed before any recomputation needs room.
        return layers[:choice]
    if not isinstance(choice, Iterable):
        raise TypeError(f"layers={choice!r} is not understood: pass a count, indices, modules, or None for all.")

    items = list(choice)
    modules = [item for item in items if isinstance(item, nn.Module)]
    if len(modules) == len(items):
        inside = set(model.modules())
        for module in modules:
            if module not in inside or not _runs(module):
                raise ValueError(f"layers holds a {type(module).__name__} that is not a callable part of the model.")
        return modules
    indices = [item for item in items if type(item) is int]
    if len(indices) != len(items):
        raise TypeError(f"layers={choice!r} is not understood: pass only integers or only modules.")
    layers = _found_layers(model)
    for index in indices:
        if not -len(layers) <= index < len(layers):
            raise ValueError(f"layers holds the index {index}, but the model's layers are 0 to {len(layers) - 1}.")
    return [layers[index] for index in indices]


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}: wrap a list in nn.ModuleList.")


def _found_layers(model: nn.Module) -> list[nn.Module]:
    layers = checkpointable_layers(model)
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no ModuleList or Sequential of layers: name them with layers=[module, ...]."
        )
    return layers


def _outermost(module: nn.Module, matches: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if matches(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, matches)


def _is_transformers_layer(module: nn.Module) -> bool:
    return any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__)


def _runs(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict)

"""Reading the routers of a mixture of experts.

Shapes: T tokens, E experts, K experts for each token.
"""

import copy
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from grpokit_models.describe import describe
from grpokit_models.errors import UnsupportedError
from grpokit_models.patching import unwrap
from grpokit_models.probe import probe_tokens, run_probe
from grpokit_models.registry import FAMILIES
from grpokit_models.spec import Experts
from grpokit_models.stock import is_stock_code

_TRIAL_TOKENS = 16
_READINGS: dict[Hashable, "Gating | None"] = {}  # All layers have one class and the same settings.


@dataclass(frozen=True, slots=True)
class Gating:
    """How a router turns its logits into weights. It sends each token to the experts of its `top_k` highest logits."""

    experts: int
    top_k: int
    # Whether the softmax is over the chosen experts alone, which equals a softmax over all that is then renormalised.
    renormalised: bool
    wide_weights: bool  # Whether the weights stay in float32 beside 16-bit logits.
    indices_first: bool  # Whether the module returns (indices, weights, logits), and not the reverse.

    @property
    def route_dtype(self) -> torch.dtype:
        """The smallest type that holds an expert's index."""
        return torch.uint8 if self.experts <= 256 else torch.int16

    def weights_dtype(self, logits: Tensor) -> torch.dtype:
        return torch.promote_types(logits.dtype, torch.float32) if self.wide_weights else logits.dtype

    def choose(self, logits: Tensor) -> Tensor:
        """[T, E] -> [T, K]"""
        return logits.detach().topk(self.top_k).indices

    def weigh(self, logits: Tensor, indices: Tensor) -> Tensor:
        """The gate weights [T, K] of these experts, whether or not the logits would choose them."""
        wide = torch.promote_types(logits.dtype, torch.float32)
        if self.renormalised:
            weights = logits.gather(1, indices).softmax(1, dtype=wide)
        else:
            weights = logits.softmax(1, dtype=wide).gather(1, indices)
        return weights.to(self.weights_dtype(logits))

    def reordered(self, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """From the module's order to (logits, weights, indices), or back."""
        return outputs[::-1] if self.indices_first else outputs


@dataclass(frozen=True, slots=True)
class Routers:
    """A model's routers, in the order in which its forward pass calls them."""

    modules: tuple[nn.Module, ...]
    gating: Gating


def has_experts(model: nn.Module) -> bool:
    return any(isinstance(layer.mlp, Experts) for layer in describe(unwrap(model).config).layers)


def read_routers(model: nn.Module) -> Routers:
    """Runs the model on a few tokens. Raises `UnsupportedError` with the reason if a router is unknown or altered."""
    inner = unwrap(model)
    spec = describe(inner.config)
    layers = sum(isinstance(layer.mlp, Experts) for layer in spec.layers)
    if not layers:
        raise UnsupportedError("the model has no experts")
    if spec.name not in FAMILIES:  # A trial would not show a setting that acts only on some inputs.
        raise UnsupportedError(f"the routers of the {spec.name!r} architecture are not known")
    called = _called_routers(inner)
    if not len(called) == len(set(called)) == layers:
        raise UnsupportedError(f"the model's {layers} layers with experts call a router module {len(called)} times")
    gatings = set(map(read_router, called))
    if len(gatings) > 1:
        raise UnsupportedError("the model's routers differ between its layers")
    return Routers(tuple(called), gatings.pop())


def read_router(module: nn.Module) -> Gating:
    """What a stock router computes. Raises `UnsupportedError` with the reason for any other module.

    Its code is tried rather than listed, because the order of its outputs differs between releases of transformers.
    """
    name = type(module).__name__
    if "forward" in vars(module) or not is_stock_code(type(module).forward):
        raise UnsupportedError(f"{name} does not run transformers' own code")
    settings = tuple((key, value) for key, value in vars(module).items() if isinstance(value, int | float | str))
    key = type(module).forward, settings
    is_plain = {"weight"} <= module._parameters.keys() <= {"weight", "bias"} and not module._buffers
    if is_plain and key not in _READINGS:
        _READINGS[key] = _tried(module)
    gating = _READINGS[key] if is_plain else None
    if gating is None:
        raise UnsupportedError(f"{name} is not a softmax over the highest logits of a linear layer")
    return gating


def router_logits(module: Any, hidden: Tensor) -> Tensor:
    """[T, E]. The weight is looked up at each call, as FSDP and PEFT replace it."""
    return nn.functional.linear(hidden.reshape(-1, hidden.shape[-1]), module.weight, getattr(module, "bias", None))


def _called_routers(model: nn.Module) -> list[nn.Module]:
    """A fused block may never call its router, and PEFT's `modules_to_save` keeps an idle one beside its copy."""
    called: list[nn.Module] = []

    def run() -> None:
        model(input_ids=probe_tokens(model, 1, 3), use_cache=False)

    with ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                stack.enter_context(module.register_forward_pre_hook(lambda router, _: called.append(router)))
        if failure := run_probe(model, run):
            raise UnsupportedError(failure)
    return called


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _tried(module: Any) -> Gating | None:
    """Run its class's code on random weights, as its own may all be zero."""
    generator = torch.Generator().manual_seed(0)
    experts, width = module.weight.shape

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)

    hidden = random(_TRIAL_TOKENS, width) / width**0.5
    tensors = {name: random(*tensor.shape) for name, tensor in module._parameters.items() if tensor is not None}
    try:
        outputs, logits = _run(type(module).forward, module, tensors, hidden)
        (_, narrow_weights, _), _ = _run(type(module).forward, module, tensors, hidden.bfloat16())
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    gating = Gating(experts, narrow_weights.shape[-1], True, narrow_weights.dtype == torch.float32, False)
    for renormalised, indices_first in product((True, False), repeat=2):
        gating = replace(gating, renormalised=renormalised, indices_first=indices_first)
        indices = gating.choose(logits)
        expected = logits, gating.weigh(logits, indices), indices
        if all(map(_agrees, gating.reordered(outputs), expected)):
            return gating
    return None


def _run(
    forward: Callable[..., Any], module: nn.Module, tensors: dict[str, Tensor], hidden: Tensor
) -> tuple[tuple[Tensor, ...], Tensor]:
    """The outputs of a stand-in that has these weights, and its plain logits."""
    stand_in = copy.copy(module)
    vars(stand_in)["_parameters"] = {name: tensor.to(hidden.dtype) for name, tensor in tensors.items()}
    return forward(stand_in, hidden), router_logits(stand_in, hidden)


def _agrees(actual: Tensor, expected: Tensor) -> bool:
    is_alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return is_alike and torch.allclose(actual, expected, rtol=1e-4, atol=1e-6)

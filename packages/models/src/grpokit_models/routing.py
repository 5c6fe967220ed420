"""Recording the experts that a model's routers choose, and forcing given ones.

Shapes: T tokens of a forward pass (a batch's rows end to end), L routers, E experts, K experts for each token.
Routes are the experts' indices, [T, L, K].
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from grpokit_models.patching import patch
from grpokit_models.routers import Routers, read_router, router_logits

Route = Callable[[int, Tensor], tuple[Tensor, Tensor]]  # (router's number, logits [T, E]) -> weights, indices [T, K]
Watch = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (router's number, logits, weights, indices) -> weights


@contextmanager
def replaced_routing(routers: Routers, route: Route) -> Iterator[None]:
    """`route` turns each router's logits into its output. Raises `UnsupportedError` if one has been altered since."""

    def forward(number: int, hidden_states: Tensor) -> tuple[Tensor, ...]:
        logits = router_logits(routers.modules[number], hidden_states)
        return routers.gating.reordered((logits, *route(number, logits)))

    with ExitStack() as stack:
        for number, module in enumerate(routers.modules):
            read_router(module)
            patch(stack, vars(module), "forward", partial(forward, number))
        yield


@contextmanager
def watched_routing(routers: Routers, watch: Watch) -> Iterator[None]:
    """`watch` sees each router's output, whether stock or replaced, and returns the weights that the experts get."""

    def hook(number: int, module: nn.Module, inputs: object, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, weights, indices = routers.gating.reordered(outputs)
        return routers.gating.reordered((logits, watch(number, logits, weights, indices), indices))

    with ExitStack() as stack:
        for number, module in enumerate(routers.modules):
            stack.enter_context(module.register_forward_hook(partial(hook, number), prepend=True))
        yield


def forced_routes(routers: Routers, routes: Tensor, known: Tensor | None = None) -> AbstractContextManager[None]:
    """Send each token to its experts in `routes`, with gate weights from the forward pass's own logits.

    Tokens that the mask `known` [T] leaves out choose for themselves. Hold this around the backward pass too, where
    checkpointed layers run again.
    """
    gating = routers.gating

    def route(number: int, logits: Tensor) -> tuple[Tensor, Tensor]:
        if routes.shape != (shape := (len(logits), len(routers.modules), gating.top_k)):
            raise ValueError(f"routes has shape {tuple(routes.shape)}. Pass (tokens, routers, top_k), here {shape}.")
        indices = routes[:, number].long()
        if known is not None:
            indices = indices.where(known[:, None], gating.choose(logits))
        return gating.weigh(logits, indices), indices

    return replaced_routing(routers, route)


@contextmanager
def recorded_routes(routers: Routers) -> Iterator[list[Tensor]]:
    """Yields a list that gains the routes of each forward pass. Run no checkpointed backward pass inside it."""
    passes: list[Tensor] = []
    layers: list[Tensor] = []

    def keep(number: int, logits: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
        layers[number:] = [indices.to(routers.gating.route_dtype)]
        if len(layers) == len(routers.modules):
            passes.append(torch.stack(layers, 1))
        return weights

    with watched_routing(routers, keep):
        yield passes

"""From a router's logits to its experts and their weights, in plain torch. `kernels.routers` does the same in Triton.

Shapes: T tokens, L routers, E experts, K experts for each token.
"""

from typing import NamedTuple

from torch import Tensor

from grpokit_models import Gating


class RoutePlaces(NamedTuple):
    """Where a forward pass records its tokens' routes."""

    table: Tensor  # [any, L, K], contiguous
    places: Tensor  # [T] each token's index in it
    known: Tensor  # [T] whether it holds the token's route already, which is then forced
    leaders: Tensor  # [T] the token whose choice it takes otherwise, which is mostly itself


def gate(gating: Gating, logits: Tensor, routes: RoutePlaces | None, router: int) -> tuple[Tensor, Tensor]:
    """[T, E] -> weights and indices, [T, K]"""
    indices = gating.choose(logits)
    if routes is not None:
        table = routes.table[:, router]
        indices = table[routes.places].long().where(routes.known[:, None], indices[routes.leaders])
        table[routes.places] = indices.to(table.dtype)
    return gating.weigh(logits, indices), indices

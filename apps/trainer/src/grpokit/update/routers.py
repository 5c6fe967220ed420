"""What a step adds for a mixture's routers: the load-balancing loss, and the count of routes that would flip.

The loss is transformers' own over all the step's tokens: E times the sum, over the E experts, of each one's share of
the tokens times its mean probability. The shares are counted first, so it is a weighted sum over tokens like any other.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpokit.distributed.ranks import GatherOnce
from grpokit.model.policy import Policy
from grpokit.model.routing import balancing_losses
from grpokit.records import Metrics, MicroBatch, RoutedTokens
from grpokit_models import recorded_routes, watched_routing

AddBalance = Callable[[Tensor], Tensor]  # from a pass's loss to the one whose gradient is taken


class RouterTerms:
    """For one rank's passes in one step."""

    def __init__(self, policy: Policy, fixed_passes: int) -> None:
        self._policy = policy
        self._fixed_passes = fixed_passes
        self._costs: Tensor | None = None  # [E]: the loss's derivative by one token's probability of each expert
        self._totals: list[Tensor] = []

    def count_shares(self, micro_batches: Sequence[MicroBatch], gathers: GatherOnce) -> None:
        """Over all ranks. A micro-batch that lacks routes takes a forward pass."""
        assert self._policy.routers
        gating = self._policy.routers.gating
        own = sum(map(self._count, micro_batches), np.zeros(gating.experts))
        counts = np.sum(gathers.all_gather("experts' tokens", own), 0)
        routed = counts.sum() / gating.top_k  # tokens times routers
        costs = gating.experts * counts / routed**2
        self._costs = torch.tensor(costs, dtype=torch.float32, device=self._policy.model.device)

    @contextmanager
    def around(self, micro: MicroBatch) -> Iterator[AddBalance]:
        """Hold this around a pass's forward and backward."""
        policy = self._policy
        if policy.routers and micro.routed:
            watch = _Watch(micro.routed, self._costs, policy.router_coefficient)
            with policy.replaying(micro), watched_routing(policy.routers, watch):
                yield watch.add_balance
            self._totals.append(watch.totals())
        elif policy.router_coefficient:
            with balancing_losses(policy.model) as losses:
                yield lambda loss: loss + losses[0] * (policy.router_coefficient / self._fixed_passes)
            self._totals.append(losses[0].detach() * losses[0].new_tensor([1, 0, 0]) / self._fixed_passes)
        else:
            yield lambda loss: loss

    def totals(self) -> np.ndarray:
        """This rank's part of the balancing loss, of the replayed routes that would flip, and of all replayed ones."""
        return torch.stack(self._totals).cpu().double().sum(0).numpy() if self._totals else np.zeros(3)

    def _count(self, micro: MicroBatch) -> np.ndarray:
        routers, tokens = self._policy.routers, micro.routed
        assert routers
        assert tokens
        routes = tokens.routes
        if routes is None or not tokens.complete:
            with recorded_routes(routers) as passes:
                self._policy.scores(micro)
            [routes] = passes
        experts = routes.flatten(1).long()
        hits = tokens.weights.new_zeros((len(routes), routers.gating.experts))
        hits.scatter_add_(1, experts, tokens.weights[:, None].expand_as(experts))
        return hits.long().sum(0).cpu().numpy()


def router_metrics(totals: Sequence[np.ndarray], coefficient: float) -> Metrics:
    balance, flipped, replayed = np.sum(totals, 0).tolist()
    metrics = {"aux_loss": balance} if coefficient else {}
    if replayed:
        metrics["sampling/flipped_routes"] = flipped / replayed
    return metrics


class _Watch:
    """Sees each router of one pass, a second time if its layer is checkpointed."""

    def __init__(self, tokens: RoutedTokens, costs: Tensor | None, coefficient: float) -> None:
        self._weights = tokens.weights
        self._replayed = tokens.weights * tokens.known
        self._costs = costs
        self._coefficient = coefficient
        self._balances: dict[int, Tensor] = {}
        self._flipped: dict[int, Tensor] = {}
        self._loss_gradient: Tensor | None = None  # 1, unless the loss is scaled

    def __call__(self, router: int, logits: Tensor, gates: Tensor, indices: Tensor) -> Tensor:
        seen = logits.detach()
        outbid = seen.scatter(1, indices, -torch.inf).amax(1) > seen.gather(1, indices).amin(1)
        self._flipped[router] = (self._replayed * outbid).sum()
        if self._costs is None:
            return gates
        self._balances[router] = (_probabilities(seen) * self._costs).sum(1).mul(self._weights).sum()
        return _WithGradient.apply(gates, logits, self._balance_gradient)

    def add_balance(self, loss: Tensor) -> Tensor:
        if not self._balances:
            return loss
        loss = loss + self._coefficient * _total(self._balances)
        if loss.requires_grad:
            loss.register_hook(self._keep_gradient)
        return loss

    def totals(self) -> Tensor:
        flipped = _total(self._flipped)
        balance = _total(self._balances).float() if self._balances else torch.zeros_like(flipped)
        return torch.stack([balance, flipped, self._replayed.sum() * len(self._flipped)])

    def _keep_gradient(self, gradient: Tensor) -> None:
        self._loss_gradient = gradient

    def _balance_gradient(self, logits: Tensor) -> Tensor:
        assert self._costs is not None
        assert self._loss_gradient is not None
        probabilities = _probabilities(logits)
        mean_cost = (probabilities * self._costs).sum(1, keepdim=True)
        weights = self._weights[:, None] * (self._coefficient * self._loss_gradient)
        return probabilities * (self._costs - mean_cost) * weights


class _WithGradient(torch.autograd.Function):
    """Hands the gates on, and gives the logits a gradient when the backward pass comes by.

    A term that left the layer as a tensor would get no gradient under reentrant checkpointing.
    """

    @staticmethod
    def forward(ctx: Any, gates: Tensor, logits: Tensor, gradient_of: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.gradient_of = gradient_of
        return gates.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        [logits] = ctx.saved_tensors
        return grad, ctx.gradient_of(logits).to(logits.dtype), None


def _probabilities(logits: Tensor) -> Tensor:
    return logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))


def _total(by_router: dict[int, Tensor]) -> Tensor:
    return torch.stack(list(by_router.values())).sum()

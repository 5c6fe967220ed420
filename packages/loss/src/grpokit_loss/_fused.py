"""Hidden states to the loss and its gradients in one sweep, with three matmuls a chunk.

A token's gradient is a scalar, which the objective gives, times the gradient of its log-prob, which does not depend on
the objective. The [C, V] buffer holds only the latter, and the scalars go on the [C, H] side of each matmul. So the
vocabulary is swept once, and a token's tiny weight never meets the buffer's low precision.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_loss._batch import LossOutput, Tokens, masked
from grpokit_loss._head import Head
from grpokit_loss._objective import Objective
from grpokit_loss._projection import Plan, Projection, wide_matmul
from grpokit_loss._terms import Terms, summarise, token_terms


def fused_loss(
    hidden: Tensor, head: Head, tokens: Tokens, objective: Objective, plan: Plan, chunks: Sequence[slice]
) -> LossOutput:
    gradients = _Gradients(hidden, head, plan)
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        projection = Projection(head.weight, head.bias, plan.dtype, chunks)
        results = [
            _add_chunk(hidden[chunk], chunk, tokens[chunk], objective, projection, gradients) for chunk in chunks
        ]
        columns: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in zip(*results, strict=True)]
        logprobs, entropy, *terms = columns
        output = summarise(Terms(*terms), logprobs, entropy, tokens)
    loss = _Deliver.apply(hidden, head.weight, head.bias, output.loss, gradients)
    return replace(output, loss=loss)


class _Gradients:
    """The gradients of the loss, kept in full range until the upstream gradient arrives."""

    def __init__(self, hidden: Tensor, head: Head, plan: Plan) -> None:
        self.plan = plan
        self.dtypes = [x.dtype if x is not None and x.requires_grad else None for x in (hidden, head.weight, head.bias)]
        dtype = torch.float32 if hidden.dtype == torch.float16 else hidden.dtype
        self.hidden = hidden.new_empty(hidden.shape, dtype=dtype) if hidden.requires_grad else None
        self.weight: Tensor | None = None  # [V, H], in multiples of `unit`
        self.bias: Tensor | None = None  # [V, 1], likewise
        self.unit: Tensor | None = None

    def add_head(self, buffer: Tensor, states: Tensor, scalars: Tensor) -> None:
        _, weight_dtype, bias_dtype = self.dtypes
        if buffer.dtype == torch.float16 and len(scalars):
            scalars = scalars / self._grow_unit(scalars.abs().max())
        if weight_dtype is not None:
            self.weight = wide_matmul(buffer.T, self.plan.backend.weigh(states, scalars), self.weight)
        if bias_dtype is not None:
            self.bias = wide_matmul(buffer.T, scalars.to(buffer.dtype), self.bias)

    def _grow_unit(self, largest: Tensor) -> Tensor:
        """Count in multiples of the largest scalar so far, so that fp16 operands neither underflow nor overflow."""
        unit = largest.clamp(min=1e-30) if self.unit is None else torch.maximum(largest, self.unit)
        for total in (self.weight, self.bias):
            if total is not None and self.unit is not None:
                total.mul_(self.unit / unit)
        self.unit = unit
        return unit

    def scaled(self, upstream: Tensor) -> list[Tensor | None]:
        for_head = upstream if self.unit is None else upstream * self.unit
        sums = (self.hidden, self.weight, None if self.bias is None else self.bias[:, 0])
        return [
            None if total is None or dtype is None else self.plan.backend.rescale(total, factor, dtype)
            for total, factor, dtype in zip(sums, (upstream, for_head, for_head), self.dtypes, strict=True)
        ]


def _add_chunk(
    hidden: Tensor, chunk: slice, tokens: Tokens, objective: Objective, projection: Projection, gradients: _Gradients
) -> tuple[Tensor | None, ...]:
    """Add one chunk to `gradients`, and return its log-probs, entropy and `Terms`."""
    plan = gradients.plan
    states = masked(hidden, tokens.mask).to(plan.dtype)
    buffer, statistics, factor = projection.linearized(states, tokens.ids, plan)
    # Queued before the objective, this matmul keeps a GPU busy while the host issues the objective's small operations.
    direction = None if gradients.hidden is None else wide_matmul(buffer, projection.weight)

    logprobs = masked(statistics.logprobs, tokens.mask)
    with torch.enable_grad():
        leaf = logprobs.detach().requires_grad_()
        terms = token_terms(leaf, statistics.entropy, tokens, objective)
    (slopes,) = torch.autograd.grad(terms.loss, leaf, tokens.weights)
    scalars = (masked(slopes, tokens.mask) * factor)[:, None]

    if gradients.hidden is not None and direction is not None:
        torch.mul(direction, scalars, out=gradients.hidden[chunk])
    gradients.add_head(buffer, states, scalars)
    return logprobs, statistics.entropy, terms.loss.detach(), *terms[1:]


class _Deliver(torch.autograd.Function):
    """Joins a finished loss to the graph, with gradients that are already known."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: Tensor, gradients: _Gradients
    ) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # The [V, H] accumulator is handed over or freed here, even if the caller keeps the loss.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("grpo_loss hands over its gradients once. Call it again for a second backward pass.")
        return *gradients.scaled(upstream), None, None

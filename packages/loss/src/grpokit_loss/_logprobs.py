"""Log-probs and entropy, differentiable in both, from hidden states or from logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_loss._errors import check_vector
from grpokit_loss._head import Head
from grpokit_loss._projection import Plan, Projection, default_chunk_size, even_chunks, wide_matmul
from grpokit_loss._softmax import Backend, Statistics, Transform, pick_backend


class TokenLogprobs(NamedTuple):
    logprobs: Tensor  # [N]
    entropy: Tensor  # [N]


def token_logprobs(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    *,
    temperature: float = 1.0,
    backend: str = "auto",
    chunk_size: int | None = None,
) -> TokenLogprobs:
    """Score `token_ids[n]` from `hidden[n]`, holding the logits of only `chunk_size` tokens at a time.

    The backward pass computes the logits again.
    """
    plan = Plan.of(hidden, head, temperature, backend, chunk_size)
    ids = _checked_ids(token_ids, hidden, "hidden")
    return TokenLogprobs(*_FromHidden.apply(hidden, head.weight, head.bias, ids, plan))


def logprobs_from_logits(
    logits: Tensor, token_ids: Tensor, *, temperature: float = 1.0, backend: str = "auto"
) -> TokenLogprobs:
    """Score `token_ids[n]` from `logits[n]`, with no fp32 copy of the [N, V] logits."""
    check_logits(logits)
    ids = _checked_ids(token_ids, logits, "logits")
    chosen = pick_backend(backend, logits.device, logits.dtype)
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    return TokenLogprobs(*_FromLogits.apply(logits, ids, chosen, Transform(temperature)))


def check_logits(logits: Tensor) -> None:
    if logits.ndim != 2:
        raise ValueError(f"logits has shape {list(logits.shape)}. Pass [tokens, vocabulary size], without padding.")


def _checked_ids(token_ids: Tensor, source: Tensor, name: str) -> Tensor:
    check_vector("token_ids", token_ids, len(source), f"row of {name}")
    if token_ids.is_floating_point():
        raise TypeError(f"token_ids has dtype {token_ids.dtype}. Pass integers.")
    return token_ids.to(source.device, torch.int64).contiguous()


def _joined(parts: Sequence[Statistics]) -> Statistics:
    return Statistics(*map(torch.cat, zip(*parts, strict=True)))


def _cut(
    statistics: Sequence[Tensor], grad_logprob: Tensor | None, grad_entropy: Tensor | None, chunk: slice
) -> tuple[Statistics, tuple[Tensor, Tensor | None]]:
    """One chunk's statistics and upstream gradients."""
    part = Statistics(*(values[chunk] for values in statistics))
    first = torch.zeros_like(part.logprobs) if grad_logprob is None else grad_logprob[chunk].contiguous()
    return part, (first, None if grad_entropy is None else grad_entropy[chunk].contiguous())


class _FromHidden(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        chunks = even_chunks(len(ids), plan.chunk_size)
        with torch.autocast(hidden.device.type, enabled=False):
            projection = Projection(weight, bias, plan.dtype, chunks)
            parts = [
                plan.backend.reduce(projection.logits(hidden[chunk].to(plan.dtype)), ids[chunk], plan.transform)
                for chunk in chunks
            ]
        statistics = _joined(parts)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, projection.weight, projection.bias, ids, *statistics)
        return statistics.logprobs, statistics.entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprob: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, ids, *statistics = ctx.saved_tensors
        plan: Plan = ctx.plan
        chunks = even_chunks(len(ids), plan.chunk_size)
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        grad_weight = grad_bias = None
        with torch.autocast(hidden.device.type, enabled=False):
            projection = Projection(weight, bias, plan.dtype, chunks)
            for chunk in chunks:
                states = hidden[chunk].to(plan.dtype)
                buffer = projection.logits(states)
                part, upstream = _cut(statistics, grad_logprob, grad_entropy, chunk)
                plan.backend.gradient(buffer, ids[chunk], plan.transform, part, upstream, buffer)
                if grad_hidden is not None:
                    grad_hidden[chunk] = wide_matmul(buffer, weight)
                if ctx.needs_input_grad[1]:
                    grad_weight = wide_matmul(buffer.T, states, grad_weight)
                if ctx.needs_input_grad[2]:
                    grad_bias = wide_matmul(buffer.T, states.new_ones(len(states), 1), grad_bias)
        # Autograd casts these to the parameters' dtypes, after the buffer is gone.
        return grad_hidden, grad_weight, None if grad_bias is None else grad_bias[:, 0], None, None


class _FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, ids: Tensor, backend: Backend, transform: Transform) -> tuple[Tensor, Tensor]:
        chunks = even_chunks(len(ids), default_chunk_size(backend, logits.shape[1]))
        statistics = _joined([backend.reduce(logits[chunk], ids[chunk], transform) for chunk in chunks])
        ctx.backend, ctx.transform, ctx.chunks = backend, transform, chunks
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, ids, *statistics)
        return statistics.logprobs, statistics.entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprob: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, ids, *statistics = ctx.saved_tensors
        grad = logits.new_empty(logits.shape)
        for chunk in ctx.chunks:
            part, upstream = _cut(statistics, grad_logprob, grad_entropy, chunk)
            ctx.backend.gradient(logits[chunk], ids[chunk], ctx.transform, part, upstream, grad[chunk])
        return grad, None, None, None

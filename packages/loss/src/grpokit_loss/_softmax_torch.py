"""The `Backend` in plain torch, for every device and dtype."""

import torch
from torch import Tensor

from grpokit_loss._softmax import FP16_LIFT, Statistics, Transform, wide


def chunk_elements() -> int:
    return 2**25


def reduce(logits: Tensor, ids: Tensor, transform: Transform) -> Statistics:
    return _softmax(_scores(logits, transform)[0], ids)[0]


def linearize_(logits: Tensor, ids: Tensor, transform: Transform) -> tuple[Statistics, Tensor]:
    scores, bend = _scores(logits, transform)
    statistics, probs = _softmax(scores, ids, out=logits if logits.dtype == scores.dtype else None)
    probs.scatter_(1, ids[:, None], statistics.logprobs.expm1()[:, None])
    if bend is not None:
        probs.mul_(bend)
    lift = FP16_LIFT if logits.dtype == torch.float16 else 1.0
    if probs is not logits:
        torch.mul(probs, lift, out=logits)
    return statistics, torch.full_like(statistics.logprobs, -transform.slope / lift)


def fused_matmul(states: Tensor, weight: Tensor, transform: Transform) -> None:
    """torch has none."""


def gradient(
    logits: Tensor,
    ids: Tensor,
    transform: Transform,
    statistics: Statistics,
    upstream: tuple[Tensor, Tensor | None],
    out: Tensor,
) -> None:
    scores, bend = _scores(logits, transform)
    logprobs = scores.log_softmax(1)
    grad_logprob = upstream[0][:, None] * transform.slope
    unused = grad_logprob == 0
    if upstream[1] is None:
        result = logprobs.exp_().mul_(-grad_logprob)
    else:
        grad_entropy = upstream[1][:, None] * transform.slope
        unused &= grad_entropy == 0
        result = logprobs.exp()
        # Dividing out the rounding in the probabilities' sum keeps each row's gradient summing to 0.
        entropy = statistics.entropy[:, None] / result.sum(1, keepdim=True)
        result.mul_(_finite_(logprobs).add_(entropy).mul_(-grad_entropy).sub_(grad_logprob))
    result.scatter_add_(1, ids[:, None], grad_logprob)
    if bend is not None:
        result.mul_(bend)
    out.copy_(result.masked_fill_(unused, 0))


def weigh(states: Tensor, scalars: Tensor) -> Tensor:
    return torch.mul(states, scalars, out=torch.empty_like(states))


def rescale(values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    # On a CPU, looking at the factor is free and saves a pass over [V, H].
    if not (factor.device.type == "cpu" and factor == 1):
        values.mul_(factor)
    return values.to(dtype)


def _scores(logits: Tensor, transform: Transform) -> tuple[Tensor, Tensor | None]:
    """The input of the softmax, which may be `logits` itself, and the derivative of the cap's tanh."""
    scores = logits.to(wide(logits.dtype))
    if transform.softcap is None:
        return (scores if transform.slope == 1 else scores * transform.slope), None
    squashed = (scores * (transform.scale / transform.softcap)).tanh_()
    return squashed * (transform.softcap / transform.temperature), squashed.square_().neg_().add_(1)


def _softmax(scores: Tensor, ids: Tensor, out: Tensor | None = None) -> tuple[Statistics, Tensor]:
    logprobs = scores.log_softmax(1)
    chosen = logprobs.gather(1, ids[:, None])[:, 0]
    logsumexp = scores.gather(1, ids[:, None])[:, 0] - chosen
    probs = torch.exp(logprobs, out=out)
    return Statistics(chosen, -_finite_(logprobs).mul_(probs).sum(1), logsumexp), probs


def _finite_(logprobs: Tensor) -> Tensor:
    """A forbidden token has probability 0 and log-prob -inf, and their product must be 0."""
    return logprobs.clamp_(min=-1e4)

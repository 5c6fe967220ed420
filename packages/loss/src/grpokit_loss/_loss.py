"""The loss of a micro-batch, from hidden states or from logits."""

import torch
from torch import Tensor

from grpokit_loss._batch import LossBatch, LossOutput, Tokens, masked
from grpokit_loss._errors import check_vector
from grpokit_loss._fused import fused_loss
from grpokit_loss._head import Head
from grpokit_loss._logprobs import TokenLogprobs, check_logits, logprobs_from_logits, token_logprobs
from grpokit_loss._objective import Objective
from grpokit_loss._projection import Plan, even_chunks, whole_row_chunks
from grpokit_loss._softmax import wide
from grpokit_loss._terms import needs_whole_rows, summarise, token_terms


def grpo_loss(
    hidden: Tensor,
    head: Head,
    batch: LossBatch,
    objective: Objective,
    *,
    temperature: float = 1.0,
    backend: str = "auto",
    chunk_size: int | None = None,
) -> LossOutput:
    """The loss of `batch`, where `hidden[n]` predicts `batch.token_ids[n]`.

    Only `chunk_size` tokens' logits exist at a time. The gradients are computed during this call, and the backward
    pass scales them and hands them over.
    """
    plan = Plan.of(hidden, head, temperature, backend, chunk_size)
    check_vector("token_ids", batch.token_ids, len(hidden), "row of hidden")
    tokens = Tokens.of(batch, hidden.device, wide(plan.dtype))
    whole_rows = needs_whole_rows(tokens, objective)
    trains = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (hidden, head.weight, head.bias)
    )
    # One sweep leaves the gradient of the log-probs alone, and it sees one chunk at a time.
    if trains and not batch.entropy_bonus and not (whole_rows and max(batch.lengths, default=0) > plan.chunk_size):
        if whole_rows:
            chunks = whole_row_chunks(batch.lengths, plan.chunk_size)
        else:
            chunks = even_chunks(len(hidden), plan.chunk_size)
        return fused_loss(hidden, head, tokens, objective, plan, chunks)
    states = masked(hidden, tokens.mask)
    scores = token_logprobs(states, head, tokens.ids, temperature=temperature, backend=backend, chunk_size=chunk_size)
    return loss_from_scores(scores, tokens, objective)


def loss_from_logits(
    logits: Tensor, batch: LossBatch, objective: Objective, *, temperature: float = 1.0, backend: str = "auto"
) -> LossOutput:
    """The same loss from a model's own logits, where `logits[n]` predicts `batch.token_ids[n]`."""
    check_logits(logits)
    tokens = Tokens.of(batch, logits.device, wide(logits.dtype))
    scores = logprobs_from_logits(logits, tokens.ids, temperature=temperature, backend=backend)
    return loss_from_scores(scores, tokens, objective)


def loss_from_scores(scores: TokenLogprobs, tokens: Tokens, objective: Objective) -> LossOutput:
    logprobs = masked(scores.logprobs, tokens.mask)
    return summarise(token_terms(logprobs, scores.entropy, tokens, objective), logprobs, scores.entropy, tokens)

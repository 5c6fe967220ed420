"""The one definition of each loss, in plain torch on per-token log-probs.

A loss type is a policy term and a normaliser. The fused head differentiates the term with autograd, so adding one
touches no kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from grpokit_loss._batch import LossOutput, Tokens, masked
from grpokit_loss._errors import check_choice, check_count, check_number

# An old or reference log-prob counts as at most this far from the policy's, in the direction that overflows exp().
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Which loss to compute. `epsilon_high` defaults to `epsilon_low`; `delta` caps the unclipped ratio."""

    loss_type: str = "dapo"
    epsilon_low: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    beta: float = 0.0
    importance_sampling_level: str = "token"
    use_bias_correction_kl: bool = True
    max_completion_length: int | None = None

    def __post_init__(self) -> None:
        check_choice("loss_type", self.loss_type, LOSS_TYPES)
        check_choice("importance_sampling_level", self.importance_sampling_level, ("token", "sequence"))
        check_number("epsilon_low", self.epsilon_low, zero=True)
        check_number("beta", self.beta, zero=True)
        if self.epsilon_high is not None:
            check_number("epsilon_high", self.epsilon_high, zero=True)
        if self.delta is not None:
            check_number("delta", self.delta)
        if not isinstance(self.use_bias_correction_kl, bool):
            raise TypeError(f"use_bias_correction_kl={self.use_bias_correction_kl!r} is not valid. Use True or False.")
        if self.max_completion_length is not None:
            check_count("max_completion_length", self.max_completion_length)
        elif self.loss_type == "dr_grpo":
            raise ValueError("loss_type='dr_grpo' divides by max_completion_length, which is None. Set it.")


class Terms(NamedTuple):
    """Per-token results, each [N]."""

    loss: Tensor  # before weighting
    kl: Tensor | None
    clipped_low: Tensor
    clipped_high: Tensor


def token_terms(policy_logprobs: Tensor, tokens: Tokens, objective: Objective) -> Terms:
    """Each token's loss. `policy_logprobs` must be 0 in masked slots."""
    ratio = log_ratio(policy_logprobs, tokens, objective).exp()
    loss, low, high = LOSS_TYPES[objective.loss_type].policy_term(ratio, tokens, objective)
    if not objective.beta:
        return Terms(loss, None, low, high)
    kl = _kl(policy_logprobs, tokens, objective)
    return Terms(loss.add(kl, alpha=objective.beta), kl.detach(), low, high)


def summarise(terms: Terms, policy_logprobs: Tensor, entropy: Tensor, tokens: Tokens) -> LossOutput:
    return LossOutput(
        loss=(terms.loss * tokens.weights).sum(),
        policy_logprobs=policy_logprobs.detach(),
        entropy=masked(entropy.detach(), tokens.mask),
        kl=terms.kl,
        clipped_low=terms.clipped_low,
        clipped_high=terms.clipped_high,
    )


def needs_whole_rows(tokens: Tokens, objective: Objective) -> bool:
    # On-policy every ratio is 1, and a row's tokens share one weight and advantage, so both levels give one gradient.
    return objective.importance_sampling_level == "sequence" and tokens.old_logprobs is not None


def log_ratio(policy_logprobs: Tensor, tokens: Tokens, objective: Objective) -> Tensor:
    if tokens.old_logprobs is None:
        return policy_logprobs - policy_logprobs.detach()
    gap = policy_logprobs - tokens.old_logprobs
    if needs_whole_rows(tokens, objective):
        gap = tokens.row_mean(gap)
    return gap.detach().clamp(max=MAX_LOG_RATIO) + (gap - gap.detach())


def clip_range(objective: Objective) -> tuple[float, float]:
    epsilon_high = objective.epsilon_low if objective.epsilon_high is None else objective.epsilon_high
    return 1 - objective.epsilon_low, 1 + epsilon_high


def _clipped_term(ratio: Tensor, tokens: Tokens, objective: Objective) -> tuple[Tensor, Tensor, Tensor]:
    advantages = tokens.advantages
    if tokens.old_logprobs is None and objective.delta is None:
        # A ratio of 1 is never clipped, and the fused head pays for every launch here once a chunk.
        never = torch.zeros_like(ratio, dtype=torch.bool)
        return ratio * -advantages, never, never
    low, high = clip_range(objective)
    capped = ratio if objective.delta is None else ratio.clamp(max=objective.delta)
    plain, clipped = capped * advantages, ratio.clamp(low, high) * advantages
    loss = -torch.where(clipped < plain, clipped, plain)
    return loss, (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)


def _kl(policy_logprobs: Tensor, tokens: Tokens, objective: Objective) -> Tensor:
    """The k3 estimator exp(y) - y - 1 with y = ref - policy, times the token ratio under bias correction."""
    if tokens.ref_logprobs is None:
        raise ValueError(f"beta={objective.beta} needs the batch's ref_logprobs, which is None. Pass them, or beta=0.")
    fixed = policy_logprobs.detach()
    ref = torch.minimum(tokens.ref_logprobs, fixed + MAX_LOG_RATIO)
    gap = ref - policy_logprobs
    if not objective.use_bias_correction_kl:
        return gap.expm1() - gap
    old = fixed if tokens.old_logprobs is None else torch.maximum(tokens.old_logprobs, fixed - MAX_LOG_RATIO)
    step = policy_logprobs - old
    # Multiplied out, exp(y) x ratio is a constant. As a product, its gradient is two huge terms that must cancel.
    return (ref - old).expm1() - step.expm1() - gap * step.exp()


def _per_row(counts: Tensor, objective: Objective) -> Tensor:
    return counts.clamp(min=1) * len(counts)


def _per_token(counts: Tensor, objective: Objective) -> Tensor:
    return counts.sum().clamp(min=1)


def _per_slot(counts: Tensor, objective: Objective) -> Tensor:
    assert objective.max_completion_length is not None
    return counts.new_full((), len(counts) * objective.max_completion_length)


class LossType(NamedTuple):
    policy_term: Callable[[Tensor, Tokens, Objective], tuple[Tensor, Tensor, Tensor]]  # loss, clipped low and high
    divisor: Callable[[Tensor, Objective], Tensor]  # from the whole step's token counts


LOSS_TYPES = {
    "dapo": LossType(_clipped_term, _per_token),
    "grpo": LossType(_clipped_term, _per_row),
    "dr_grpo": LossType(_clipped_term, _per_slot),
    "bnpo": LossType(_clipped_term, _per_token),
}


def row_weights(
    token_counts: Tensor | Sequence[int], objective: Objective, *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The weight of each token of each row, given the number of trained tokens in every row of an optimizer step.

    With these weights the step's loss is a plain sum, however its rows are split into micro-batches or over ranks.
    """
    counts = torch.as_tensor(token_counts)
    if counts.ndim != 1:
        raise ValueError(f"token_counts has shape {list(counts.shape)}. Pass one count for each row of the step.")
    if (counts < 0).any():
        raise ValueError(f"token_counts holds {counts.min().item()}. Pass counts of 0 or more.")
    return (counts > 0).to(dtype) / LOSS_TYPES[objective.loss_type].divisor(counts.long(), objective).to(dtype)

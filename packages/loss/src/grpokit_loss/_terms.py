"""The one definition of each loss, in plain torch on per-token log-probs.

The fused head differentiates these terms with autograd, so adding one touches no kernel.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from grpokit_loss._batch import LossOutput, PolicyTokens, Tokens, masked
from grpokit_loss._objective import Objective, clip_range, term_name

# An old or reference log-prob counts as at most this far from the policy's, in the direction that overflows exp().
MAX_LOG_RATIO = 20.0
_VESPO_FLOOR = math.log(1e-8)


class Terms(NamedTuple):
    """Per-token results, each [N], as in `LossOutput`."""

    loss: Tensor  # before weighting
    clipped_low: Tensor
    clipped_high: Tensor
    kl: Tensor | None = None
    vespo_weight: Tensor | None = None
    sampler_ratio: Tensor | None = None
    sampler_weight: Tensor | None = None


def token_terms(policy_logprobs: Tensor, entropy: Tensor, tokens: Tokens, objective: Objective) -> Terms:
    """Each token's loss. `policy_logprobs` must be 0 in masked slots."""
    ratio = log_ratio(policy_logprobs, tokens, objective).exp()
    values = PolicyTokens(policy_logprobs, ratio, tokens.advantages, entropy.detach(), tokens)
    raw, correction = _sampler_correction(values, objective)
    if term_name(objective) == "vespo":
        terms = _vespo(values, objective, correction)
    else:
        terms = _POLICY_TERMS[term_name(objective)](values, objective)
        if correction is not None:
            terms = terms._replace(loss=terms.loss * correction)
    loss, kl = masked(masked(terms.loss, tokens.policy_mask), _off_policy_mask(values, objective)), None
    if objective.beta:
        kl = _kl(policy_logprobs, tokens, objective)
        loss, kl = loss.add(kl, alpha=objective.beta), kl.detach()
    return terms._replace(loss=loss, kl=kl, sampler_ratio=raw, sampler_weight=correction)


def summarise(terms: Terms, policy_logprobs: Tensor, entropy: Tensor, tokens: Tokens) -> LossOutput:
    entropy, loss = masked(entropy, tokens.mask), (terms.loss * tokens.weights).sum()
    if tokens.entropy_bonus:
        loss = loss - tokens.entropy_bonus * masked(entropy, tokens.policy_mask).sum()
    return LossOutput(
        **terms._asdict() | {"loss": loss}, policy_logprobs=policy_logprobs.detach(), entropy=entropy.detach()
    )


def needs_whole_rows(tokens: Tokens, objective: Objective) -> bool:
    """Whether a token's gradient depends on the other tokens of its row."""
    drifted = tokens.old_logprobs is not None or tokens.sampler_logprobs is not None
    by_row = term_name(objective) == "vespo" or objective.off_policy_mask_threshold is not None
    by_row |= str(objective.sampler_correction).startswith("sequence")
    return (drifted and by_row) or term_name(objective) == "custom" or _shares_ratio(tokens, objective)


def log_ratio(policy_logprobs: Tensor, tokens: Tokens, objective: Objective) -> Tensor:
    gap = policy_logprobs - (policy_logprobs.detach() if tokens.old_logprobs is None else tokens.old_logprobs)
    if _shares_ratio(tokens, objective):
        gap = tokens.row_mean(gap)
    return gap if tokens.old_logprobs is None else gap.detach().clamp(max=MAX_LOG_RATIO) + (gap - gap.detach())


def _shares_ratio(tokens: Tokens, objective: Objective) -> bool:
    # On-policy every ratio is 1, so while a row's tokens have one coefficient, both levels give one gradient.
    uneven = (tokens.old_logprobs, tokens.policy_mask, objective.sampler_correction, objective.policy_loss_func)
    return objective.importance_sampling_level == "sequence" and any(cause is not None for cause in uneven)


def _clipped(values: PolicyTokens, objective: Objective) -> Terms:
    ratio, advantages = values.ratio, values.advantages
    if values._tokens.old_logprobs is None and objective.delta is None:
        # A ratio of 1 is never clipped, and the fused head pays for every launch here once a chunk.
        return _never_clipped(ratio * -advantages)
    low, high = clip_range(objective)
    capped = ratio if objective.delta is None else ratio.clamp(max=objective.delta)
    plain, clipped = capped * advantages, ratio.clamp(low, high) * advantages
    loss = -torch.where(clipped < plain, clipped, plain)
    return Terms(loss, (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0))


def _cispo(values: PolicyTokens, objective: Objective) -> Terms:
    cap, ratio = clip_range(objective)[1], values.ratio.detach()
    terms = _never_clipped(-ratio.clamp(max=cap) * values.advantages * values.policy_logprobs)
    return terms._replace(clipped_high=(ratio > cap) & (values.advantages > 0))


def _sapo(values: PolicyTokens, objective: Objective) -> Terms:
    tau = _either(values.advantages > 0, objective.sapo_temperature_pos, objective.sapo_temperature_neg, values.ratio)
    return _never_clipped(-values.advantages * 4 / tau * torch.sigmoid(tau * (values.ratio - 1)))


def _vespo(values: PolicyTokens, objective: Objective, correction: Tensor | None) -> Terms:
    kept = None if correction is None else correction > 0
    gaps = (values.policy_logprobs.detach() - values.old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    if correction is not None:
        gaps = masked(gaps + correction.log().clamp(_VESPO_FLOOR, MAX_LOG_RATIO), kept)
    log_weight, gains = values.row_sum(gaps).clamp(_VESPO_FLOOR, MAX_LOG_RATIO), values.advantages >= 0
    power = _either(gains, objective.vespo_k_pos, objective.vespo_k_neg, gaps)
    decay = _either(gains, objective.vespo_lambda_pos, objective.vespo_lambda_neg, gaps).clamp(min=1e-4)
    weight = (power * log_weight - decay * log_weight.expm1()).exp().nan_to_num(posinf=0.0)
    terms = _never_clipped(masked(-weight * values.advantages * values.policy_logprobs, kept))
    return terms._replace(vespo_weight=masked(weight, values._tokens.mask))


def _custom(values: PolicyTokens, objective: Objective) -> Terms:
    assert objective.policy_loss_func is not None
    loss, count = objective.policy_loss_func(values), len(values.ratio)
    if not isinstance(loss, Tensor) or loss.shape != (count,):
        got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ValueError(f"policy_loss_func returned {got} for {count} tokens. Return one loss per token, unreduced.")
    if values.ratio.requires_grad and not loss.requires_grad:
        raise ValueError("policy_loss_func's result has no gradient. Compute it from `ratio` or `policy_logprobs`.")
    return _never_clipped(masked(loss.to(values.ratio.dtype), values._tokens.mask))


_POLICY_TERMS = {"clipped": _clipped, "cispo": _cispo, "sapo": _sapo, "custom": _custom}


def _never_clipped(loss: Tensor) -> Terms:
    never = torch.zeros_like(loss, dtype=torch.bool)
    return Terms(loss, never, never)


def _either(condition: Tensor, yes: float, no: float, like: Tensor) -> Tensor:
    """`torch.where` on two numbers would round them to fp32."""
    return torch.full_like(like, no).masked_fill(condition, yes)


def _sampler_correction(values: PolicyTokens, objective: Objective) -> tuple[Tensor | None, Tensor | None]:
    """The ratio of the old policy to the sampler, and the weight that it gives the policy term."""
    if (mode := objective.sampler_correction) is None:
        return None, None
    if values.sampler_logprobs is None:
        raise ValueError(f"sampler_correction={mode!r} needs the batch's sampler_logprobs, which is None. Pass them.")
    gaps = _known(values.old_logprobs - values.sampler_logprobs)
    ratio = (values.row_sum(gaps) if mode.startswith("sequence") else gaps).clamp(max=MAX_LOG_RATIO).exp()
    bounded = ratio.clamp(objective.sampler_clip_min or 0.0, objective.sampler_clip_max)
    weight = bounded if mode.endswith("truncate") else masked(ratio, bounded == ratio)
    return masked(ratio, values._tokens.mask), masked(weight, values._tokens.mask)


def _off_policy_mask(values: PolicyTokens, objective: Objective) -> Tensor | None:
    """False on rows with a negative advantage that the policy has already moved far away from."""
    if objective.off_policy_mask_threshold is None:
        return None
    sampled = values.old_logprobs if values.sampler_logprobs is None else values.sampler_logprobs
    drift = values.row_mean(_known(sampled - values.policy_logprobs.detach()))
    return (values.advantages >= 0) | (drift <= objective.off_policy_mask_threshold)


def _known(gaps: Tensor) -> Tensor:
    """A sampler may give NaN for a token that it could not score."""
    return gaps.nan_to_num(0.0, posinf=1e4, neginf=-1e4)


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

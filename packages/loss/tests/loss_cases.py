"""Random problems, and the fp64 reference that every backend must match."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

import grpokit_loss as gl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATHS = ["torch", "triton", "logits-torch", "logits-triton", "liger"]


@dataclass(frozen=True)
class Case:
    hidden: torch.Tensor
    head: gl.Head
    batch: gl.LossBatch
    objective: gl.Objective
    temperature: float

    @property
    def leaves(self):
        return [x for x in (self.hidden, self.head.weight, self.head.bias) if x is not None and x.requires_grad]

    def with_batch(self, **changes):
        return replace(self, batch=replace(self.batch, **changes))

    def double(self):
        def widen(x):
            return None if x is None else x.detach().double().requires_grad_(x.requires_grad)

        head = replace(self.head, weight=widen(self.head.weight), bias=widen(self.head.bias))
        return replace(self, hidden=widen(self.hidden), head=head)


def make_case(
    lengths=(7, 1, 0, 19, 5),
    *,
    vocab=67,
    width=12,
    dtype=torch.float32,
    off_policy=True,
    mask=False,
    bias=False,
    softcap=None,
    logit_scale=1.0,
    temperature=1.0,
    spread=2.0,
    sampler=False,
    policy_mask=False,
    entropy_bonus=0.0,
    **objective,
):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE)

    count = sum(lengths)
    objective = gl.Objective(max_completion_length=32, **objective)
    hidden = normal(count, width).to(dtype).requires_grad_()
    weight = (normal(vocab, width) * spread / math.sqrt(width)).to(dtype).requires_grad_()
    head = gl.Head(weight, normal(vocab).to(dtype).requires_grad_() if bias else None, softcap, logit_scale)
    ids = torch.randint(vocab, (count,), generator=generator).to(DEVICE)
    keep = normal(count) > -0.6 if mask else None
    counts = [int(row.sum()) for row in keep.split(lengths)] if mask else lengths
    signs = torch.tensor([(-1.0) ** (row // 2 + row) for row in range(len(lengths))], device=DEVICE)
    advantages = signs * (0.3 + normal(len(lengths)).abs())
    weights = gl.row_weights(counts, objective, dtype=torch.float64).to(DEVICE)
    case = Case(hidden, head, gl.LossBatch(ids, lengths, advantages, weights, keep), objective, temperature)
    with torch.no_grad():
        logprobs = torch.cat(
            [
                scores_of(logits_of(part, case.double().head), part_ids, temperature)[0].float()
                for part, part_ids in zip(hidden.double().split(1024), ids.split(1024), strict=True)
            ]
        )
    drift = (0.3 * normal(len(lengths))).repeat_interleave(torch.tensor(lengths, device=DEVICE))
    case = case.with_batch(
        old_logprobs=logprobs + drift + 0.4 * normal(count) if off_policy else None,
        ref_logprobs=logprobs + 0.5 * normal(count) if objective.beta else None,
    )
    sampled = (logprobs + 0.5 * normal(count)).masked_fill(normal(count) > 1.2, torch.nan) if sampler else None
    chosen = normal(count) > 0 if policy_mask else None
    return case.with_batch(sampler_logprobs=sampled, policy_mask=chosen, entropy_bonus=entropy_bonus)


def logits_of(hidden, head):
    logits = torch.nn.functional.linear(hidden, head.weight, head.bias) * head.logit_scale
    return logits if head.softcap is None else head.softcap * torch.tanh(logits / head.softcap)


def scores_of(logits, ids, temperature):
    logprobs = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)


def sampler_weights(gap, objective):
    """The raw and the applied importance weights of one row."""
    raw = (gap.sum().expand_as(gap) if objective.sampler_correction.startswith("sequence") else gap).exp()
    low, high = objective.sampler_clip_min or 0, objective.sampler_clip_max or math.inf
    return raw, raw.clamp(low, high) if "truncate" in objective.sampler_correction else raw * (raw >= low) * (
        raw <= high
    )


def policy_term(now, gap, advantage, correction, objective):
    """One row's policy term, and what else `LossOutput` reports of it."""
    ratio = (gap.mean().expand_as(gap) if objective.importance_sampling_level == "sequence" else gap).exp()
    if objective.loss_type == "cispo":
        cap = objective.epsilon_high or 5
        capped = {"clipped_high": (ratio > cap) & (advantage > 0)}
        return -ratio.detach().clamp(max=cap) * advantage * now * correction, capped
    if objective.loss_type == "sapo":
        tau = objective.sapo_temperature_pos if advantage > 0 else objective.sapo_temperature_neg
        return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1)) * correction, {}
    if objective.loss_type == "vespo":
        sign = "pos" if advantage >= 0 else "neg"
        k, decay = (getattr(objective, f"vespo_{name}_{sign}") for name in ("k", "lambda"))
        u = (gap.detach().exp() * correction)[correction > 0].prod().clamp(min=1e-8)
        phi = u**k * torch.exp(decay * (1 - u))
        return -phi * advantage * now * (correction > 0), {"vespo_weight": phi}
    low = 1 - objective.epsilon_low
    high = 1 + (objective.epsilon_low if objective.epsilon_high is None else objective.epsilon_high)
    capped = ratio.clamp(max=objective.delta or math.inf)
    clips = {"clipped_low": (ratio < low) & (advantage < 0), "clipped_high": (ratio > high) & (advantage > 0)}
    return -torch.minimum(capped * advantage, ratio.clamp(low, high) * advantage) * correction, clips


def eager(case):
    """The textbook formulas, one row at a time, with their own normalisers."""
    batch, objective, rows = case.batch, case.objective, len(case.batch.lengths)
    logprobs, entropy = scores_of(logits_of(case.hidden, case.head), batch.token_ids, case.temperature)
    keep = torch.ones_like(batch.token_ids, dtype=torch.bool) if batch.mask is None else batch.mask
    chosen = keep if batch.policy_mask is None else keep & batch.policy_mask
    old = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs.to(logprobs.dtype)
    sampled = old if batch.sampler_logprobs is None else batch.sampler_logprobs
    loss = -batch.entropy_bonus * entropy[chosen].sum() if batch.entropy_bonus else 0
    reported = {"kl": None, "clipped_low": torch.zeros_like(keep), "clipped_high": torch.zeros_like(keep)}
    for row, places in enumerate(torch.arange(len(keep), device=DEVICE).split(batch.lengths)):
        at, advantage = places[keep[places]], batch.advantages[row].item()
        if not len(at):
            continue
        now, gap, correction, found = logprobs[at], logprobs[at] - old[at], torch.ones_like(old[at]), {}
        if objective.sampler_correction:
            raw, correction = sampler_weights((old - sampled)[at].nan_to_num(0), objective)
            found = {"sampler_ratio": raw, "sampler_weight": correction}
        terms, more = policy_term(now, gap, advantage, correction, objective)
        threshold = objective.off_policy_mask_threshold
        stale = threshold is not None and advantage < 0 and (sampled[at] - now).nansum() / len(at) > threshold
        terms = terms * chosen[at] * (not stale)
        if objective.beta:
            y = batch.ref_logprobs[at] - now
            k3 = (y.exp() - y - 1) * (gap.exp() if objective.use_bias_correction_kl else 1)
            terms, found["kl"] = terms + objective.beta * k3, k3.detach()
        for name, values in (found | more).items():
            if reported.get(name) is None:
                reported[name] = torch.zeros_like(old)
            reported[name][at] = values
        divisors = {"grpo": rows * len(at), "sapo": rows * len(at), "luspo": rows}
        divisors["dr_grpo"] = rows * objective.max_completion_length
        loss = loss + terms.sum() / divisors.get(objective.loss_type, keep.sum())
    return gl.LossOutput(loss, logprobs.detach() * keep, entropy.detach() * keep, **reported)


def reference(case):
    case = case.double()
    output = eager(case)
    return output, torch.autograd.grad(output.loss, case.leaves)


def compute(case, path, chunk_size=None):
    if "torch" not in path:
        pytest.importorskip("liger_kernel" if path == "liger" else "triton")
    arguments = (case.batch, case.objective)
    if path in ("auto", "torch", "triton"):
        options = {"temperature": case.temperature, "backend": path, "chunk_size": chunk_size}
        return gl.grpo_loss(case.hidden, case.head, *arguments, **options)
    logits = logits_of(case.hidden, case.head)
    if path == "liger":
        return gl.liger_grpo_loss(logits, *arguments, temperature=case.temperature)
    return gl.loss_from_logits(logits, *arguments, temperature=case.temperature, backend=path.removeprefix("logits-"))


def run(case, path, chunk_size=None, upstream=1.0):
    output = compute(case, path, chunk_size)
    return output, [grad.double() / upstream for grad in torch.autograd.grad(output.loss * upstream, case.leaves)]


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_all_close(actual, expected, tolerance=1e-5):
    errors = [error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(value < tolerance for value in errors), f"relative errors {errors}, allowed {tolerance}"


def assert_matches_reference(case, path, chunk_size=None, tolerance=1e-5):
    (output, grads), (expected, expected_grads) = run(case, path, chunk_size), reference(case)
    assert_all_close(grads, expected_grads, tolerance)
    for name, value in vars(expected).items():
        actual = getattr(output, name)
        torch.testing.assert_close(actual, value, rtol=tolerance, atol=tolerance, check_dtype=False)
        assert actual is None or actual.requires_grad == (name == "loss")

"""Samples against the distribution that transformers' own processors define. Seeds are fixed, so nothing is flaky."""

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from tiny_models import PROMPTS, VOCAB, build, plain_logits
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from grpokit_generation import Sampler, SamplingConfig
from grpokit_generation.draws import CHUNK, draw, gumbel_from_bits, row_key

PROCESSORS = {
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


def assert_follows(tokens, probabilities):
    counts = torch.bincount(torch.as_tensor(tokens), minlength=len(probabilities)).double()
    expected = probabilities * counts.sum()
    assert counts[expected == 0].sum() == 0, "a token that the filters remove was sampled"
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    observed, wanted = counts[common].tolist(), expected[common].tolist()
    if rare.any():
        observed, wanted = [*observed, counts[rare].sum()], [*wanted, expected[rare].sum()]
    assert len(observed) > 2
    assert (pvalue := chisquare(observed, wanted).pvalue) > 1e-3, f"p = {pvalue:.2g}"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.7},
        {"min_p": 0.1},
        {"repetition_penalty": 2.0},
        {"repetition_penalty": 1.3, "temperature": 1.6, "top_k": 30, "top_p": 0.8, "min_p": 0.15},
    ],
    ids=lambda options: "+".join(options) or "plain",
)
def test_tokens_follow_the_filtered_softmax(device, options):
    model = build(device=device)
    prompt = list(range(0, VOCAB, 2))
    scores = plain_logits(model, prompt, [0])
    for name, processor in PROCESSORS.items():
        if name in options:
            scores = processor(options[name])(torch.tensor([prompt]), scores)
    sampler = Sampler(model, SamplingConfig(max_new_tokens=1, **options), max_rows=64)
    assert sampler.fallback_reason is None
    (group,) = sampler.sample([prompt], 6000, seeds=[0])
    assert_follows([completion.token_ids[0] for completion in group], scores.softmax(-1)[0])


def test_draws_across_chunks_follow_the_softmax():
    scores = torch.full((2 * CHUNK + 9,), -torch.inf)
    tokens = [0, 1, 2, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 2 * CHUNK + 2, 2 * CHUNK + 8]
    scores[tokens] = torch.tensor([0.0, 2, -1, 1, 1.5, 0, -1, 0.5, 1])
    keys = torch.tensor([row_key(0, member) for member in range(500)])
    drawn = torch.cat([draw(scores.expand(500, -1), keys, torch.full_like(keys, count)) for count in range(8)])
    assert_follows(drawn, scores.double().softmax(0))


def test_the_noise_is_finite_at_both_ends():
    lowest, highest = gumbel_from_bits(torch.tensor([0, -1])).tolist()
    assert -4 < lowest < -3
    assert 36 < highest < 37


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_members_positions_and_seeds_are_independent(device):
    """With a zero head every token is uniform, so any link between two draws is the noise's."""
    model = build(device=device)
    torch.nn.init.zeros_(model.lm_head.weight)
    sampler = Sampler(model, SamplingConfig(max_new_tokens=40), max_rows=64)
    assert sampler.fallback_reason is None
    groups = sampler.sample([PROMPTS[1]] * 8, 8, seeds=range(8))
    tokens = torch.tensor([[completion.token_ids for completion in group] for group in groups])
    assert_follows(tokens.flatten(), torch.full((VOCAB,), 1 / VOCAB, dtype=torch.float64))
    assert len(tokens.flatten(0, 1).unique(dim=0)) == 64
    for axis, name in enumerate(["seeds", "members", "positions"]):
        line = tokens.movedim(axis, 0) % 4
        pairs = torch.bincount((4 * line[:-1] + line[1:]).flatten()).view(4, 4)
        assert (pvalue := chi2_contingency(pairs).pvalue) > 1e-3, f"neighbouring {name}: p = {pvalue:.2g}"

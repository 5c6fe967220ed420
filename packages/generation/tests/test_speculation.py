"""Drafts save passes, and change no token."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from tiny_models import DEVICE, PROMPTS, SEEDS, VOCAB, assert_logprobs, build, token_ids

from grpokit_generation import Sampler, SamplingConfig
from grpokit_generation.speculation import DraftPolicy, StepCost, step_cost

# At this temperature a tiny model repeats itself and its siblings.
CONFIG = SamplingConfig(max_new_tokens=41, temperature=0.25)


def respond(rows):
    return {key: [3, 60, 3] for key, row in rows.items() if len(row.token_ids) < 30}


@pytest.mark.parametrize("draft_tokens", [1, 3])
@pytest.mark.parametrize(
    ("family", "options", "turns"),
    [
        ("llama", {}, None),
        ("gpt2", {"max_new_tokens": 119}, None),  # up to the last learned position
        ("mistral", {"top_k": 8, "top_p": 0.9, "min_p": 0.05, "temperature": 0.6}, None),
        ("qwen3", {"repetition_penalty": 1.1}, None),
        ("qwen3", {"repetition_penalty": 0.5}, None),
        ("gemma2", {"stop_token_ids": range(90, VOCAB)}, None),
        ("qwen2", {"stop_token_ids": range(85, VOCAB), "repetition_penalty": 1.05}, respond),
    ],
)
def test_drafts_give_the_tokens_of_plain_decoding(family, options, turns, draft_tokens):
    model, config = build(family, DEVICE), replace(CONFIG, **options)
    sampler = Sampler(model, config, draft_tokens=0)
    plain = sampler.sample(PROMPTS, 4, seeds=SEEDS, respond=turns)
    assert sampler.stats.tokens_per_pass == 1
    sampler.draft_tokens = draft_tokens
    drafted = sampler.sample(PROMPTS, 4, seeds=SEEDS, respond=turns)
    assert sampler.stats.tokens_per_pass > 1.02
    for ours, theirs in zip(sum(drafted, []), sum(plain, []), strict=True):  # noqa: RUF017
        assert replace(ours, sampler_logprobs=()) == replace(theirs, sampler_logprobs=())
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=2e-4)


def test_a_row_copies_a_sibling_that_has_ended():
    model = build(device=DEVICE)
    sampler = Sampler(model, replace(CONFIG, top_k=1), draft_tokens=3, max_rows=1)
    sampler.sample(PROMPTS[:1], 1, seeds=[0])
    alone = sampler.stats.steps
    groups = sampler.sample(PROMPTS[:1], 3, seeds=[0])
    assert_logprobs(model, PROMPTS[:1], groups, CONFIG.temperature)
    assert sampler.stats.steps - alone < alone, "two copies take longer than the original"


def test_a_rollout_does_not_depend_on_those_before_it():
    """Otherwise a resumed run would round differently."""
    sampler = Sampler(build(device=DEVICE), CONFIG, draft_tokens=3)
    first = sampler.sample(PROMPTS, 3, seeds=SEEDS), sampler.stats
    sampler.sample(PROMPTS[::-1], 5, seeds=SEEDS)
    assert (sampler.sample(PROMPTS, 3, seeds=SEEDS), sampler.stats) == first


def drafts_after(rates, cached_tokens=0, **costs):
    policy, slots = DraftPolicy(None, StepCost(1500, 4, 0.01, 50, **costs)), list(range(len(rates)))
    policy.observe(slots, [(100, 100 * rate) for rate in rates])
    return policy.drafts_for(slots, cached_tokens)


def test_drafts_are_verified_only_where_they_pay():
    assert drafts_after([0.5] * 8) == 3
    assert drafts_after([0.01] * 8) == 0
    assert drafts_after([0.5] * 200) == 0  # A step is bound by arithmetic.
    assert drafts_after([0.12] * 128) == 0
    assert drafts_after([0.12] * 128, cached_tokens=10**6) == 1
    assert drafts_after([0.0] * 32 + [0.3] * 32) == 0  # The slowest rows would gain nothing.


def test_drafts_pay_for_the_experts_that_they_read():
    assert drafts_after([0.3] * 4) > 0
    assert drafts_after([0.3] * 4, experts=20_000, routed_share=1 / 16) == 0
    assert drafts_after([0.3] * 64, experts=20_000, routed_share=1 / 16) > 0  # A plain step reads nearly all anyway.


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "qwen3_5"])
def test_a_steps_cost_counts_the_weights_and_states_that_it_reads(monkeypatch, family):
    """Only a GPU has a cost, so one is pretended."""
    model = build(family, tie_word_embeddings=False)
    engine = Sampler(model, CONFIG)._engine
    engine.graphs = SimpleNamespace(obstacle=None)
    hopper = SimpleNamespace(shared_memory_per_block_optin=227 * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: hopper)
    cost, a_weight = step_cost(engine), 4 / 2.7e6
    unread = ("embed_tokens", "wte", "wpe", "visual")
    read = {name: one.numel() for name, one in model.named_parameters() if not any(part in name for part in unread)}
    experts = sum(size for name, size in read.items() if ".experts." in name)
    assert cost.experts / a_weight == pytest.approx(experts)
    assert (cost.fixed - 2 * 80) / a_weight == pytest.approx(sum(read.values()) - experts)
    assert (cost.per_row > 0, cost.routed_share == 2 / 4) == (family == "qwen3_5", family == "qwen3_moe")


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a CPU")
def test_a_cpu_does_not_draft_by_default():
    sampler = Sampler(build(), replace(CONFIG, top_k=1))
    sampler.sample(PROMPTS[:1], 2, seeds=[0])
    assert sampler.stats.tokens_per_pass == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("options", "pays"), [({"top_k": 1}, True), ({"temperature": 100.0}, False)])
def test_a_gpu_drafts_by_default_where_rows_repeat_their_siblings(options, pays):
    sampler = Sampler(build(device="cuda"), SamplingConfig(max_new_tokens=200, **options), max_rows=2)
    groups = sampler.sample(PROMPTS[:1], 6, seeds=[0])
    assert (sampler.stats.tokens_per_pass > 1.3) == pays, sampler.stats
    sampler.draft_tokens = 0
    assert token_ids(groups) == token_ids(sampler.sample(PROMPTS[:1], 6, seeds=[0]))


def test_too_many_drafts_are_refused():
    with pytest.raises(ValueError, match="draft_tokens must be at most 3"):
        Sampler(build(), CONFIG, draft_tokens=4)

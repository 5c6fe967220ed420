"""Memory follows what is written, and running out of it changes no token."""

from dataclasses import replace

import pytest
import torch
from tables import row
from tiny_models import DEVICE, VOCAB, assert_logprobs, build, token_ids

from grpokit_generation import Sampler, SamplingConfig, sampler
from grpokit_generation.pages import Pages, PoolShape
from grpokit_generation.scheduler import Prefix, Request, Scheduler

GENERATOR = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(VOCAB, (length,), generator=GENERATOR).tolist() for length in (131, 65, 1)]
SEEDS = [0, 1, 2]
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
MIXED = {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"]}


def test_a_generous_length_cap_takes_no_memory():
    config = SamplingConfig(max_new_tokens=20_000, stop_token_ids=range(60, VOCAB))
    roomy = Sampler(build(device=DEVICE), config)
    groups = roomy.sample(PROMPTS, 4, seeds=SEEDS)
    assert max(len(row.token_ids) for group in groups for row in group) < 64
    # A page for each row, and four for the prompts.
    assert roomy.stats.peak_cache_bytes == 16 * 64 * roomy.cache_bytes_per_token


def test_sliding_layers_keep_their_window():
    model = build("mistral", DEVICE, **SMALL, sliding_window=70)
    sliding = Sampler(model, SamplingConfig(max_new_tokens=600))
    assert_logprobs(model, PROMPTS[:1], sliding.sample(PROMPTS[:1], 1, seeds=[0]))
    assert sliding.stats.peak_cache_bytes <= 6 * 64 * sliding.cache_bytes_per_token  # of 13 pages in all


def test_the_least_cap_holds_for_sliding_layers():
    sliding = Sampler(build("mistral", DEVICE, **SMALL, sliding_window=70), SamplingConfig(max_new_tokens=400))
    sliding.max_cache_bytes = sliding.cache_bytes_for(131)
    assert sliding.max_cache_bytes < (131 + 400) * sliding.cache_bytes_per_token
    sliding.sample(PROMPTS[:1], 1, seeds=[0])
    assert sliding.stats.peak_cache_bytes <= sliding.max_cache_bytes


@pytest.mark.parametrize(("family", "layers"), [("qwen3", {}), ("ministral", MIXED)])
@pytest.mark.parametrize("draft_tokens", [0, 2])
def test_preempted_rows_are_recomputed(monkeypatch, family, layers, draft_tokens):
    monkeypatch.setattr("grpokit_generation.scheduler._HEADROOM", 1)
    model = build(family, DEVICE, **SMALL, **layers)
    config = SamplingConfig(max_new_tokens=150, repetition_penalty=1.1, temperature=2.0)
    expected = Sampler(model, replace(config, cache_implementation="dynamic")).sample(PROMPTS, 2, seeds=SEEDS)
    tight = Sampler(model, config, draft_tokens=draft_tokens)
    tight.max_cache_bytes = 11 * 64 * tight.cache_bytes_per_token
    groups = tight.sample(PROMPTS, 2, seeds=SEEDS)
    assert tight.stats.preemptions > 1
    assert tight.stats.peak_cache_bytes <= tight.max_cache_bytes
    assert token_ids(groups) == token_ids(expected)
    assert_logprobs(model, PROMPTS, groups, 2.0)


def test_a_row_that_loses_its_pages_between_turns_goes_on(monkeypatch):
    monkeypatch.setattr("grpokit_generation.scheduler._HEADROOM", 1)
    model = build("ministral", DEVICE, **SMALL, **MIXED)
    config = SamplingConfig(max_new_tokens=400, stop_token_ids=range(90, VOCAB), temperature=2.0)

    def respond(rows):
        return {key: [7, 8, 9] * 50 for key, row in rows.items() if len(row.token_ids) < 250}

    tight = Sampler(model, config)
    expected = token_ids(tight.sample(PROMPTS, 3, seeds=SEEDS, respond=respond))
    through_generate = Sampler(model, replace(config, cache_implementation="dynamic"))
    assert token_ids(through_generate.sample(PROMPTS, 3, seeds=SEEDS, respond=respond)) == expected
    tight.max_cache_bytes = tight.cache_bytes_for(131)
    assert token_ids(tight.sample(PROMPTS, 3, seeds=SEEDS, respond=respond)) == expected
    assert tight.stats.preemptions


def test_rows_come_in_as_paused_ones_end():
    """Few rows run at any time, so their number alone would never show that memory has become free."""
    scheduler = Scheduler(Pages([PoolShape(None, 1)], 8 * 64, [1], 99), 99, 64)
    scheduler.waiting += [Request(Prefix(number, []), 0, row(0, [1]).transcript) for number in range(20)]
    runs, *paused = scheduler.admit()[0]
    assert scheduler.reserve(dict.fromkeys([runs, *paused], 1))
    for request in paused:
        scheduler.pause(request)
    assert scheduler.admit()[0] == []
    for request in paused[:3]:
        scheduler.retire(request)
    assert len(scheduler.admit()[0]) == 3


def test_a_row_that_the_device_cannot_hold_is_refused_with_the_sizes(monkeypatch):
    monkeypatch.setattr(sampler, "free_bytes", lambda device: 2**20)
    with pytest.raises(ValueError, match=r"131 tokens with one completion of 4000 takes 0\.00197 GiB, and 0\.000977"):
        Sampler(build(), SamplingConfig(max_new_tokens=4000)).sample(PROMPTS, 1, seeds=SEEDS)

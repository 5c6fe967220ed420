"""Models with recurrent layers on the engine."""

import copy
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from tables import layout, row
from test_stop_strings import LETTERS, STRINGS
from tiny_models import (
    DEVICE,
    VOCAB,
    assert_as_close_as_own_forward,
    assert_logprobs,
    build,
    plain_logits,
    token_ids,
    with_lora,
)

from grpokit_generation import Sampler, SamplingConfig, engine
from grpokit_generation.cache import Cache
from grpokit_generation.draft_states import DraftedRecurrence
from grpokit_generation.rows import Field, RowTable
from grpokit_models import DeltaRule, ShortConv, without_failing_fla

GENERATOR = torch.Generator().manual_seed(0)
# Longer than the delta rule's chunk, shorter than the convolution, and with no shared part.
PROMPTS = [torch.randint(VOCAB, (length,), generator=GENERATOR).tolist() for length in (131, 2, 1)]
SEEDS = [0, 1, 2]
CONFIG = SamplingConfig(max_new_tokens=24, temperature=1.5, stop_token_ids=range(88, VOCAB))
FAMILIES = pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])


def hybrid(family, **settings):
    """A fresh model forgets within a token or two, which would hide a stale state."""
    model = build(family, DEVICE, **settings)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data -= 5
    return model


def on_engine(model, config=CONFIG, **options):
    sampler = Sampler(model, config, **options)
    assert sampler.fallback_reason is None, sampler.fallback_reason
    return sampler


def assert_sampled_logprobs(model, groups):
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for one in group:
            logprobs = (plain_logits(model, prompt, one.token_ids) / CONFIG.temperature).log_softmax(-1)
            expected = logprobs[range(len(logprobs)), one.token_ids] * torch.tensor(one.sampled)
            assert (torch.tensor(one.sampler_logprobs) - expected).abs().max() < 2e-4


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5", "qwen3_next", "lfm2"])
@pytest.mark.parametrize("lora", [False, True])
def test_members_fork_their_prompts_state(family, lora):
    model = hybrid(family)
    model = with_lora(model, target_modules=r".*(in_proj|out_proj|q_proj).*") if lora else model
    groups = on_engine(model, max_rows=4).sample(PROMPTS, 3, seeds=SEEDS)
    assert_logprobs(model, PROMPTS, groups, CONFIG.temperature)
    assert len(set(token_ids(groups)[0])) == 3


@FAMILIES
@pytest.mark.parametrize("strings", [(), STRINGS])
def test_turns_go_on_from_the_state_at_their_end(family, strings):
    """With a stop string, the device has gone past that end."""

    def respond(rows):
        return {key: [3, 60, 7][: key[1]] for key, row in rows.items() if len(row.token_ids) < 20}

    model = hybrid(family)
    sampler = on_engine(model, replace(CONFIG, stop_strings=strings), tokenizer=LETTERS, draft_tokens=2)
    vars(sampler._engine).update(has_kernels=True, burst=4, lag=1)
    groups = sampler.sample(PROMPTS, 3, seeds=SEEDS, respond=respond)
    assert sum(not all(one.sampled) for group in groups for one in group) > 3
    assert_sampled_logprobs(model, groups)


@FAMILIES
def test_preempted_rows_get_their_state_back(monkeypatch, family):
    monkeypatch.setattr("grpokit_generation.scheduler._HEADROOM", 1)
    model = hybrid(family)
    sampler = on_engine(model, replace(CONFIG, max_new_tokens=140, stop_token_ids=()))
    sampler.max_cache_bytes = int(1.6 * sampler.cache_bytes_for(131))
    groups = sampler.sample(PROMPTS[:2], 2, seeds=SEEDS[:2])
    assert sampler.stats.preemptions
    assert sampler.stats.peak_cache_bytes <= sampler.max_cache_bytes
    assert_logprobs(model, PROMPTS[:2], groups, CONFIG.temperature)


@FAMILIES
@pytest.mark.parametrize("drafts", [1, 3])
def test_drafts_give_the_tokens_of_plain_decoding(family, drafts):
    def respond(rows):
        return {key: [3, 60, 7] for key, row in rows.items() if len(row.token_ids) < 20}

    model = hybrid(family)
    sampler = on_engine(model, replace(CONFIG, temperature=0.1, max_new_tokens=30), draft_tokens=0, max_rows=3)
    plain = sampler.sample(PROMPTS, 4, seeds=SEEDS, respond=respond)
    sampler.draft_tokens = drafts
    drafted = sampler.sample(PROMPTS, 4, seeds=SEEDS, respond=respond)
    assert 1.1 < sampler.stats.tokens_per_pass < 1 + 0.8 * drafts  # Some drafts hold, and some do not.
    assert token_ids(drafted) == token_ids(plain)
    for ours, theirs in zip(chain(*drafted), chain(*plain), strict=True):
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=2e-4)


@FAMILIES
def test_the_probe_notices_states_that_miss_their_drafts(monkeypatch, family):
    monkeypatch.setattr(DraftedRecurrence, "keep_accepted", lambda self: None)
    assert "logits differ" in Sampler(hybrid(family), CONFIG).fallback_reason


def test_a_model_without_attention():
    model = hybrid("lfm2", layer_types=["conv", "conv"])
    assert_logprobs(model, PROMPTS, on_engine(model).sample(PROMPTS, 2, seeds=SEEDS), CONFIG.temperature)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("widths", [[1] * 5, [2, 6, 1, 3, 2]])
@pytest.mark.parametrize(("key_heads", "key_dim", "value_dim", "taps"), [(1, 6, 5, 3), (2, 128, 48, 4)])
def test_the_kernels_match_their_twin(widths, key_heads, key_dim, value_dim, taps):
    """Rows 0 and 1 are new and share a prompt, row 2 is new and has none, row 3 goes on, and row 4 is done.

    In the wide step, row 1 has two known tokens beside three drafts, of which it keeps two. Row 3 keeps one of its two.
    """
    keys = key_heads * key_dim
    mixer = DeltaRule(ShortConv(2 * keys + 2 * value_dim, taps), key_heads, 2, key_dim, value_dim)
    tokens, results = sum(widths) + 1, []
    for with_kernels, dtype in ((True, torch.float32), (False, torch.float64)):
        generator = torch.Generator().manual_seed(0)

        def random(*shape, generator=generator, dtype=dtype):
            return torch.randn(shape, generator=generator).to(DEVICE, dtype)

        cache = Cache(SimpleNamespace(layers=[SimpleNamespace(mixer=mixer)] * 2), dtype, torch.device(DEVICE))
        cache.grow([8])
        cache.data[1].fill_(torch.nan)[[5, 2]] = random(2, cache.data[1].shape[1])
        cache.pools[0].table[:5] = torch.tensor([[5, 0], [5, 7], [3, 6], [1, 2], [1, 4]])
        table = RowTable(SamplingConfig(max_new_tokens=99), 8, torch.device(DEVICE))
        table.load([row(0, [1, 1]), row(1, [1, 1]), row(2, [1]), row(3, [1, 1], [1]), row(4, [1, 1])])
        table[Field.DONE][4] = 1
        operations = engine.operations(with_kernels)
        table[Field.COUNT][1] = 2
        located = operations.locate(table, layout(widths, tokens), max(widths) > 1)
        step = DraftedRecurrence(operations.recurrence, cache, table, located)
        channels = mixer.conv.channels
        x = step.convolve(1, random(tokens, channels + 3)[:, 3:], random(channels, taps), random(channels), silu=True)
        heads = [
            part.unflatten(1, (count, -1))
            for part, count in zip(x.split([keys, keys, 2 * value_dim], 1), [key_heads, key_heads, 2], strict=True)
        ]
        output = step.delta_rule(1, *heads, -random(tokens, 2).abs(), random(tokens, 2).sigmoid())
        before = cache.data[1].double().clone()
        if located.wide:
            for slot, kept in ((1, 5), (3, 3)):
                table[Field.FED][slot] = table[Field.COUNT][slot] = kept
        step.keep_accepted()
        moved = (cache.data[1].nan_to_num() != before.nan_to_num().to(dtype)).any(1).nonzero().flatten()
        assert moved.tolist() == ([2, 7] if located.wide else [])
        results.append([x.double(), output.double(), before, cache.data[1].double()])
    assert results[1][1].isfinite().all()
    torch.testing.assert_close(*results, atol=2e-5, rtol=0, equal_nan=True)


REAL_HEADS = {"hidden_size": 256, "initializer_range": 0.05}
REAL_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize(("family", "settings"), [("qwen3_5_text", REAL_DELTA), ("lfm2", {})])
def test_graphs_in_bf16_are_as_close_as_the_models_own_forward(family, settings, drafts):
    model = hybrid(family, dtype=torch.bfloat16, **REAL_HEADS, **settings)
    exact = copy.deepcopy(model).float()
    sampler = on_engine(model, SamplingConfig(max_new_tokens=48), draft_tokens=drafts)
    groups = sampler.sample(PROMPTS, 4, seeds=SEEDS)
    assert sampler.no_graphs_reason is None, sampler.no_graphs_reason
    with without_failing_fla(model).active():
        assert_as_close_as_own_forward(model, exact, PROMPTS, groups)

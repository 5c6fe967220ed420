"""Completions that go on after the caller has appended tokens."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from tiny_models import DEVICE, PROMPTS, SEEDS, VOCAB, build, plain_logits, token_ids, with_lora
from torch.utils.flop_counter import FlopCounterMode

from grpokit_generation import Sampler, SamplingConfig, engine, prefill, requests

CONFIG = SamplingConfig(max_new_tokens=30, temperature=1.3, stop_token_ids=range(75, VOCAB))


def responder(config=CONFIG):
    """Responses of 0 to 7 tokens, stop tokens among them, which depend on the row alone."""

    def respond(rows):
        responses = {}
        for (prompt, member), completion in rows.items():
            length = len(completion.token_ids)
            size = min((prompt + 3 * member + length) % 8, config.max_new_tokens - length)
            if completion.finished and length < 10 * (member + 1):
                responses[prompt, member] = [(31 * length + 17 * i) % VOCAB for i in range(size)]
        return responses

    return respond


def sample(model, config=CONFIG, **options):
    return Sampler(model, config, **options).sample(PROMPTS, 3, seeds=SEEDS, respond=responder(config))


def assert_plain_logprobs(model, prompts, groups):
    resumed = 0
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            ids, sampled = completion.token_ids, torch.tensor(completion.sampled)
            logprobs = (plain_logits(model, prompt, ids) / CONFIG.temperature).log_softmax(-1)[range(len(ids)), ids]
            assert (torch.tensor(completion.sampler_logprobs) - logprobs * sampled).abs().max() < 2e-4
            resumed += bool((sampled[1:] & ~sampled[:-1]).any())
    assert resumed, "no row went on after a response"


def outline(groups):
    return [[(row.token_ids, row.sampled, row.finished) for row in group] for group in groups]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gemma2", "gemma3_text", "gpt2", "lora", "bloom"])
def test_later_turns_match_the_plain_forward(family):
    model = with_lora(build()) if family == "lora" else build(family)
    assert (Sampler(model, CONFIG).fallback_reason is None) == (family != "bloom")
    assert_plain_logprobs(model, PROMPTS, sample(model))


def test_no_token_goes_through_the_model_twice():
    model, fed = build(), []
    sampler = Sampler(model, CONFIG, max_rows=5)
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: fed.append(inputs[0].numel()))
    rows = [row for group in sampler.sample(PROMPTS, 3, seeds=SEEDS, respond=responder()) for row in group]
    assert sum(not all(row.sampled) for row in rows) > 6
    # Nothing needs the logits after a row's last sampled token.
    needed = sum(1 + max(i for i, flag in enumerate(row.sampled) if flag) for row in rows)
    assert sum(fed) == sum(len(prompt) - 1 for prompt in PROMPTS) + needed


def test_tokens_depend_on_neither_batching_nor_path(monkeypatch):
    model, config = build("qwen2"), replace(CONFIG, repetition_penalty=1.8)
    expected = outline(sample(model, config))
    assert expected != outline(sample(model))
    per_token = Sampler(model, config).cache_bytes_per_token
    assert outline(sample(model, config, max_rows=5)) == expected
    assert outline(sample(model, config, max_cache_bytes=80 * per_token)) == expected
    through_generate = replace(config, cache_implementation="dynamic")
    assert outline(sample(model, through_generate)) == expected
    assert outline(sample(model, through_generate, max_cache_bytes=150 * per_token)) == expected
    monkeypatch.setattr(prefill, "_QUERY_BLOCK", 3)
    monkeypatch.setattr(engine, "PREFILL_TOKENS", 12)
    monkeypatch.setattr(requests, "MAX_WIDTH", 3)
    assert outline(sample(model, config)) == expected


def test_generate_keeps_every_row_within_learned_positions():
    model = build("gpt2", max_position_embeddings=max(map(len, PROMPTS)) + CONFIG.max_new_tokens)
    rare_stops = replace(CONFIG, stop_token_ids=range(90, VOCAB))
    through_generate = replace(rare_stops, cache_implementation="dynamic")
    assert outline(sample(model, through_generate)) == outline(sample(model, rare_stops))


@pytest.mark.parametrize("cache", [None, "dynamic"])
def test_rows_arrive_together_and_appended_tokens_count_toward_the_cap(cache):
    sampler, calls = Sampler(build(), replace(CONFIG, cache_implementation=cache)), []

    def fill_one(rows):
        calls.append(list(rows))
        return {(1, 0): [VOCAB - 1] * (CONFIG.max_new_tokens - len(rows[1, 0].token_ids)), (0, 0): None}

    single = sampler.sample(PROMPTS[:2], 2, seeds=SEEDS[:2])
    groups = sampler.sample(PROMPTS[:2], 2, seeds=SEEDS[:2], respond=fill_one)
    assert calls == [[(0, 0), (0, 1), (1, 0), (1, 1)]]
    assert [replace(row, sampled=None) for row in groups[0]] == single[0]
    assert (len(groups[1][0].token_ids), groups[1][0].finished) == (CONFIG.max_new_tokens, False)
    assert sum(groups[1][0].sampled) == len(single[1][0].token_ids)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (None, "Return a dict"),
        ({(5, 0): [1]}, "keys that it was given"),
        ({(0, 0): "text"}, "Tokenize it"),
        ({(0, 0): [VOCAB]}, f"token id {VOCAB}"),
        ({(0, 0): [1] * 30}, "leaves room for"),
    ],
)
def test_a_bad_response_is_explained_and_leaves_the_sampler_usable(response, message):
    sampler = Sampler(build(), CONFIG)
    before = sampler.sample(PROMPTS[:1], 2, seeds=[0])
    with pytest.raises((TypeError, ValueError), match=message):
        sampler.sample(PROMPTS[:1], 2, seeds=[0], respond=lambda rows: response)
    assert sampler.sample(PROMPTS[:1], 2, seeds=[0]) == before


def test_the_caller_is_not_asked_about_tokens_from_nan_logits():
    model = build()
    sampler = Sampler(model, CONFIG)
    model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError):
        sampler.sample(PROMPTS[:1], 1, seeds=[0], respond=pytest.fail)


def test_the_caller_responds_outside_autocast():
    states = []
    sampler = Sampler(build(), replace(CONFIG, max_new_tokens=2), autocast_dtype=torch.bfloat16)
    sampler.sample(
        PROMPTS[:1], 1, seeds=[0], respond=lambda rows: states.append(torch.is_autocast_enabled("cpu")) or {}
    )
    assert states == [False]


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_reports_that_arrive_late_change_nothing(draft_tokens):
    """The schedule of a GPU, with bursts, padded steps and old reports, over the torch twins of its kernels."""
    model, config = build(), replace(CONFIG, repetition_penalty=1.8)
    expected = outline(sample(model, config))
    sampler = Sampler(model, config, max_rows=5, draft_tokens=draft_tokens)
    vars(sampler._engine).update(has_kernels=True, burst=4, lag=1)
    assert outline(sampler.sample(PROMPTS, 3, seeds=SEEDS, respond=responder())) == expected


def one_row(key, completion):
    return responder()({key: completion}).get(key)


@pytest.mark.parametrize("cache", [None, "dynamic"])
def test_responses_from_threads_give_the_tokens_of_rounds(cache):
    model, config, announced = build(device=DEVICE), replace(CONFIG, cache_implementation=cache), {}
    with ThreadPoolExecutor(3) as pool:
        groups = Sampler(model, config, max_rows=7).sample(
            PROMPTS, 3, seeds=SEEDS, on_turn=lambda *turn: pool.submit(one_row, *turn), on_group=announced.__setitem__
        )
    assert outline(groups) == outline(sample(model))
    assert announced == dict(enumerate(groups))


@pytest.mark.parametrize("max_rows", [None, 1])
def test_a_row_that_waits_holds_up_no_other(max_rows):
    """The first response arrives only when all other groups have played all their turns."""
    model, held, announced, idle = build(device=DEVICE), [], [], iter(range(2000))

    def on_turn(key, completion):
        future = Future()
        if key == (0, 0) and not held:
            held.append((future, one_row(key, completion)))
        else:
            future.set_result(one_row(key, completion))
        return future

    def on_group(index, group):
        announced.append(index)
        if len(announced) == len(PROMPTS) - 1:
            future, response = held[0]
            future.set_result(response)

    sampler = Sampler(model, CONFIG, max_rows=max_rows)
    sampler.on_step = lambda: next(idle)
    groups = sampler.sample(PROMPTS, 3, seeds=SEEDS, on_turn=on_turn, on_group=on_group)
    assert announced[-1] == 0
    assert outline(groups) == outline(sample(model))


@pytest.mark.parametrize("cache", [None, "dynamic"])
def test_errors_end_a_call_that_waits_for_futures(cache):
    sampler, failed, asked = Sampler(build(), replace(CONFIG, cache_implementation=cache)), Future(), []
    failed.set_exception(KeyError("no such tool"))
    with pytest.raises(KeyError, match="no such tool"):
        sampler.sample(PROMPTS, 2, seeds=SEEDS, on_turn=lambda *_: failed)
    with pytest.raises(TypeError, match=r"Return a concurrent\.futures\.Future"):
        sampler.sample(PROMPTS, 2, seeds=SEEDS, on_turn=lambda *_: [1])
    with pytest.raises(ValueError, match="only one"):
        sampler.sample(PROMPTS, 2, seeds=SEEDS, on_turn=lambda *_: failed, respond=responder())
    sampler.on_step = lambda: 1 / (1 - len(asked))
    with pytest.raises(ZeroDivisionError):
        sampler.sample(PROMPTS[:1], 1, seeds=[0], on_turn=lambda *_: asked.append(1) or Future())


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
def test_the_kernels_go_on_from_appended_tokens(monkeypatch):
    monkeypatch.setattr(engine, "kernels_serve", lambda *_: True)
    monkeypatch.setattr(engine, "_BURST", 1)  # The interpreter takes long over each step.
    model = build(
        "mistral", DEVICE, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, sliding_window=5
    )
    config = replace(CONFIG, max_new_tokens=7, repetition_penalty=1.8, stop_token_ids=range(50, VOCAB))

    def once(rows):
        return {key: [3, 60] for key, row in rows.items() if all(row.sampled) and len(row.token_ids) < 4}

    sampler = Sampler(model, config)
    groups = sampler.sample(PROMPTS[:1], 3, seeds=[1], respond=once)
    assert sampler._engine.decoder.fused
    assert any(row.sampled[-2:] == (True, True) and not all(row.sampled) for row in groups[0])
    assert_plain_logprobs(model, PROMPTS[:1], groups)
    through_generate = Sampler(model, replace(config, cache_implementation="dynamic"))
    assert outline(groups) == outline(through_generate.sample(PROMPTS[:1], 3, seeds=[1], respond=once))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma2", "lora"])
@pytest.mark.parametrize("max_rows", [None, 5])
def test_graphs_go_on_from_appended_tokens(family, max_rows):
    model = with_lora(build(device="cuda")) if family == "lora" else build(family, "cuda")
    config = replace(CONFIG, repetition_penalty=1.8)
    sampler = Sampler(model, config, max_rows=max_rows)
    single = sampler.sample(PROMPTS, 3, seeds=SEEDS)
    groups = sampler.sample(PROMPTS, 3, seeds=SEEDS, respond=responder())
    assert (sampler.fallback_reason, sampler.no_graphs_reason) == (None, None)
    assert_plain_logprobs(model, PROMPTS, groups)
    assert outline(sampler.sample(PROMPTS, 3, seeds=SEEDS)) == outline(single)
    assert outline(groups) == outline(sample(model.cpu(), config))


def test_plain_torch_takes_in_many_results_at_the_cost_of_each_alone():
    config = SamplingConfig(max_new_tokens=43, stop_token_ids=range(VOCAB))
    sampler = Sampler(build(num_hidden_layers=1), config)

    def respond(rows):
        return {key: [7] * 40 for key, row in rows.items() if len(row.token_ids) == 1}

    def attention_flops(rows):
        with FlopCounterMode(display=False) as counter:
            sampler.sample(PROMPTS[:1], rows, seeds=[0], respond=respond)
        return counter.get_flop_counts()["Global"][torch.ops.aten.bmm]

    assert attention_flops(64) < 1.1 * 64 * attention_flops(1)


def test_rows_that_wait_for_a_response_give_their_memory_to_those_that_could_decode(monkeypatch):
    monkeypatch.setattr("grpokit_generation.turns._PATIENCE", 0.001)
    sampler = Sampler(build(device=DEVICE), replace(CONFIG, max_new_tokens=4))
    expected = token_ids(sampler.sample(PROMPTS, 2, seeds=SEEDS))
    futures = []

    def answer_all_together(key, row):
        futures.append(Future())
        if len(futures) == 2 * len(PROMPTS):
            for future in futures:
                future.set_result(None)
        return futures[-1]

    sampler.max_cache_bytes = sampler.cache_bytes_for(max(map(len, PROMPTS)))
    sampler.on_step = Mock(side_effect=[*range(200), AssertionError("no row decodes")])
    assert token_ids(sampler.sample(PROMPTS, 2, seeds=SEEDS, on_turn=answer_all_together)) == expected

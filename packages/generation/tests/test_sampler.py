"""The sampler's promises, on the engine and through `generate`."""

import copy
import subprocess
import sys

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from tiny_models import (
    PROMPTS,
    SEEDS,
    VOCAB,
    assert_greedy,
    assert_logprobs,
    build,
    logprob_errors,
    token_ids,
    with_lora,
)
from transformers import AutoModel

from grpokit_generation import Sampler, SamplingConfig
from grpokit_generation.engine import Engine
from grpokit_generation.support import Unsupported

STOPS = range(85, VOCAB)


@pytest.fixture(params=[None, "dynamic"], ids=["engine", "generate"])
def make(request):
    def make(model, *, sampler=None, **options):
        settings = {"max_new_tokens": 8, "cache_implementation": request.param, **options}
        made = Sampler(model, SamplingConfig(**settings), **(sampler or {}))
        assert (made.fallback_reason is None) == (request.param is None), made.fallback_reason
        return made

    return make


def sample(sampler, group=3):
    return sampler.sample(PROMPTS, group, seeds=SEEDS)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.4, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.8}]
)
def test_both_paths_draw_the_same_tokens(options):
    model = build()
    ours, theirs = (
        Sampler(model, SamplingConfig(max_new_tokens=20, stop_token_ids=STOPS, cache_implementation=name, **options))
        for name in ("static", "dynamic")
    )
    assert ours.fallback_reason is None
    assert token_ids(sample(ours)) == token_ids(sample(theirs))


def test_logprobs_are_at_the_temperature_alone(make):
    model = build()
    sampler = make(model, generation_kwargs={"temperature": 0.3}, top_k=3, top_p=0.8, repetition_penalty=2.0)
    assert sampler.config.temperature == 0.3
    assert_logprobs(model, PROMPTS, sample(sampler), 0.3)


def test_a_second_stop_id_at_the_cap_finishes_the_row(make):
    model = build()
    free = sample(make(model, top_k=1), 1)[0][0]
    assert not free.finished
    length = max(index + 1 for index, token in enumerate(free.token_ids) if token not in free.token_ids[:index])
    unused = min(set(range(VOCAB)) - set(free.token_ids))
    for cap in (length, length + 3):
        stops = [unused, free.token_ids[length - 1]]
        stopped = sample(make(model, top_k=1, max_new_tokens=cap, stop_token_ids=stops), 1)[0][0]
        assert (stopped.token_ids, stopped.finished) == (free.token_ids[:length], True)


def test_pad_and_stop_ids_are_ordinary_tokens_in_a_prompt(make):
    model = build()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + 4 * (torch.arange(VOCAB) == 0))
    prompts = [[2, 0, 2, 5, 0], [0], [2, 2]]
    groups = make(model, stop_token_ids=[2]).sample(prompts, 3, seeds=[0, 1, 2])
    assert any(0 in tokens[:-1] for group in token_ids(groups) for tokens in group)
    assert all(len(one.token_ids) == 8 or one.token_ids[-1] == 2 for group in groups for one in group)
    assert_logprobs(model, prompts, groups)


def test_a_completion_depends_on_its_seed_and_not_on_its_neighbours(make):
    sampler = make(build("gpt2"), stop_token_ids=STOPS)
    state = torch.get_rng_state()
    together = token_ids(sample(sampler))
    assert torch.equal(state, torch.get_rng_state())
    assert all(len(set(group)) == 3 for group in together)
    assert token_ids(sampler.sample(PROMPTS[2:3], 2, seeds=SEEDS[2:3])) == [together[2][:2]]
    assert token_ids(sampler.sample(PROMPTS[2:3], 2, seeds=SEEDS[2:3], first_members=[1])) == [together[2][1:]]
    assert token_ids(sampler.sample(PROMPTS[::-1], 3, seeds=SEEDS[::-1])) == together[::-1]
    assert token_ids(sampler.sample(PROMPTS[2:3], 3, seeds=[-(2**70)])) != [together[2]]


@pytest.mark.parametrize(("max_rows", "tokens"), [(1, None), (5, None), (None, 17), (None, 45)])
def test_caps_hold_and_change_no_token(make, max_rows, tokens):
    model = build("qwen2")
    sampler = make(model, stop_token_ids=STOPS, repetition_penalty=1.5)
    expected = token_ids(sample(sampler))
    sampler.max_rows, sampler.max_cache_bytes = max_rows, tokens and tokens * sampler.cache_bytes_per_token
    batches = []
    model.lm_head.register_forward_pre_hook(lambda module, inputs: batches.append(len(inputs[0])))
    assert token_ids(sample(sampler)) == expected
    assert max(batches) <= (max_rows or tokens // 8)


def test_a_prompt_is_computed_once_and_finished_rows_leave():
    model = build()
    sampler = Sampler(model, SamplingConfig(max_new_tokens=12, stop_token_ids=STOPS), max_rows=5)
    fed, scored = [], []
    model.model.embed_tokens.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].numel()))
    model.lm_head.register_forward_hook(lambda module, inputs, logits: scored.append(logits.numel() // VOCAB))
    decoded = sum(len(tokens) for group in token_ids(sample(sampler)) for tokens in group)
    assert decoded < 12 * 12
    assert sum(fed) == sum(len(prompt) - 1 for prompt in PROMPTS) + decoded  # Each row feeds its prompt's last token.
    assert decoded < sum(scored) < decoded + len(PROMPTS)


@pytest.mark.parametrize("lora", [False, True])
def test_nothing_leaks_from_the_checkpoints_generation_config(make, lora):
    model = with_lora(build()) if lora else build()
    expected = sample(make(model))
    model.generation_config.update(
        do_sample=True, top_k=1, min_p=0.5, repetition_penalty=3.0, suppress_tokens=[*range(50)], eos_token_id=[*STOPS]
    )
    saved, before = model.generation_config, copy.deepcopy(model.generation_config)
    assert sample(make(model)) == expected
    assert model.generation_config is saved
    assert saved == before


def test_other_generation_kwargs_go_through_generate():
    config = SamplingConfig(max_new_tokens=6, generation_kwargs={"suppress_tokens": list(range(80))})
    model = build()
    sampler = Sampler(model, config)
    assert "suppress_tokens" in sampler.fallback_reason
    groups = sample(sampler)
    assert min(token for group in token_ids(groups) for tokens in group for token in tokens) >= 80
    assert_logprobs(model, PROMPTS, groups)


def test_a_static_cache_on_a_model_that_the_engine_cannot_serve():
    model = build("opt", ffn_dim=48)
    sampler = Sampler(model, SamplingConfig(max_new_tokens=6, cache_implementation="static"))
    assert "'opt'" in sampler.fallback_reason
    assert_logprobs(model, PROMPTS, sample(sampler))


def test_an_engine_that_gives_up_later_hands_over_to_generate(monkeypatch):
    sampler = Sampler(build(), SamplingConfig(max_new_tokens=6))
    expected = token_ids(sample(sampler))

    def fail(*args, **options):
        raise Unsupported("no graph")

    monkeypatch.setattr(Engine, "prepare", fail)
    assert token_ids(sample(sampler)) == expected
    assert sampler.fallback_reason == "no graph"


def state_of(model):
    return (
        [(module.training, vars(module).get("forward")) for module in model.modules()],
        [(id(weight), weight.data_ptr(), weight.requires_grad) for weight in model.parameters()],
        (model.config._attn_implementation, model.config.use_cache, model.is_gradient_checkpointing),
        (id(model.generation_config), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
    )


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing:FutureWarning")
def test_a_model_in_training_is_restored_even_after_an_error(make):
    model = with_lora(build(attention_dropout=0.5, use_cache=False), lora_dropout=0.5)
    options = {"autocast_dtype": torch.bfloat16}
    expected = sample(make(model, sampler=options))
    model.gradient_checkpointing_enable()
    model.train()
    model.get_input_embeddings().eval()
    model._original_forward = model.forward
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    before = state_of(model)
    sampler = make(model, sampler=options)
    assert sample(sampler) == expected
    assert state_of(model) == before

    def fail_in_a_cached_step(module, inputs):
        if inputs[0].shape[1] == 1:
            raise KeyboardInterrupt

    hook = model.get_input_embeddings().register_forward_pre_hook(fail_in_a_cached_step)
    with pytest.raises(KeyboardInterrupt):
        sample(sampler)
    assert state_of(model) == before
    hook.remove()
    assert sample(sampler) == expected


def test_sampling_in_inference_mode_leaves_the_sampler_usable(make):
    model = build()
    with torch.inference_mode():
        sampler = make(model)
        expected = sample(sampler)
    assert sample(sampler) == expected


def test_new_weights_show_inside_one_outer_autocast_block(make):
    model = build(tie_word_embeddings=True)
    sampler = make(model, temperature=3.0, sampler={"autocast_dtype": torch.bfloat16})
    with torch.autocast("cpu", torch.bfloat16):
        model(torch.tensor([PROMPTS[0]]))
        stale = sample(sampler, 1)
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)
        weights = copy.deepcopy(model.state_dict())
        fresh = sample(sampler, 1)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert 10 * logprob_errors(model, PROMPTS, fresh, 3).mean() < logprob_errors(model, PROMPTS, stale, 3).mean()


def test_a_model_cast_after_construction_is_followed(make):
    model = build()
    sampler = make(model, top_k=1)
    model.double()
    assert_greedy(model, PROMPTS, sample(sampler, 1))


def test_lora_leaves_a_bf16_base_bit_identical(make):
    model = with_lora(build(dtype=torch.bfloat16))
    before = copy.deepcopy(model.state_dict())
    sampler = make(model, max_new_tokens=2, sampler={"autocast_dtype": torch.bfloat16})
    for seed in range(20):
        sampler.sample(PROMPTS[:1], 2, seeds=[seed])
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_nan_logits_raise(make):
    model = build()
    sampler = make(model, top_p=0.9)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        sample(sampler)


@pytest.mark.parametrize(
    ("prompts", "group", "seeds", "error", "message"),
    [
        (["hello"], 2, [0], TypeError, r"prompts\[0\].*Tokenize"),
        ([1, 2], 2, [0, 1], TypeError, r"prompts\[0\]"),
        ([[1], []], 2, [0, 1], ValueError, r"prompts\[1\] is empty"),
        ([[1, VOCAB]], 2, [0], ValueError, f"token id {VOCAB}"),
        ([[-100]], 2, [0], ValueError, "token id -100"),
        ([[1] * 125], 2, [0], ValueError, "128 learned positions"),
        ([[1]], 0, [0], ValueError, "num_generations"),
        ([[1]], 2, [0, 1], ValueError, "2 seeds for 1 prompts"),
        ([[1]], 2, 0, TypeError, "seeds"),
    ],
)
def test_bad_input_names_the_cause(prompts, group, seeds, error, message):
    with pytest.raises(error, match=message):
        Sampler(build("gpt2"), SamplingConfig(max_new_tokens=4)).sample(prompts, group, seeds=seeds)


def test_bad_construction_names_the_cause():
    model, config = build(), SamplingConfig(max_new_tokens=4)
    assert Sampler(model, config).sample([], 2, seeds=[]) == []
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        Sampler(AutoModel.from_config(model.config), config)
    with pytest.raises(TypeError, match="SamplingConfig"):
        Sampler(model, config.to_generation_config())
    with pytest.raises(ValueError, match="autocast_dtype"):
        Sampler(model, config, autocast_dtype="bf16")
    with pytest.raises(ValueError, match="max_rows"):
        Sampler(model, config, max_rows=0)
    with pytest.raises(ValueError, match="stop_token_ids holds 500"):
        Sampler(model, SamplingConfig(max_new_tokens=4, stop_token_ids=[500]))
    with pytest.raises(ValueError, match=f"at least {(9 + 4) * 2 * 2 * 2 * 16 * 4}"):
        sample(Sampler(model, config, max_cache_bytes=1000))


@pytest.mark.slow
def test_importing_registers_nothing_and_loads_no_kernel():
    script = """
import sys, transformers, grpokit_generation
assert not [name for name in transformers.AttentionInterface() if "grpokit" in name]
assert "grpokit_generation.kernels" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_each_group_is_announced_once_and_by_the_engine_in_the_order_that_they_end(make):
    sampler, announced = make(build("qwen2"), stop_token_ids=STOPS, max_new_tokens=40), []
    groups = sampler.sample(PROMPTS, 2, seeds=SEEDS, on_group=lambda *pair: announced.append(pair))
    assert sorted(announced, key=lambda pair: pair[0]) == list(enumerate(groups))
    assert token_ids(groups) == token_ids(sample(sampler, 2))
    ends = [max(len(completion.token_ids) for completion in group) for _, group in announced]
    assert (ends == sorted(ends)) == (sampler.fallback_reason is None)


def test_on_step_can_end_the_sampling(make):
    sampler, calls = make(build("qwen2")), iter(range(3))
    expected, sampler.on_step = sample(sampler), lambda: 1 / (2 - next(calls))
    with pytest.raises(ZeroDivisionError):
        sample(sampler)
    sampler.on_step = None
    assert sample(sampler) == expected


def test_samplers_of_one_model_share_their_16_bit_copies():
    model, seen = build("qwen2").float(), set()
    samplers = [Sampler(model, SamplingConfig(max_new_tokens=n), autocast_dtype=torch.bfloat16) for n in (2, 3)]
    layer = model.model.layers[0].mlp.up_proj
    for sampler in samplers:
        sampler.on_step = lambda: seen.add((layer.weight.dtype, layer.weight.data_ptr()))
        sample(sampler)
    assert [dtype for dtype, _ in seen] == [torch.bfloat16]

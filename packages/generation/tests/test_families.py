"""Both paths against the model's own forward, across architectures and adapters."""

import re
from types import SimpleNamespace

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from tiny_models import PROMPTS, SEEDS, VOCAB, assert_greedy, assert_logprobs, build, token_ids, with_lora

from grpokit_generation import Sampler, SamplingConfig, engine, prefill
from grpokit_generation.cache import Cache
from grpokit_generation.decoder import Decoder
from grpokit_generation.steps import Step
from grpokit_models import FAMILIES, WRAPPERS, Experts, describe

# transformers' experts read their counts on the host, except on some GPUs.
SERVED = [name for name, family in FAMILIES.items() if family.mlp is not Experts]
SERVED += [name for name in WRAPPERS if not name.endswith("_moe")]

GREEDY = SamplingConfig(max_new_tokens=10, top_k=1)
SAMPLED = SamplingConfig(max_new_tokens=10, temperature=1.3, stop_token_ids=range(88, 97))


def check(model, reason=None):
    greedy = Sampler(model, GREEDY)
    if reason is None:
        assert greedy.fallback_reason is None
    else:
        assert re.search(reason, greedy.fallback_reason)
    groups = greedy.sample(PROMPTS, 1, seeds=SEEDS)
    assert {len(group[0].token_ids) for group in groups} == {10}
    assert_greedy(model, PROMPTS, groups)
    assert_logprobs(model, PROMPTS, Sampler(model, SAMPLED).sample(PROMPTS, 2, seeds=SEEDS), 1.3)


@pytest.mark.parametrize("family", SERVED)
def test_a_decode_step_asks_the_host_for_nothing(family):
    """On the meta device, reading a value raises. A CUDA graph could not capture it either."""
    model, meta = build(family, "meta"), torch.device("meta")
    decoder = Decoder(model, Cache(describe(model.config), torch.float32, meta), None)
    step = Step(*torch.zeros(6, 3, dtype=torch.int64, device=meta), wide=False)
    unmixed = SimpleNamespace(convolve=lambda layer, x, *_, silu: x, delta_rule=lambda layer, q, k, value, *_: value)
    with torch.no_grad(), decoder.installed():
        logits = decoder.decode(step, lambda layer, query, key, value: query.transpose(1, 2), unmixed)
    assert logits.shape == (3, VOCAB)


def test_the_soft_cap_holds_even_where_sdpa_would_drop_it():
    model = build("gemma2")
    model.config._attn_implementation = "sdpa"
    groups = Sampler(model, SAMPLED).sample(PROMPTS, 2, seeds=SEEDS)
    assert_logprobs(build("gemma2"), PROMPTS, groups, 1.3)


@pytest.mark.parametrize("family", ["gemma2", "mistral"])
def test_prefill_in_blocks_and_batches(monkeypatch, family):
    monkeypatch.setattr(prefill, "_QUERY_BLOCK", 4)
    monkeypatch.setattr(engine, "PREFILL_TOKENS", 8)
    check(build(family))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8},
        {"rope_type": "linear", "factor": 4.0},
    ],
)
def test_fixed_rope_scaling_takes_the_engine(rope):
    check(build(rope_parameters={"rope_theta": 1e4, **rope}))


@pytest.mark.parametrize(
    "options", [{}, {"use_dora": True}, {"use_rslora": True}, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}]
)
def test_lora_takes_the_engine(options):
    model = with_lora(build(), **options)
    check(model)
    sampler = Sampler(model, GREEDY)
    adapted = sampler.sample(PROMPTS, 1, seeds=SEEDS)
    with model.disable_adapter():
        base = sampler.sample(PROMPTS, 1, seeds=SEEDS)
        assert_greedy(model, PROMPTS, base)
    assert token_ids(base) != token_ids(adapted)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic"),
        ("bloom", {}, "'bloom'"),
        ("opt", {"ffn_dim": 48}, "'opt'"),
        ("mamba", {"state_size": 4}, "layers of type|'mamba'"),
        ("rwkv", {"num_attention_heads": None}, "'rwkv'"),
        ("lfm2_moe", {"layer_types": ["conv", "full_attention"]}, "conv"),
        ("qwen2_moe", {}, "sliding window"),
        ("llava_next", {}, "'llava_next'"),
        ("llava", {"model_type": "stablelm"}, "'stablelm'"),
    ],
)
def test_other_models_fall_back_and_sample_correctly(family, overrides, reason):
    check(build(family, **overrides), reason)


def test_the_cache_estimate_counts_each_layers_own_keys():
    """Twice two heads of 16 channels, one of 32, and two layers that borrow those."""
    assert Sampler(build("gemma4"), GREEDY).cache_bytes_per_token == 2 * (2 * 2 * 16 + 32) * 4


def test_a_config_that_cannot_be_read_falls_back():
    model = build()
    model.config.num_experts = torch.ones(2)  # neither true nor false
    check(model, "could not inspect")


def test_a_model_that_raises_on_a_batch_is_sampled_row_by_row():
    def one_row_only(module, inputs):
        assert len(inputs[0]) == 1

    model = build("bloom")
    model.lm_head.register_forward_pre_hook(one_row_only)
    check(model, "'bloom'")


def test_a_vision_towers_learned_positions_do_not_limit_the_text():
    check(build("gemma3", max_position_embeddings=8))


def test_lora_on_a_model_that_falls_back():
    check(with_lora(build("bloom")), "'bloom'")


@pytest.mark.filterwarnings("ignore:Position ids")
def test_prompt_tuning_falls_back():
    check(get_peft_model(build(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)), "LoRA")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_catches_a_layer_that_mixes_tokens(dtype):
    model = build(dtype=dtype)
    assert Sampler(model, GREEDY).fallback_reason is None
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert "differ from the model's own" in Sampler(model, GREEDY).fallback_reason


def test_a_window_that_only_the_mask_holds_falls_back():
    """The probe is shorter than this window."""
    model = build("ministral", sliding_window=12)
    model.model.layers[0].self_attn.sliding_window = None
    check(model, "sliding window")


def test_an_unknown_attention_argument_falls_back():
    model = build()
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, {**kwargs, "sinks": torch.zeros(4)}), with_kwargs=True
    )
    check(model, "'sinks'")

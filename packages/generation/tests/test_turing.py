"""The engine as on a T4, where Triton has no tensor cores: compiled on a GPU and interpreted elsewhere."""

from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
from tables import cache_for
from tiny_models import DEVICE, PROMPTS, SEEDS, assert_as_close_as_own_forward, assert_logprobs, build, with_lora

from grpokit_generation import Sampler, SamplingConfig, engine, support
from grpokit_generation.kernels.gpu import Gpu
from grpokit_models import triton_trial

T4 = Gpu(2, 64 * 1024, tensor_cores=False)


@pytest.fixture
def on_a_t4(monkeypatch, kernels):
    monkeypatch.setattr(engine, "kernels_serve", lambda *_: True)
    for name in ("attention", "experts", "projection", "spans"):
        monkeypatch.setattr(import_module(f"grpokit_generation.kernels.{name}"), "gpu_of", lambda _: T4)
    monkeypatch.setattr("grpokit_generation.kernels.projection._launch", Mock(side_effect=SystemExit("it launched")))


@pytest.mark.slow
@pytest.mark.usefixtures("on_a_t4")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "olmoe"])
def test_it_decodes_and_verifies_drafts_in_the_fused_step(family):
    model = build(family, DEVICE, num_attention_heads=2, num_key_value_heads=1)
    model = with_lora(model, target_modules=["q_proj", "o_proj"])
    sampler = Sampler(model, SamplingConfig(max_new_tokens=5), draft_tokens=3)
    groups = sampler.sample(PROMPTS[:1], 2, seeds=SEEDS[:1])
    assert sampler._engine.decoder.fused
    assert_logprobs(model, PROMPTS[:1], groups)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_a_t4")
def test_four_bit_weights_decode_in_graphs_in_fp16(in_four_bits):
    model, exact = in_four_bits(build("qwen3", DEVICE, torch.float16, hidden_size=64, intermediate_size=128))
    sampler = Sampler(model, SamplingConfig(max_new_tokens=32), autocast_dtype=torch.float16)
    groups = sampler.sample(PROMPTS, 4, seeds=SEEDS)
    assert (sampler.no_graphs_reason, sampler._engine.decoder.fused) == (None, True)
    assert_as_close_as_own_forward(model, exact.float(), PROMPTS, groups)


@pytest.mark.parametrize(
    ("capability", "heads", "dim", "reason"),
    [
        ((7, 5), 32, 128, None),
        ((7, 5), 16, 256, None),
        ((7, 5), 8, 512, None),
        ((7, 5), 32, 256, "shared memory"),
        ((7, 5), 16, 512, "shared memory"),
        ((7, 0), 8, 128, "need compute capability 7.5, and this GPU has 7.0"),
    ],
)
def test_what_a_card_cannot_hold_runs_in_torch(monkeypatch, capability, heads, dim, reason):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(triton_trial, "_trial", lambda _: None)
    monkeypatch.setattr(support, "reason_against_triton", triton_trial.reason_against_triton.__wrapped__)
    monkeypatch.setattr("grpokit_generation.kernels.gpu.gpu_of", lambda _: T4)
    cache = cache_for(1, dim, None, torch.float16, "cpu")
    cache.device = torch.device("cuda")
    found = support.reason_against_kernels(Mock(get_text_config=lambda: Mock(num_attention_heads=heads)), cache)
    assert reason in found if reason else found is None

"""The engine where a decode step cannot be held in a CUDA graph."""

from unittest.mock import Mock

import pytest
import torch
from tiny_models import DEVICE, PROMPTS, SEEDS, assert_logprobs, build, logprob_errors, plain_logits, with_lora
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from grpokit_generation import Sampler, SamplingConfig, engine
from grpokit_generation.graphs import StepGraphs
from grpokit_generation.support import reason_against_graphs

CONFIG = SamplingConfig(max_new_tokens=3)


def small():
    return build(device=DEVICE, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)


@pytest.fixture
def capture(monkeypatch, kernels):
    """Gives engines their kernels and `StepGraphs` on any device. This mock stands in for each capture."""
    start, mock = engine.Engine.__init__, Mock(side_effect=RuntimeError("the capture broke"))

    def start_with_graphs(self, *args):
        start(self, *args)
        self.graphs = StepGraphs(self.device, None)

    if DEVICE == "cpu":
        for name in ("Stream", "graph_pool_handle", "synchronize"):
            monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(engine, "kernels_serve", lambda *_: True)
    monkeypatch.setattr(engine.Engine, "__init__", start_with_graphs)
    monkeypatch.setattr(StepGraphs, "_warm_up_and_capture", mock)
    return mock


@pytest.mark.slow
def test_a_failed_capture_costs_only_the_graphs_and_is_not_tried_again(capture):
    model = small()
    sampler = Sampler(model, CONFIG)
    attempts = capture.call_count
    assert_logprobs(model, PROMPTS[1:3], sampler.sample(PROMPTS[1:3], 1, seeds=SEEDS[:2]))
    assert (sampler.fallback_reason, sampler.captures, capture.call_count) == (None, 0, attempts)
    assert "the capture broke" in sampler.no_graphs_reason
    assert sampler._engine.decoder.fused


@pytest.mark.slow
def test_graphs_of_the_models_modules_are_preferred_to_a_fused_step_without(capture):
    capture.side_effect = [RuntimeError("the capture broke"), Mock()]
    with pytest.warns(UserWarning, match="not the faster fused step.*the capture broke"):
        sampler = Sampler(small(), CONFIG)
    assert (sampler.no_graphs_reason, sampler._engine.decoder.fused) == (None, False)


@pytest.mark.slow
def test_a_step_that_fails_without_a_graph_too_leaves_the_engine(capture, monkeypatch):
    monkeypatch.setattr(engine.Engine, "_step", Mock(side_effect=RuntimeError("no such kernel")))
    with pytest.warns(UserWarning, match="not the faster fused step"):
        sampler = Sampler(small(), CONFIG)
    assert "no such kernel" in sampler.fallback_reason
    assert sampler.no_graphs_reason == "they are part of the engine"


def test_a_cpu_says_why_it_has_no_graphs():
    assert Sampler(build(), CONFIG).no_graphs_reason == "they need a CUDA device"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("lora", [False, True])
def test_8_bit_weights_decode_on_the_engine_without_graphs(device, lora, tmp_path):
    pytest.importorskip("bitsandbytes")
    exact = build(initializer_range=0.1, intermediate_size=64)
    exact.save_pretrained(tmp_path)
    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "dtype": torch.float16}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map={"": device}, **options)
    model = with_lora(model, init_lora_weights=True) if lora else model
    sampler = Sampler(model, SamplingConfig(max_new_tokens=16))
    groups = sampler.sample(PROMPTS, 4, seeds=SEEDS)
    assert (sampler.fallback_reason, sampler.captures) == (None, 0), sampler.fallback_reason
    assert "8-bit" in (sampler.no_graphs_reason if device == "cuda" else reason_against_graphs(model))

    eager = []
    for prompt, group in zip(PROMPTS, groups, strict=True):
        for ids in (completion.token_ids for completion in group):
            own, expected = (plain_logits(scorer, prompt, ids).log_softmax(-1) for scorer in (model, exact))
            eager.append((own - expected)[range(len(ids)), ids])
    # Both errors are the same quantisation noise over 256 tokens, and a fault would be many times larger.
    assert logprob_errors(exact, PROMPTS, groups).norm() <= 1.25 * torch.cat(eager).norm()

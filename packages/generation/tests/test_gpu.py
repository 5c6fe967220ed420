"""The engine in CUDA graphs."""

import copy
import gc
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
from tiny_models import (
    PROMPTS,
    SEEDS,
    VOCAB,
    assert_greedy,
    assert_logprobs,
    build,
    logprob_errors,
    plain_logits,
    token_ids,
    with_lora,
)

from grpokit_generation import Sampler, SamplingConfig

pytestmark = pytest.mark.gpu


def graphed(model, config, **options):
    sampler = Sampler(model, config, **options, draft_tokens=0)  # Drafts have graphs of their own.
    assert sampler.fallback_reason is None, sampler.fallback_reason
    assert (sampler.captures, sampler.no_graphs_reason) == (1, None)
    return sampler


def sample(sampler, prompts=PROMPTS, group=3):
    groups = sampler.sample(prompts, group, seeds=range(len(prompts)))
    assert sampler.fallback_reason is None, sampler.fallback_reason
    return groups


@torch.no_grad()
def nudge(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.03 * torch.randn_like(weight)


def assert_as_close_as_eager(model, exact, groups, autocast_dtype=None):
    """Both errors are rounding noise of one size over some hundred tokens, and a fault would be many times larger."""
    ours = logprob_errors(exact, PROMPTS, groups).square().mean().sqrt()
    squares = []
    for prompt, group in zip(PROMPTS, token_ids(groups), strict=True):
        ids = torch.tensor([[*prompt, *tokens] for tokens in group], device="cuda")
        with torch.no_grad(), torch.autocast("cuda", autocast_dtype, enabled=autocast_dtype is not None):
            low = model(input_ids=ids).logits.double().log_softmax(-1)
        with torch.no_grad():
            error = (low - exact(input_ids=ids).logits.log_softmax(-1))[:, len(prompt) - 1 : -1]
        squares.append(error.gather(2, ids[:, len(prompt) :, None]).square().flatten())
    eager = torch.cat(squares).mean().sqrt().cpu()
    assert ours <= 1.25 * eager, f"the engine's log-probs are off by {ours:.3g} and eager's by {eager:.3g}"


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "gemma3", "llava", "mistral3"]
)
def test_graphs_match_the_plain_forward(family):
    model = build(family, "cuda")
    groups = sample(graphed(model, SamplingConfig(max_new_tokens=20, top_k=1)), group=2)
    assert_greedy(model, PROMPTS, groups)
    assert_logprobs(model, PROMPTS, groups)


def test_twenty_rollouts_of_varying_shape_with_updates_between():
    model = build("qwen2", "cuda")
    config = SamplingConfig(max_new_tokens=14, top_k=1, stop_token_ids=range(90, VOCAB), cache_implementation="static")
    sampler = graphed(model, config)
    sample(sampler, PROMPTS, 8)
    captures, memory = sampler.captures, []
    for rollout in range(20):
        nudge(model)
        prompts = [torch.randint(VOCAB, (1 + 4 * rollout + extra,)).tolist() for extra in range(1 + rollout % 4)]
        assert_greedy(model, prompts, sample(sampler, prompts, 1 + rollout % 8))
        memory.append(torch.cuda.memory_allocated())
    assert sampler.captures == captures == 3
    assert max(memory) <= memory[0], memory


def test_the_cache_is_capped_and_handed_back():
    sampler = graphed(build(device="cuda", num_hidden_layers=8), SamplingConfig(max_new_tokens=700))
    sampler.max_cache_bytes = cap = 3000 * sampler.cache_bytes_per_token
    expected = token_ids(sample(sampler))
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert token_ids(sample(sampler)) == expected
    peak, kept = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    assert sampler.stats.preemptions
    assert 0.8 * cap < peak < 1.5 * cap, f"peak {peak}, cap {cap}"
    assert kept <= 0, f"{kept} bytes were kept"


def test_retirement_and_admission_give_the_tokens_of_a_cpu():
    config = SamplingConfig(max_new_tokens=90, stop_token_ids=range(94, VOCAB))
    expected = token_ids(Sampler(build(), config).sample(PROMPTS, 10, seeds=SEEDS))
    sampler = graphed(build(device="cuda"), config)
    rng = torch.cuda.get_rng_state()
    for max_rows in (None, 11):
        sampler.max_rows = max_rows
        assert token_ids(sampler.sample(PROMPTS, 10, seeds=SEEDS)) == expected
    assert torch.equal(torch.cuda.get_rng_state(), rng)


def test_graphs_serve_rows_of_any_length_until_the_page_table_is_too_narrow(monkeypatch):
    monkeypatch.setattr("grpokit_generation.cache._TABLE_COLUMNS", 24)
    model = build(device="cuda", max_position_embeddings=2048)
    sampler, captures = graphed(model, SamplingConfig(max_new_tokens=6)), []
    for length in (1019, 5, 1500, 1900):
        prompts = [torch.randint(VOCAB, (length,)).tolist()]
        assert_logprobs(model, prompts, sample(sampler, prompts, 2))
        captures.append(sampler.captures)
    assert captures == [1, 1, 2, 2]


def test_nothing_is_captured_once_the_callers_threads_may_run():
    model = build(device="cuda")
    sampler, captures = graphed(model, SamplingConfig(max_new_tokens=150, stop_token_ids=range(VOCAB))), set()

    def on_turn(key, row):
        captures.add(sampler.captures)
        future = Future()
        future.set_result([5] * 130 if len(row.token_ids) == 1 else None)
        return future

    groups = sampler.sample(PROMPTS, 4, seeds=SEEDS, on_turn=on_turn)
    assert (captures, sampler.no_graphs_reason) == ({sampler.captures}, None)
    for prompt, [row, *_] in zip(PROMPTS, groups, strict=True):
        expected = plain_logits(model, prompt, row.token_ids)[-1].log_softmax(-1)[row.token_ids[-1]]
        assert abs(row.sampler_logprobs[-1] - expected) < 2e-4


def test_more_rows_than_the_kernels_matmuls_serve():
    model = build("qwen2", "cuda")
    groups = sample(graphed(model, SamplingConfig(max_new_tokens=5)), group=140)
    assert_logprobs(model, PROMPTS, [group[::10] for group in groups])


def test_replaced_weights_are_captured_again():
    model = build(device="cuda")
    sampler = graphed(model, SamplingConfig(max_new_tokens=8))
    model.lm_head.weight.data = 0.2 * torch.randn_like(model.lm_head.weight)
    assert_logprobs(model, PROMPTS, sample(sampler, group=2))
    assert sampler.captures == 2


def test_lora_follows_updates_and_disabled_adapters():
    model = with_lora(build(device="cuda"))
    sampler = graphed(model, SamplingConfig(max_new_tokens=8))
    nudge(model)
    assert_logprobs(model, PROMPTS, sample(sampler, group=2))
    assert sampler.captures == 1
    with model.disable_adapter():
        assert_logprobs(model, PROMPTS, sample(sampler, group=2))
    assert_logprobs(model, PROMPTS, sample(sampler, group=2))


@pytest.mark.parametrize(
    ("dtype", "autocast_dtype", "lora", "liger"),
    [
        (torch.bfloat16, None, False, False),
        (torch.bfloat16, torch.bfloat16, False, True),
        (torch.bfloat16, torch.bfloat16, True, True),
        (torch.float32, torch.bfloat16, False, True),
        (torch.float32, torch.float16, False, False),
    ],
)
def test_low_precision_is_as_close_as_eager(monkeypatch, dtype, autocast_dtype, lora, liger):
    model = build("qwen2", "cuda", dtype)
    model = with_lora(model) if lora else model
    exact = copy.deepcopy(model).double()
    inner = model.get_base_model() if lora else model
    with monkeypatch.context() as patch:
        if liger:
            from liger_kernel.transformers import apply_liger_kernel_to_qwen2
            from transformers.models.qwen2 import modeling_qwen2

            for name in ("apply_rotary_pos_emb", "Qwen2RMSNorm", "Qwen2MLP"):  # Liger replaces these for good.
                patch.setattr(modeling_qwen2, name, getattr(modeling_qwen2, name))
            apply_liger_kernel_to_qwen2(fused_linear_cross_entropy=False, model=inner)
        sampler = graphed(model, SamplingConfig(max_new_tokens=48), autocast_dtype=autocast_dtype)
        sample(sampler, group=8)
        nudge(model)
        weights = copy.deepcopy(model.state_dict())
        groups = sample(sampler, group=8)
    assert sampler.captures == 3
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    exact.load_state_dict(weights)
    assert_as_close_as_eager(model, exact, groups, autocast_dtype)


def test_a_step_that_waits_for_the_host_costs_only_the_graphs():
    model, config = build(device="cuda"), SamplingConfig(max_new_tokens=40, stop_token_ids=range(94, VOCAB))
    expected = token_ids(Sampler(build(), config).sample(PROMPTS, 5, seeds=range(4)))
    model.model.norm.register_forward_hook(lambda module, inputs, output: output * bool(output.isfinite().any()))
    sampler = Sampler(model, config)
    assert "cannot be captured" in sampler.no_graphs_reason
    groups = sample(sampler, group=5)
    assert_logprobs(model, PROMPTS, groups)
    assert (token_ids(groups), sampler.captures) == (expected, 0)


def test_a_broken_capture_leaves_cuda_usable():
    """In a process of its own, because a failure here would spoil every later test."""
    script = """
import torch
from grpokit_generation import Sampler, SamplingConfig
from tiny_models import PROMPTS, SEEDS, assert_logprobs, build

model, config = build(device="cuda"), SamplingConfig(max_new_tokens=8)
sampler = Sampler(model, config)
hook = model.model.norm.register_forward_hook(
    lambda module, inputs, output: output * output.sum().item() if torch.cuda.is_current_stream_capturing() else output
)
assert_logprobs(model, PROMPTS, sampler.sample(PROMPTS, 4, seeds=SEEDS))
assert sampler.fallback_reason is None, sampler.fallback_reason
assert "cannot be captured" in sampler.no_graphs_reason, sampler.no_graphs_reason
assert torch.rand(4, device="cuda").isfinite().all()
hook.remove()
assert_logprobs(model, PROMPTS, sampler.sample(PROMPTS, 4, seeds=SEEDS))
assert Sampler(model, config).captures == 1
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

"""Mixtures of experts on the engine."""

import copy
from pathlib import Path

import pytest
import torch
from tiny_models import DEVICE, PROMPTS, SEEDS, assert_as_close_as_own_forward, assert_logprobs, build, with_lora

from grpokit_generation import Sampler, SamplingConfig, engine
from grpokit_models import (
    FAMILIES,
    Experts,
    ExpertWeights,
    Gate,
    Lora,
    Stacked,
    experts_modules,
    map_tensors,
    mix_experts,
)

CONFIG = SamplingConfig(max_new_tokens=6, stop_token_ids=range(85, 97))
MIXTURES = [name for name, family in FAMILIES.items() if family.mlp is Experts]
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CLAMPED = Gate(slope=1.702, shift=1.0, limit=1.5, interleaved=True)


def mixture(family="qwen3_moe", dtype=torch.float32, lora=False, **settings):
    model = build(family, DEVICE, dtype, **settings)
    model.set_experts_implementation("eager")
    return with_lora(model, **ON_EXPERTS) if lora else model


def on_engine(model, config=CONFIG, **options):
    sampler = Sampler(model, config, **options)
    assert sampler.fallback_reason is None, sampler.fallback_reason
    return sampler


def sample_without_own_experts(sampler, model, monkeypatch, group_size=2):
    module = experts_modules(model)[0]
    base = module.get_base_layer() if hasattr(module, "base_layer") else module
    with monkeypatch.context() as patched:
        implementations = "transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS.get_interface"
        patched.setattr(implementations, lambda *_: pytest.fail(f"{type(base).__name__} ran"))
        return sampler.sample(PROMPTS, group_size, seeds=SEEDS)


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("lora", [False, True])
def test_logprobs_are_those_of_the_unbatched_model_in_float64(monkeypatch, family, lora):
    # Qwen2 MoE's attention is not told its window, so the engine takes it only without one, as it is published.
    settings = {"use_sliding_window": False, "layer_types": None} if family == "qwen2_moe" else {}
    model = mixture(family, torch.float64, lora, **settings)
    assert_logprobs(model, PROMPTS, sample_without_own_experts(on_engine(model), model, monkeypatch))


@pytest.mark.usefixtures("kernels")
def test_a_whole_rollout_on_the_kernels(monkeypatch):
    monkeypatch.setattr(engine, "kernels_serve", lambda *_: True)
    model = mixture(lora=True, num_hidden_layers=1)
    sampler = on_engine(model, SamplingConfig(max_new_tokens=3))
    assert_logprobs(model, PROMPTS, sample_without_own_experts(sampler, model, monkeypatch, group_size=1))


def test_each_call_reads_the_present_weights_and_adapters():
    model = mixture(lora=True).requires_grad_(False)
    sampler = on_engine(model)
    sampler.sample(PROMPTS, 1, seeds=SEEDS)
    for weight in experts_modules(model)[0].parameters():
        weight.mul_(1.5)
    assert_logprobs(model, PROMPTS, sampler.sample(PROMPTS, 1, seeds=SEEDS))
    with model.disable_adapter():
        assert_logprobs(model, PROMPTS, sampler.sample(PROMPTS, 1, seeds=SEEDS))


def test_under_autocast_the_experts_compute_on_fresh_16_bit_copies(monkeypatch):
    model = mixture().requires_grad_(False)
    sampler, seen = on_engine(model, autocast_dtype=torch.float16), []
    own = experts_modules(model)[-1].down_proj.mul_(2)
    monkeypatch.setattr(sampler._engine.decoder.experts, "_forward", lambda weights, x, *_: seen.append(weights) or x)
    for _ in range(2):
        sampler.sample(PROMPTS[:1], 1, seeds=[0])
    assert torch.equal(seen[-1].down.weight, own.half())
    assert seen[-1].down.weight is seen[1].down.weight
    assert own.dtype == torch.float32


def test_decoding_skips_a_balancing_loss_that_the_config_asks_for(monkeypatch):
    model = mixture(output_router_logits=True)
    sampler = on_engine(model)
    with monkeypatch.context() as patched:
        patched.setattr(f"{type(model).__module__}.load_balancing_loss_func", lambda *_, **__: pytest.fail("it ran"))
        groups = sampler.sample(PROMPTS, 1, seeds=SEEDS)
    assert_logprobs(model, PROMPTS, groups)


def test_altered_experts_run_as_themselves():
    model = mixture()
    experts_modules(model)[0].act_fn = torch.nn.Tanh()
    assert_logprobs(model, PROMPTS, on_engine(model).sample(PROMPTS, 2, seeds=SEEDS))


def test_the_probe_turns_off_wrong_experts_alone(monkeypatch):
    for module in ("experts", "kernels.experts") if DEVICE == "cuda" else ("experts",):
        monkeypatch.setattr(f"grpokit_generation.{module}.mix_experts", lambda x, *_: 0.5 * x)
    model = mixture()
    with pytest.warns(UserWarning, match="the model's own experts, which is slower: the engine's logits differ"):
        sampler = on_engine(model)
    assert_logprobs(model, PROMPTS, sampler.sample(PROMPTS, 2, seeds=SEEDS))


def random_weights(experts, width, inner, gate, ranks, dtype=torch.float32):
    """The clamped kind is stored transposed and has biases."""

    def stacked(outputs, inputs, rank):
        def random(*shape):
            return (torch.randn(experts, *shape, device=DEVICE) * shape[-1] ** -0.5).to(dtype)

        weight, lora = random(outputs, inputs), Lora(random(rank, inputs), random(outputs, rank), 0.7) if rank else None
        if gate.interleaved:
            return Stacked(weight.mT.contiguous().mT, 5 * random(outputs), lora)
        return Stacked(weight, None, lora)

    torch.manual_seed(0)
    return ExpertWeights(stacked(2 * inner, width, ranks[0]), stacked(width, inner, ranks[1]), gate)


def random_step(tokens, choices, weights):
    """The experts' popularity is uneven, and the second has no token."""
    experts, _, width = weights.gate_up.weight.shape
    scores = torch.randn(tokens, experts, device=DEVICE) + torch.randn(experts, device=DEVICE)
    scores[:, 1] = -torch.inf
    best, routes = scores.topk(choices)
    return torch.randn(tokens, width, device=DEVICE).to(weights.down.weight.dtype), routes, best.softmax(-1)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("tokens", "experts", "choices", "width", "inner", "gate", "ranks"),
    [
        (1, 7, 3, 24, 40, Gate(), (0, 0)),
        (37, 5, 2, 72, 33, Gate(), (3, 40)),
        (19, 3, 1, 70, 48, CLAMPED, (4, 0)),
        (350, 4, 3, 16, 8, Gate(slope=1.6, cubic=0.07), (0, 1)),
    ],
)
def test_the_kernels_match_their_twin(monkeypatch, tokens, experts, choices, width, inner, gate, ranks):
    from grpokit_generation.kernels import experts as kernels

    monkeypatch.setattr(kernels, "_MOST_TOKENS", 345)
    weights = random_weights(experts, width, inner, gate, ranks)
    x, routes, shares = random_step(tokens, choices, weights)
    expected = mix_experts(x.double(), routes, shares.double(), map_tensors(weights, torch.Tensor.double))
    assert (kernels.mix_experts(x, routes, shares, weights, None) - expected).abs().max() < 2e-5


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("live", [[], [2, 3, 6]])
def test_padding_gets_no_expert(live):
    from grpokit_generation.kernels import experts as kernels
    from grpokit_generation.kernels.expert_blocks import sort_into_blocks

    weights = random_weights(16, 16, 8, Gate(), (0, 0))
    x, routes, shares = random_step(8, 2, weights)
    widths = torch.zeros(8, dtype=torch.int64, device=DEVICE)
    widths[live] = 1
    expected = mix_experts(x, routes, shares, weights) * widths[:, None]
    x[widths == 0] = shares[widths == 0] = torch.nan
    torch.testing.assert_close(kernels.mix_experts(x, routes, shares, weights, widths), expected)
    experts, begins, ends = sort_into_blocks(routes, widths, 16, 16).table.T
    assert experts[begins < ends].tolist() == routes[live].unique().tolist()


def assert_as_close_as_the_twin(weights, tokens, choices):
    from grpokit_generation.kernels import experts as kernels

    x, routes, shares = random_step(tokens, choices, weights)
    exact = mix_experts(x.float(), routes, shares, map_tensors(weights, torch.Tensor.float))
    mixed = kernels.mix_experts(x, routes, shares, weights, torch.ones_like(routes[:, 0]).contiguous())
    assert (mixed - exact).norm() <= (mix_experts(x, routes, shares, weights) - exact).norm()
    return x, routes, shares, mixed


@pytest.mark.usefixtures("kernels")
def test_wide_tiles_in_float16():
    assert_as_close_as_the_twin(random_weights(3, 136, 72, CLAMPED, (0, 0), torch.float16), 70, 2)


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["75", "80", "86", "89", "90", "100", "120"])
def test_the_kernels_compile_within_shared_memory(run_compiler, capability):
    printed = run_compiler(Path(__file__).with_name("compile_expert_kernels.py"), capability)
    assert all(f"{kernel} sm_{capability}" in printed for kernel in ("_sort", "_project", "_sum"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "choices", "gate", "ranks", "dtype"),
    [
        ((64, 2048, 768), 8, Gate(), (0, 0), torch.bfloat16),
        ((16, 2880, 2880), 4, CLAMPED, (0, 0), torch.bfloat16),
        ((32, 2048, 1024), 4, Gate(), (32, 16), torch.float16),
    ],
    ids=["silu", "clamped", "lora"],
)
def test_real_widths_are_as_close_as_the_twin_and_repeat(shape, choices, gate, ranks, dtype):
    from grpokit_generation.kernels import experts as kernels

    weights = random_weights(*shape, gate, ranks, dtype)
    for tokens in (8, 128, 256, 2000):
        x, routes, shares, mixed = assert_as_close_as_the_twin(weights, tokens, choices)
        assert torch.equal(
            kernels.mix_experts(x, routes, shares, weights, torch.ones_like(routes[:, 0]).contiguous()), mixed
        )


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Decoding runs")
def test_graphs_in_bf16_are_as_close_as_the_models_own_forward():
    """Every token takes every expert, so that rounding cannot change a route."""
    settings = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 128, "initializer_range": 0.05}
    model = mixture(dtype=torch.bfloat16, lora=True, num_experts_per_tok=4, **settings)
    exact = copy.deepcopy(model).float()
    sampler = on_engine(model, SamplingConfig(max_new_tokens=48))
    groups = sampler.sample(PROMPTS, 3, seeds=SEEDS)
    assert sampler.no_graphs_reason is None, sampler.no_graphs_reason
    captures = sampler.captures
    assert sampler.sample(PROMPTS, 3, seeds=SEEDS) == groups
    assert sampler.captures == captures
    assert_as_close_as_own_forward(model, exact, PROMPTS, groups)

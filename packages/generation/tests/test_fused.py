"""The fused decode step and its kernels, compiled on a GPU and interpreted elsewhere."""

import functools

import pytest
import torch
from tiny_models import DEVICE, PROMPTS, SEEDS, assert_logprobs, build, with_lora
from transformers.activations import ACT2FN

from grpokit_generation import Sampler, SamplingConfig, engine
from grpokit_generation.fusing import fusable_weights
from grpokit_models import FAMILIES, Linear, Lora, describe

pytestmark = pytest.mark.usefixtures("kernels")

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def randomised(model):
    """A fresh model's biases are all 0 and its norm weights all 1, which would hide a mix-up."""
    with torch.no_grad():
        scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
        for weight in (*model.parameters(), *scalars):
            if weight.ndim == 1:
                weight += 0.3 * torch.randn_like(weight)
    return model


@pytest.fixture
def sampler_for(monkeypatch):
    monkeypatch.setattr(engine, "kernels_serve", lambda *_: True)
    return lambda model: Sampler(model, SamplingConfig(max_new_tokens=3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True}),
        ("lfm3", {"use_attention_gate": False}),
        ("olmoe", {"clip_qkv": 0.5}),
        *((name, {}) for name, family in FAMILIES.items() if family.block and name != "qwen2_moe"),
        ("qwen2_moe", {"use_sliding_window": False, "layer_types": None}),
        *((wrapper, {}) for wrapper in ("qwen3_5", "gemma3", "gemma4", "mistral3")),
    ],
)
def test_the_fused_step_matches_the_models_forward(sampler_for, family, changes):
    model = randomised(build(family, DEVICE, num_attention_heads=2, num_key_value_heads=1, **changes))
    sampler = sampler_for(model)
    groups = sampler.sample(PROMPTS[:2], 2, seeds=SEEDS[:2])
    assert sampler._engine.decoder.fused or "clip_qkv" in changes
    assert_logprobs(model, PROMPTS[:2], groups)


@pytest.mark.slow
@pytest.mark.parametrize("hooked", ["model.layers.0", "model.layers.1", "model.layers.2", "model.norm"])
def test_a_hook_between_fused_layers_sees_and_changes_the_real_hidden_states(sampler_for, hooked):
    model = randomised(build("gemma3_text", DEVICE, num_hidden_layers=3, layer_types=["sliding_attention"] * 3))
    model.get_submodule(hooked).register_forward_pre_hook(lambda _, args: (args[0].flip(-1),))
    sampler = sampler_for(model)
    groups = sampler.sample(PROMPTS[:1], 1, seeds=SEEDS[:1])
    assert sampler._engine.decoder.fused
    assert_logprobs(model, PROMPTS[:1], groups)


@pytest.mark.slow
def test_a_hook_on_attention_that_borrows_keys_leaves_its_lender_a_module(sampler_for):
    model = randomised(build("gemma4_text", DEVICE))
    assert fused_parts(model) == [(True, True)] * len(model.model.layers)
    model.model.layers[-1].self_attn.register_forward_hook(lambda *_: None)
    sampler = sampler_for(model)
    groups = sampler.sample(PROMPTS[:1], 1, seeds=SEEDS[:1])
    assert sampler._engine.decoder.fused
    assert_logprobs(model, PROMPTS[:1], groups)


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj", "up_proj"]])
def test_the_fused_step_adds_adapters(sampler_for, targets):
    model = randomised(build("llama", DEVICE, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1))
    model = with_lora(model, target_modules=targets, rank_pattern={"v_proj": 20})
    sampler = sampler_for(model)
    groups = sampler.sample(PROMPTS[:2], 2, seeds=SEEDS[:2])
    assert sampler._engine.decoder.fused
    assert_logprobs(model, PROMPTS[:2], groups)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "qwen3_5_text"])
def test_the_fused_step_takes_many_tokens_through_cublas(sampler_for, monkeypatch, family):
    model = randomised(build(family, DEVICE, num_attention_heads=2, num_key_value_heads=1))
    model = with_lora(model, target_modules=["k_proj", "up_proj", "down_proj"])
    monkeypatch.setattr("grpokit_generation.kernels.projection.MAX_ROWS", 0)
    sampler = sampler_for(model)
    groups = sampler.sample(PROMPTS[:2], 2, seeds=SEEDS[:2])
    assert sampler._engine.decoder.fused
    assert_logprobs(model, PROMPTS[:2], groups)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", ["k_proj", "up_proj", "down_proj"]),
        pytest.param("qwen3_5_text", "all-linear", marks=pytest.mark.slow),
        pytest.param("gemma4_text", "all-linear", marks=pytest.mark.slow),
    ],
)
def test_the_fused_step_reads_four_bit_weights(sampler_for, in_four_bits, family, targets):
    sizes = {"num_hidden_layers": 1, "attention_bias": True, "hidden_size": 64} if family == "llama" else {}
    model, _ = in_four_bits(randomised(build(family, DEVICE, num_attention_heads=2, num_key_value_heads=1, **sizes)))
    model = with_lora(model, target_modules=targets)
    sampler = sampler_for(model)
    groups = sampler.sample(PROMPTS[:1], 2, seeds=SEEDS[:1])
    assert sampler._engine.decoder.fused
    assert set(fused_parts(model.get_base_model())) == {(True, True)}
    assert (sampler.no_graphs_reason is None) == (DEVICE == "cuda")
    assert_logprobs(model, PROMPTS[:1], groups)


def fused_parts(model, dtype=torch.float32):
    layers = fusable_weights(model, describe(model.config), dtype)
    return [layer and (layer.mixer is not None, layer.mlp is not None) for layer in layers]


def test_only_an_unaltered_model_is_fused_whole():
    hooked, scaled, turned = build(), build(), build()
    turned.model.rotary_emb.forward = build().model.rotary_emb.forward
    hooked.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    scaled.model.layers[1].mlp.__class__ = type("Scaled", (type(scaled.model.layers[1].mlp),), {})
    unusual = [
        with_lora(build("qwen2"), **options)
        for options in ({"use_dora": True}, {"lora_bias": True, "target_modules": ["q_proj"]}, {"r": 65})
    ]
    others = [hooked, scaled, build(mlp_bias=True), build(hidden_act="gelu"), *(m.get_base_model() for m in unusual)]

    def can_fuse(model, dtype):
        return fused_parts(model, dtype) == [(True, True)] * 2

    assert can_fuse(build(), torch.float32)
    assert not can_fuse(build(), torch.bfloat16)
    assert not any(can_fuse(model, torch.float32) for model in [*others, turned, build("cohere")])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.layers.1.mlp", [(True, True), (True, False)]),
        ("model.layers.0.mlp.down_proj", [(True, False), (True, True)]),
        ("model.layers.0.self_attn.k_norm", [(False, True), (True, True)]),
        ("model.layers.1.input_layernorm", [(True, True), None]),
        ("model.layers.0", [None, (True, True)]),
        ("model.embed_tokens", [(True, True)] * 2),
        ("model.rotary_emb", []),
    ],
)
def test_a_hook_costs_only_the_part_that_holds_it(name, expected):
    model = build("qwen3")
    model.get_submodule(name).register_forward_hook(lambda *_: None)
    assert fused_parts(model) == expected


def test_unknown_parts_run_their_own_modules_beside_fused_ones(sampler_for):
    model = randomised(build("qwen3", DEVICE, num_attention_heads=2, num_key_value_heads=1))
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    model = with_lora(model, target_modules=["k_proj"], layers_to_transform=[1], use_dora=True)
    assert fused_parts(model.get_base_model()) == [(True, False), (False, True)]
    sampler = sampler_for(model)
    groups = sampler.sample(PROMPTS[:2], 1, seeds=SEEDS[:2])
    assert sampler._engine.decoder.fused
    assert_logprobs(model, PROMPTS[:2], groups)


def test_a_wrapped_rotary_embedding_is_not_taken_for_the_stock_one(monkeypatch):
    model = build()
    kind = type(model.model.rotary_emb)
    stock = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(stock)(lambda *args, **options: stock(*args, **options)))
    assert fused_parts(model) == []


@pytest.mark.slow
def test_a_layer_that_the_fused_step_gets_wrong_decodes_through_its_modules(sampler_for, monkeypatch):
    model = build(device=DEVICE, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    monkeypatch.setattr(torch.nn.functional, "silu", torch.tanh)  # No reader of the modules can see this.
    with pytest.warns(UserWarning, match="not the faster fused step"):
        sampler = sampler_for(model)
    assert sampler.fallback_reason is None
    assert_logprobs(model, PROMPTS[:1], sampler.sample(PROMPTS[:1], 2, seeds=[0]))


@pytest.mark.slow
def test_a_model_that_can_be_fused_only_later_is_probed_then(sampler_for, monkeypatch):
    model = build(device=DEVICE, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    monkeypatch.setattr(torch.nn.functional, "silu", torch.tanh)  # No reader of the modules can see this.
    with model.model.rotary_emb.register_forward_hook(lambda *_: None):
        sampler = sampler_for(model)
    with pytest.warns(UserWarning, match="not the faster fused step"):
        groups = sampler.sample(PROMPTS[:1], 1, seeds=[0])
    assert_logprobs(model, PROMPTS[:1], groups)


@pytest.mark.parametrize("rope", [LLAMA3_ROPE, {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}])
def test_rotations_are_the_models_own_at_any_position(rope):
    from grpokit_generation.kernels.heads import rotation

    rotary = build("llama", DEVICE, head_dim=24, rope_parameters=dict(rope)).model.rotary_emb
    positions = torch.tensor([0, 1, 77, 4097, 1_000_003], device=DEVICE)
    expected = rotary(torch.zeros(1, device=DEVICE), positions[None])
    torch.testing.assert_close(rotation(positions, rotary.inv_freq, rotary.attention_scaling, torch.float32), expected)


@pytest.mark.parametrize(("dtype", "rank"), [(torch.float32, 0), (torch.float16, 0), (torch.float32, 5)])
@pytest.mark.parametrize(
    ("rows", "depth", "sizes"),
    [
        (1, 16, (5,)),
        (19, 208, (70, 24, 24)),
        (131, 80, (65, 3)),
        (3, 1104, (9, 8)),
        (35, 48, (549,)),
        (251, 32, (131, 7)),
    ],
)
def test_matmuls_on_awkward_shapes(monkeypatch, dtype, rank, rows, depth, sizes):
    from grpokit_generation.kernels import gpu, projection

    def random(*shape):
        return torch.randn(shape, device=DEVICE).div(shape[-1] ** 0.5).to(dtype)

    # With so few SMs the 549 outputs take a second block.
    real = gpu.gpu_of(torch.device(DEVICE))
    monkeypatch.setattr(projection, "gpu_of", lambda _: gpu.Gpu(8, real.shared_bytes if DEVICE == "cuda" else 2**18))
    torch.manual_seed(0)
    x, linears, exact = random(rows, depth) * depth**0.5, [], []
    for size in (*sizes, sizes[0]):
        adapter = Lora(random(rank, depth), random(size, rank), 0.7) if rank else None
        linears.append(Linear(random(size, depth), None, adapter))
        change = 0.7 * adapter.up.double() @ adapter.down.double() if rank else 0
        exact.append(x.double() @ (linears[-1].weight.double() + change).T)
    biased = [linear._replace(bias=random(len(linear.weight))) for linear in linears[:-1]]
    expected = torch.cat(exact[:-1], 1) + torch.cat([linear.bias for linear in biased])
    torch.testing.assert_close(projection.project(x, biased).sum(0), expected.float())
    activation = "gelu_pytorch_tanh" if rows % 3 == 2 else "silu"
    gated = ACT2FN[activation](exact[0]) * exact[-1]
    torch.testing.assert_close(projection.project_gated(x, linears[0], linears[-1], activation), gated.to(dtype))


def test_the_slowest_decays_keep_their_precision():
    from grpokit_generation.kernels.gating import decay_and_strength

    steps = torch.linspace(-30, 30, 60, device=DEVICE).view(1, 20, 3)
    log_rate, bias = torch.tensor([[0.0, 2, -1], [0.5, 0, -2]], device=DEVICE)
    log_decay, beta = decay_and_strength(torch.cat([-steps, steps], dim=2), log_rate, bias)
    expected = -log_rate.exp() * torch.nn.functional.softplus(steps[0] + bias)
    torch.testing.assert_close(log_decay, expected, atol=0, rtol=2e-5)
    torch.testing.assert_close(beta, steps[0].neg().sigmoid())

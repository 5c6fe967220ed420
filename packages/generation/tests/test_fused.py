"""The fused decode step and its kernels, compiled on a GPU and interpreted elsewhere."""

import pytest
import torch
from tiny_models import DEVICE, PROMPTS, SEEDS, assert_logprobs, build, with_lora

from grpokit_generation import Sampler, SamplingConfig, engine
from grpokit_generation.fused import can_fuse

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
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.3 * torch.randn_like(weight)
    return model


@pytest.fixture
def sampler_for(monkeypatch):
    monkeypatch.setattr(engine, "kernels_serve", lambda *_: True)
    return lambda model: Sampler(model, SamplingConfig(max_new_tokens=3))


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {"rope_parameters": LLAMA3_ROPE}), ("mistral", {}), ("qwen2", {}), ("qwen3", {})]
)
def test_the_fused_step_matches_the_models_forward(sampler_for, family, changes):
    model = randomised(build(family, DEVICE, num_attention_heads=2, num_key_value_heads=1, **changes))
    sampler = sampler_for(model)
    groups = sampler.sample(PROMPTS[:2], 2, seeds=SEEDS[:2])
    assert sampler._engine.decoder.fused
    assert_logprobs(model, PROMPTS[:2], groups)


def test_only_an_unaltered_model_is_fused():
    hooked, scaled = build(), build()
    hooked.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    scaled.model.layers[1].mlp.__class__ = type("Scaled", (type(scaled.model.layers[1].mlp),), {})
    others = [hooked, scaled, with_lora(build()).get_base_model(), build(mlp_bias=True), build(hidden_act="gelu")]
    assert can_fuse(build(), torch.float32)
    assert not can_fuse(build(), torch.bfloat16)
    assert not any(can_fuse(model, torch.float32) for model in [*others, build("gemma")])


def test_a_layer_that_the_fused_step_gets_wrong_decodes_through_its_modules(sampler_for):
    model = build(device=DEVICE, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: 2 * type(mlp).forward(mlp, x)
    with pytest.warns(UserWarning, match="not the faster fused step"):
        sampler = sampler_for(model)
    assert sampler.fallback_reason is None
    assert_logprobs(model, PROMPTS[:1], sampler.sample(PROMPTS[:1], 2, seeds=[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("rows", "depth", "sizes"), [(1, 16, (5,)), (19, 208, (70, 24, 24)), (131, 80, (65, 3)), (3, 1104, (9, 8))]
)
def test_products_on_awkward_shapes(dtype, rows, depth, sizes):
    from grpokit_generation.kernels.projection import project, project_gated

    torch.manual_seed(0)
    x = torch.randn(rows, depth, device=DEVICE).to(dtype)
    weights = [torch.randn(size, depth, device=DEVICE).div(depth**0.5).to(dtype) for size in (*sizes, sizes[0])]
    exact = [x.double() @ weight.double().T for weight in weights]
    torch.testing.assert_close(project(x, weights[:-1]).sum(0), torch.cat(exact[:-1], 1).float())
    gated = torch.nn.functional.silu(exact[0]) * exact[-1]
    torch.testing.assert_close(project_gated(x, weights[0], weights[-1]), gated.to(dtype))

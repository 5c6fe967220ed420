from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpokit_packing import FusedLayers, pack, packed_attention, unsupported_reason
from grpokit_packing.flash import can_flash

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
SHAPES = ((150, (70, 1, 200, 2)), (3, (1, 1)), (1, (140, 33)), (40, (9,)))


def assert_no_worse_than_eager(ours, eager, exact):
    for name, actual, plain, expected in zip(("log-probs", "gradients"), ours, eager, exact, strict=True):
        error, allowed = (actual - expected).norm().item(), (plain - expected).norm().item()
        # Both errors are single draws of rounding noise, hence the factor.
        assert error <= 1.5 * allowed, f"{name}: error {error:.3e}, eager's {allowed:.3e}"


def test_flash_serves_half_precision_from_ampere_on():
    query = torch.empty(1, 1, 128, device="cuda")
    assert not can_flash(query)
    assert can_flash(query.bfloat16()) == (torch.version.hip is None and torch.cuda.get_device_capability()[0] >= 8)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_error_is_no_worse_than_eagers(family, autocast, tiny, rollout, packed, unbatched):
    exact = unbatched(tiny(family, **SIZES).cuda(), *rollout(SHAPES))
    model = tiny(family, torch.float32 if autocast else torch.bfloat16, **SIZES).cuda()
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False) if autocast else nullcontext():
        assert unsupported_reason(model) is None
        eager = unbatched(model, *rollout(SHAPES))
        model.gradient_checkpointing_enable()
        assert_no_worse_than_eager(packed(model, *rollout(SHAPES), 400), eager, exact)


def test_fp32_matches_unbatched(tiny, rollout, packed, unbatched):
    exact = unbatched(tiny("qwen2", **SIZES).cuda(), *rollout(SHAPES))
    ours = packed(tiny("qwen2", torch.float32, **SIZES).cuda(), *rollout(SHAPES))
    errors = [
        ((actual - expected).norm() / expected.norm()).item() for actual, expected in zip(ours, exact, strict=True)
    ]
    assert max(errors) < 1e-5, errors


def test_liger_layers(tiny, rollout, packed, unbatched, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    from transformers.models.qwen2 import modeling_qwen2

    exact = unbatched(tiny("qwen2", **SIZES).cuda(), *rollout(SHAPES))
    model = tiny("qwen2", torch.bfloat16, **SIZES).cuda()
    eager = unbatched(model, *rollout(SHAPES))
    # Liger rebinds these for the whole process, so have them put back afterwards.
    for name in ("apply_rotary_pos_emb", "Qwen2RMSNorm", "Qwen2MLP"):
        monkeypatch.setattr(modeling_qwen2, name, getattr(modeling_qwen2, name))
    liger.apply_liger_kernel_to_qwen2(model=model, fused_linear_cross_entropy=False)
    assert unsupported_reason(model) is None
    assert_no_worse_than_eager(packed(model, *rollout(SHAPES)), eager, exact)


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_the_host_never_waits(family, tiny, rollout):
    model = tiny(family, torch.bfloat16, **SIZES).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = pack(*rollout(SHAPES))[0].to("cuda")
        with packed_attention(model):
            model(**batch.model_inputs()).logits.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("family", "rank"), [("llama", 0), ("qwen2", 0), ("qwen2", 8), ("qwen3", 0), ("qwen3", 32), ("llama", 64)]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_fused_layers_are_no_worse_than_eager(family, rank, autocast, tiny, rollout, packed, unbatched):
    def build(dtype):
        model = tiny(family, torch.float32, **SIZES)
        if rank:
            model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False))
        return model.to("cuda", dtype)

    exact = unbatched(build(torch.float64), *rollout(SHAPES))
    model = build(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False) if autocast else nullcontext():
        fused = FusedLayers(model)
        assert fused.unsupported_reason is None
        eager = unbatched(model, *rollout(SHAPES))
        with fused.active(accumulate=True):
            assert_no_worse_than_eager(packed(model, *rollout(SHAPES), 400), eager, exact)

"""The fused layers, compiled on a GPU and interpreted elsewhere."""

import copy
import functools
import gc
import types
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from transformers.models.qwen2 import modeling_qwen2

from grpokit_models import FAMILIES, WRAPPERS, FourBit, Linear, Lora, without_failing_fla
from grpokit_packing import FusedLayers, layers, pack, packed_attention, recurrence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = ((5, (4, 1, 3)), (2, (2,)))
# No size is a power of two.
AWKWARD = {"hidden_size": 36, "intermediate_size": 50, "num_attention_heads": 6, "head_dim": 12}
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def fused_calls(monkeypatch):
    calls, forward = [], layers._fused_forward
    monkeypatch.setattr(layers, "kernels_serve", lambda _: True)
    monkeypatch.setattr(recurrence, "kernels_serve", lambda _: True)
    monkeypatch.setattr(layers, "_fused_forward", lambda *args: calls.append(args[1]) or forward(*args))
    return calls


@pytest.fixture
def build(tiny):
    def run(family="qwen2", lora=None, sizes=AWKWARD, **overrides):
        model = tiny(family, torch.float32, **sizes | overrides)
        with torch.no_grad():  # Biases of 0 and norm weights of 1 would hide a mix-up.
            for weight in model.parameters():
                weight += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
            for name, buffer in model.named_buffers():
                if name.endswith("layer_scalar"):
                    buffer *= 0.7
        if lora is not None:
            model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **lora))
        return model.to(DEVICE)

    return run


@pytest.fixture
def assert_exact(fused_calls, rollout, packed, unbatched):
    def run(model, fused, calls, twin=None):
        exact = copy.deepcopy(twin or model).double()
        with without_failing_fla(exact).active():
            expected = unbatched(exact, *rollout(SHAPES))[0]
        fused_calls.clear()
        with fused.active():
            torch.testing.assert_close(packed(model, *rollout(SHAPES))[0], expected, rtol=1e-5, atol=1e-5)
        assert len(fused_calls) == calls
        for (name, ours), theirs in zip(model.named_parameters(), exact.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None), name
            if ours.grad is not None:
                assert (ours.grad - theirs.grad).norm() <= 1e-4 * theirs.grad.norm(), name

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {}),
        ("ministral", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen2", {"lora": {"target_modules": "all-linear"}}),
        ("llama", {"lora": {"target_modules": "all-linear", "alpha_pattern": {"up_proj": 2}}, "mlp_bias": True}),
        ("qwen3", {"lora": {"target_modules": "all-linear", "rank_pattern": {"k_proj": 5, "down_proj": 2}}}),
        ("qwen3", {"lora": {"target_modules": ["k_proj", "up_proj"], "use_rslora": True}}),
    ],
)
def test_every_gradient_equals_the_unbatched_one(build, assert_exact, family, options):
    model = build(family, **options)
    fused = FusedLayers(model)
    assert fused.unsupported_reason is None
    assert_exact(model, fused, calls=2)


WITH_BLOCKS = [name for name, family in FAMILIES.items() if family.block]
WITH_BLOCKS += [name for name, wrapper in WRAPPERS.items() if wrapper.text or wrapper.tiny_text in WITH_BLOCKS]
QUICK = ("gemma4_text", "qwen3_5_text")
AS_PUBLISHED = {"qwen2_moe": {"use_sliding_window": False, "layer_types": None}}


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in WITH_BLOCKS]
)
def test_every_known_block_has_the_unbatched_gradient(build, assert_exact, fused_calls, family):
    model = build(family, sizes={}, **AS_PUBLISHED.get(family, {}))
    fused = FusedLayers(model)
    assert fused.unsupported_reason is None
    own_modules = family == "qwen3_next"  # Its first layer has experts, and projections in another order.
    assert_exact(model, fused, calls=len(model.get_decoder().layers) - own_modules)
    if not family.startswith("lfm"):
        assert all(weights.mixer for weights in fused_calls)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "qwen3_5_text", "olmoe"])
def test_other_blocks_with_adapters_and_checkpointing(build, assert_exact, family):
    targets = r".*\.(\w+_proj|in_proj_\w+|per_layer_input_gate)"
    model = build(family, {"target_modules": "q_proj|.*o_proj" if family == "olmoe" else targets}, sizes={})
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_exact(model, FusedLayers(model), calls=2 * len(model.get_decoder().layers))


@pytest.mark.slow
@pytest.mark.parametrize("own", [1, 3])
def test_a_module_and_a_fused_layer_share_keys_either_way(build, assert_exact, fused_calls, own):
    model = build("gemma4_text", sizes={})
    double_the_output(model.model.layers[own].self_attn.q_proj)
    assert_exact(model, FusedLayers(model), calls=5)
    assert [weights.mixer is None for weights in fused_calls] == [number == own for number in range(5)]


@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("qwen2", "all-linear", {}),
        pytest.param("qwen3", ["k_proj", "up_proj"], {"quant_type": "fp4"}, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", "all-linear", {"compress_statistics": False}, marks=pytest.mark.slow),
        pytest.param("gemma4_text", "all-linear", {"quant_storage": torch.float32}, marks=pytest.mark.slow),
    ],
)
def test_four_bit_weights_give_the_gradient_of_their_dense_twin(
    build, in_four_bits, assert_exact, fused_calls, family, targets, options
):
    config = LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, target_modules=targets)
    model, twin = (
        get_peft_model(one, copy.deepcopy(config)) for one in in_four_bits(build(family, sizes={}), **options)
    )
    set_peft_model_state_dict(twin, get_peft_model_state_dict(model))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    fused = FusedLayers(model)
    assert fused.unsupported_reason is None
    assert_exact(model, fused, calls=2 * len(model.get_decoder().layers), twin=twin)
    assert all(weights.mixer and isinstance(weights.mlp.down.weight, FourBit) for weights in fused_calls)


def test_one_layer_with_every_kind_of_weight_trained(build, assert_exact):
    model = build("qwen3", {"target_modules": ["k_proj", "up_proj"]}, attention_bias=True, **ONE_LAYER)
    assert_exact(model.requires_grad_(), FusedLayers(model), calls=1)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_and_partly_frozen_layers(build, assert_exact, reentrant):
    model = build("qwen3", attention_bias=True)
    for name, weight in model.named_parameters():
        weight.requires_grad_(not any(part in name for part in ("k_proj.w", "v_proj.b", "q_norm", "0.input", "gate")))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact(model, FusedLayers(model), calls=4)


@pytest.mark.slow
def test_a_norms_weight_gradient_sums_several_tokens_in_one_program(build, assert_exact, monkeypatch):
    from grpokit_packing.layers import heads, norm

    monkeypatch.setattr(norm, "_PROGRAMS", 5)
    monkeypatch.setattr(heads, "_PROGRAMS", 5)
    model = build("qwen3", **ONE_LAYER)
    assert_exact(model, FusedLayers(model), calls=1)


def test_adapters_inside_swiglu_sum_over_several_tiles_and_programs(kernels, monkeypatch):
    from grpokit_packing.layers import adapted_gating, adapted_mlp
    from grpokit_packing.layers.linear import project, tensors_of

    def weight(*shape, trained=True):
        return (torch.randn(shape, device=DEVICE) / shape[-1] ** 0.5).requires_grad_(trained)

    def plain(x, linear):
        return x @ linear.weight.T + linear.lora.scale * x @ linear.lora.down.T @ linear.lora.up.T

    for name in ("FORWARD", "BACKWARD"):
        monkeypatch.setattr(adapted_gating, name, {"ROWS": 16, "COLUMNS": 16, "STEPS": 2})
    torch.manual_seed(0)
    gate, up, down = linears = [
        Linear(weight(outputs, inputs, trained=False), None, Lora(weight(3, inputs), weight(outputs, 3), scale))
        for outputs, inputs, scale in ((37, 10, 0.5), (37, 10, 2.0), (10, 37, 1.5))
    ]
    x, grad = (torch.randn(35, 10, device=DEVICE, requires_grad=True) for _ in range(2))
    expected = plain(torch.nn.functional.silu(plain(x, gate)) * plain(x, up), down)
    expected.backward(grad)
    with torch.no_grad():
        gated, last, saved = adapted_mlp.forward(x, linears, "silu")
        actual = project(gated, [down], last)
        grad_x, gradients = adapted_mlp.backward(grad, x, linears, "silu", saved)
    pairs = [
        (ours, tensor.grad) for ours, tensor in zip(gradients, tensors_of(linears), strict=True) if ours is not None
    ]
    assert len(pairs) == 6
    for ours, theirs in [(actual, expected), (grad_x, x.grad), *pairs]:
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize("checkpointed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_matmuls_add_to_a_gradient_unless_a_hook_waits_for_it(build, fused_calls, rollout, checkpointed):
    model, hooked = build(**ONE_LAYER), []
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    mlp, fused = model.model.layers[0].mlp, FusedLayers(model)
    mlp.up_proj.weight.register_hook(lambda grad: hooked.append(grad.clone()))
    mlp.gate_proj.weight.register_post_accumulate_grad_hook(lambda weight: hooked.append(weight.grad.clone()))
    inputs = pack(*rollout(SHAPES))[0].to(DEVICE).model_inputs()
    gradients = []
    with packed_attention(model), fused.active(accumulate=True):
        for factor in (1, 2):
            (factor * model(**inputs).logits.square().sum()).backward()
            gradients.append([weight.grad.clone() for weight in model.parameters()])
    for once, thrice in zip(*gradients, strict=True):
        assert (thrice - 3 * once).norm() <= 1e-5 * once.norm()
    assert len(hooked) == 4


@pytest.mark.slow
def test_a_checkpoints_second_run_stops_short_of_the_last_matmul(build, fused_calls, rollout, packed, monkeypatch):
    from grpokit_packing.layers.feed_forward import _LastMatmul

    model, runs, apply = build(**ONE_LAYER), [], _LastMatmul.apply
    model.gradient_checkpointing_enable({"use_reentrant": False})
    fused = FusedLayers(model)
    monkeypatch.setattr(_LastMatmul, "apply", lambda *args: runs.append(1) or apply(*args))
    with fused.active():
        packed(model, *rollout(SHAPES))
    assert len(runs) == 1


@pytest.mark.slow
def test_a_second_backward_pass_finds_what_the_first_did(build, fused_calls, rollout):
    model = build()
    with packed_attention(model), FusedLayers(model).active():
        loss = model(**pack(*rollout(SHAPES))[0].to(DEVICE).model_inputs()).logits.square().sum()
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


def double_the_output(module):
    module.register_forward_hook(lambda _, __, output: 2 * output)


def double_the_gradient(module):
    module.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))


def replace_the_forward(module):
    module.forward = types.MethodType(lambda self, x: 2 * type(self).forward(self, x), module)


@pytest.mark.slow
@pytest.mark.parametrize("change", [double_the_output, double_the_gradient, replace_the_forward])
@pytest.mark.parametrize("name", ["mlp", "mlp.act_fn", "mlp.down_proj", "self_attn.o_proj", "input_layernorm"])
def test_a_part_that_is_changed_later_runs_as_its_own_module(build, assert_exact, fused_calls, change, name):
    model = build()
    fused = FusedLayers(model)
    change(model.model.layers[1].get_submodule(name))
    expected = {"mlp": [(True, False)], "self_attn": [(False, True)], "input_layernorm": []}[name.partition(".")[0]]
    assert_exact(model, fused, calls=1 + len(expected))
    assert [(bool(weights.mixer), bool(weights.mlp)) for weights in fused_calls] == [(True, True), *expected]


def test_an_unknown_part_leaves_the_others_fused(build, assert_exact, fused_calls):
    model = build(hidden_act="relu", **ONE_LAYER)
    assert_exact(model, FusedLayers(model), calls=1)
    assert fused_calls[0].mlp is None
    double_the_output(model.model.layers[0].self_attn)
    assert "a hook, custom code" in FusedLayers(model).unsupported_reason


@pytest.mark.slow
def test_an_adapter_that_drops_out_or_is_off_runs_its_own_modules(build, assert_exact, fused_calls, rollout, packed):
    model = build(lora={"target_modules": ["q_proj", "up_proj"], "lora_dropout": 0.5}).eval()
    fused = FusedLayers(model)
    fused_calls.clear()
    with fused.active():
        packed(model.train(), *rollout(SHAPES))
    assert not fused_calls
    model.eval().get_output_embeddings().requires_grad_()
    with model.disable_adapter():
        assert_exact(model, fused, calls=0)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("granite", {}, "not known how"),
        ("llama", {"lora": {"target_modules": ["q_proj", "down_proj"], "use_dora": True}}, "other than plain LoRA"),
        ("qwen2", {"lora": {"target_modules": ["q_proj", "up_proj"], "lora_bias": True}}, "other than plain LoRA"),
    ],
)
def test_other_models_are_left_alone(build, assert_exact, family, options, reason):
    model = build(family, **options)
    fused = FusedLayers(model)
    assert reason in fused.unsupported_reason
    assert_exact(model, fused, calls=0)


def test_the_probe_finds_a_patch_to_torch(build, fused_calls, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "silu", torch.tanh)
    assert "move the logits" in FusedLayers(build(**ONE_LAYER)).unsupported_reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "part"),
    [
        (modeling_qwen2, "apply_rotary_pos_emb", "mixer"),
        (modeling_qwen2.Qwen2MLP, "forward", "mlp"),
        (modeling_qwen2.Qwen2DecoderLayer, "forward", None),
    ],
)
def test_a_patch_that_no_probe_could_see_is_found_by_its_origin(
    build, assert_exact, fused_calls, monkeypatch, owner, name, part
):
    model, stock = build(), getattr(owner, name)
    fused = FusedLayers(model)
    monkeypatch.setattr(owner, name, functools.wraps(stock)(lambda *args, **options: stock(*args, **options)))
    assert_exact(model, fused, calls=2 if part else 0)
    assert all(getattr(weights, part) is None for weights in fused_calls)
    assert part or "custom code" in FusedLayers(model).unsupported_reason


@pytest.mark.slow
def test_a_trained_rotary_embedding_gets_its_gradient(build, assert_exact):
    model = build()
    rotary = model.model.rotary_emb
    rotary.gain = torch.nn.Parameter(torch.ones((), device=DEVICE))
    rotary.register_forward_hook(lambda module, _, parts: tuple(part * module.gain for part in parts))
    assert_exact(model, FusedLayers(model), calls=0)


@pytest.mark.slow
def test_selective_checkpointing_keeps_the_adapters_gradient(build, assert_exact):
    model = build(lora={"target_modules": "all-linear"})
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    assert_exact(model, FusedLayers(model), calls=0)


@pytest.mark.slow
def test_wider_adapters_need_autocast(build, fused_calls):
    model = get_peft_model(build().half(), LoraConfig(target_modules=["q_proj", "up_proj"]))
    assert "in its dtype" in FusedLayers(model).unsupported_reason
    with torch.autocast(DEVICE, torch.float16):
        assert FusedLayers(model).unsupported_reason is None


def test_a_decoder_without_a_head_gets_a_reason(build, fused_calls):
    assert "no language-model head" in FusedLayers(build().model).unsupported_reason


@pytest.mark.slow
def test_neither_frozen_rows_nor_a_deleted_model_are_kept(build, fused_calls, rollout, packed):
    model = build().requires_grad_(False)
    weight, fused = model.model.layers[0].self_attn.v_proj.weight.requires_grad_(), FusedLayers(model)
    with fused.active():
        packed(model, *rollout(SHAPES))
    assert weight.grad.untyped_storage().nbytes() == weight.nbytes
    layer = weakref.ref(model.model.layers[0])
    fused_calls.clear()
    del model
    gc.collect()
    assert layer() is None


@pytest.mark.slow
def test_only_this_models_packs_are_fused_and_only_inside_the_block(build, fused_calls, rollout, packed, unbatched):
    model, other = build(), build()
    fused, stock = FusedLayers(model), type(model.model.layers[0]).forward
    fused_calls.clear()
    with fused.active():
        unbatched(model, *rollout(SHAPES))
        packed(other, *rollout(SHAPES))
    packed(model, *rollout(SHAPES))
    assert not fused_calls
    assert type(model.model.layers[0]).forward is stock

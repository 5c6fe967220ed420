"""A reader gives all that a module computes with, or nothing."""

import functools

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model

from grpokit_models import (
    describe,
    is_stock_code,
    read_layer,
    read_linear,
    reason_against_adapters,
    tiny_model,
    unwrap,
    weight_count,
)


def adapted(**options):
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], init_lora_weights=False, **options)
    model = get_peft_model(tiny_model("qwen2"), config).eval()
    return model, unwrap(model).model.layers[0].self_attn.q_proj


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"lora_dropout": 0.5}])
def test_a_linear_layer_and_its_adapter_reproduce_the_module(options):
    _, module = adapted(**options)
    torch.nn.init.normal_(module.base_layer.bias)
    linear, x = read_linear(module), torch.randn(4, 32)
    down, up, scale = linear.lora
    assert linear.weight is module.base_layer.weight
    assert linear.rank == 3
    torch.testing.assert_close(x @ (linear.weight + scale * up @ down).T + linear.bias, module(x))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}])
def test_other_variants_of_lora_are_not_read(options):
    assert read_linear(adapted(**options)[1]) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda model, module: model.train(),
        lambda model, module: model.merge_adapter(),
        lambda model, module: module.enable_adapters(False),
        lambda model, module: module.base_layer.half(),
        lambda model, module: module.register_forward_hook(print),
        lambda model, module: module.lora_A["default"].register_forward_pre_hook(print),
        lambda model, module: module.base_layer.register_full_backward_hook(print),
        lambda model, module: setattr(module.base_layer, "forward", print),
    ],
)
def test_a_linear_layer_is_no_longer_read_once_it_may_compute_something_else(change):
    model, module = adapted(lora_dropout=0.5)
    assert read_linear(module)
    change(model, module)
    assert read_linear(module) is None


def qlora(in_four_bits, dtype=torch.float32, **options):
    model, dense = in_four_bits(tiny_model("qwen2").to(dtype), **options)
    config = LoraConfig(r=3, lora_alpha=5, target_modules=["k_proj"], init_lora_weights=False)
    return unwrap(get_peft_model(model, config)).model.layers[0].self_attn.k_proj, dense.model.layers[
        0
    ].self_attn.k_proj


@pytest.mark.parametrize(
    "options", [{}, {"quant_type": "fp4", "compress_statistics": False}, {"quant_storage": torch.bfloat16}]
)
def test_a_four_bit_layer_and_its_adapter_reproduce_the_module(in_four_bits, options):
    module, dense = qlora(in_four_bits, **options)
    torch.nn.init.normal_(module.base_layer.bias)
    (weight, bias, (down, up, scale)), x = read_linear(module), torch.randn(4, 32)
    assert weight.packed.data_ptr() == module.base_layer.weight.data_ptr()
    assert (weight.shape, len(weight)) == (dense.weight.shape, len(dense.weight))
    assert weight_count(module.base_layer.weight) == weight_count(dense.weight) == dense.weight.numel()
    assert torch.equal(weight.to(torch.float32), dense.weight)
    assert torch.equal(weight.to(torch.float16), dense.weight.half())
    assert module.base_layer.weight.quant_state.dtype == torch.float32
    torch.testing.assert_close(weight.project(x, bias) + scale * x @ down.T @ up.T, module(x))


def test_a_four_bit_layer_that_computes_in_another_type_is_read_only_under_autocast(in_four_bits):
    module, _ = qlora(in_four_bits, torch.bfloat16, compute_dtype=torch.float32)
    assert read_linear(module.base_layer) is None
    with torch.autocast("cpu", torch.float16):
        assert read_linear(module).weight.dtype == torch.float16


@pytest.mark.parametrize(
    "change",
    [
        lambda base: base.register_forward_hook(print),
        lambda base: setattr(base.weight, "quant_state", None),
        lambda base: setattr(base.weight.quant_state, "packing_format_for_cpu", True),
        lambda base: setattr(base.weight.quant_state, "shape", base.weight.quant_state.shape[::-1]),
    ],
)
def test_a_four_bit_layer_in_any_other_state_is_not_read(in_four_bits, change):
    module, _ = qlora(in_four_bits)
    assert read_linear(module)
    change(module.base_layer)
    assert read_linear(module) is None


def test_an_unknown_part_leaves_the_others_readable():
    model = tiny_model("qwen3")
    layer = model.model.layers[0]
    read = functools.partial(read_layer, layer, describe(model.config).layers[0])
    layer.mlp.down_proj.register_forward_hook(print)
    assert read().mlp == (read_linear(layer.mlp.gate_proj), read_linear(layer.mlp.up_proj), None, "silu")
    layer.mlp.act_fn = torch.nn.GELU()
    assert read().mlp is None
    assert read().mixer.key_norm.weight is layer.self_attn.k_norm.weight
    layer.self_attn.k_norm.variance_epsilon = 0.5
    assert read().mixer is None
    layer.input_layernorm = torch.nn.LayerNorm(32)
    assert read() is None


def test_a_wrapper_that_copies_its_name_is_not_stock_code():
    stock = type(tiny_model("llama").model.rotary_emb).forward
    assert is_stock_code(stock)
    assert not is_stock_code(functools.wraps(stock)(lambda *args: stock(*args)))
    assert not is_stock_code(torch.no_grad()(lambda: None))


def test_adapters_must_act_on_each_token_alone_and_be_served():
    ia3 = get_peft_model(tiny_model("llama"), IA3Config())
    assert reason_against_adapters(ia3) is None
    assert "IA3Config" in reason_against_adapters(ia3, served=["LORA"])
    tuned = get_peft_model(tiny_model("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "PromptTuningConfig" in reason_against_adapters(tuned)

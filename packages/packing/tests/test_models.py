import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpokit_models import FAMILIES, WRAPPERS
from grpokit_packing import pack, packed_attention, unsupported_reason


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_the_budget_does_not_change_the_gradient(family, tiny, rollout, packed, unbatched, assert_same):
    model = tiny(family)
    expected = unbatched(model, *rollout())
    for budget in (1, 12, 16, 25):
        assert_same(packed(model, *rollout(), budget), expected)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_lora(family, lora, reentrant, tiny, rollout, packed, unbatched, assert_same):
    model = tiny(family)
    if lora:
        config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2")
        config.task_type = "CAUSAL_LM"
        model = get_peft_model(model, config)
    expected = unbatched(model, *rollout())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert unsupported_reason(model) is None
    assert_same(packed(model, *rollout(), 16), expected)


def test_recomputation_finds_each_packs_own_layout(tiny, rollout):
    model = tiny("qwen2")
    gradients = []
    for checkpointed in (False, True):
        if checkpointed:
            model.gradient_checkpointing_enable()
        with packed_attention(model):
            loss = sum(model(**p.model_inputs()).logits.square().sum() for p in pack(*rollout(), token_budget=16))
            gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_recomputation_outside_the_block_fails(tiny, rollout):
    model = tiny("llama")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with packed_attention(model):
        loss = model(**pack(*rollout())[0].model_inputs()).logits.sum()
    with pytest.raises(TypeError, match="PackedAttentionMask"):
        loss.backward()


@pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])
def test_a_pack_outside_the_block_fails(family, tiny, rollout):
    model, inputs = tiny(family), pack(*rollout())[0].model_inputs()
    for implementation in ("eager", "sdpa"):
        model.config._attn_implementation = implementation
        for part in (model, model.get_decoder()):
            with pytest.raises(ValueError, match="one long text"):
                part(**inputs)


def test_inputs_serve_only_the_model_whose_block_is_open(tiny, rollout):
    model, other, batch = tiny("llama"), tiny("llama"), pack(*rollout())[0]
    early = pickle.loads(pickle.dumps(copy.deepcopy(batch.model_inputs())))
    with packed_attention(model):
        assert torch.equal(model(**early).logits, model(**batch.model_inputs()).logits)
        with pytest.raises(ValueError, match="one long text"):
            other(**early)
    with pytest.raises(ValueError, match="one long text"):
        model(**early)


@pytest.mark.parametrize(
    ("family", "overrides"), [("lfm2_moe", {"layer_types": ["conv", "full_attention"]}), ("mamba", {}), ("rwkv", {})]
)
def test_unknown_recurrent_layers_refuse_a_pack_inside_the_block_too(family, overrides, tiny, rollout):
    model = tiny(family, torch.float32, **overrides)
    with pytest.raises(ValueError, match=r"one long text|unpacked"), packed_attention(model):
        model(**pack(*rollout())[0].model_inputs())


def test_the_experts_balancing_loss_counts_every_token_of_a_pack(tiny):
    model, batch = tiny("mixtral"), pack([[1, 2, 3]], [[[4, 5, 6]]])[0]
    expected = model(input_ids=batch.input_ids, output_router_logits=True).aux_loss
    with packed_attention(model):
        torch.testing.assert_close(model(**batch.model_inputs(), output_router_logits=True).aux_loss, expected)


def test_autocast_error_is_no_worse_than_eagers(tiny, rollout, packed, unbatched):
    exact = unbatched(tiny("qwen3"), *rollout())
    model = tiny("qwen3", torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours, eager = packed(model, *rollout()), unbatched(model, *rollout())
    for actual, plain, expected in zip(ours, eager, exact, strict=True):
        # Both errors are single draws of rounding noise, hence the factor.
        assert (actual - expected).norm() <= 1.5 * (plain - expected).norm()


def test_the_model_is_restored_after_nesting_and_exceptions(tiny, rollout):
    model = tiny("llama")
    model.set_attn_implementation("sdpa")
    with packed_attention(model):
        with packed_attention(model):
            pass
        assert model.config._attn_implementation != "sdpa"
    with pytest.raises(ValueError, match="model_inputs"), packed_attention(model):
        model(input_ids=torch.tensor([[1, 2]]))
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("overrides", "inputs", "message"),
    [
        ({"attention_dropout": 0.1}, {}, "dropout is 0.1"),
        ({"is_causal": False}, {}, "not plain causal"),
        ({}, {"position_bias": torch.zeros(4)}, "position_bias"),
        ({}, {"input_ids": torch.tensor([[1]]), "position_ids": torch.tensor([[0]])}, "1 x 1 tokens"),
    ],
)
def test_attention_refuses_what_it_cannot_compute(overrides, inputs, message, tiny, rollout):
    model = tiny("llama", **overrides)
    with pytest.raises(ValueError, match=message), packed_attention(model):
        model(**pack(*rollout())[0].model_inputs() | inputs)

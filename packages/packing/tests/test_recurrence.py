"""Packs through recurrent layers, against each row alone in the model's own forward pass."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpokit_packing import pack, packed_attention, unsupported_reason

HYBRIDS = ["qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_5_moe", "qwen3_next", "lfm2"]
# Runs longer than the delta rule's chunk, as long as it, and shorter than the convolution.
SHAPES = ((70, (67, 1, 2)), (3, (1, 1)), (1, (3, 0, 65)), (4, ()), (2, (2, 5)))


@pytest.fixture
def hybrid(tiny):
    def build(family, **overrides):
        model = tiny(family, **overrides)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # At first, most heads forget within a token or two.
                parameter.data = torch.linspace(-6, 0, len(parameter), dtype=parameter.dtype)
            elif name.endswith("conv.bias"):
                parameter.data.normal_()
        return model

    return build


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_gradient_is_exact_at_any_budget(family, hybrid, rollout, packed, unbatched, assert_same):
    model, groups = hybrid(family), rollout(SHAPES)
    assert unsupported_reason(model) is None
    expected = unbatched(model, *groups)
    for budget in (None, 1, 80):
        assert_same(packed(model, *groups, budget), expected)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_lora(family, reentrant, hybrid, rollout, packed, unbatched, assert_same):
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(hybrid(family), config)
    expected = unbatched(model, *rollout())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(packed(model, *rollout(), 25), expected)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_row_is_the_same_to_the_bit_beside_other_texts(family, hybrid):
    model, logits = hybrid(family), []
    for other in (3, 4):
        [batch] = pack([[other] * 5, [7]], [[[other] * 3], [[other] * 4, [8, 9, 10]]])
        with packed_attention(model):
            logits.append(model(**batch.model_inputs(), logits_to_keep=batch.predictors).logits[0, -3:])
    assert torch.equal(*logits)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_autocast_error_is_no_worse_than_eagers(family, hybrid, rollout, packed, unbatched):
    exact = unbatched(hybrid(family), *rollout())
    model = hybrid(family).float()
    with torch.autocast("cpu", torch.bfloat16):
        ours, eager = packed(model, *rollout()), unbatched(model, *rollout())
    for actual, plain, expected in zip(ours, eager, exact, strict=True):
        # Both errors are single draws of rounding noise, hence the factor.
        assert (actual - expected).norm() <= 1.5 * (plain - expected).norm()


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_outside_the_block_fails(family, reentrant, tiny, rollout):
    model = tiny(family, layer_types=tiny(family).config.layer_types[:1] * 2)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with packed_attention(model):
        loss = model(**pack(*rollout())[0].model_inputs()).logits.sum()
    with pytest.raises(ValueError, match="one long text"):
        loss.backward()


def test_the_block_takes_only_packs_and_leaves_the_model_as_it_was(tiny):
    model, ids = tiny("qwen3_5_text"), torch.tensor([[1, 2, 3]])
    expected = model(ids).logits
    with pytest.raises(ValueError, match="model_inputs"), packed_attention(model), packed_attention(model):
        model(ids)
    assert torch.equal(model(ids).logits, expected)


def test_a_patched_recurrent_layer_is_refused(tiny):
    model = tiny("lfm2")
    model.model.layers[0].conv.forward = lambda hidden_states, **_: hidden_states
    assert "custom code" in unsupported_reason(model)
    with pytest.raises(ValueError, match="custom code"), packed_attention(model):
        pass

"""The description against what each family's modules are and do."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig

from grpokit_models import (
    FAMILIES,
    Attention,
    Experts,
    GatedMLP,
    LinearHead,
    OtherMLP,
    UnknownHead,
    UnknownMixer,
    attention_implementation,
    cached_values_per_token,
    describe,
    length_dependent_rope,
    read_layer,
    tiny_config,
    tiny_model,
)

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


def observed_attention(model):
    """Each layer's attention as the model calls it, with the window that its mask would have."""
    seen, keys = [], []

    def attend(module, query, key, value, mask, softcap=None, s_aux=None, **_):
        lender = next((number for number, earlier in enumerate(keys) if earlier is key), None)
        keys.append(key)
        seen.append(Attention(key.shape[1], key.shape[3], mask.window, softcap, s_aux is not None, lender))
        return query.transpose(1, 2), None

    class Mask:
        def __init__(self, local_size=None, **_):
            self.window = local_size

        def __getitem__(self, index):
            return self

    AttentionInterface.register("observed", attend)
    AttentionMaskInterface.register("observed", Mask)
    with attention_implementation(model, "observed"):
        model(input_ids=torch.arange(3, 12)[None], use_cache=False)
    return seen


def attention_of(spec):
    return [layer.mixer for layer in spec.layers if isinstance(layer.mixer, Attention)]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_made_of_the_parts_that_it_names(name):
    model, family = tiny_model(name), FAMILIES[name]
    spec = describe(model.config)
    mixers = attention_of(spec)
    assert {type(layer.mixer) for layer in spec.layers} == {Attention, family.recurrent or Attention}
    assert mixers == observed_attention(model)
    assert any(mixer.window for mixer in mixers) == family.sliding_window
    if not family.recurrent:
        owners = [mixer for mixer in mixers if mixer.keys_from is None]
        assert cached_values_per_token(model.config) == sum(2 * mixer.kv_heads * mixer.head_dim for mixer in owners)
    assert {type(layer.mlp) for layer in spec.layers} == {family.mlp}
    assert spec.reason_against_shared_prompts() is None
    if family.block:
        for module, layer in zip(model.model.layers, spec.layers, strict=True):
            weights = read_layer(module, layer)
            if isinstance(layer.mixer, Attention):
                assert bool(weights.mixer) == (name != "lfm3")  # Its gate is a part that no kernel knows.
            assert bool(weights.mlp) == (family.mlp is GatedMLP)
    elif family.mlp is GatedMLP:
        mlp, x = model.model.layers[0].mlp, torch.randn(3, 32)
        assert torch.equal(mlp(x), mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)))


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.sliding_window])
def test_a_window_that_the_family_ignores_is_not_described(name):
    model = tiny_model(name, sliding_window=3)
    assert attention_of(describe(model.config)) == observed_attention(model)


def test_layers_are_described_one_by_one():
    config = tiny_config("qwen3_moe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3])
    assert [layer.mlp for layer in describe(config).layers] == [OtherMLP(), Experts(4), OtherMLP(), OtherMLP()]
    hybrid = describe(tiny_config("lfm2_moe", layer_types=["conv", "full_attention"]))
    assert [layer.mixer for layer in hybrid.layers] == [UnknownMixer("conv"), UnknownMixer(None)]


def test_a_wrapper_has_its_language_models_layers_and_a_head_of_its_own():
    text, wrapper = describe(tiny_config("gemma3_text")), describe(tiny_config("gemma3", final_logit_softcapping=2.0))
    assert (wrapper.layers, wrapper.multimodal, text.multimodal) == (text.layers, True, False)
    assert text.head == LinearHead(softcap=2.0)
    assert isinstance(wrapper.head, UnknownHead)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("bloom", {}, "'bloom' architecture"),
        ("lfm2_moe", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("llama", {"rope_parameters": DYNAMIC}, "'dynamic' rotary"),
        ("llava", {"model_type": "stablelm"}, "'stablelm' architecture"),
    ],
)
def test_what_is_unknown_rules_out_shared_prompts(name, settings, reason):
    assert reason in describe(tiny_config(name, **settings)).reason_against_shared_prompts()


def test_rope_is_checked_for_each_type_of_layer():
    assert length_dependent_rope(AutoConfig.for_model("gemma4")) is None
    rope = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    assert length_dependent_rope(tiny_config("gemma3", rope_parameters=rope)) == "dynamic"


def test_a_tiny_model_is_always_the_same_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    first = tiny_model("olmo3")
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    torch.testing.assert_close(tiny_model("olmo3").state_dict(), first.state_dict(), atol=0, rtol=0)

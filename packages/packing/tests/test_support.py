import random

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from grpokit_packing import unsupported_reason

LONGROPE = {
    "short_factor": [1.0] * 64,
    "long_factor": [2.0] * 64,
    "original_max_position_embeddings": 1024,
    "factor": 2.0,
}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
PER_LAYER = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("llama", {"rope_parameters": DYNAMIC}, "'dynamic' rotary"),
        ("llama", {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **LONGROPE}}, "'longrope' rotary"),
        ("gemma3_text", {"rope_parameters": PER_LAYER}, "'dynamic' rotary"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("llama", {"attention_dropout": 0.1}, "dropout is 0.1"),
        ("gpt2", {"attn_pdrop": 0.2}, "dropout is 0.2"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("bloom", {}, "'bloom' architecture"),
        ("mamba", {}, "mamba|linear_attention"),
        ("lfm2_moe", {"layer_types": ["conv", "full_attention"]}, "conv"),
        ("llama4_text", {}, "chunked_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "bidirectional"),
    ],
)
def test_the_config_gives_a_reason(family, overrides, reason):
    config = AutoConfig.for_model(family, num_hidden_layers=2, **overrides)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert any(part in unsupported_reason(model) for part in reason.split("|"))


@pytest.mark.parametrize(
    ("family", "text", "reason"),
    [
        ("qwen3_5", {"hidden_act": "gelu"}, "linear_attention"),
        ("llava_next", {"model_type": "llama"}, "'llava_next' architecture"),
        ("mistral3", {"model_type": "ministral3"}, "'ministral3' architecture"),
    ],
)
def test_other_multimodal_models_give_a_reason(family, text, reason):
    config = AutoConfig.for_model(family, text_config={"num_hidden_layers": 2, **text})
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    assert reason in unsupported_reason(model)


def test_a_config_that_cannot_be_read_gives_a_reason(tiny):
    model = tiny("llama")
    model.config.per_layer_config = {1: {"rope_parameters": DYNAMIC}}
    assert "'rope_parameters' is a per-layer attribute" in unsupported_reason(model)


def test_unknown_types_and_adapters_give_a_reason(tiny):
    assert "not a transformers model" in unsupported_reason(torch.nn.Linear(1, 1))
    model = tiny("llama")
    assert "no language-model head" in unsupported_reason(model.model)
    model.model.__class__ = type("Remote", (type(model.model),), {"__module__": __name__})
    assert "custom code" in unsupported_reason(model)
    tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert "PromptTuningConfig" in unsupported_reason(get_peft_model(tiny("llama"), tuning))
    activated = LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3])
    assert "activated LoRA" in unsupported_reason(get_peft_model(tiny("llama"), activated))


def mix_neighbours(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out + 0.1 * out.roll(1, 1))


def drop(name):
    def hook(_, args, kwargs):
        return args, {key: value for key, value in kwargs.items() if key != name}

    return lambda model: model.model.register_forward_pre_hook(hook, with_kwargs=True)


def count_in_twos(model):
    def hook(_, args, kwargs):
        if kwargs["position_ids"] is None:
            kwargs["position_ids"] = 2 * torch.arange(kwargs["input_ids"].shape[1])[None]
        return args, kwargs

    model.model.register_forward_pre_hook(hook, with_kwargs=True)


def narrow_the_unpacked_mask(model):
    def hook(_, args, kwargs):
        if "packed_layout" not in kwargs:
            size = kwargs["input_ids"].shape[1]
            kwargs["attention_mask"] = torch.ones(1, 1, size, size, dtype=torch.bool).tril().triu(-2)
        return args, kwargs

    model.model.register_forward_pre_hook(hook, with_kwargs=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (mix_neighbours, "with its neighbours"),
        (drop("position_ids"), "ignores position_ids"),
        (drop("packed_layout"), "got no pack"),
        (count_in_twos, "its own positions"),
        (narrow_the_unpacked_mask, "from the model's own"),
    ],
)
def test_the_probe_tells_faults_from_rounding(fault, reason, precision, tiny):
    model = tiny("llama", torch.bfloat16 if precision == "bf16" else torch.float32)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        assert unsupported_reason(model) is None
        fault(model)
        assert reason in unsupported_reason(model)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gemma3_text", "gpt2", "mixtral", "qwen3_moe"])
def test_the_probe_accepts_bf16_at_the_default_initialisation(family, tiny):
    assert unsupported_reason(tiny(family, torch.bfloat16, initializer_range=0.02)) is None


def test_the_probe_leaves_no_trace(tiny):
    model = tiny("gpt2", resid_pdrop=0.5)
    model.transformer.h[0].eval()

    def state():
        modes = [module.training for module in model.modules()]
        return modes, torch.get_rng_state().tolist(), random.getstate(), model.config._attn_implementation

    before = state()
    assert unsupported_reason(model) is None
    assert state() == before

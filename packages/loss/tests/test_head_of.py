import pytest
import torch
from loss_cases import assert_all_close, scores_of
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import grpokit_loss as gl

TINY = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MAMBA = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4}
FAMILIES = {
    "llama": {},
    "phi": {},
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8},
    "gemma3_text": {"final_logit_softcapping": 1.0, "head_dim": 8},
    "nanochat": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "cohere2": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "hyperclovax": {"logits_scaling": 0.5},
    "minicpm3": {"dim_model_base": 4, "q_lora_rank": 8, "kv_lora_rank": 8},
    "falcon_h1": {"lm_head_multiplier": 0.4, **MAMBA},
    "recurrent_gemma": {"logits_soft_cap": 2.0, "num_hidden_layers": 3, "lru_width": 16},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 16}
matmulA4 = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 50}
MULTIMODAL = {
    "gemma3": ({"head_dim": 8}, VISION),
    "gemma4": ({**matmulA4, "final_logit_softcapping": 2.0}, {**VISION, "num_key_value_heads": 1}),
    "llava": ({}, VISION),
    "mistral3": ({}, VISION),
    "qwen3_5": ({"layer_types": ["full_attention"]}, QWEN_VISION),
    "qwen3_vl": ({}, QWEN_VISION),
}


def multimodal(model_type, **settings):
    torch.manual_seed(0)
    text, vision = MULTIMODAL[model_type]
    parts = {"text_config": TINY | text | settings, "vision_config": dict(vision)}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **parts, image_token_id=5))
    nn.init.normal_(model.get_output_embeddings().weight, std=2.0)
    return model.eval()


def tiny(model_type="llama", **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**TINY, **settings})).eval()
    for parameter in model.get_output_embeddings().parameters():
        nn.init.normal_(parameter, std=2.0)
    return model


def assert_head_reproduces_the_logits(model):
    head, ids, seen = gl.head_of(model), torch.arange(3, 12), []
    with model.get_output_embeddings().register_forward_pre_hook(lambda module, args: seen.append(args[0])):
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
    assert_all_close(gl.token_logprobs(seen[0][0], head, ids, temperature=0.7), scores_of(logits, ids, 0.7))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_logprobs_equal_those_of_the_models_own_logits(model_type):
    assert_head_reproduces_the_logits(tiny(model_type, **FAMILIES[model_type]))


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_multimodal_models_on_text_that_holds_an_image_placeholder(model_type):
    assert_head_reproduces_the_logits(multimodal(model_type))


def test_a_language_models_setting_is_not_trusted_inside_a_wrapper():
    """Gemma 3's wrapper has its own head, which leaves the cap out."""
    with pytest.raises(gl.UnsupportedError, match="final_logit_softcapping"):
        gl.head_of(multimodal("gemma3", final_logit_softcapping=1.0))


def test_a_setting_that_makes_no_head_is_refused():
    with pytest.raises(gl.UnsupportedError, match="logit_scale=-1"):
        gl.head_of(tiny("cohere", logit_scale=-1.0))


@pytest.mark.parametrize("setting", [{"logit_scale": 0.5}, {"my_logit_softcap": 1.0}, {"unpadded_vocab_size": 40}])
def test_unknown_post_processing_is_refused(setting):
    with pytest.raises(gl.UnsupportedError, match=next(iter(setting))):
        gl.head_of(tiny(**setting))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.lm_head.register_forward_hook(print), "hooks"),
        (lambda model: model.lm_head.register_forward_pre_hook(print), "hooks"),
        (lambda model: setattr(model.lm_head, "forward", print), "replaced forward"),
        (lambda model: setattr(model, "lm_head", nn.LazyLinear(50)), "not a plain Linear"),
        (lambda model: setattr(model.lm_head, "weight", nn.Parameter(torch.ones(50, 16).char(), False)), "quantised"),
    ],
)
def test_a_head_that_is_more_than_a_linear_is_refused(change, reason):
    model = tiny()
    change(model)
    with pytest.raises(gl.UnsupportedError, match=reason):
        gl.head_of(model)


def test_peft_heads():
    peft = pytest.importorskip("peft")
    with pytest.raises(gl.UnsupportedError, match="lora"):
        gl.head_of(peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["lm_head"])))

    model = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    assert gl.head_of(model).weight.requires_grad
    nn.init.normal_(gl.head_of(model).weight)
    assert_head_reproduces_the_logits(model)
    with model.disable_adapter():
        assert_head_reproduces_the_logits(model)

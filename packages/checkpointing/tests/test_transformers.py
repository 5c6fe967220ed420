"""Checkpointing of transformers and PEFT models."""

import copy
import logging
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from grpokit_checkpointing import (
    autocast,
    checkpointable_layers,
    disable_checkpointing,
    enable_checkpointing,
    parameters_without_gradient,
    suspend_checkpointing,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = torch.arange(3, 19).view(2, 8)
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
FAMILIES = {"llama": ATTENTION, "gpt2": {"n_head": 2}, "bloom": {"n_head": 2}, "mamba": {"state_size": 4}}
both_modes = pytest.mark.parametrize("reentrant", [False, True])


def build(family="llama", *, lora=False):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **FAMILIES[family]))
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    return model.to(DEVICE).eval()


def gradients(model, dtype=None, **kwargs):
    model.zero_grad()
    ids = IDS.to(DEVICE)
    with autocast(ids.device, dtype):
        loss = model(input_ids=ids, labels=ids, **kwargs).loss
    (loss * (1024 if dtype is torch.float16 else 1)).backward()
    assert parameters_without_gradient(model) == []
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def runs_of_first_layer(model, **kwargs):
    runs = []
    first_layer = checkpointable_layers(model)[0]
    with first_layer.input_layernorm.register_forward_pre_hook(lambda *_: runs.append(1)):
        gradients(model, **kwargs)
    return len(runs)


def use_transformers_checkpointing(model):
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()


@both_modes
@pytest.mark.filterwarnings("error:.*key-value cache")
@pytest.mark.parametrize("family", FAMILIES)
def test_families_in_eval_mode_with_the_cache_on(family, reentrant):
    model = build(family)
    assert model.config.use_cache
    assert len(checkpointable_layers(model)) == 2
    expected = gradients(model)
    enable_checkpointing(model, reentrant=reentrant)
    torch.testing.assert_close(gradients(model), expected)
    torch.testing.assert_close(gradients(model, use_cache=True), expected)


@both_modes
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_lora_with_frozen_embeddings_gives_no_warning(reentrant, offload, dtype, caplog, monkeypatch):
    model = build(lora=True).train()
    expected = gradients(model, dtype)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        enable_checkpointing(model, reentrant=reentrant, offload=offload)
        torch.testing.assert_close(gradients(model, dtype), expected)
    assert ([w.message for w in caught if w.category is UserWarning], caplog.messages) == ([], [])
    assert runs_of_first_layer(model) == 2


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_passed_with_gradients_on_is_respected():
    def after_a_prefix(model):
        with torch.no_grad():
            cache = model(IDS.to(DEVICE)).past_key_values
        return gradients(model, past_key_values=cache)

    model = build()
    expected = after_a_prefix(model)
    enable_checkpointing(model)
    with pytest.warns(UserWarning, match="not checkpointed"):
        torch.testing.assert_close(after_a_prefix(model), expected)


def test_transformers_own_checkpointing_is_replaced():
    model = build().train()
    use_transformers_checkpointing(model)
    enable_checkpointing(model, reentrant=True)
    assert runs_of_first_layer(model) == 2
    enable_checkpointing(model, layers=[1])
    assert runs_of_first_layer(model) == 1
    use_transformers_checkpointing(model)
    disable_checkpointing(model)
    assert runs_of_first_layer(model) == 1


def test_saving_and_copying(tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "plain")
    enable_checkpointing(model)
    model.save_pretrained(tmp_path / "checkpointed")
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        assert (tmp_path / "checkpointed" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()
    assert runs_of_first_layer(copy.deepcopy(model)) == 2
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("turn_on", [enable_checkpointing, use_transformers_checkpointing])
def test_generation_uses_its_cache_and_an_error_restores_everything(lora, turn_on):
    model = build(lora=lora).train()
    model.config.use_cache = model.generation_config.use_cache = False
    turn_on(model)
    lengths = []

    def fail_on_the_third_token(module, args):
        lengths.append(args[0].shape[1])
        if len(lengths) == 3:
            raise KeyError("boom")

    hook = checkpointable_layers(model)[0].register_forward_pre_hook(fail_on_the_third_token)
    with hook, pytest.raises(KeyError, match="boom"), suspend_checkpointing(model):
        model.generate(input_ids=IDS.to(DEVICE), min_new_tokens=4, max_new_tokens=4)
    assert lengths == [8, 1, 1]
    assert (model.config.use_cache, model.generation_config.use_cache, model.training) == (False, False, True)
    assert runs_of_first_layer(model) == 2
    with suspend_checkpointing(model):
        assert runs_of_first_layer(model) == 1

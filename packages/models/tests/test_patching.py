import copy
import sys
from contextlib import ExitStack

import pytest
import torch
from peft import LoraConfig, get_peft_model

from grpokit_models import Patches, attention_implementation, patch, tiny_model, unwrap


def test_unwrap_finds_the_model_inside_any_wrappers():
    model = tiny_model("llama")
    assert unwrap(model) is model
    assert unwrap(torch.nn.DataParallel(get_peft_model(model, LoraConfig()))) is model
    with pytest.raises(TypeError, match="model is a Linear"):
        unwrap(torch.nn.Linear(1, 1))


def test_a_patch_restores_what_was_there_and_removes_what_was_not():
    base = type("Base", (), {"inherited": 1})
    kind, namespace = type("Kind", (base,), {"own": 2}), {"own": 2}
    with ExitStack() as stack:
        for owner in (kind, namespace):
            for name, value in (("own", 3), ("inherited", 4), ("own", 5)):
                patch(stack, owner, name, value)
        assert (kind.own, kind.inherited, base.inherited, namespace) == (5, 4, 1, {"own": 5, "inherited": 4})
    assert (kind.own, "inherited" in vars(kind), namespace) == (2, False, {"own": 2})


def test_attention_is_switched_in_the_config_that_the_layers_read():
    model = tiny_model("llama")
    model.config = copy.deepcopy(model.config)
    layers_config = model.model.layers[0].self_attn.config
    with attention_implementation(model, "sdpa"):
        assert layers_config._attn_implementation == model.config._attn_implementation == "sdpa"
    assert layers_config._attn_implementation == model.config._attn_implementation == "eager"


def test_recorded_patches_are_in_force_only_while_active():
    model = tiny_model("llama")
    mlp, source = model.model.layers[0].mlp, sys.modules[type(model).__module__]
    stock = source.rotate_half

    def change():
        mlp.forward = source.rotate_half = torch.neg

    def change_and_fail():
        change()
        raise KeyError

    with pytest.raises(KeyError):
        Patches.record(model, change_and_fail)
    patches = Patches.record(model, change)
    assert ("forward" in vars(mlp), source.rotate_half) == (False, stock)
    with patches.active():
        assert mlp.forward is source.rotate_half is torch.neg
    assert ("forward" in vars(mlp), source.rotate_half) == (False, stock)

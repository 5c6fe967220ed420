"""What scripts read from a trainer, and the hooks of transformers that it relies on."""

import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from tiny import Recorder, flat, make_model, make_tokenizer
from transformers import AutoModelForSequenceClassification, Trainer, TrainerCallback

import grpokit
from grpokit.hf.overrides import PRIVATE_HOOKS, Overrides


def test_entropy_coef_follows_its_controller(make_trainer):
    trainer = make_trainer(use_adaptive_entropy=True, entropy_coef=0.01, entropy_target=9.0, max_steps=2)
    assert trainer.entropy_coef == 0.01
    trainer.train()
    assert trainer.entropy_coef == pytest.approx(0.02) == trainer.state.log_history[1]["entropy_coef"]


def test_ref_model_is_the_reference_and_follows_a_sync(make_trainer):
    start, seen = make_model(), []
    settings = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 1.0}
    trainer = make_trainer(max_steps=2, gradient_checkpointing=True, use_cpu=True, **settings)

    class Reader(TrainerCallback):
        def on_step_end(self, *_, **__):
            seen.append(trainer.ref_model(torch.tensor([[5, 6]])).logits)

    trainer.add_callback(Reader())
    trainer.train()
    assert torch.equal(seen[0], start(torch.tensor([[5, 6]])).logits)
    assert not seen[0].requires_grad
    assert torch.equal(flat(trainer.ref_model), flat(trainer.model))
    assert make_trainer().ref_model is None
    assert make_trainer(beta=0.1, peft_config=LoraConfig()).ref_model is None


def test_rewards_and_routers_read_as_in_trl(make_trainer):
    judge, tokenizer = AutoModelForSequenceClassification.from_config(make_model(num_labels=1).config), make_tokenizer()
    trainer = make_trainer(reward=[Recorder(), judge], reward_processing_classes=[None, tokenizer])
    assert trainer.reward_func_names[:1] == ["Recorder"]
    assert trainer.reward_processing_classes == [None, tokenizer]
    assert (trainer.aux_loss_enabled, make_trainer(make_model("mixtral")).aux_loss_enabled) == (False, True)
    trainer.reward_funcs.append(Recorder())
    with pytest.raises(ValueError, match="reward_funcs has been edited"):
        trainer.train()


def test_fast_paths_gives_the_reason_for_each_that_is_off(make_trainer):
    paths = make_trainer(make_model("bloom")).fast_paths
    assert (paths["Fused head"], "bloom" in paths["Packing"]) == (None, True)


def test_a_hook_that_transformers_has_dropped_is_named(make_trainer, monkeypatch):
    monkeypatch.delattr(Trainer, "_run_epoch")
    with pytest.raises(ImportError, match="no longer has _run_epoch"):
        make_trainer()


def test_the_start_up_check_knows_every_private_hook_in_use():
    private = {name for name, value in vars(Trainer).items() if re.match("_[a-z]", name) and callable(value)}
    overridden = private & (vars(Overrides).keys() | vars(grpokit.GRPOTrainer).keys())
    assert not private & vars(grpokit.GRPOTrainer).keys()
    source = "".join(path.read_text() for path in Path(grpokit.__file__).with_name("hf").glob("*.py"))
    called = private & set(re.findall(r"\.(_\w+)\(", source + Path(grpokit.trainer.__file__).read_text()))
    assert overridden | called == set(PRIVATE_HOOKS)

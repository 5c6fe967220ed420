"""The precision that a card gets by default, and a model that cannot take it."""

import copy
import math
import shutil
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig
from tiny import Recorder, make_model, sgd_step, update_error
from transformers import BitsAndBytesConfig

from grpokit import GRPOConfig


def settled(capability, **settings):
    """Only the step that chooses sees the GPU, as transformers would go on to use it."""
    args = object.__new__(GRPOConfig)
    vars(args).update({"bf16": None, "fp16": None, "use_cpu": False} | settings)
    with (
        patch("torch.accelerator.is_available", return_value=True),
        patch("torch.cuda.is_available", return_value=True),
        patch("torch.cuda.get_device_capability", return_value=capability),
        patch("torch.cuda.is_bf16_supported", return_value=capability >= (8, 0)),
    ):
        args._settle_precision()
    return args


@pytest.mark.parametrize(
    ("capability", "settings", "bf16", "fp16"),
    [
        ((8, 0), {}, True, False),
        ((8, 0), {"fp16": True}, False, True),
        ((7, 5), {}, False, True),
        ((7, 0), {}, False, True),
        ((6, 1), {}, False, False),
        ((7, 5), {"fp16": False}, False, False),
        ((7, 5), {"bf16": False}, False, False),
        ((7, 5), {"bf16": True}, True, False),
        ((7, 5), {"use_cpu": True}, False, False),
    ],
)
def test_a_card_with_tensor_cores_but_no_bf16_gets_fp16(capability, settings, bf16, fp16):
    args = settled(capability, **settings)
    assert (args.bf16, args.fp16) == (bf16, fp16)
    assert args.fp16_is_default == (fp16 and not settings)


@pytest.fixture
def on_a_t4(make_trainer, monkeypatch):
    monkeypatch.setattr(GRPOConfig, "fp16_is_default", True)
    return lambda *args, **settings: make_trainer(*args, fp16=True, use_cpu=True, **settings)


def overflowing():
    model = make_model()
    with torch.no_grad():
        mlp = model.model.layers[0].mlp
        mlp.gate_proj.weight *= 1e4
        mlp.up_proj.weight *= 1e4
        mlp.down_proj.weight *= 1e-3
    return model


def test_a_model_that_fits_fp16_trains_with_loss_scaling(on_a_t4):
    trainer = on_a_t4(make_model())
    assert trainer.algorithm.updater.policy.autocast_dtype == torch.float16
    assert trainer.accelerator.scaler.get_scale() > 1


def test_a_model_that_overflows_it_trains_exactly_in_fp32(on_a_t4, caplog):
    reward, model = Recorder(), overflowing()
    start, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    trainer = on_a_t4(model, reward)
    trainer.train()
    sgd_step(exact, reward.rows(0), trainer.args)
    assert update_error(model, exact, start) < 1e-3
    assert (trainer.args.fp16, trainer.accelerator.mixed_precision, trainer.accelerator.scaler) == (False, "no", None)
    assert "fp16 is off" in caplog.text


def test_its_four_bit_layers_leave_fp16_too(on_a_t4, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "overflowing")
    overflowing().save_pretrained(folder)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)
    trainer = on_a_t4(str(folder), peft_config=LoraConfig(), quantization_config=quantization)
    trainer.train()
    assert trainer.fast_paths["Packing"] is trainer.fast_paths["Rollout engine"] is None
    assert 0 < trainer.state.log_history[0]["grad_norm"] < math.inf
    assert trainer.model.config.quantization_config.bnb_4bit_compute_dtype == torch.float32


def test_fp16_that_was_asked_for_stays_with_a_warning(make_trainer, caplog):
    assert make_trainer(overflowing(), fp16=True, use_cpu=True).args.fp16
    assert "overflow float16. If training fails" in caplog.text


def test_bf16_weights_are_named_as_slow(on_a_t4, caplog):
    on_a_t4(make_model().bfloat16(), peft_config=LoraConfig())
    assert "--dtype float16" in caplog.text


@pytest.mark.parametrize(
    ("first", "assigned", "expected"),
    [("fp16", {"bf16": True}, "bf16"), ("fp16", {"fp16": False}, "no"), ("bf16", {"fp16": True}, "fp16")],
)
def test_a_precision_that_is_assigned_later_wins(tmp_path, first, assigned, expected):
    args = GRPOConfig(str(tmp_path), use_cpu=True, **{first: True})
    vars(args).update(assigned)
    args.settle()
    assert (args.bf16, args.fp16, args.mixed_precision) == (expected == "bf16", expected == "fp16", expected)


def test_its_fp16_weights_are_refused(on_a_t4):
    with pytest.raises(ValueError, match=r"Drop --dtype.*overflow float16"):
        on_a_t4(overflowing().half(), peft_config=LoraConfig())

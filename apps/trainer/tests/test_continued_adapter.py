"""A run that starts from an adapter's folder trains that adapter, and has it as the KL reference."""

import copy
import json
from pathlib import Path

import pytest
import torch
from command import DATA, command  # noqa: F401
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tiny import Recorder, sgd_step, update_error
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


@pytest.fixture
def sft(model_folder, tmp_path):
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), adapter).save_pretrained(tmp_path / "sft")
    return str(tmp_path / "sft")


@pytest.mark.parametrize("four_bit", [False, True])
def test_the_gradient_has_the_adapter_as_its_reference(make_trainer, model_folder, sft, four_bit):
    reward, quantization = Recorder(), BitsAndBytesConfig(load_in_4bit=True) if four_bit else None
    trainer = make_trainer(sft, reward, quantization_config=quantization, beta=0.5, max_steps=2, use_cpu=True)
    trainer.train()
    trainer.save_model()

    def plain(adapter):
        base = AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=quantization, device_map="cpu")
        base = base.dequantize() if four_bit else base
        return PeftModel.from_pretrained(base, adapter, is_trainable=True).double().eval()

    start = plain(sft)
    expected = copy.deepcopy(start)
    for call in range(2):
        sgd_step(expected, reward.rows(call), trainer.args, reference=start)
    assert update_error(plain(trainer.args.output_dir), expected, start) < 2e-5


@pytest.mark.parametrize("flag", ["", "--load_in_4bit"])
def test_the_command_continues_it_from_a_kl_of_zero(grpokit, sft, flag):
    flags = "--reward_funcs rewards.py:digits --beta 0.1 --learning_rate 1e-3 --logging_steps 1 --output_dir run"
    status, _, err = grpokit(f"{DATA} --model_name_or_path {sft} {flags} {flag}")
    assert status == 0, err
    first, second = json.loads(Path("run/trainer_state.json").read_text())["log_history"][:2]
    assert first["kl"] < 1e-9 < second["kl"]
    trained, given = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("run", sft))
    torch.testing.assert_close(trained, given, rtol=0, atol=3e-3)  # Adam moves a weight by its rate, twice.
    assert json.loads(Path("run/grpokit_start.json").read_text())["model"]["quantized"] == bool(flag)

"""An adapter that trains whole modules or biases in fp32, on a base in half precision."""

import copy
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from tiny import Recorder, make_model, sgd_step, update_error
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

WHOLE = {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}


def assert_equal(adapter, folder):
    stored = load_file(f"{folder}/adapter_model.safetensors")
    torch.testing.assert_close(get_peft_model_state_dict(adapter), stored, rtol=0, atol=0)


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize(
    ("family", "trained"),
    [
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),
        ("qwen2", {"modules_to_save": ["input_layernorm", "mlp"]}),
        ("qwen2", {"bias": "all"}),
        ("gpt2", {"modules_to_save": ["wte"]}),
        ("gpt2", {"bias": "all"}),
    ],
    ids=str,
)
def test_the_update_on_fp16_weights_is_exact_up_to_their_rounding(make_trainer, family, trained, fp16):
    reward, model = Recorder(), get_peft_model(make_model(family).half(), LoraConfig(**trained))
    start, exact, plain = copy.deepcopy(model), copy.deepcopy(model).double(), copy.deepcopy(model)
    trainer = make_trainer(model, reward, fp16=fp16, use_cpu=True)
    trainer.train()
    sgd_step(exact, reward.rows(0), trainer.args)
    sgd_step(plain, reward.rows(0), trainer.args)
    assert update_error(model, exact, start) < min(2 * update_error(plain, exact, start), 0.01)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    assert {one.dtype for one in model.parameters() if one.ndim == 2 and not one.requires_grad} == {torch.float16}
    assert trainer.args.fp16
    assert trainer.accelerator.mixed_precision == "fp16"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_plain_lora_needs_no_autocast(make_trainer, dtype):
    trainer = make_trainer(make_model().to(dtype), peft_config=LoraConfig(use_dora=True), use_cpu=True)
    assert trainer.algorithm.updater.policy.autocast_dtype is None


@pytest.fixture
def sft(model_folder, tmp_path):
    adapter = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **WHOLE)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), adapter).save_pretrained(tmp_path / "sft")
    return str(tmp_path / "sft")


@pytest.mark.parametrize("base", ["elsewhere", "in the same folder", "in 4 bits"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_continued_adapter_is_not_rounded(make_trainer, model_folder, sft, dtype, base):
    if base == "in the same folder":
        shutil.copytree(model_folder, sft, dirs_exist_ok=True)
    quantization = BitsAndBytesConfig(load_in_4bit=True) if base == "in 4 bits" else None
    trainer = make_trainer(sft, model_init_kwargs={"dtype": dtype}, quantization_config=quantization)
    assert trainer.model.dtype == getattr(torch, dtype)
    assert_equal(trainer.model, sft)
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] > 0


@pytest.mark.parametrize("from_checkpoint", [False, True])
@pytest.mark.parametrize(("dtype", "continued"), [("float16", False), ("bfloat16", False), ("bfloat16", True)])
def test_a_resumed_run_ends_on_the_same_bits(
    make_trainer, model_folder, sft, tmp_path, dtype, continued, from_checkpoint
):
    def build(model, **settings):
        adapter = LoraConfig(**WHOLE) if model == model_folder else None
        run = {"max_steps": 2, "optim": "adamw_torch", "learning_rate": 1e-3, "use_cpu": True}
        return make_trainer(model, peft_config=adapter, model_init_kwargs={"dtype": dtype}, **run, **settings)

    first, checkpoint = sft if continued else model_folder, str(tmp_path / "run/checkpoint-1")
    build(first, save_strategy="steps", save_steps=1).train()
    resumed = build(checkpoint if from_checkpoint else first, output_dir=str(tmp_path / "again"))
    resumed.train(checkpoint)
    assert_equal(resumed.model, tmp_path / "run/checkpoint-2")


def test_resuming_in_a_dtype_that_would_round_the_adapter_is_refused(make_trainer, model_folder):
    make_trainer(model_folder, peft_config=LoraConfig(**WHOLE), save_strategy="steps", save_steps=1).train()
    narrow = {"model_init_kwargs": {"dtype": "bfloat16"}, "max_steps": 2}
    with pytest.raises(ValueError, match=r"in torch.float32, and this run's torch.bfloat16 would round"):
        make_trainer(model_folder, peft_config=LoraConfig(**WHOLE), **narrow).train(True)

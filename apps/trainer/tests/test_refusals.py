"""A mistake stops the run at construction, with its cause and its fix."""

import dataclasses
import json

import pytest
import torch
from datasets import Dataset, DatasetDict
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import Recorder, flat, make_model
from transformers import TrainingArguments

from grpokit import GRPOConfig, GRPOTrainer
from grpokit.config import trl_fields


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_generations": 1}, "num_generations=1.*at least 2"),
        ({"num_generations": 3}, "8 completions.*multiple of 3"),
        ({"generation_batch_size": 12}, "generation_batch_size=12.*multiple of 8"),
        ({"generation_batch_size": 16, "steps_per_generation": 3}, "Set one of them"),
        ({"max_completion_length": 0}, "max_completion_length=0"),
        ({"learning_rate": "1e-6"}, "learning_rate='1e-6'"),
        ({"max_steps": 0}, "nothing to train"),
        ({"loss_type": "ppo"}, "ppo.*dapo"),
        ({"loss_backend": "fast"}, "loss_backend='fast'.*liger"),
        ({"scale_rewards": "std"}, "scale_rewards='std'.*batch"),
        ({"beta": -1.0}, "beta"),
        ({"temperature": 0.0}, "temperature"),
        ({"temperature": 0.5, "generation_kwargs": {"temperature": 0.3}}, "temperature"),
        ({"cache_implementation": "statik"}, "statik.*static"),
        ({"generation_kwargs": "top_k=3"}, "generation_kwargs.*mapping"),
        ({"neftune_noise_alpha": 5.0}, "neftune_noise_alpha=5.0 is not supported"),
        ({"use_vllm": True, "vllm_mode": "server"}, "vllm_mode='server'.*colocate"),
        ({"use_vllm": True, "vllm_structured_outputs_regex": "a+"}, "vllm_structured_outputs_regex.*rollout_func"),
        ({"deepspeed": "zero3.json"}, "deepspeed.*LoRA"),
        ({"use_vllm": True, "loss_type": "vespo"}, "token mode.*vllm_importance_sampling_mode='sequence_mask'"),
        ({"use_vllm": True, "vllm_importance_sampling_clip_min": 4}, "vllm_importance_sampling_clip_min=4"),
        ({"top_entropy_quantile": 20}, "top_entropy_quantile=20.*0 to 1"),
        ({"sync_ref_model": True}, "beta is 0"),
        ({"entropy_coef": 0.1, "loss_backend": "liger"}, "does not support entropy_coef"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        GRPOConfig(str(tmp_path), **settings)


def test_defaults_survive_a_copy(tmp_path):
    args = dataclasses.replace(GRPOConfig(str(tmp_path), gradient_accumulation_steps=2, scale_rewards=False), beta=0.1)
    assert (args.generation_batch_size, args.steps_per_generation, args.scale_rewards) == (16, 2, "none")
    assert args.gradient_checkpointing is args.activation_checkpointing is True


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has no rows"),
        (["a"], "is a str"),
        ([{"question": "a"}], "no 'prompt' column.*question"),
        (Dataset.from_dict({"prompt": ["a", "b", None]}), "row 2.*is empty"),
        ([{"prompt": "a"}, {"prompt": 7}], "row 1.*is 7"),
        ([{"prompt": ["a"]}], "not of messages"),
        ([{"prompt": "a"}, {"prompt": "a\ud83d"}], "row 1.*half of a character"),
        ([{"prompt": [{"role": "user", "content": json.loads("[" * 64 + "]" * 64)}]}], "row 0.*64 levels"),
        ([{"prompt": [{"role": "user", "text": "a"}]}], "no text as its 'content'"),
        ([{"prompt": "a", "image": "a.png"}], "takes only text"),
        (DatasetDict(train=Dataset.from_dict({"prompt": ["a"]})), "Pass one split"),
        (Dataset.from_dict({"prompt": ["a"]}).to_iterable_dataset().rename_column("prompt", "q"), "no 'prompt'"),
        ([{"prompt": "a"}] * 50 + [{"prompt": "a" * 53}], "row 50.*53 tokens.*room for 52"),
    ],
)
def test_bad_data(make_trainer, rows, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_trainer(make_model("gpt2"), rows=rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward": []}, "reward_funcs is empty"),
        ({"generation_kwargs": {"bad_words_ids": 3}}, "cannot generate.*bad_words_ids"),
        ({"reward_weights": [1.0, 2.0]}, "2 values for 1 reward"),
        ({"router_aux_loss_coef": 0.1}, "qwen2 has none"),
        ({"sync_ref_model": True, "beta": 0.1, "peft_config": LoraConfig()}, "cannot mix adapters"),
        ({"cast_lm_head_to_fp32": True, "peft_config": LoraConfig(target_modules=["lm_head"])}, "needs a plain head"),
        ({"advantage_func": abs, "scale_rewards": "none"}, "replaces scale_rewards"),
        ({"gradient_checkpointing_kwargs": {"use_reentrent": True}}, "use_reentrent"),
    ],
)
def test_bad_arguments(make_trainer, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_trainer(**arguments)


def test_what_would_do_nothing_is_named(make_trainer, caplog):
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "vproj"], modules_to_save=["lmhead"])
    args = make_trainer(peft_config=adapter, log_unique_prompts=True, max_tool_calling_iterations=1).args
    assert "['vproj', 'lmhead'], and the model has no such module" in caplog.text
    assert "log_unique_prompts (no table" in caplog.text
    assert "max_tool_calling_iterations (there are no tools)" in caplog.text
    args.log_completions, args.report_to = True, ["trackio"]
    trl_fields.announce(args, has_tools=False)
    assert "no table to trackio" in caplog.text


def test_an_adapter_loaded_frozen(make_trainer, tmp_path):
    get_peft_model(make_model(), LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is_trainable=True"):
        make_trainer(PeftModel.from_pretrained(make_model(), tmp_path))


def test_another_librarys_config(model_folder, tmp_path):
    with pytest.raises(TypeError, match="from grpokit import GRPOConfig"):
        GRPOTrainer(model_folder, Recorder(), TrainingArguments(str(tmp_path)))


def test_settings_without_effect_get_one_notice(make_trainer, caplog):
    idle = {"vllm_gpu_memory_utilization": 0.5, "torch_compile": True, "sapo_temperature_pos": 2.0}
    trainer = make_trainer(use_vllm=True, use_transformers_continuous_batching=True, **idle)
    trainer.train()
    [notice] = [record.message for record in caplog.records if record.name == "grpokit"]
    assert all(name in notice for name in ("vLLM is not used", "continuous_batching", *idle))
    assert trainer.fast_paths["Rollout engine"] is None
    assert trainer.accelerator.state.dynamo_plugin.backend == "NO"


def test_the_defaults_get_no_notice(make_trainer, caplog):
    make_trainer(make_model(), model_init_kwargs=None)
    assert not [record for record in caplog.records if record.name == "grpokit"]


def test_options_for_loading_a_loaded_model_get_a_notice(make_trainer, caplog):
    make_trainer(model_init_kwargs={"dtype": "bfloat16"})
    assert "already loaded" in caplog.text


def test_a_setting_cannot_be_assigned_to_the_trainer_in_vain(make_trainer):
    trainer = make_trainer(temperature=0.7)
    assert (trainer.temperature, trainer.generation_config.temperature, trainer.num_generations) == (0.7, 0.7, 4)
    with pytest.raises(AttributeError, match="Set it in GRPOConfig"):
        trainer.temperature = 0.5
    with pytest.raises(TypeError):
        trainer.reward_weights[0] = 2
    trainer.generation_config.temperature = 0.5
    with pytest.raises(ValueError, match="generation_config has been edited"):
        trainer.train()


def test_fields_assigned_after_construction_take_effect(model_folder, tmp_path):
    args = GRPOConfig(str(tmp_path))
    args.gradient_accumulation_steps, args.gradient_checkpointing = 4, False
    GRPOTrainer(model_folder, Recorder(), args)
    assert (args.generation_batch_size, args.activation_checkpointing) == (32, False)
    args.num_generations = 5
    with pytest.raises(ValueError, match="multiple of 5"):
        GRPOTrainer(model_folder, Recorder(), args)


def test_an_override_that_would_never_run(model_folder):
    class Custom(GRPOTrainer):
        def compute_loss(self, *args, **kwargs):
            raise AssertionError

    with pytest.raises(TypeError, match="Custom overrides compute_loss"):
        Custom(model_folder, Recorder())


def test_an_optimizer_built_before_the_adapter(make_trainer):
    model = make_model()
    optimizers = torch.optim.SGD(model.parameters(), lr=1), None
    with pytest.raises(ValueError, match="none of the model's trainable"):
        make_trainer(model, optimizers=optimizers, peft_config=LoraConfig(task_type="CAUSAL_LM")).train()


def test_a_late_row_that_the_template_rejects(make_trainer):
    template = "{% if messages[0].role != 'user' %}{{ raise_exception('no system') }}{% endif %}a"
    rows = [{"prompt": [{"role": role, "content": "a"}]} for role in ["user"] * 7 + ["system"]]
    with pytest.raises(ValueError, match=r"row 7.*no system"):
        make_trainer(rows=rows, chat_template_kwargs={"chat_template": template})


@pytest.mark.parametrize(("fp16", "skips"), [(False, 4), (True, 20)])  # The loss scale takes 16 steps to fall to 1.
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(make_trainer, fp16, skips):
    model = make_model()
    start = flat(model)
    model.model.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    settings = {"optim": "adamw_torch", "weight_decay": 0.1, "max_grad_norm": 1.0, "max_completion_length": 2}
    trainer = make_trainer(model, max_steps=30, fp16=fp16, **settings)
    with pytest.raises(FloatingPointError, match="5 steps in a row"):
        trainer.train()
    assert torch.equal(flat(model), start)
    assert [entry["frac_skipped_steps"] for entry in trainer.state.log_history] == [1] * skips

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from tiny import PROMPTS, Recorder, flat, make_model
from transformers import AutoModelForCausalLM, AutoTokenizer

RUN = {"optim": "adamw_torch", "learning_rate": 1e-2, "lr_scheduler_type": "linear", "max_steps": 6, "use_cpu": True}
SAVING = {"save_strategy": "steps", "save_steps": 3}
ROWS = [{"prompt": prompt} for prompt in PROMPTS[:4]]  # two steps an epoch, so step 3 lies inside the second


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, torch.float32),
        ({"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "beta": 0.1}, torch.float32),
        ({"num_iterations": 2}, torch.float32),
        ({"peft_config": LoraConfig(task_type="CAUSAL_LM"), "beta": 0.1}, torch.float32),
        ({"fp16": True}, torch.float32),
        ({"bf16": True, "learning_rate": 1e-4}, torch.bfloat16),
    ],
    ids=["plain", "accumulation", "reused-rollout", "lora", "fp16", "bf16-weights"],
)
def test_a_resumed_run_ends_on_the_same_bits(make_trainer, tmp_path, settings, dtype):
    whole = make_trainer(make_model().to(dtype), rows=ROWS, **RUN | SAVING | settings)
    start = flat(whole.model)
    whole.train()
    resumed = make_trainer(make_model().to(dtype), rows=ROWS, output_dir=str(tmp_path / "again"), **RUN | settings)
    resumed.train(resume_from_checkpoint=tmp_path / "run" / "checkpoint-3")
    assert not torch.equal(flat(whole.model), start)
    assert torch.equal(flat(resumed.model), flat(whole.model))
    assert resumed.state.num_input_tokens_seen == whole.state.num_input_tokens_seen


def test_true_resumes_from_the_newest_checkpoint(make_trainer):
    make_trainer(**SAVING, max_steps=3).train()
    reward = Recorder()
    make_trainer(reward=reward, max_steps=5).train(resume_from_checkpoint=True)
    assert len(reward.calls) == 2


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({"format": 99}), "format 99.*Upgrade"), ('{"form', "damaged.*earlier checkpoint")]
)
def test_unreadable_state_is_refused(make_trainer, tmp_path, text, message):
    make_trainer(save_strategy="steps", save_steps=1).train()
    (tmp_path / "run" / "checkpoint-1" / "grpokit_state.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        make_trainer().train(resume_from_checkpoint=True)


@pytest.mark.parametrize(("target", "message"), [(True, "no checkpoint"), ("nowhere", "not a whole checkpoint")])
def test_a_missing_checkpoint_is_named(make_trainer, target, message):
    with pytest.raises(ValueError, match=message):
        make_trainer().train(resume_from_checkpoint=target)


def test_the_saved_model_loads_with_its_own_generation_settings(make_trainer):
    model = make_model("llama")
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=1.5)
    reward = Recorder()
    trainer = make_trainer(model, reward)
    trainer.train()
    trainer.save_model()
    assert len({tuple(ids) for ids in reward.calls[0]["completion_ids"][:4]}) > 1, "top_k=1 leaked into sampling"

    folder = Path(trainer.args.output_dir)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(flat(loaded), flat(model))
    assert (loaded.generation_config.top_k, loaded.generation_config.repetition_penalty) == (1, 1.5)
    assert loaded.config.use_cache
    assert AutoTokenizer.from_pretrained(folder).chat_template == trainer.processing_class.chat_template

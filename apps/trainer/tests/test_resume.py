import json
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tiny import PROMPTS, Recorder, flat, make_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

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
        ({"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "num_iterations": 2}, torch.float32),
        ({"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.1}, torch.float32),
        ({"fp16": True}, torch.float32),
        ({"bf16": True, "learning_rate": 1e-4}, torch.bfloat16),
    ],
    ids=["plain", "accumulation", "reused-rollout", "lora", "synced", "adaptive-entropy", "fp16", "bf16-weights"],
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


@pytest.mark.parametrize("family", ["mixtral", "gpt_neox"])
@pytest.mark.parametrize("lora", [False, True])
def test_weights_that_transformers_renames_on_saving_come_back(make_trainer, tmp_path, family, lora):
    def build(**settings):
        adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if lora else None
        return make_trainer(make_model(family), rows=ROWS, peft_config=adapter, **RUN | settings)

    whole, resumed = build(**SAVING), build(output_dir=str(tmp_path / "again"))
    whole.train()
    resumed.train(resume_from_checkpoint=tmp_path / "run" / "checkpoint-3")
    assert torch.equal(flat(resumed.model), flat(whole.model))


def test_the_best_model_comes_back_whole(make_trainer):
    def falling(completion_ids, trainer_state):
        return [sum(ids) % 3 - 10 * trainer_state.global_step for ids in completion_ids]

    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "reward",
        "eval_strategy": "steps",
        "eval_steps": 3,
    }
    trainer = make_trainer(make_model("gpt_neox"), falling, eval_dataset=ROWS, **RUN | SAVING | best)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-3")
    assert torch.equal(
        flat(trainer.model), flat(AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint))
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps was 1 and is 2"),
        ({"sync_ref_model": True, "ref_model_sync_steps": 1}, "sync_ref_model needs"),
        ({"use_adaptive_entropy": True}, "use_adaptive_entropy needs"),
        ({"rows": ROWS}, "dataset_rows was 8 and is 4"),
        ({"model": make_model(initializer_range=0.2)}, "another KL reference"),
        ({"peft_config": LoraConfig(task_type="CAUSAL_LM")}, "holds a full model"),
    ],
)
def test_a_change_that_breaks_the_run_is_named(make_trainer, change, message):
    make_trainer(save_strategy="steps", save_steps=1, beta=0.1).train()
    with pytest.raises(ValueError, match=message):
        make_trainer(beta=0.1, **change).train(resume_from_checkpoint=True)


def test_a_full_model_is_not_saved_beside_an_adapter(make_trainer):
    make_trainer(peft_config=LoraConfig(task_type="CAUSAL_LM")).save_model()
    with pytest.raises(ValueError, match=r"holds an adapter.*another output_dir"):
        make_trainer()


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
    (tmp_path / "run/checkpoint-1/grpokit_state.json").write_text(text)
    (tmp_path / "run/checkpoint-1/grpokit_manifest.json").unlink()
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


def test_a_change_that_breaks_exactness_is_named_and_the_run_goes_on(make_trainer, caplog):
    make_trainer(**SAVING, max_steps=3).train()
    make_trainer(**SAVING, max_steps=4).train(resume_from_checkpoint=True)
    assert "will differ" not in caplog.text
    rows = [{"prompt": prompt + "?"} for prompt in PROMPTS]
    changed = make_trainer(rows=rows, max_steps=5, temperature=0.5, learning_rate=0.2)
    changed.train(resume_from_checkpoint=True)
    for change in ("temperature was 1.0 and is 0.5", "is 0.2 (the checkpoint wins)", "train_dataset's prompts"):
        assert change in caplog.text
    assert (changed.state.global_step, changed.optimizer.param_groups[0]["lr"]) == (5, 0.1)


def test_another_adapter_or_base_model_is_named(make_trainer, caplog):
    def build(alpha, **changes):
        adapter = LoraConfig(task_type="CAUSAL_LM", lora_alpha=alpha, target_modules="all-linear")
        return make_trainer(make_model(**changes), peft_config=adapter, **SAVING, max_steps=3)

    build(4).train()
    build(4).train(resume_from_checkpoint=True)
    assert "will differ" not in caplog.text
    build(64).train(resume_from_checkpoint=True)
    assert "lora_alpha was 4 and is 64" in caplog.text
    with pytest.raises(ValueError, match="given another model: one with other weights"):
        build(4, initializer_range=0.2).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("kind", [list, Dataset.from_list])
def test_one_changed_answer_is_named(make_trainer, caplog, kind):
    rows = [{"prompt": "a", "solution": str(i), "tool": None} for i in range(500)]
    make_trainer(rows=rows, **SAVING, max_steps=3).train()
    make_trainer(rows=kind(rows), max_steps=3).train(resume_from_checkpoint=True)
    assert "will differ" not in caplog.text
    rows[333]["solution"] = "other"
    make_trainer(rows=kind(rows), max_steps=3).train(resume_from_checkpoint=True)
    assert "rows, answers included" in caplog.text


@pytest.mark.parametrize("adapter", [False, True])
def test_another_model_is_refused_and_the_same_one_may_have_moved(make_trainer, tmp_path, adapter):
    def resume(folder):
        lora = LoraConfig(task_type="CAUSAL_LM") if adapter else None
        make_trainer(str(tmp_path / folder), peft_config=lora, **SAVING, max_steps=3).train("auto")

    make_model().save_pretrained(tmp_path / "first")
    make_model(initializer_range=0.2).save_pretrained(tmp_path / "other")
    resume("first")
    with pytest.raises(ValueError, match=r"training of '.*first', and this run is given another model: '.*other'"):
        resume("other")
    (tmp_path / "first").rename(tmp_path / "moved")
    resume("moved")


def test_a_checkpoint_may_be_given_as_its_own_model(make_trainer, tmp_path):
    whole = make_trainer(**SAVING, max_steps=5)
    whole.train()
    checkpoint = str(tmp_path / "run/checkpoint-3")
    resumed = make_trainer(checkpoint, max_steps=5)
    resumed.train(checkpoint)
    assert torch.equal(flat(resumed.model), flat(whole.model))


def test_resuming_a_finished_run_adds_no_step(make_trainer):
    done, reward = make_trainer(**SAVING, max_steps=3), Recorder()
    done.train()
    again = make_trainer(reward=reward, **SAVING, max_steps=3, resume_from_checkpoint="auto")
    again.train()
    assert not reward.calls
    assert torch.equal(flat(again.model), flat(done.model))


def test_a_quantized_base_with_other_matrices_is_refused(make_trainer, tmp_path):
    pytest.importorskip("bitsandbytes")

    def resume(folder):
        options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "peft_config": LoraConfig()}
        make_trainer(str(tmp_path / folder), **options, save_strategy="steps", max_completion_length=2).train("auto")

    model = make_model(hidden_size=64, intermediate_size=64, head_dim=32)
    model.save_pretrained(tmp_path / "base")
    model.model.layers[0].mlp.up_proj.weight.data += 0.1  # as a merged adapter would
    model.save_pretrained(tmp_path / "sft")
    resume("sft")
    with pytest.raises(ValueError, match="given another model"):
        resume("base")


def test_without_a_stored_identity_the_log_names_the_model(make_trainer, tmp_path):
    for name in ("first", "other"):
        make_model().save_pretrained(tmp_path / name)
    make_trainer(str(tmp_path / "first"), save_strategy="steps").train()
    path = tmp_path / "run/checkpoint-1/grpokit_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model": None}))
    path.with_name("grpokit_manifest.json").unlink()
    with pytest.raises(ValueError, match="given another model"):
        make_trainer(str(tmp_path / "other")).train("auto")
    make_trainer(str(tmp_path / "first")).train("auto")

"""Streams, quantized models and rollouts of the user's own, and the card that describes the result."""

import copy
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import LoraConfig
from tiny import PROMPTS, Recorder, flat, make_model, sgd_step, update_error
from transformers import BitsAndBytesConfig


def stream(prompts=PROMPTS[:5]):
    return Dataset.from_dict({"prompt": prompts}).to_iterable_dataset()


def seen(reward):
    return [prompt for call in reward.calls for prompt in call["prompts"][::4]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stream_starts_again_when_it_ends_and_loses_no_prompt(make_trainer, shuffle):
    reward = Recorder()
    make_trainer(reward=reward, rows=stream(), max_steps=5, shuffle_dataset=shuffle).train()
    first, second = seen(reward)[:5], seen(reward)[5:]
    assert sorted(first) == sorted(second) == sorted(PROMPTS[:5])
    assert (first == second == PROMPTS[:5]) != shuffle


def test_a_streamed_run_resumes_exactly_and_can_be_extended(make_trainer, tmp_path):
    settings = {"num_iterations": 2, "use_cpu": True}
    whole = make_trainer(rows=stream(), max_steps=9, **settings)
    whole.train()
    make_trainer(rows=stream(), max_steps=5, save_strategy="steps", save_steps=5, **settings).train()
    resumed = make_trainer(rows=stream(), max_steps=9, **settings)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(flat(resumed.model), flat(whole.model))


def test_streams_and_dicts_of_them_are_evaluated(make_trainer):
    metrics = make_trainer(
        eval_dataset={"streamed": stream(), "listed": [{"prompt": p} for p in PROMPTS[:5]]}
    ).evaluate()
    assert metrics["eval_streamed_reward"] == metrics["eval_listed_reward"]


def test_faults_of_a_stream_are_named(make_trainer):
    with pytest.raises(ValueError, match="Set max_steps"):
        make_trainer(rows=stream(), max_steps=-1)
    with pytest.raises(ValueError, match=r"train_dataset\[2:\].*is empty"):
        make_trainer(rows=stream(["a", "b", ""]), max_steps=2, shuffle_dataset=False).train()


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_qlora_gets_the_gradient_of_the_dequantized_model_and_leaves_the_base_alone(
    make_trainer, model_folder, monkeypatch, kernels, fused
):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    if fused:
        monkeypatch.setattr("grpokit_packing.layers.kernels_serve", lambda _: True)
    reward, adapter = (
        Recorder(),
        LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False),
    )
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    trainer = make_trainer(
        model_folder, reward, peft_config=adapter, quantization_config=quantization, beta=0.1, max_steps=2
    )
    packed = {name: weight for name, weight in trainer.model.named_parameters() if weight.dtype == torch.uint8}
    before = {name: weight.data.clone() for name, weight in packed.items()}
    unpacked = {name: bitsandbytes.functional.dequantize_4bit(w.data, w.quant_state) for name, w in packed.items()}

    def dequantized():
        plain = make_trainer(model_folder, peft_config=copy.deepcopy(adapter)).model
        plain.load_state_dict(dict(trainer.model.named_parameters()) | unpacked)
        return plain.double().cpu()

    start = dequantized()
    trainer.train()
    expected = copy.deepcopy(start)
    for call in range(2):
        sgd_step(expected, reward.rows(call), trainer.args, reference=start)
    assert update_error(dequantized(), expected, start) < 2e-5
    assert len(packed) == 14
    assert not fused or trainer.fast_paths["Fused layers"] is None
    assert all(torch.equal(packed[name].data, weight) for name, weight in before.items())
    assert trainer.fast_paths["Packing"] is trainer.fast_paths["Rollout engine"] is None


def test_an_adapter_on_8_bit_weights_follows_the_unquantized_gradient(make_trainer, model_folder):
    pytest.importorskip("bitsandbytes")
    updates = []
    for quantization in (None, BitsAndBytesConfig(load_in_8bit=True)):
        adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        trainer = make_trainer(
            model_folder, peft_config=adapter, quantization_config=quantization, rollout_func=rollout()
        )
        trainer.train()
        updates.append(
            torch.cat([w.detach().flatten() for name, w in trainer.model.named_parameters() if "lora_B" in name])
        )
    assert torch.cosine_similarity(*updates, dim=0) > 0.99
    assert updates[1].norm() / updates[0].norm() == pytest.approx(1, abs=0.05)


def test_a_quantized_model_needs_an_adapter(make_trainer, model_folder):
    with pytest.raises(ValueError, match="Add an adapter"):
        make_trainer(model_folder, quantization_config={"load_in_4bit": True})


def rollout(**changes):
    def func(prompts, trainer):
        rows = {"prompt_ids": [[5]] * 8, "completion_ids": [[6 + i, 1] for i in range(8)], "logprobs": None}
        return {name: value for name, value in (rows | changes).items() if value is not ...}

    return func


def test_other_fields_of_a_rollout_reach_the_rewards(make_trainer):
    calls = []

    def reward(score, level, completions):
        calls.append((level, completions))
        return score

    trainer = make_trainer(reward=reward, rollout_func=rollout(score=list(range(8)), level="easy"))
    trainer.train()
    assert calls == [(["easy"] * 8, [*"3456789a"])]
    assert trainer.state.log_history[0]["reward"] == 3.5


def test_a_rollout_func_needs_no_chat_template_and_its_extras_may_be_anything(make_trainer, tmp_path):
    def reward(completion_ids, log_extra):
        log_extra("arguments", [{}] * 8)
        return [ids[0] for ids in completion_ids]

    rows, broken = (
        [{"prompt": [{"role": "user", "content": "a"}]}] * 2,
        {"chat_template": "{{ raise_exception('no') }}"},
    )
    make_trainer(None, reward, rows, rollout_func=rollout(), chat_template_kwargs=broken, log_completions=True).train()
    assert pq.read_table(tmp_path / "run/completions/completions_00001.parquet")["arguments"].to_pylist() == ["{}"] * 8


def test_a_rollout_func_can_call_generate(make_trainer):
    def generate(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        options = {"generation_config": trainer.generation_config}
        rows = [
            trainer.model.generate(torch.tensor([row], device=trainer.model.device), **options)[0, len(row) :]
            for row in ids
        ]
        return {"prompt_ids": ids, "completion_ids": rows, "logprobs": None}

    model, reward = make_model(), Recorder()
    start, trainer = copy.deepcopy(model).double(), make_trainer(model, reward, rollout_func=generate)
    trainer.train()
    expected = copy.deepcopy(start)
    sgd_step(expected, reward.rows(0), trainer.args)
    assert update_error(model, expected, start) < 2e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logprobs": ...}, "returned the keys"),
        ({"prompt_ids": [[5]] * 2}, "2 entries of 'prompt_ids' for 8 prompts.*already repeated"),
        ({"completion_ids": [[]] * 8}, r"completion_ids\[0\]=\[\]"),
        ({"completion_ids": ["text"] * 8}, "token ids"),
        ({"completion_ids": [[99]] * 8}, "from 0 to 33"),
        ({"env_mask": [[1]] * 8}, r"env_mask\[0\].*2 tokens"),
    ],
)
def test_a_wrong_rollout_is_named(make_trainer, changes, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(rollout_func=rollout(**changes)).train()


def test_masks_and_unknown_logprobs_survive_a_checkpoint(make_trainer, tmp_path):
    settings = {"rollout_func": rollout(env_mask=[[1, 0]] * 8), "num_iterations": 2, "max_steps": 2, "use_cpu": True}
    whole = make_trainer(save_strategy="steps", save_steps=1, **settings)
    whole.train()
    resumed = make_trainer(**settings)
    resumed.train(resume_from_checkpoint=tmp_path / "run/checkpoint-1")
    assert torch.equal(flat(resumed.model), flat(whole.model))
    assert "NaN" not in (tmp_path / "run/checkpoint-1/grpokit_state.json").read_text()


@pytest.mark.parametrize("lora", [False, True])
def test_saving_writes_a_model_card(make_trainer, lora):
    trainer = make_trainer(loss_type="sapo", peft_config=LoraConfig(task_type="CAUSAL_LM") if lora else None)
    trainer.create_model_card(dataset_name="openai/gsm8k", tags="maths")
    trainer.train()
    trainer.save_model()
    card = ModelCard.load(Path(trainer.args.output_dir) / "README.md")
    assert {"grpo", "maths"} <= set(card.data.tags)
    assert card.data.datasets == "openai/gsm8k"
    assert all(text in card.text for text in ("| loss_type | sapo |", "| steps | 1 |", "last reward"))


def test_saving_keeps_a_readme_of_the_users_own(make_trainer):
    trainer = make_trainer()
    readme = Path(trainer.args.output_dir) / "README.md"
    readme.write_text("# My project")
    trainer.save_model()
    assert readme.read_text() == "# My project"

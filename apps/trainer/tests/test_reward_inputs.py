"""Reward models, environments' rewards and raw text, through the trainer."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import WORDS, Recorder, make_model, make_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerState

from grpokit import GRPOConfig
from grpokit.records import Group, Member, Prompt
from grpokit.rewards import think_format_reward
from grpokit.scoring.judge import Judge
from grpokit.scoring.loading import load_rewards
from grpokit_generation import Completion
from grpokit_profiling import Profiler


@pytest.fixture
def args(tmp_path):
    return GRPOConfig(str(tmp_path), reward_weights=[3.0], use_cpu=True)


def make_judge():
    return AutoModelForSequenceClassification.from_config(make_model("llama", num_labels=1).config)


def test_a_reward_model_trains_the_policy_and_stays_as_it_was(make_trainer, tmp_path):
    judge, seen = make_judge(), Recorder(lambda *_: 0)
    for part in (judge, make_tokenizer()):
        part.save_pretrained(tmp_path / "judge")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "judge")
    trainer = make_trainer(reward=[str(tmp_path / "judge"), seen, loaded])
    trainer.train()
    [call], log = seen.calls, trainer.state.log_history[0]
    texts = map(str.__add__, call["prompts"], call["completions"])
    scores = [judge.eval()(torch.tensor([[WORDS.index(letter) for letter in text]])).logits.item() for text in texts]
    assert log["rewards/judge/mean"] == log["rewards/judge_3/mean"] == pytest.approx(sum(scores) / 8, abs=1e-5)
    assert log["grad_norm"] > 0
    assert all(weight.grad is None for weight in loaded.parameters())


def test_the_policys_subfolder_is_not_the_reward_models(tmp_path, args):
    for part in (make_judge(), make_tokenizer()):
        part.save_pretrained(tmp_path / "judge")
    args.model_init_kwargs = {"subfolder": "policy", "dtype": "bfloat16"}
    [[score]] = load_rewards(tmp_path / "judge", None, args, []).score({"prompts": ["a"], "completions": ["b"]})
    assert score == torch.tensor(score).bfloat16().item() != 0


def test_an_adapter_is_a_reward_model_only_with_a_head(model_folder, tmp_path, args):
    base = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    judge = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), LoraConfig(task_type="CAUSAL_LM"))
    judge.save_pretrained(tmp_path / "judge")
    policy.save_pretrained(tmp_path / "policy")
    rewards = load_rewards(tmp_path / "judge", make_tokenizer(), args, [])
    expected = judge(torch.tensor([[WORDS.index("a"), WORDS.index("b")]])).logits.item()
    assert rewards.score({"prompts": ["a"], "completions": ["b"]}) == [[pytest.approx(expected, abs=1e-6)]]
    with pytest.raises(ValueError, match="its scores would be random"):
        load_rewards(tmp_path / "policy", make_tokenizer(), args, [])


def test_added_rewards_come_last_and_outside_the_weights_and_tokenizers(args):
    rewards = load_rewards(make_judge(), make_tokenizer(), args, [Recorder()])
    assert (rewards.names, rewards.weights) == (["LlamaForSequenceClassification", "Recorder"], [3, 1])
    with pytest.raises(ValueError, match="reward_processing_classes has 2 entries for 1"):
        load_rewards(make_judge(), [None, None], args, [])


def test_raw_text_keeps_the_template_and_the_special_tokens(make_trainer):
    seen = []

    def raw(raw_prompts, raw_completions, completion_ids):
        seen.extend(zip(raw_prompts, raw_completions, completion_ids, strict=True))
        return [0] * len(raw_prompts)

    make_trainer(reward=raw, rows=[{"prompt": [{"role": "assistant", "content": "1?"}]}]).train()
    assert {prompt for prompt, _, _ in seen} == {"a:1?<turn>a:"}
    assert all(text == "".join(WORDS[i] for i in ids) for _, text, ids in seen)
    assert any("<" in text for _, text, _ in seen)


THINKING = {
    "start_anchor": "a:",
    "defaults": {"role": "assistant"},
    "fields": {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {"close": "<eos>"}},
}


@pytest.mark.parametrize("opening", ["", "<think>"])
@pytest.mark.parametrize(("special", "template"), [(False, None), (True, None), (False, THINKING)])
def test_the_format_reward_sees_a_block_however_it_is_encoded(args, opening, special, template):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    tokenizer.response_template = template
    messages, prompt_ids = [{"role": "user", "content": "1?"}], tuple(tokenizer.encode(f"1?<turn>a:{opening}"))
    replies = [tokenizer.encode(text.removeprefix(opening)) for text in ("<think>b</think>1<eos>", "<think>b1<eos>")]
    members = [Member(messages, prompt_ids, Completion(tuple(ids), (0.0,) * len(ids), True)) for ids in replies]
    rewards = load_rewards(think_format_reward, None, args, [])
    scorer = Judge(rewards, tokenizer, Profiler().span)
    [scored] = scorer.judge([Group(Prompt(0, messages, prompt_ids, {}, 0), tuple(members))], TrainerState(), print)
    assert scored.scores == ((1,), (0,))
    assert (scored.texts[0][0].get("reasoning_content") == "b") == (template is not None)

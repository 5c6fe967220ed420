import pickle

import pytest

import grpokit_rewards as rewards
from grpokit_rewards import accuracy_reward, reasoning_accuracy_reward, think_format_reward


def chat(content, **fields):
    return [{"role": "assistant", "content": content, **fields}]


@pytest.mark.parametrize(
    ("prompt", "raw", "completion", "score"),
    [
        ("A:", "<think>hm</think>4<eos>", "<think>hm</think>4", 1),
        ("A:<think>\n", "hm</think>4<eos>", "hm</think>4", 1),
        ("A:<think>\n", "<think>hm</think>4<eos>", "<think>hm</think>4", 0),
        ("A:<think>\n", "hm", "hm", 0),
        ("Use <think>. A:", "hm</think>4", "hm</think>4", 0),
        ("A:", "<think>hm</think>4<eos>", chat("hm4"), 1),
        ("A:", "<think>hm4<eos>", chat("hm4"), 0),
        ("A:", "<think>hm</think>4<eos>", chat("4", reasoning_content="hm"), 1),
        ("A:", "<think>hm", chat("", reasoning_content="hm"), 0),
        ("A:", "<think>a</think><call>T:1A:<think>b</think>4", [*chat(None), {"role": "tool"}, *chat("4")], 1),
    ],
)
def test_the_format_is_judged_on_the_raw_text(prompt, raw, completion, score):
    assert think_format_reward([completion], raw_prompts=[prompt], raw_completions=[raw]) == [score]


def test_without_raw_text_a_reasoning_field_counts_as_a_block():
    assert think_format_reward([chat("4", thinking="hm"), chat("", thinking="hm"), chat("4")]) == [1, 0, 0]


def test_reasoning_ends_at_a_special_token_or_in_a_field_of_its_own():
    rows = [
        (chat("\\boxed{3}\\boxed{4}"), "\\boxed{3}</think>\\boxed{4}<eos>"),
        (chat("\\boxed{4} so"), "\\boxed{4}</think> so<eos>"),
        (chat("\\boxed{4}", reasoning_content="hm"), ""),
        (chat("", reasoning_content="\\boxed{4}"), "<think>\\boxed{4}"),
    ]
    completions, raws = zip(*rows, strict=True)
    assert reasoning_accuracy_reward(completions, ["4"] * 4, raw_completions=raws) == [1, 0, 1, 0]


def test_the_answer_is_the_models_last_message_and_never_a_tools():
    call = [*chat(None), {"role": "tool", "content": "\\boxed{4}"}]
    for reward in (accuracy_reward, rewards.answer_reward):
        assert reward([call, [*call, *chat("\\boxed{4}")]], ["4", "4"]) == [0, 1]


def test_made_rewards_survive_pickling():
    made = [rewards.get_soft_overlong_punishment(4, 2), rewards.get_repetition_penalty_reward(1)]
    scores = rewards.Rewards(pickle.loads(pickle.dumps(made))).score({"completions": [""], "completion_ids": [[7] * 3]})
    assert scores == [[-0.5], [-2 / 3]]


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (rewards.get_repetition_penalty_reward, (0,), "ngram_size is 0"),
        (rewards.get_repetition_penalty_reward, (3, 1.0), "max_penalty is 1.0"),
        (rewards.get_soft_overlong_punishment, (10, -1), "soft_punish_cache is -1"),
        (rewards.get_cosine_scaled_reward, (0,), "max_len is 0"),
    ],
)
def test_bad_settings(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(*arguments)

import asyncio
import functools
import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from tiny import STOP_IDS, WORDS, Recorder


def first_log(trainer):
    trainer.train()
    return trainer.state.log_history[0]


def test_text_rows_reach_the_reward_with_their_columns(make_trainer):
    reward = Recorder()
    rows = Dataset.from_dict({"prompt": ["1?", "2?"], "level": [5, 6], "completion": ["x", "y"]})
    trainer = make_trainer(reward=reward, rows=rows, shuffle_dataset=False)
    trainer.train()
    [call] = reward.calls
    hooks = {"trainer_state", "log_extra", "log_metric"}
    assert set(call) == {"prompts", "completions", "completion_ids", "level", *hooks}
    assert call["prompts"] == ["1?"] * 4 + ["2?"] * 4
    assert call["level"] == [5] * 4 + [6] * 4
    assert call["trainer_state"] is trainer.state
    assert call["completions"] == ["".join(WORDS[i] for i in ids if i > 2) for ids in call["completion_ids"]]


def test_chat_rows_get_the_template_and_end_with_the_turn(make_trainer):
    reward, messages = Recorder(), [{"role": "user", "content": "1?"}]
    settings = {"per_device_train_batch_size": 64, "num_generations": 64, "chat_template_kwargs": {"opening": "bb"}}
    log = first_log(make_trainer(reward=reward, rows=[{"prompt": messages}], **settings))
    [call] = reward.calls
    assert call["prompts"] == [messages] * 64
    assert {message["role"] for [message] in call["completions"]} == {"assistant"}
    assert {ids[-1] for ids in call["completion_ids"] if len(ids) < 12} == set(STOP_IDS)
    assert not any(set(ids[:-1]) & set(STOP_IDS) for ids in call["completion_ids"])
    assert log["num_tokens"] == 64 * len("u:1?|a:bb") + sum(map(len, call["completion_ids"]))


def test_several_rewards_are_named_weighted_and_averaged_without_their_nones(make_trainer):
    def ranks(completions, offset, **_):
        return np.arange(len(completions)) + offset

    async def sometimes(completions, log_metric):
        await asyncio.sleep(0)
        log_metric("mine", 7.0)
        return [1.0, None, 3.0, None] * (len(completions) // 4)

    funcs = [functools.partial(ranks, offset=1), sometimes, Recorder(lambda *_: torch.tensor(2.0))]
    log = first_log(make_trainer(reward=funcs, reward_weights=[1.0, 10.0, 0.5]))
    totals = np.arange(1, 9) + 10 * np.array([1, 0, 3, 0] * 2) + 1
    assert log["rewards/ranks/mean"] == 4.5
    assert log["rewards/sometimes/mean"] == 2
    assert log["rewards/Recorder/std"] == 0
    assert log["reward"] == pytest.approx(totals.mean())
    assert log["reward_std"] == pytest.approx(totals.std(ddof=1))
    assert log["mine"] == 7


def test_a_logged_metric_cannot_change_a_built_in_one(make_trainer, caplog):
    names = []

    def reward(completion_ids, log_metric):
        for name in names:
            log_metric(name, -5.0)
        return [float(sum(ids)) for ids in completion_ids]

    plain = first_log(make_trainer(reward=reward, beta=0.1))
    names += plain
    log = first_log(make_trainer(reward=reward, beta=0.1))
    assert {name: log[f"logged/{name}"] for name in plain} == dict.fromkeys(plain, -5.0)
    assert (log["entropy"], log["reward"]) == (plain["entropy"], plain["reward"])
    assert "logged as logged/entropy" in caplog.text


def test_one_reward_cannot_edit_what_the_next_sees(make_trainer):
    def meddle(prompts, completions, completion_ids):
        completion_ids.sort()
        prompts[0][0]["content"] = completions[0][0]["content"] = "!"
        return [0.0] * len(prompts)

    before, after = Recorder(), Recorder()
    make_trainer(reward=[before, meddle, after], rows=[{"prompt": [{"role": "user", "content": "a"}]}]).train()
    assert before.calls == after.calls
    assert "!" not in str([after.calls[0]["prompts"], after.calls[0]["completions"]])


def test_async_rewards_run_together(make_trainer):
    meeting = asyncio.Barrier(2)

    async def meet(completions, **_):
        await asyncio.wait_for(meeting.wait(), timeout=10)
        return list(range(len(completions)))

    log = first_log(make_trainer(reward=[meet, meet]))
    assert log["rewards/meet/mean"] == log["rewards/meet_2/mean"] == 3.5


def test_a_rollout_that_no_function_scores_leaves_the_logs_finite(make_trainer):
    log = first_log(make_trainer(reward=Recorder(lambda *_: None)))
    assert log["grad_norm"] == 0
    assert all(math.isfinite(value) for value in log.values())


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0], "returned 1 values for 8 completions"),
        ([1.0] * 7, "returned 7 values for 8 completions"),
        (1.0, "returned one float for 8"),
        (None, "returned one NoneType for 8"),
        (["1"] * 8, "returned '1' for completion 0"),
        ([[1.0]] * 8, r"returned \[1.0\] for completion 0"),
        ([0.0] * 7 + [math.inf], "returned inf for completion 7"),
    ],
)
def test_a_bad_result_names_the_function(make_trainer, result, message):
    def judge(**_):
        return result

    with pytest.raises(ValueError, match=f"'judge' {message}"):
        make_trainer(reward=judge).train()


def test_a_missing_column_is_found_before_training(make_trainer):
    def judge(completions, solution, **_):
        raise AssertionError

    with pytest.raises(ValueError, match=r"'judge' needs 'solution'.*answer"):
        make_trainer(reward=judge, rows=[{"prompt": "a", "answer": "b"}])

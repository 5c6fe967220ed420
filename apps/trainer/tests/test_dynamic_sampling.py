import json

import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import PROMPTS, Recorder, flat, make_model, sgd_step, update_error

from grpokit.records import Row
from grpokit.rollout.reuse import step_rows

FLAT = PROMPTS[1::2]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
COUNTS = ("kept", "discarded", "missing")


def half_flat():
    return Recorder(lambda prompt, ids: 1.0 if prompt in FLAT else sum(ids) / 50)


def counts(trainer):
    logs = [log for log in trainer.state.log_history if "sampling/kept_groups" in log]
    return [tuple(log[f"sampling/{name}_groups"] for name in COUNTS) for log in logs]


def asked(reward):
    return [call["prompts"][::4] for call in reward.calls]


def test_the_update_is_that_of_the_kept_groups_alone(make_trainer):
    reward, expected = half_flat(), make_model()
    trainer = make_trainer(reward=reward, dynamic_sampling=True, shuffle_dataset=False, per_device_train_batch_size=12)
    trainer.train()
    assert asked(reward) == [PROMPTS[:3], PROMPTS[3:5]]
    assert counts(trainer) == [(3, 2, 0)]
    assert trainer.state.log_history[0]["frac_reward_zero_std"] == 2 / 5
    rows = reward.rows(0) + reward.rows(1)
    sgd_step(expected, [row for first in (0, 8, 16) for row in rows[first : first + 4]], trainer.args)
    assert update_error(trainer.model, expected, make_model()) < 1e-4


def test_batch_scaling_sees_the_kept_groups_alone(make_trainer):
    same = {"scale_rewards": "batch", "shuffle_dataset": False}
    trainer = make_trainer(reward=(reward := half_flat()), dynamic_sampling=True, **same)
    trainer.train()
    rows = (reward.rows(0) + reward.rows(1))[:12]
    rows = rows[:4] + rows[8:]
    totals = torch.tensor([sum(ids) / 50 for _, ids, _ in rows]).view(2, 4)
    advantages = ((totals - totals.mean(1, keepdim=True)) / (totals.std() + 1e-4)).flatten().tolist()
    sgd_step(
        expected := make_model(), [(*row[:2], one) for row, one in zip(rows, advantages, strict=True)], trainer.args
    )
    assert update_error(trainer.model, expected, make_model()) < 1e-4


def test_it_changes_nothing_while_every_group_has_signal(make_trainer):
    def trained(on):
        reward = Recorder(lambda _, ids: sum(i * token for i, token in enumerate(ids, 1)))
        trainer = make_trainer(reward=reward, rows=ROWS[:5], dynamic_sampling=on, max_steps=5)
        trainer.train()
        return flat(trainer.model)

    assert torch.equal(trained(True), trained(False))


@pytest.mark.parametrize("stream", [False, True])
def test_every_prompt_is_used_before_any_is_used_again_and_a_resume_is_exact(make_trainer, tmp_path, stream):
    def trained(folder, resume=None):
        rows, reward = Dataset.from_list(ROWS).to_iterable_dataset() if stream else ROWS, half_flat()
        saving = {"save_strategy": "steps", "save_steps": 3, "output_dir": str(tmp_path / folder)}
        trainer = make_trainer(reward=reward, rows=rows, dynamic_sampling=True, num_iterations=2, max_steps=8, **saving)
        trainer.train(resume)
        return flat(trainer.model), [prompt for call in asked(reward) for prompt in call]

    weights, prompts = trained("whole")
    assert sorted(prompts[:8]) == sorted(PROMPTS)
    assert len(prompts) > 8
    ahead = json.loads((tmp_path / "whole/checkpoint-3/grpokit_state.json").read_text())["ahead"]
    assert ahead > 0
    resumed, later = trained("resumed", tmp_path / "whole/checkpoint-3")
    assert later == prompts[4 + ahead :]
    assert torch.equal(resumed, weights)


def test_at_the_cap_a_step_goes_on_with_what_it_has(make_trainer, caplog):
    reward = Recorder(lambda prompt, ids: sum(ids) * (prompt == PROMPTS[0]))
    more = {"steps_per_generation": 2, "shuffle_dataset": False, "max_steps": 2}
    trainer = make_trainer(reward=reward, dynamic_sampling=True, dynamic_sampling_max_rounds=2, **more)
    trainer.train()
    assert counts(trainer) == [(1, 7, 3)]
    assert all(log["grad_norm"] > 0 for log in trainer.state.log_history[:2])  # Each step got half of the group.

    idle = make_trainer(
        reward=Recorder(lambda *_: 1), dynamic_sampling=True, dynamic_sampling_max_rounds=2, max_steps=3
    )
    idle.train()
    assert counts(idle) == [(0, 4, 2)] * 3
    assert torch.equal(flat(idle.model), flat(make_model()))
    assert "cannot fill its rollouts in 2 rounds" in caplog.text


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 9), st.integers(1, 9), st.data())
def test_a_short_rollout_is_spread_evenly_and_each_row_trains_once(steps, size, data):
    rows = [Row((i,), None, 1.0) for i in range(data.draw(st.integers(1, steps * size)))]
    parts = [step_rows(rows, range(step * size, (step + 1) * size), steps * size) for step in range(steps)]
    assert [row for part in parts for row in part if row.advantage] == rows
    assert 1 <= min(map(len, parts)) >= max(map(len, parts)) - 1


def test_rounding_is_no_signal(make_trainer):
    def reward(completions):
        return [0.3, 0.1 + 0.2] * (len(completions) // 2)

    trainer = make_trainer(reward=reward, dynamic_sampling=True, dynamic_sampling_max_rounds=1)
    trainer.train()
    assert counts(trainer) == [(0, 2, 2)]

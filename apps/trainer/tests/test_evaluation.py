from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
import torch
from tiny import PROMPTS, Recorder, flat, make_model

from grpokit.metrics.passing import interval, majority, pass_at
from grpokit.rewards import answer_reward, think_format_reward

ROWS = [{"prompt": prompt, "solution": str(i)} for i, prompt in enumerate(PROMPTS)]


def test_pass_at_k_is_the_share_of_subsets_that_pass():
    for passed in range(7):
        marks = [i < passed for i in range(6)]
        for k in range(1, 7):
            assert pass_at(k, 6, passed) == pytest.approx(fmean(map(any, combinations(marks, k))))


@pytest.mark.parametrize(("prompts", "spread"), [(10, 0.3), (10, 50), (100, 0.3), (100, 50)])
def test_the_interval_covers_the_truth_and_is_not_much_wider_than_that_needs(prompts, spread):
    chance = np.random.default_rng(0)
    shares = chance.binomial(8, chance.beta(spread, 3 * spread, (1000, prompts))) / 8
    low, high = np.array([interval(trial.tolist(), 8) for trial in shares]).T
    assert np.mean((low <= 0.25) & (high >= 0.25)) > 0.93
    assert np.mean(high - low) < 1.5 * 3.92 * shares.mean(1).std()


def test_the_interval_of_single_trials_is_wilsons():
    assert interval([1.0] * 8 + [0.0] * 2, 1) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert interval([0.0] * 10, 8) == pytest.approx((0, 0.2775), abs=1e-4)


def test_a_vote_leaves_out_missing_answers_and_splits_ties():
    assert majority([None, None, "[unparseable]", "[unparseable]", "4"], [0, 0, 0, 0, 1]) == 1
    assert majority(["4", "5", "5", "4", "6"], [1, 0, 0, 1, 0]) == 0.5
    assert majority([None, ""], [1, 1]) == 0


def test_the_metrics_of_known_marks(make_trainer):
    def reward(solution, log_extra):
        """Row i has i right answers of 6, and its wrong ones agree. No reward applies to row 7."""
        marks = [at % 6 < int(row) for at, row in enumerate(solution)]
        log_extra("answer_parsed", marks)
        return [
            None if row == "7" else 0.6 + 0.3 + 0.1 if mark else 0.5 for row, mark in zip(solution, marks, strict=True)
        ]

    def compute_metrics(samples):
        assert (samples.inputs, samples.label_ids) == (PROMPTS, list("01234567"))
        assert np.shape(samples.predictions) == samples.scores["reward"].shape == (8, 6)
        return {"second": samples.rewards[1].sum()}

    settings = {"reward": reward, "rows": ROWS, "eval_dataset": ROWS, "num_generations_eval": 6}
    metrics = make_trainer(**settings, compute_metrics=compute_metrics).evaluate()
    assert [name for name in metrics if "@" in name and "/" not in name] == [
        *(f"eval_pass@{k}" for k in (1, 2, 4, 6)),
        "eval_maj@6",
    ]
    found = [metrics[f"eval_{name}"] for name in ("pass@1", "pass@2", "pass@6", "maj@6", "second", "scored_prompts")]
    assert found == pytest.approx([1 / 2, 2 / 3, 6 / 7, 1 / 2, 3.5, 7])
    assert metrics["eval_pass@1/ci_low"] < 0.5 < metrics["eval_pass@1/ci_high"]
    assert make_trainer(**settings, pass_threshold=0.5).evaluate()["eval_pass@1"] == 1
    with pytest.raises(TypeError, match="dict of numbers"):
        make_trainer(**settings, compute_metrics=lambda samples: samples.rewards).evaluate()


def tidy(completions):
    return [1.0] * len(completions)


def never_right(completions):
    return [0.0] * len(completions)


@pytest.mark.parametrize("threshold", [None, 0.5, 1.0])
def test_a_format_reward_does_not_make_a_wrong_answer_pass(make_trainer, threshold):
    rows = [{"prompt": prompt, "solution": "12345678901234"} for prompt in PROMPTS[:2]]
    metrics = make_trainer(
        reward=[tidy, answer_reward], rows=rows, eval_dataset=rows, pass_threshold=threshold
    ).evaluate()
    assert (metrics["eval_reward"], metrics["eval_pass@1"], metrics["eval_pass@4"]) == (1, 0, 0)


@pytest.mark.parametrize("rewards", [[tidy, never_right], [think_format_reward], [Recorder(lambda *_: 7.5)]])
def test_without_a_reward_of_correctness_it_asks_and_reports_no_pass_at_k(make_trainer, caplog, rewards):
    metrics = make_trainer(reward=rewards, eval_dataset=ROWS[:2]).evaluate()
    assert [name for name in metrics if "@" in name] == []
    assert "Say which reward means a correct answer with pass_reward" in caplog.text


def test_pass_reward_names_the_reward_whatever_its_weight(make_trainer):
    settings = {"reward": [tidy, never_right], "reward_weights": [0.1, 1], "eval_dataset": ROWS[:2]}
    assert make_trainer(**settings, pass_reward="never_right").evaluate()["eval_pass@1"] == 0
    assert make_trainer(**settings, pass_reward="tidy").evaluate()["eval_pass@1"] == 1
    with pytest.raises(ValueError, match="one of: tidy, never_right"):
        make_trainer(**settings, pass_reward="right")
    with pytest.raises(ValueError, match=r"cannot be measured.*pass_reward"):
        make_trainer(**settings, metric_for_best_model="pass@1")


def peaking(completion_ids, trainer_state):
    return [sum(ids) % 3 - 10 * abs(trainer_state.global_step - 2) for ids in completion_ids]


EACH_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize("held_out", [ROWS[:1], {"sums": ROWS[:1]}])
def test_the_best_model_is_that_of_the_highest_reward(make_trainer, held_out):
    trainer = make_trainer(reward=peaking, eval_dataset=held_out, max_steps=4, load_best_model_at_end=True, **EACH_STEP)
    trainer.train()
    assert trainer.state.best_global_step == 2
    with pytest.raises(ValueError, match="one of a_reward, b_reward"):
        make_trainer(eval_dataset={"a": ROWS, "b": ROWS}, load_best_model_at_end=True, **EACH_STEP)


def test_a_resumed_run_does_not_compare_rewards_with_a_stored_loss(make_trainer):
    def reward(completion_ids, trainer_state):
        return [score - 100 for score in peaking(completion_ids, trainer_state)]  # below any loss

    settings = {"reward": reward, "eval_dataset": ROWS[:1], "load_best_model_at_end": True, **EACH_STEP}
    make_trainer(max_steps=1, metric_for_best_model="loss", **settings).train()
    resumed = make_trainer(max_steps=3, **settings)
    resumed.train("auto")
    assert resumed.state.best_global_step == 2


def test_its_own_sampling_settings_leave_the_training_alone(make_trainer):
    plain = make_trainer(max_steps=3, temperature=0.7)
    plain.train()
    own = {"eval_temperature": 0, "eval_max_completion_length": 3, "eval_strategy": "steps", "eval_steps": 1}
    trainer = make_trainer(reward=(reward := Recorder()), eval_dataset=ROWS[:1], max_steps=3, temperature=0.7, **own)
    trainer.train()
    assert torch.equal(flat(trainer.model), flat(plain.model))
    prompt = trainer.processing_class(PROMPTS[0], return_tensors="pt")["input_ids"]
    greedy = trainer.model.generate(prompt, do_sample=False, max_new_tokens=3, eos_token_id=[1, 2, 3, 4])
    assert reward.calls[-1]["completion_ids"] == [greedy[0, prompt.shape[1] :].tolist()] * 4


def test_pass_at_1_chooses_the_best_checkpoint(make_trainer):
    def reward(completion_ids, trainer_state):
        return [sum(ids) / 1000 + (trainer_state.global_step == 2) for ids in completion_ids]

    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "pass@1"}
    trainer = make_trainer(reward=reward, eval_dataset=ROWS[:2], max_steps=3, **each_step, **best)
    trainer.train()
    assert (trainer.state.best_global_step, trainer.state.best_metric) == (2, 1)
    assert torch.equal(
        flat(trainer.model), flat(type(make_model()).from_pretrained(trainer.state.best_model_checkpoint))
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"eval_temperature": -1}, "eval_temperature must be positive"),
        ({"eval_top_p": 2}, "eval_top_p must be"),
        ({"pass_threshold": float("nan")}, "pass_threshold=nan"),
        ({"metric_for_best_model": "eval_pass@8"}, "groups of 4 give: pass@1, pass@2, pass@4, maj@4"),
        ({"model": make_model("gpt2"), "eval_max_completion_length": 100}, "eval_max_completion_length"),
        ({"reward_workers": 0}, "reward_workers=0"),
        ({"reward_workers": 2, "reward_chunk_size": 0}, "reward_chunk_size=0 is not valid"),
        ({"reward_chunk_size": 1}, "Set reward_workers"),
        ({"dynamic_sampling_max_rounds": 0}, "dynamic_sampling_max_rounds=0"),
        ({"eval_top_k": 1, "rollout_func": print}, "cannot change how rollout_func samples"),
    ],
)
def test_bad_settings_are_named(make_trainer, settings, words):
    with pytest.raises(ValueError, match=words):
        make_trainer(**settings)


def test_a_best_model_between_two_saves_is_kept(make_trainer):
    settings = EACH_STEP | {"save_steps": 3, "max_steps": 3, "load_best_model_at_end": True}
    trainer = make_trainer(reward=peaking, eval_dataset=ROWS[:1], **settings)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")

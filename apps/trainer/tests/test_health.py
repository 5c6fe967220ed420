"""A run that cannot learn names the cause within a few steps, once, and goes on. A healthy one stays quiet."""

import pytest
import torch
from peft import LoraConfig
from tiny import Recorder, make_model

STEPS = 6


def warnings_of(make_trainer, caplog, model=None, reward=None, **settings):
    trainer = make_trainer(model, reward, max_steps=STEPS, **settings)
    trainer.train()
    assert trainer.state.global_step == STEPS
    return [record.message for record in caplog.records if record.name == "grpokit"]


def never_stopping():
    model = make_model()
    model.lm_head = torch.nn.Linear(32, 34)
    model.lm_head.bias.data[:5] = -50
    return model


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {}),
        (torch.float32, {"optim": "adamw_torch", "learning_rate": 1e-6, "num_iterations": 2, "warmup_steps": 2}),
        (torch.bfloat16, {"optim": "adamw_torch", "learning_rate": 1e-6, "bf16": True}),
    ],
)
def test_a_healthy_run_stays_quiet(make_trainer, caplog, dtype, settings):
    assert warnings_of(make_trainer, caplog, make_model().to(dtype), **settings) == []


def test_a_few_steps_without_signal_are_no_alarm_in_a_run_that_had_some(make_trainer, caplog):
    reward = Recorder(lambda _, ids: sum(ids) * (len(reward.calls) == 1))
    assert warnings_of(make_trainer, caplog, reward=reward) == []


def test_everything_truncated(make_trainer, caplog):
    [message] = warnings_of(make_trainer, caplog, never_stopping())
    assert "max_completion_length=12" in message


def test_a_step_with_every_token_masked(make_trainer, caplog):
    messages = warnings_of(make_trainer, caplog, never_stopping(), mask_truncated_completions=True)
    assert "Step 1 had no token to train on" in messages[0]


def test_no_variance_within_groups(make_trainer, caplog):
    [message] = warnings_of(make_trainer, caplog, reward=Recorder(lambda prompt, _: len(prompt)))
    assert "no variance" in message


@pytest.mark.parametrize("value", [0.0, None])
def test_a_constant_reward_beside_a_working_one(make_trainer, caplog, value):
    def tidy(completions):
        return [value] * len(completions)

    [message] = warnings_of(make_trainer, caplog, reward=[Recorder(), tidy])
    assert f"'tidy' is constant: it has returned {value}" in message


@pytest.mark.parametrize(
    ("dtype", "settings", "fix"),
    [
        (torch.float32, {"learning_rate": 0.0}, "Raise learning_rate."),
        (torch.bfloat16, {"learning_rate": 1e-6, "bf16": True, "master_weights": False}, "master_weights"),
    ],
)
def test_weights_that_do_not_move(make_trainer, caplog, dtype, settings, fix):
    [message] = warnings_of(make_trainer, caplog, make_model().to(dtype), optim="adamw_torch", **settings)
    assert "weights are not moving" in message
    assert fix in message


def test_a_gradient_that_is_always_zero(make_trainer, caplog):
    [message] = warnings_of(make_trainer, caplog, peft_config=LoraConfig(task_type="CAUSAL_LM", lora_alpha=0))
    assert "the gradient is zero" in message
    assert "lora_alpha" in message


def test_entropy_collapse(make_trainer, caplog):
    assert any("Entropy has collapsed" in text for text in warnings_of(make_trainer, caplog, temperature=1e-4))


def test_a_sampler_that_disagrees(make_trainer, caplog):
    def stale(prompts, trainer):
        return {"prompt_ids": [[5]] * 8, "completion_ids": [[6 + i, 1] for i in range(8)], "logprobs": [[-0.1] * 2] * 8}

    [message] = warnings_of(make_trainer, caplog, rollout_func=stale)
    assert "sampler and the policy disagree" in message

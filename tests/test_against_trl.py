"""TRL as an oracle: given the completions that grpokit sampled, it must reach the same weights and metrics."""

import copy

import pytest
import torch
import trl
from datasets import Dataset

import grpokit
from benchmarks.step_run import make_tokenizer
from benchmarks.workloads import MODELS, build_model

VOCABULARY = MODELS["tiny"]["vocab_size"]
PROMPTS = Dataset.from_dict({"prompt": [" ".join(f"t{i * j}" for j in range(1, i + 1)) for i in range(2, 10)]})
SHARED = {
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 8,
    "max_steps": 3,
    "optim": "sgd",
    "learning_rate": 0.05,
    "bf16": False,
    "use_cpu": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7, "scale_rewards": "batch"},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
        {"loss_type": "bnpo", "num_iterations": 2, "epsilon": 0.02, "epsilon_high": 0.03, "delta": 1.05},
        {"loss_type": "grpo", "num_iterations": 3, "importance_sampling_level": "sequence", "epsilon": 0.01},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "beta": 0.1},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())) or "defaults",
)
def test_same_weights_and_metrics(tmp_path, settings):
    start = build_model("tiny", torch.float32, "cpu")
    start.generation_config.eos_token_id = list(range(VOCABULARY - VOCABULARY // 5, VOCABULARY))
    start.save_pretrained(tmp_path / "model")  # TRL loads its reference model from the folder.
    tokenizer, rollouts = make_tokenizer(VOCABULARY), []

    def reward(prompts, completion_ids, **_):
        rollouts.append((prompts, completion_ids))
        return [sum(ids) % 7 / 3 for ids in completion_ids]

    def train(library, **arguments):
        args = library.GRPOConfig(str(tmp_path / library.__name__), **SHARED | settings)
        trainer = library.GRPOTrainer(str(tmp_path / "model"), reward, args, PROMPTS, None, tokenizer, **arguments)
        trainer.train()
        return trainer

    ours = train(grpokit)
    recorded = iter(copy.deepcopy(rollouts))

    def replay(prompts, trainer):
        expected_prompts, completions = next(recorded)
        assert prompts == expected_prompts
        logprobs = [[0.0] * len(ids) for ids in completions]
        return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": completions, "logprobs": logprobs}

    theirs = train(trl, rollout_func=replay)
    update = flat(theirs.model) - flat(start)
    assert (flat(ours.model) - flat(theirs.model)).norm() < 1e-4 * update.norm()

    # TRL averages token metrics per micro-batch, so they coincide when a step has one.
    per_token = ("entropy", "kl") if "gradient_accumulation_steps" in settings else ()
    # With sequence ratios TRL counts clipped rows, where grpokit counts their tokens.
    per_row = ("clip_ratio/",) if "importance_sampling_level" in settings else ()
    for mine, oracle in zip(ours.state.log_history[:3], theirs.state.log_history[:3], strict=True):
        for name, value in oracle.items():
            if not name.startswith(("step_time", *per_token, *per_row)):
                assert mine[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name

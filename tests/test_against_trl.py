"""TRL as an oracle: given the same completions, both trainers must reach the same weights and log the same metrics."""

import copy
import random

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM

import grpokit
from benchmarks.step_run import make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental feature")

VOCABULARY = 100
STOPS = list(range(80, VOCABULARY))
TOKENIZER = make_tokenizer(VOCABULARY)
PROMPTS = Dataset.from_dict({"prompt": [" ".join(f"t{i * j % 80}" for j in range(1, i + 1)) for i in range(2, 10)]})
SHARED = {
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 8,
    "max_steps": 4,
    "optim": "sgd",
    "learning_rate": 0.05,
    "bf16": False,
    "use_cpu": True,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
TIGHT = {"epsilon": 0.02, "epsilon_high": 0.03}
LOSS_TYPES = ["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]
# Each runs two steps on each of two rollouts, so half of its steps are off-policy.
OPTIONS = [
    *({"loss_type": name} for name in LOSS_TYPES),
    *({"loss_type": name, "importance_sampling_level": "sequence", **TIGHT} for name in ("grpo", "luspo")),
    {"loss_type": "cispo", "epsilon_high": 1.01, "importance_sampling_level": "sequence"},
    {"loss_type": "cispo", "epsilon_high": 1.02, "mask_truncated_completions": True},
    {"loss_type": "sapo", "sapo_temperature_pos": 8.0, "sapo_temperature_neg": 20.0},
    {"loss_type": "vespo", "vespo_k_pos": 1.0, "vespo_lambda_pos": 4.0, "vespo_k_neg": 0.5, "vespo_lambda_neg": 3.0},
    {**TIGHT, "delta": 1.04, "temperature": 0.7},
    {"beta": 0.5, "scale_rewards": "batch"},
    {"beta": 0.5, "use_bias_correction_kl": False, "scale_rewards": "none", "reward_weights": [1, -0.5]},
    {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3},
    {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1, 0.3]},
    {"top_entropy_quantile": 0.4, "beta": 0.1},
    {"top_entropy_quantile": 0.4, "importance_sampling_level": "sequence", "num_iterations": 1},
    {"entropy_coef": 0.5, "loss_type": "grpo", "top_entropy_quantile": 0.6},
    {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.3, "entropy_coef_max": 0.7},
    {"use_adaptive_entropy": True, "entropy_coef": 0.5, "entropy_coef_delta": 0.2},
    {"off_policy_mask_threshold": 0.3},
    {"cast_lm_head_to_fp32": True},
    {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_iterations": 1, "beta": 0.1},
    {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "generation_batch_size": 8},
]


def save_model(folder, family="qwen2", **changes):
    """TRL loads its reference model from the folder."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        family, vocab_size=VOCABULARY, num_hidden_layers=2, initializer_range=0.1, **sizes, **changes
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.generation_config.eos_token_id = STOPS
    model.save_pretrained(folder / "model")


def checksum(completion_ids, **_):
    return [sum(ids) % 7 / 3 for ids in completion_ids]


def sometimes(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else len(ids) / 4 for ids in completion_ids]


def fixed_rollouts(env_mask=False, logprobs=True):
    draws = random.Random(0)

    def rollout(prompts, trainer):
        rows = [[draws.randrange(80) for _ in range(draws.randint(1, 10))] for _ in prompts]
        rows = [[*row, draws.choice(STOPS)][:8] for row in rows]
        sampled = [[None if token % 9 == 0 else draws.uniform(-5.5, -3.5) for token in row] for row in rows]
        masks = {"env_mask": [[int(i == 0 or token % 3 > 0) for i, token in enumerate(row)] for row in rows]}
        output = {"prompt_ids": TOKENIZER(prompts)["input_ids"], "completion_ids": rows}
        return output | {"logprobs": sampled if logprobs else None} | (masks if env_mask else {})

    return rollout


def train(library, folder, settings, rewards=(checksum, sometimes), dataset=PROMPTS, **arguments):
    args = library.GRPOConfig(str(folder / library.__name__), **SHARED | settings)
    trainer = library.GRPOTrainer(str(folder / "model"), list(rewards), args, dataset, None, TOKENIZER, **arguments)
    start = flat(trainer.model)
    trainer.train()
    return flat(trainer.model) - start, trainer.state.log_history[: args.max_steps]


def flat(model):
    return torch.cat([parameter.detach().double().flatten() for parameter in model.parameters()])


def assert_same(ours, theirs, settings, differing=()):
    (update, logs), (expected, expected_logs) = ours, theirs
    assert (update - expected).norm() < 1e-4 * expected.norm()
    if "gradient_accumulation_steps" in settings:  # TRL's token metrics are means of its micro-batches' means.
        differing = ("entropy", "kl", "clip_ratio/", *differing)
    for log, oracle in zip(logs, expected_logs, strict=True):
        for name, value in oracle.items():
            if value is not None and not name.startswith(("step_time", *differing)):
                assert log[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name


def compare(folder, settings, rollouts=None, differing=(), **arguments):
    settings = {"num_iterations": 2} | settings
    runs = [
        train(library, folder, settings, rollout_func=fixed_rollouts(**rollouts or {}), **copy.deepcopy(arguments))
        for library in (grpokit, trl)
    ]
    assert_same(*runs, settings, differing)
    return runs[0][0]


def name(settings):
    return ",".join(f"{key}={value}" for key, value in settings.items())


@pytest.mark.parametrize("settings", OPTIONS, ids=name)
def test_each_option(tmp_path, settings):
    save_model(tmp_path)
    compare(tmp_path, settings)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_tokens_of_an_environment_carry_no_loss(tmp_path, loss_type):
    save_model(tmp_path)
    settings = {"loss_type": loss_type, "beta": 0.1, "entropy_coef": 0.1, "mask_truncated_completions": True}
    compare(tmp_path, settings, {"env_mask": True})


def test_the_off_policy_mask_falls_back_on_the_old_policy(tmp_path):
    save_model(tmp_path)
    masked, plain = (compare(tmp_path, {"off_policy_mask_threshold": t}, {"logprobs": False}) for t in (0.01, None))
    assert (masked - plain).norm() > 0.05 * plain.norm()


@pytest.mark.parametrize("settings", [{}, {"router_aux_loss_coef": 0.5, "mask_truncated_completions": True}], ids=name)
def test_a_mixture_of_experts_has_its_load_balancing_loss(tmp_path, settings):
    save_model(tmp_path, "mixtral", num_local_experts=4, router_aux_loss_coef=0.2)
    compare(tmp_path, {"gradient_checkpointing": True, **settings})


def test_lora_with_a_reference(tmp_path):
    save_model(tmp_path)
    compare(tmp_path, {"beta": 0.5}, peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))


def test_a_streaming_dataset(tmp_path):
    save_model(tmp_path)
    compare(tmp_path, {}, dataset=PROMPTS.to_iterable_dataset())


@pytest.mark.parametrize("settings", [{}, {"num_iterations": 2, "off_policy_mask_threshold": 0.01}], ids=name)
def test_our_own_rollouts_with_idle_groups_skipped(tmp_path, settings):
    save_model(tmp_path)
    seen = []

    def reward(prompts, completion_ids, **_):
        seen.append((prompts, completion_ids))
        return [0.0] * 4 + checksum(completion_ids[4:])

    ours = train(grpokit, tmp_path, settings, [reward])
    recorded = iter(copy.deepcopy(seen))

    def replay(prompts, trainer):
        expected_prompts, completions = next(recorded)
        assert prompts == expected_prompts
        return {"prompt_ids": TOKENIZER(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}

    assert_same(ours, train(trl, tmp_path, settings, [reward], rollout_func=replay), settings, differing=["entropy"])

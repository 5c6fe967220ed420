"""Each term of the objective in batch geometries where TRL is no oracle, against a plain fp64 loop."""

import copy
import random

import pytest
import torch
from tiny import STOP_IDS, WORDS, Recorder, flat, logprobs, make_model, sgd_step, update_error

EXACT = 2e-5
# Rollouts of three batches feed steps of two, so the second step mixes a stale rollout with a fresh one.
UNEVEN = {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "max_steps": 2, "token_budget": 40}
PLAN = [[(0, 0, 16)], [(0, 16, 24), (1, 0, 8)]]


class NoisySampler:
    """A rollout_func whose log-probs are near the model's, and whose rows hold tokens of an environment."""

    def __init__(self):
        self.draws, self.outputs = random.Random(0), []

    def __call__(self, prompts, trainer):
        draws, prompt_ids = self.draws, [[WORDS.index(letter) for letter in prompt] for prompt in prompts]
        rows = [[*draws.choices(range(5, 30), k=draws.randint(0, 8)), draws.choice(STOP_IDS)] for _ in prompts]
        with torch.no_grad():
            exact = [logprobs(trainer.model, *pair, 1.0).tolist() for pair in zip(prompt_ids, rows, strict=True)]
        self.outputs.append(
            {
                "prompt_ids": prompt_ids,
                "completion_ids": rows,
                "logprobs": [[value + draws.gauss(0, 0.3) for value in row] for row in exact],
                "env_mask": [[token % 4 != 0 or token in STOP_IDS for token in row] for row in rows],
            }
        )
        return self.outputs[-1]


def formula_step(model, rows, args):
    """One SGD step. A row is (prompt, completion, advantage, sampler log-probs, mask, the model that sampled it)."""
    scored = []
    for prompt, completion, advantage, sampled, mask, old in rows:
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        values = logprobs(model, prompt, completion, 1.0), torch.distributions.Categorical(logits=logits).entropy()
        values += logprobs(old, prompt, completion, 1.0).detach(), torch.tensor(sampled)
        scored.append((advantage, *(value[torch.tensor(mask)] for value in values)))
    entropies = torch.cat([row[2] for row in scored])
    least = entropies.detach().quantile(1 - args.top_entropy_quantile)
    loss = -args.entropy_coef * entropies[entropies >= least].mean()
    for advantage, now, entropy, old, sampled in scored:
        ratio, v = (now - old).exp(), torch.ones_like(old)
        if args.use_vllm:
            level, mode = args.vllm_importance_sampling_mode.split("_")
            v = v * ((old - sampled).sum() if level == "sequence" else old - sampled).exp()
            low, high = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
            v = v.clamp(low, high) if mode == "truncate" else v * (v >= low) * (v <= high)
        if args.loss_type == "cispo":
            term = ratio.detach().clamp(max=args.epsilon_high) * advantage * now * v
        elif args.loss_type == "sapo":
            tau = 1.0 if advantage > 0 else 1.05
            term = advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1)) * v
        elif args.loss_type == "vespo":
            u, (k, decay) = (ratio.detach() * v)[v > 0].prod(), (2, 3) if advantage >= 0 else (3, 2)
            term = u**k * torch.exp(decay * (1 - u)) * advantage * now * (v > 0)
        else:
            term = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage) * v
        threshold = args.off_policy_mask_threshold
        kept = threshold is None or advantage >= 0 or (sampled - now).mean() <= threshold
        divisor = {"sapo": len(rows) * len(now), "luspo": len(rows)}.get(args.loss_type, len(entropies))
        loss = loss - (term * (entropy >= least) * kept).sum() / divisor
    with torch.no_grad():
        for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            weight -= args.learning_rate * gradient


def corrected(mode):
    bounds = {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.4}
    return {"use_vllm": True, "vllm_importance_sampling_mode": mode, **bounds}


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "cispo", "epsilon_high": 1.02},
        {"loss_type": "sapo"},
        {"loss_type": "luspo"},
        {"loss_type": "vespo", **corrected("token_mask")},
        {"loss_type": "bnpo", "top_entropy_quantile": 0.5, "entropy_coef": 0.3},
        {"off_policy_mask_threshold": 0.02},
        *map(corrected, ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_terms_are_defined_on_the_whole_step(make_trainer, settings):
    model, reward, sampler = make_model(), Recorder(), NoisySampler()
    start = copy.deepcopy(model).double()
    trainer = make_trainer(model, reward, rollout_func=sampler, **UNEVEN, **settings)
    trainer.train()
    expected, olds = copy.deepcopy(start), {}
    for shares in PLAN:
        rows = []
        for index, first, end in shares:
            output, old = sampler.outputs[index], olds.setdefault(index, copy.deepcopy(expected))
            parts = zip(reward.rows(index), output["logprobs"], output["env_mask"], strict=True)
            rows += [(*row, sampled, mask, old) for row, sampled, mask in parts][first:end]
        formula_step(expected, rows, trainer.args)
    assert update_error(model, expected, start) < EXACT
    if "use_vllm" in settings:
        log = trainer.state.log_history[0]
        assert 0 < log["sampling/frac_modified_importance_sampling_ratio"] < 1
        assert log["sampling/importance_sampling_ratio/max"] <= 1.4 < log["sampling/raw_importance_sampling_ratio/max"]


def test_sampling_filters_do_not_bias_the_correction(make_trainer):
    trainer = make_trainer(use_vllm=True, top_p=0.8, temperature=0.7, repetition_penalty=1.2)
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-4)
    assert log["sampling/frac_modified_importance_sampling_ratio"] == 0


def test_functions_of_ones_own_set_the_advantages_and_the_policy_term(make_trainer):
    model, reward = make_model(), Recorder()
    start = copy.deepcopy(model).double()
    functions = {
        "advantage_func": lambda rewards: (rewards > rewards.mean(1, keepdim=True)).float(),
        "policy_loss_func": lambda tokens: -(2 * tokens.advantages - 0.5) * tokens.policy_logprobs,
    }
    trainer = make_trainer(model, reward, loss_type="grpo", token_budget=30, **functions)
    trainer.train()
    expected = copy.deepcopy(start)
    sgd_step(expected, [(*ids, 2 * (value > 1e-9) - 0.5) for *ids, value in reward.rows(0)], trainer.args)
    assert update_error(model, expected, start) < EXACT
    assert trainer.fast_paths["Fused head"] is None


@pytest.mark.parametrize(
    ("func", "message"), [(torch.flatten, r"shape \[8\] for rewards of shape \[2, 4\]"), (lambda r: r / 0, "finite")]
)
def test_wrong_advantages_are_named(make_trainer, func, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(advantage_func=func).train()


def test_an_fp32_head_removes_the_rounding_of_large_logits(make_trainer):
    def entropy(**settings):
        model = make_model()
        model.lm_head = torch.nn.Linear(32, len(WORDS))
        torch.nn.init.constant_(model.lm_head.bias, 1000)  # It shifts every logit, where bf16 steps by 4.
        trainer = make_trainer(model, rollout_func=NoisySampler(), **settings)
        trainer.train()
        return trainer.state.log_history[0]["entropy"]

    exact = entropy()
    assert abs(entropy(bf16=True, cast_lm_head_to_fp32=True) - exact) < 0.1 * abs(entropy(bf16=True) - exact)


def test_evaluation_leaves_the_entropy_controller_alone(make_trainer):
    settings = {"use_adaptive_entropy": True, "entropy_target": 9.0, "top_entropy_quantile": 0.5, "max_steps": 3}
    plain, watched = (
        make_trainer(**settings),
        make_trainer(eval_strategy="steps", eval_dataset=[{"prompt": "a"}], **settings),
    )
    plain.train(), watched.train()
    assert torch.equal(flat(plain.model), flat(watched.model))
    assert "eval_policy_loss" in watched.state.log_history[1]

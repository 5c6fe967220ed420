"""The trainer's weights after SGD steps, against a plain fp64 loop over the same completions."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import FAMILIES, PROMPTS, Recorder, flat, make_model, own_mlp_runs, sgd_step, update_error
from transformers import Qwen2ForCausalLM, TrainerCallback

from grpokit import GRPOTrainer
from grpokit.model.probes import proven_layer_kernels
from grpokit_packing import layers

EXACT = 2e-5  # fp32 rounding of the weights, relative to one update


def check(make_trainer, model, reward=None, tolerance=EXACT, **settings):
    """Train on-policy, one rollout a step, and replay the same steps in fp64."""
    reward = reward or Recorder()
    trainer = make_trainer(model, reward, **settings)
    start = copy.deepcopy(model).double().cpu()
    trainer.train()
    expected = copy.deepcopy(start)
    for call in range(trainer.args.max_steps):
        sgd_step(expected, reward.rows(call), trainer.args, reference=start.eval())
    assert update_error(trainer.model, expected, start) < tolerance
    return trainer


def with_lora(model, **options):
    config = LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, lora_dropout=0.1, **options)
    return get_peft_model(model, config)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gets_the_plain_gradient(make_trainer, family):
    check(make_trainer, make_model(family), temperature=0.7, beta=0.1, max_steps=2, router_aux_loss_coef=0)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text"])
def test_common_families_take_every_fast_path(make_trainer, family):
    paths = make_trainer(make_model(family)).fast_paths
    assert paths["Rollout engine"] is paths["Packing"] is paths["Fused head"] is None


def test_a_model_off_the_fast_paths_says_so_once(make_trainer, caplog):
    make_trainer(make_model("bloom"), max_steps=2).train()
    assert caplog.text.count("Packing is off") == 1
    assert caplog.text.count("through transformers' generate") == 1


@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo", "dapo", "bnpo"])
@pytest.mark.parametrize(("batch", "accumulation", "budget"), [(16, 1, 10_000), (1, 16, None), (4, 4, 40)])
def test_the_split_does_not_change_the_gradient(make_trainer, loss_type, batch, accumulation, budget):
    settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    check(make_trainer, make_model(), loss_type=loss_type, token_budget=budget, **settings)


class WithoutLogitsToKeep(Qwen2ForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        kwargs.pop("logits_to_keep", None)
        return super().forward(input_ids, attention_mask, position_ids, **kwargs)


@pytest.mark.parametrize("backend", ["torch", "triton", "liger"])
@pytest.mark.parametrize(("packed", "trims"), [(True, True), (False, True), (False, False)])
def test_backends_shift_by_one_with_and_without_logits_to_keep(make_trainer, monkeypatch, backend, packed, trims):
    if backend != "torch":
        pytest.importorskip("liger_kernel" if backend == "liger" else "triton")
    if not packed:
        monkeypatch.setattr("grpokit.model.fast_paths.unsupported_reason", lambda *_: "the test says so")
    model = make_model()
    if not trims:
        model.__class__ = WithoutLogitsToKeep
    split = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "token_budget": 60}
    trainer = check(make_trainer, model, loss_backend=backend, temperature=0.8, **split)
    assert (trainer.fast_paths["Packing"] is None) == packed


@pytest.mark.parametrize(
    ("lora", "liger", "on"),
    [(False, None, True), pytest.param(True, None, True, marks=pytest.mark.slow), (False, False, False)],
)
def test_fused_layers_give_the_plain_gradient(make_trainer, monkeypatch, kernels, lora, liger, on):
    monkeypatch.setattr(layers, "kernels_serve", lambda _: True)
    model = with_lora(make_model("qwen3")) if lora else make_model()
    recomputed = {"checkpointed_layers": 1, "gradient_checkpointing_kwargs": {"use_reentrant": lora}}

    class ForgetsProbes(TrainerCallback):
        def on_train_begin(self, *_, **__):
            runs.clear()

    settings = {"max_completion_length": 3, "use_liger_kernel": liger, "callbacks": [ForgetsProbes()]}
    with own_mlp_runs(model) as runs:
        trainer = check(make_trainer, model, **settings, **recomputed)
    assert (trainer.fast_paths["Fused layers"] is None) == on
    assert len(runs) == (0 if on else 3)  # two layers, and one again


def test_a_soft_cap_that_the_config_hides_turns_the_fused_head_off(make_trainer, caplog):
    class Capped(Qwen2ForCausalLM):
        def forward(self, *args, logits_to_keep=0, **kwargs):
            output = super().forward(*args, logits_to_keep=logits_to_keep, **kwargs)
            output.logits = 30 * torch.tanh(output.logits / 30)
            return output

    model = make_model()
    model.__class__ = Capped
    check(make_trainer, model)
    assert "The fused head is off" in caplog.text


def test_rotary_embeddings_that_depend_on_length_see_one_row_at_a_time(make_trainer):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = make_model("llama", max_position_embeddings=128, rope_parameters=rope)
    rows = [{"prompt": "a"}, {"prompt": "1 + 2 + 3 + 4 + 5 + 6?"}]
    check(make_trainer, model, rows=rows)


@pytest.mark.parametrize("name", ["gradient_checkpointing", "activation_checkpointing"])
@pytest.mark.parametrize(
    ("on", "options", "passes"),
    [(False, None, 2), (True, None, 4), (True, {"use_reentrant": True}, 4), (True, {"every_n_layers": 2}, 3)],
)
def test_checkpointing_recomputes_layers_and_keeps_the_lora_gradient(make_trainer, name, on, options, passes):
    model, calls = with_lora(make_model()), []
    start, reward = copy.deepcopy(model).double(), Recorder()
    trainer = make_trainer(model, reward, token_budget=10_000, **{name: on, f"{name}_kwargs": options})
    for layer in model.get_base_model().model.layers:
        # The probes and the rollout are over once the reward function has run.
        layer.input_layernorm.register_forward_hook(lambda *_: calls.append(len(reward.calls)))
    trainer.train()
    expected = copy.deepcopy(start)
    sgd_step(expected, reward.rows(0), trainer.args)
    assert update_error(model, expected, start) < EXACT
    assert calls.count(1) == passes
    assert getattr(trainer.args, name) is on


@pytest.mark.parametrize("options", [{}, {"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_lora_is_held_to_its_initial_adapter_and_leaves_the_base_alone(make_trainer, options):
    model = with_lora(make_model(), **options)
    frozen = {name: value.clone() for name, value in model.named_parameters() if not value.requires_grad}
    check(make_trainer, model, beta=0.5, max_steps=2)
    assert all(torch.equal(model.get_parameter(name).cpu(), value) for name, value in frozen.items())


def test_dropout_stays_off_so_the_kl_starts_at_zero(make_trainer):
    model = with_lora(make_model(attention_dropout=0.5)).train()
    first, second = check(make_trainer, model, beta=0.1, max_steps=2).state.log_history[:2]
    assert first["kl"] == 0
    assert second["kl"] > 0
    assert first["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.parametrize("loss_type", ["dapo", "grpo"])
def test_truncated_rows_and_constant_groups_keep_their_place_in_the_normaliser(make_trainer, loss_type):
    reward = Recorder(lambda prompt, ids: 0.25 if prompt in PROMPTS[:3] else sum(ids) % 11)
    settings = {"per_device_train_batch_size": 32, "mask_truncated_completions": True, "loss_type": loss_type}
    log = check(make_trainer, make_model(), reward, **settings).state.log_history[0]
    assert log["frac_reward_zero_std"] == 3 / 8
    assert 0 < log["completions/clipped_ratio"] < 1


def test_a_step_with_no_signal_still_lets_weight_decay_act(make_trainer):
    model = make_model()
    before = model.lm_head.weight.detach().clone()
    make_trainer(model, Recorder(lambda *_: 0.3), optim="adamw_torch", weight_decay=0.5).train()
    torch.testing.assert_close(model.lm_head.weight.detach().cpu(), before * (1 - 0.1 * 0.5))


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    ("settings", "plan"),
    [  # For each step: (rollout, first row, end row) of what it trains on.
        ({"num_iterations": 2}, [[(0, 0, 8)], [(0, 0, 8)], [(1, 0, 8)]]),
        ({"generation_batch_size": 24}, [[(0, 0, 8)], [(0, 8, 16)], [(0, 16, 24)], [(1, 0, 8)]]),
        (
            {"steps_per_generation": 3, "gradient_accumulation_steps": 2},
            [[(0, 0, 16)], [(0, 16, 24), (1, 0, 8)]],
        ),
    ],
)
def test_reused_rollouts_are_clipped_against_the_weights_that_sampled_them(make_trainer, level, settings, plan):
    model, reward = make_model(), Recorder()
    start = copy.deepcopy(model).double()
    options = {"importance_sampling_level": level, "epsilon": 0.01, "epsilon_high": 0.02, "max_steps": len(plan)}
    trainer = make_trainer(model, reward, **options, **settings)
    trainer.train()

    expected, samplers = copy.deepcopy(start), {}
    for shares in plan:
        rows, olds = [], []
        for rollout, first, end in shares:
            rows += reward.rows(rollout)[first:end]
            olds += [samplers.setdefault(rollout, copy.deepcopy(expected).eval())] * (end - first)
        sgd_step(expected, rows, trainer.args, olds=olds)
    assert update_error(model, expected, start) < EXACT
    assert len(reward.calls) == len(samplers)
    assert max(entry.get("clip_ratio/region_mean", 0) for entry in trainer.state.log_history) > 0


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("lora", [False, True])
def test_mixed_precision_stays_near_the_exact_gradient(make_trainer, precision, lora):
    model = with_lora(make_model()) if lora else make_model()
    # Rounding of each activation adds up over two layers to a few units of the type's precision.
    tolerance = 8 * torch.finfo(torch.bfloat16 if precision == "bf16" else torch.float16).eps
    trainer = check(make_trainer, model, tolerance=tolerance, **{precision: True})
    assert (trainer.accelerator.scaler is not None) == (precision == "fp16")
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"] < tolerance


def test_an_autocast_block_around_training_does_not_freeze_the_weights(make_trainer):
    plain, wrapped = (make_trainer(bf16=True, max_steps=3) for _ in range(2))
    plain.train()
    with torch.autocast(wrapped.args.device.type, torch.bfloat16):
        wrapped.train()
    torch.testing.assert_close(flat(wrapped.model), flat(plain.model), rtol=0, atol=1e-6)


def test_bf16_weights_keep_small_updates_through_master_copies(make_trainer):
    def share_moved(master_weights):
        model = make_model().bfloat16()
        start = flat(model)
        settings = {"optim": "adamw_torch", "learning_rate": 1e-5, "max_steps": 20, "max_completion_length": 3}
        make_trainer(model, bf16=True, master_weights=master_weights, **settings).train()
        return float((flat(model) != start).double().mean())

    assert share_moved(True) > 2 * share_moved(False)


def test_layer_kernels_that_change_the_logits_are_refused_and_undone(monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")

    def patch(model, factor, **_):
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x: factor * type(mlp).forward(mlp, x)

    monkeypatch.setattr(liger, "_apply_liger_kernel_to_instance", patch)
    model = make_model().eval()
    assert len(proven_layer_kernels(model, {"factor": 1.0}).entries) == 1
    with pytest.raises(ValueError, match="change this model's logits"):
        proven_layer_kernels(model, {"factor": 1.1})
    assert "forward" not in vars(model.model.layers[0].mlp)


@pytest.mark.parametrize("share", [0.25, 4.0])
def test_only_a_gradient_above_max_grad_norm_is_clipped(make_trainer, share):
    def step(max_grad_norm):
        trainer = make_trainer(make_model(tie_word_embeddings=True), max_grad_norm=max_grad_norm)
        start = flat(trainer.model)
        trainer.train()
        return (start - flat(trainer.model)) / trainer.args.learning_rate, trainer.state.log_history[0]["grad_norm"]

    gradient, norm = step(0.0)
    clipped, norm_before_clipping = step(share * norm)
    assert norm == norm_before_clipping == pytest.approx(float(gradient.norm()), rel=1e-4)
    assert (clipped - min(share, 1) * gradient).norm() <= 1e-4 * norm


def test_a_gradient_that_a_subclass_changes_is_clipped_by_its_new_norm(make_trainer):
    class Regularised(GRPOTrainer):
        def training_step(self, model, *arguments):
            loss = super().training_step(model, *arguments)
            (10 * model.lm_head.weight.square().sum()).backward()
            return loss

    trainer = make_trainer(max_grad_norm=0.5)
    trainer.__class__ = Regularised
    start = flat(trainer.model)
    trainer.train()
    assert (start - flat(trainer.model)).norm() / trainer.args.learning_rate == pytest.approx(0.5, rel=1e-4)

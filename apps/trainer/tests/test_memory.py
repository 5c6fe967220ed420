import gc
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from tiny import Recorder, flat, make_model

from grpokit import GRPOConfig
from grpokit.memory.footprint import Footprint, measure_footprint
from grpokit.memory.planner import Plan, choose_plan
from grpokit.memory.trust import Trust
from grpokit.model.policy import Policy
from grpokit.update.batching import Batcher
from grpokit_generation import Sampler

# Per token: 100 bytes a layer, or 1 if it is checkpointed, and two layers' worth to work in.
FOOTPRINT = Footprint(
    layers=10,
    gradients=1000,
    activations_per_token=1000,
    weight_casts=0,
    layer_input_per_token=1,
    head_per_token=0,
    head_fixed=0,
    head_left=0,
)


@pytest.mark.parametrize(
    ("room", "longest", "settings", "plan"),
    [
        (10**9, 100, {}, Plan(16384, 0)),
        (1000 + 5000 * 1200, 100, {}, Plan(5000, 0)),
        (1000 + 4096 * 903, 100, {}, Plan(4096, 3)),
        (1000 + 5000 * 1200, 20_000, {}, Plan(20_000, 10)),
        (1000 + 1000 * 210, 100, {}, Plan(1000, 10)),
        (0, 100, {}, Plan(100, 10)),
        (10**9, 100, {"gradient_checkpointing": True}, Plan(16384, 10)),
        (1000 + 1000 * 1200, 100, {"gradient_checkpointing": False}, Plan(1000, 0)),
        (10**9, 100, {"checkpointed_layers": "4", "token_budget": 50}, Plan(50, 4)),
        (1000 + 10_000 * 705, 100, {"token_budget": 10_000}, Plan(10_000, 5)),
    ],
)
def test_layers_are_checkpointed_only_as_memory_needs(tmp_path, room, longest, settings, plan):
    assert choose_plan(FOOTPRINT, room, longest, 10**6, 16384, GRPOConfig(str(tmp_path), **settings)) == plan


@pytest.mark.parametrize(
    ("longest", "host", "settings", "offloaded"),
    [
        (1000, 10**9, {}, False),
        (1001, 10**9, {}, True),
        (1001, 10_010, {}, True),
        (1001, 10_009, {}, False),
        (1001, 10_010, {"token_budget": 2000}, False),
        (1001, 10**9, {"gradient_checkpointing": False}, False),
        (1001, 10**9, {"gradient_checkpointing_kwargs": {"offload": False}}, False),
    ],
)
def test_the_host_takes_the_inputs_of_a_row_that_fits_no_other_way(tmp_path, longest, host, settings, offloaded):
    args = GRPOConfig(str(tmp_path), **settings)
    assert choose_plan(FOOTPRINT, 1000 + 1000 * 210, longest, 10**6, 16384, args, host).offloaded == offloaded


def test_a_step_that_runs_out_of_memory_ends_on_the_host_with_the_same_result(make_trainer, monkeypatch, capsys):
    plain, tight = make_trainer(), make_trainer(max_memory_gib=0.25)
    plain.train()
    loss, save_on_cpu = Policy.loss, Mock(wraps=torch.autograd.graph.save_on_cpu)

    def tight_loss(self, micro):
        result = loss(self, micro)
        if not save_on_cpu.called:
            raise torch.OutOfMemoryError("no room")
        return result

    tight.algorithm.updater.planner._host_room = 2**30
    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", save_on_cpu)
    monkeypatch.setattr(Policy, "loss", tight_loss)
    tight.train()
    torch.testing.assert_close(flat(tight.model), flat(plain.model), rtol=0, atol=1e-6)
    save_on_cpu.assert_called_with(pin_memory=False)
    assert "2 of 2 layers checkpointed with their inputs on the host" in capsys.readouterr().err


@pytest.mark.parametrize(("efficient", "plan"), [(8000, Plan(8250, 6)), (10**5, Plan(16384, 10))])
def test_a_small_model_on_a_large_gpu_checkpoints_for_larger_passes(tmp_path, efficient, plan):
    footprint, room = replace(FOOTPRINT, efficient_tokens=efficient), 1000 + 5_000_000
    assert choose_plan(footprint, room, 100, 10**6, 16384, GRPOConfig(str(tmp_path))) == plan


def test_the_head_and_the_backward_pass_peak_at_different_times():
    footprint = replace(FOOTPRINT, head_fixed=50_000, head_left=8000)
    assert footprint.tokens_within(1000 + 50_000 + 100 * 10, 10) == 100
    assert footprint.tokens_within(1000 + 8000 + 300 * 210, 10) == 300


@pytest.mark.parametrize(
    ("sequences", "budget"), [((), 100), ((20, 30), 80), ((1,) * 50, 9), ((1, 1, 500), 80), ((40, 45), 84)]
)
def test_a_pass_of_the_shortest_sequences_has_room_for_their_states(sequences, budget):
    footprint = replace(FOOTPRINT, tokens_per_sequence=10, sequences=sequences)
    assert footprint.tokens_within(1000 + 100 * 1200, 0) == budget


def test_the_footprint_is_near_what_autograd_holds(make_trainer):
    model = make_model(num_hidden_layers=4)
    footprint = measure_footprint(make_trainer(model, use_cpu=True).algorithm.updater.policy, shards=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        output = model.model(torch.zeros(4, 64, dtype=torch.long), use_cache=False)
    held = sum(event.self_cpu_memory_usage for event in profile.events())
    assert output.last_hidden_state.requires_grad
    assert footprint.activations_per_token * 256 == pytest.approx(held, rel=0.15)


def test_running_out_of_memory_repeats_the_step_with_the_same_result(make_trainer, monkeypatch, caplog, capsys):
    settings = {"per_device_train_batch_size": 32, "max_steps": 2}
    rewards = Recorder(), Recorder()
    plain = make_trainer(reward=rewards[0], **settings)
    plain.train()
    loss, sample, passes = Policy.loss, Sampler.sample, []

    def tight_loss(self, micro):
        if micro.inputs.input_ids.numel() > 100:
            raise torch.OutOfMemoryError("no room")
        passes.append(micro)
        if len(passes) == 2:  # This time the first pass has already left its gradients.
            raise torch.OutOfMemoryError("no room")
        return loss(self, micro)

    def tight_sample(self, *args, **kwargs):
        if self.max_cache_bytes > 100 * self.cache_bytes_per_token:
            raise torch.OutOfMemoryError("no room")
        return sample(self, *args, **kwargs)

    tight = make_trainer(reward=rewards[1], max_memory_gib=0.25, **settings)
    monkeypatch.setattr(Policy, "loss", tight_loss)
    monkeypatch.setattr(Sampler, "sample", tight_sample)
    tight.train()
    assert [call["completion_ids"] for call in rewards[0].calls] == [
        call["completion_ids"] for call in rewards[1].calls
    ]
    torch.testing.assert_close(flat(tight.model), flat(plain.model), rtol=0, atol=1e-6)
    assert "rollout ran out of memory" in caplog.text
    assert "update ran out of memory" in caplog.text
    assert "2 of 2 layers checkpointed" in capsys.readouterr().err


def test_a_limit_that_stays_is_met_ever_more_rarely_and_an_old_error_is_forgotten():
    trust, errors = Trust(), []
    for step in range(2000):
        if trust.share > 0.3:
            errors.append(step)
            trust = next(lower for lower in trust.after_error() if lower.share <= 0.3)
        trust = trust.after_step()
    assert errors == [0, 8, 40, 168, 680]
    for _ in range(7000):
        trust = trust.after_step()
    assert trust == Trust()


def test_several_errors_in_one_step_count_as_one():
    trust = Trust()
    for _ in range(5):
        trust = trust.after_error()[0]
    for _ in range(5 * 8):
        trust = trust.after_step()
    assert trust.share == 1


def test_the_plan_works_its_way_back_up(make_trainer, monkeypatch):
    def failing_once(self, rows, token_budget):
        if trainer.state.global_step == 1 and not failures:
            failures.append(token_budget)
            raise torch.OutOfMemoryError("no room")
        budgets[trainer.state.global_step] = token_budget
        return step_batch(self, rows, token_budget)

    tight = {"per_device_train_batch_size": 96, "max_steps": 7, "max_memory_gib": 0.0025, "use_cpu": True}
    trainer = make_trainer(**tight, gradient_checkpointing=False, num_generations=12)
    step_batch, failures, budgets = Batcher.step_batch, [], {}
    monkeypatch.setattr("grpokit.memory.trust._FIRST_WAIT", 4)
    monkeypatch.setattr(Batcher, "step_batch", failing_once)
    trainer.train()
    assert [step for step, budget in budgets.items() if budget < budgets[0]] == [1, 2, 3, 4]


@pytest.mark.parametrize("by_the_program", [False, True])
def test_old_objects_are_frozen_only_while_training(make_trainer, by_the_program):
    def reward(completion_ids):
        counts.append(gc.get_freeze_count())
        return [float(len(ids)) for ids in completion_ids]

    counts, trainer = [], make_trainer(reward=reward)
    if not by_the_program:
        gc.unfreeze()  # The tests freeze them.
    trainer.train()
    assert counts[0] > 100_000
    assert (gc.get_freeze_count() > 100_000) == by_the_program


def test_when_no_plan_fits_the_error_says_what_to_change(make_trainer, monkeypatch):
    def never(self, micro):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(Policy, "loss", never)
    with pytest.raises(torch.OutOfMemoryError, match=r"smallest plan.*token_budget.*no room"):
        make_trainer().train()


@pytest.mark.parametrize(("cap", "message"), [(1e-5, "state alone exceed"), (1e-3, r"Rows of up to \d+ tokens would")])
def test_a_job_that_cannot_fit_is_refused_at_the_start(make_trainer, cap, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(max_memory_gib=cap, max_completion_length=1000)

"""The default GPU path as a whole: graphs, Liger's and the fused layers, packed attention and the Triton head."""

import copy
import gc

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import Recorder, make_model, sgd_step, update_error

from grpokit.memory import allocator
from grpokit.memory.footprint import Footprint

pytestmark = pytest.mark.gpu

WIDER = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}


@pytest.mark.parametrize(("family", "lora"), [("qwen2", False), ("qwen3", True), ("gemma3_text", False)])
def test_bf16_error_is_no_worse_than_eager_autocasts(make_trainer, caplog, family, lora):
    model, reward = make_model(family, **WIDER, initializer_range=0.05), Recorder()
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    start = copy.deepcopy(model)
    trainer = make_trainer(model, reward, bf16=None, per_device_train_batch_size=32)
    trainer.train()
    assert not [record for record in caplog.records if record.name == "grpokit"], caplog.text
    assert trainer.args.bf16
    assert trainer.fast_paths["CUDA graphs"] is trainer.fast_paths["Liger's layer kernels"] is None
    assert trainer.fast_paths["Fused layers"] is None

    exact, eager = copy.deepcopy(start).double(), copy.deepcopy(start).cuda()
    sgd_step(exact, reward.rows(0), trainer.args)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        sgd_step(eager, reward.rows(0), trainer.args)
    ours, theirs = update_error(model, exact, start), update_error(eager, exact, start)
    assert ours < 1.5 * theirs, f"ours {ours:.3g}, eager {theirs:.3g}"


@pytest.mark.filterwarnings("error:Decoding runs")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_qlora_learns_on_every_fast_path(make_trainer, in_four_bits, dtype):
    reward = Recorder(lambda _, ids: sum(token > 17 for token in ids) / len(ids))
    model, _ = in_four_bits(make_model("qwen3", **WIDER, initializer_range=0.02).to("cuda", dtype))
    run = {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "max_steps": 20, "per_device_train_batch_size": 32}
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    trainer = make_trainer(model, reward, peft_config=adapter, **precision, **run)
    trainer.train()
    assert {name for name, reason in trainer.fast_paths.items() if reason} <= {"Liger's layer kernels"}
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.1


@pytest.mark.filterwarnings("error:Decoding runs", "error:The gated delta rule")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_text", "gemma4_text"])
def test_newer_families_learn_on_their_fast_paths(make_trainer, family):
    reward = Recorder(lambda _, ids: sum(token > 17 for token in ids) / len(ids))
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if family == "qwen3_5_text" else {}
    model = make_model(family, **WIDER, **heads, initializer_range=0.02).bfloat16()
    run = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "max_steps": 20, "per_device_train_batch_size": 32}
    trainer = make_trainer(model, reward, bf16=True, **run)
    trainer.train()
    off = {name: reason for name, reason in trainer.fast_paths.items() if reason}
    assert off.keys() <= {"Liger's layer kernels"}, off
    logs = trainer.state.log_history[:20]
    assert logs[-1]["reward"] > logs[0]["reward"] + 0.25, [log["reward"] for log in logs]
    assert max(log["sampling/sampling_logp_difference/mean"] for log in logs) < 0.03


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {"bf16": True}),
        (torch.bfloat16, {"bf16": True, "beta": 0.01}),
        (torch.float16, {"fp16": True}),
        (torch.bfloat16, {"bf16": True, "loss_backend": "liger"}),
        (torch.bfloat16, {"bf16": True, "cache_implementation": "dynamic"}),
    ],
)
def test_reward_rises_and_the_sampler_follows_the_weights(make_trainer, dtype, settings):
    reward = Recorder(lambda _, ids: sum(token > 17 for token in ids) / len(ids))
    model = make_model(**WIDER, initializer_range=0.02).to(dtype)
    run = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "max_steps": 20, "per_device_train_batch_size": 32}
    trainer = make_trainer(model, reward, **run, **settings)
    trainer.train()
    logs = trainer.state.log_history[:20]
    assert logs[-1]["reward"] > logs[0]["reward"] + 0.25, [log["reward"] for log in logs]
    assert max(log["sampling/sampling_logp_difference/mean"] for log in logs) < 0.03
    assert trainer.algorithm.sampler.engine.captures <= 6


def test_compact_masters_are_saved_whole_and_resume(make_trainer, tmp_path, caplog):
    def run(checkpoint=None, **settings):
        common = {"optim": "adamw_torch_fused", "learning_rate": 1e-6, "max_steps": 8, "bf16": True}
        trainer = make_trainer(make_model(**WIDER).bfloat16(), **common, **settings)
        trainer.train(checkpoint)
        assert all("master_remainder" in state for state in trainer.optimizer.state.values())
        return torch.cat(
            [state["master_weight"].flatten() for state in trainer.optimizer.state_dict()["state"].values()]
        )

    checkpoint = tmp_path / "run" / "checkpoint-7"
    whole = run(save_strategy="steps", save_steps=7)
    resumed = run(checkpoint, output_dir=str(tmp_path / "again"))
    saved = torch.load(checkpoint / "optimizer.pt", weights_only=True)["state"].values()
    assert all(state.keys() == {"step", "exp_avg", "exp_avg_sq", "master_weight"} for state in saved)
    before = torch.cat([state["master_weight"].flatten() for state in saved])
    # Atomic sums make a GPU's gradients differ in their last bits.
    assert (resumed - whole).norm() < 0.01 * (whole - before).norm()
    assert not [record for record in caplog.records if record.name == "grpokit"], caplog.text


def test_the_model_runs_on_a_cpu_again_after_training(make_trainer):
    trainer = make_trainer(make_model(**WIDER), bf16=True)
    trainer.train()
    fresh = make_model(**WIDER)
    fresh.load_state_dict(trainer.model.state_dict())
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(trainer.model.cpu()(ids).logits, fresh(ids).logits)


def test_a_real_out_of_memory_error_gives_the_same_update_inside_the_cap(make_trainer, monkeypatch, caplog):
    def far_too_hopeful(footprint, room, checkpointed, estimate=Footprint.tokens_within):
        spare = max(0, room - footprint.gradients - footprint.head_fixed)
        return estimate(footprint, room + 19 * spare, checkpointed)

    settings = {"per_device_train_batch_size": 512, "num_generations": 64, "max_completion_length": 64, "bf16": True}
    free = make_trainer(make_model(**WIDER | {"intermediate_size": 16384}), **settings)
    start = copy.deepcopy(free.model).cpu()
    free.train()
    expected = copy.deepcopy(free.model).cpu()
    del free
    gc.collect()
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() / 2**30 + 0.4
    tight = make_trainer(make_model(**WIDER | {"intermediate_size": 16384}), max_memory_gib=cap, **settings)
    monkeypatch.setattr(Footprint, "tokens_within", far_too_hopeful)
    torch.cuda.reset_peak_memory_stats()
    tight.train()
    assert "update ran out of memory" in caplog.text
    assert torch.cuda.max_memory_reserved() <= cap * 2**30
    assert update_error(tight.model, expected, start) < 2 * torch.finfo(torch.bfloat16).eps
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_expandable_segments_join_the_gaps_between_live_tensors():
    def allocate(mib):
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")

    def fill_the_gaps():
        gc.collect()
        torch.cuda.empty_cache()
        with allocator.held_to(torch.cuda.memory_reserved() + (1100 << 20), torch.device("cuda:0")):
            allocate(1000)
            pinned = [allocate(300), allocate(100), allocate(300), allocate(100)][1::2]
            return pinned, allocate(600)

    with allocator.expandable_segments():
        fill_the_gaps()
    with pytest.raises(torch.OutOfMemoryError):
        fill_the_gaps()

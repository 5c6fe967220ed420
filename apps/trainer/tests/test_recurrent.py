"""Models with recurrent layers through the trainer, on packs."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from command import DATA, command  # noqa: F401
from peft import LoraConfig
from tiny import Recorder, make_model, sgd_step, update_error
from wrappers import publish

from grpokit.memory.footprint import measure_footprint
from grpokit.model.forward import completion_hidden
from grpokit.model.padding import pad
from grpokit_packing import pack

slow = pytest.mark.slow
ROWS = [{"prompt": "1 + 2 + 3 " * 7}, {"prompt": "a"}]
PROJECTIONS = {
    "qwen3_5_text": {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"},
    "qwen3_next": {"in_proj_qkvz", "in_proj_ba", "out_proj"},
    "lfm2": {"in_proj", "out_proj"},
}


def adapted(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("qwen3_next", marks=slow), "lfm2"])
@pytest.mark.parametrize("lora", [False, True])
def test_checkpointed_steps_with_a_reference_get_the_plain_gradient(make_trainer, family, lora):
    reward, adapter = Recorder(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False) if lora else None
    settings = {"beta": 0.1, "max_steps": 2, "gradient_checkpointing": True, "router_aux_loss_coef": 0}
    settings["learning_rate"] = 0.05  # A larger first step magnifies rounding in the second, packed or not.
    trainer = make_trainer(make_model(family), reward, rows=ROWS, peft_config=adapter, **settings)
    assert trainer.fast_paths["Packing"] is None
    assert adapted(trainer.model) == ({"q_proj", "v_proj", *PROJECTIONS[family]} if lora else set())
    start = copy.deepcopy(trainer.model).double().cpu()
    trainer.train()
    expected = copy.deepcopy(start)
    for call in range(2):
        sgd_step(expected, reward.rows(call), trainer.args, reference=start.eval())
    assert update_error(trainer.model, expected, start) < 2e-5


def test_use_peft_needs_no_further_flag_on_a_checkpoint_with_vision(grpokit, tmp_path):
    flags = f"{DATA} --reward_funcs rewards.py:digits --output_dir out --max_steps 1 --use_peft"
    status, _, err = grpokit(f"{flags} --model_name_or_path {publish('qwen3_5', tmp_path / 'source')}")
    assert status == 0, err
    targets = json.loads((tmp_path / "out/adapter_config.json").read_text())["target_modules"]
    assert {target.rpartition(".")[2] for target in targets} == {"q_proj", "v_proj", *PROJECTIONS["qwen3_5_text"]}


def test_targets_that_the_user_names_are_kept(make_trainer):
    trainer = make_trainer(make_model("lfm2"), peft_config=LoraConfig(target_modules=["w1"]))
    assert adapted(trainer.model) == {"w1"}


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("lengths", [[2] * 100, [200, 66, 3, 40] * 2], ids=["short", "ragged"])
def test_the_footprint_covers_the_state_of_each_sequence(make_trainer, packed, lengths):
    model = make_model("qwen3_5_text", linear_key_head_dim=64, linear_value_head_dim=64)
    policy = replace(make_trainer(model, use_cpu=True).algorithm.updater.policy, packed=packed)
    footprint, rows = measure_footprint(policy, shards=1), [[5] * length for length in lengths]
    inputs = pack([[5, 6]], [rows])[0] if packed else pad([[5, 6]] * len(rows), rows)
    with torch.profiler.profile(profile_memory=True) as profile, policy.active():
        hidden = completion_hidden(model, inputs)
    assert hidden.requires_grad
    held = sum(event.self_cpu_memory_usage for event in profile.events())
    tokens = inputs.input_ids.numel() + footprint.tokens_per_sequence * (len(rows) + packed)
    assert 0.9 * held < footprint.activations_per_token * tokens < 3 * held

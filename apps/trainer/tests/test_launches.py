"""Launches: those that are refused, and the slow ones with several nodes, dying ranks and other launchers."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import scenarios
import torch
from command import DATA, command  # noqa: F401
from launching import ENVIRONMENT, HERE, assert_same_run, assert_same_update, finish, results, torchrun
from tiny import flat, make_model

slow = pytest.mark.slow
both_modes = pytest.mark.parametrize("mode", ["ddp", "fsdp"])

DYING_REWARD = """
import os

def length(completions, trainer_state, **_):
    if trainer_state.global_step == 1 and os.environ["RANK"] == "1" and not os.path.exists("killed"):
        open("killed", "w").close()
        os._exit(9)
    return [len(text) for text in completions]
"""


@pytest.mark.parametrize(
    ("variables", "settings", "words"),
    [
        ({}, {"fsdp": True}, "there is none"),
        ({"ACCELERATE_USE_FSDP": "true"}, {}, "there is none"),
        ({}, {"fsdp": "hybrid_shard"}, "no strategy 'hybrid_shard'"),
        ({}, {"fsdp": True, "fsdp_config": {"cpu_offload": True}}, "cannot offload"),
        ({"ACCELERATE_USE_CPU": "True", "MASTER_ADDR": "127.0.0.1"}, {}, "started one"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, {}, "MEGATRON_LM, which is not supported"),
    ],
)
def test_a_launch_that_is_not_what_was_asked_for_is_refused(make_trainer, monkeypatch, variables, settings, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=words):
        make_trainer(**settings)


@pytest.mark.parametrize(("restarts", "shared", "notices"), [("3", "True", 1), ("3", "False", 0), ("0", "True", 0)])
def test_restarts_on_one_store_get_one_notice(make_trainer, monkeypatch, caplog, restarts, shared, notices):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", restarts)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", shared)
    make_trainer().train()
    assert caplog.text.count("Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1") == notices


@slow
def test_four_ranks_on_two_nodes_match_one_process(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    names = ["plain", "one-group", "short-epoch", "idle-rank", "lora", "refilled", "saved"]
    jobs = [f"{name}:{mode}" for name in names for mode in ("ddp", "fsdp")]
    options = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    first, second = (torchrun([*options, f"--node-rank={node}"], tmp_path, *jobs) for node in (0, 1))
    for code, output in (finish(first), finish(second)):
        assert code == 0, output[-5000:]
    for name in names:
        alone = scenarios.play(name, tmp_path / name)
        for mode in ("ddp", "fsdp"):
            assert_same_run(results(tmp_path, name, mode, 4), alone, mode)
    resumed = scenarios.train(
        scenarios.build(tmp_path / "one", **scenarios.SAVED), tmp_path / "saved-fsdp/checkpoint-3"
    )
    assert_same_update([resumed], alone)


@slow
@both_modes
def test_torchrun_carries_on_after_a_rank_is_killed(tmp_path, mode):
    options = [*HERE, "--nproc-per-node=2", "--max-restarts=1"]
    code, output = finish(torchrun(options, tmp_path, f"killed-once:{mode}", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1"))
    assert code == 0, output[-5000:]
    assert "A restart may fail" not in output
    assert (tmp_path / f"killed-once-{mode}.killed").exists()
    assert "Resuming from" in output
    assert_same_update(results(tmp_path, "killed-once", mode, 2), scenarios.play("saved", tmp_path / "alone"))


@slow
def test_the_command_carries_on_after_a_rank_is_killed(grpokit, model_folder):
    Path("dying.py").write_text(DYING_REWARD)
    flags = f"{DATA} --model_name_or_path {model_folder} --reward_funcs dying.py:length --use_cpu --output_dir run"
    flags += " --max_steps 2 --save_steps 1 --max_completion_length 6 --num_processes 2 --max_restarts 1"
    done = subprocess.run(
        [sys.executable, "-m", "grpokit", "train", *flags.split()], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert "Resuming from" in done.stdout + done.stderr
    assert "A restart may fail" not in done.stderr
    assert json.loads(Path("run/trainer_state.json").read_text())["global_step"] == 2


@slow
def test_an_error_ends_a_busy_rank_within_a_minute(tmp_path):
    code, output = finish(torchrun([*HERE, "--nproc-per-node=2"], tmp_path, "stuck:ddp"), seconds=200)
    assert time.time() - float((tmp_path / "stuck-ddp.failed").read_text()) < 60
    assert code != 0
    assert "KeyError: 'no such answer'" in output


@slow
def test_the_command_starts_its_own_processes(grpokit, model_folder):
    flags = f"{DATA} --reward_funcs rewards.py:digits --optim sgd --learning_rate 0.1 --use_cpu"
    assert grpokit(f"{flags} --output_dir one")[0] == 0
    flags += f" --model_name_or_path {model_folder} --max_steps 2 --max_completion_length 6 --no_shuffle_dataset"
    flags += " --per_device_train_batch_size 4 --num_processes 2"

    def run(words):
        done = subprocess.run(
            [sys.executable, "-m", "grpokit", *words.split()], env=ENVIRONMENT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-5000:]
        return done.stdout

    assert run(f"check {flags} --fsdp").count("This run can learn") == 1
    assert run(f"train {flags} --fsdp --output_dir two").count("on 2 cpu processes") == 1
    one, two = (flat(type(make_model("llama")).from_pretrained(name)) for name in ("one", "two"))
    assert torch.allclose(one, two, atol=1e-6)
    assert not torch.allclose(one, flat(make_model("llama")), atol=1e-3)
    assert Path("two/report.html").is_file()
    run(f"eval {flags} --model_name_or_path two --results two.json")
    assert (
        grpokit(f"{DATA} --reward_funcs rewards.py:digits --model_name_or_path two --results one.json", "eval")[0] == 0
    )
    assert len({str(json.loads(Path(f"{name}.json").read_text())["groups"]) for name in ("one", "two")}) == 1


@slow
def test_an_accelerate_config_chooses_fsdp(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = {
        "distributed_type": "FSDP",
        "num_processes": 2,
        "fsdp_config": {"fsdp_version": 2},
        "mixed_precision": "no",
    }
    config |= {"compute_environment": "LOCAL_MACHINE", "main_process_ip": "127.0.0.1", "main_process_port": port}
    (tmp_path / "fsdp.json").write_text(json.dumps(config))
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", tmp_path / "fsdp.json"]
    done = subprocess.run(
        [*launch, scenarios.__file__, tmp_path, "plain:ddp"], env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-5000:]
    assert_same_run(results(tmp_path, "plain", "ddp", 2), scenarios.play("plain", tmp_path / "alone"), "fsdp")


@pytest.mark.gpu
def test_nccl_with_one_rank_takes_the_fast_paths_and_matches_no_launcher(tmp_path):
    code, output = finish(torchrun([*HERE, "--nproc-per-node=1"], tmp_path, "on-gpu:ddp", "on-gpu:fsdp"))
    assert code == 0, output[-5000:]
    alone = scenarios.play("on-gpu", tmp_path / "alone")
    for mode in ("ddp", "fsdp"):
        [rank] = results(tmp_path, "on-gpu", mode, 1)
        assert (rank["error"], rank["backend"], rank["off"], set(rank["sharded"])) == (
            None,
            "nccl",
            [],
            {mode == "fsdp"},
        )
        assert rank["completions"][0] == alone["completions"][0]
        assert rank["logs"][0]["grad_norm"] == pytest.approx(alone["logs"][0]["grad_norm"], rel=2**-7)
        assert all(log["sampling/sampling_logp_difference/mean"] < 0.02 for log in rank["logs"][:3])

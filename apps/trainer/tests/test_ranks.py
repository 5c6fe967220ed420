"""Two real processes on loopback, against one. One launch plays many scenarios, as starting takes longest."""

import os
from importlib.util import find_spec

import pytest
import scenarios
import torch
from filelock import FileLock
from launching import HERE, assert_same_run, assert_same_update, finish, results, torchrun
from transformers import AutoModelForCausalLM

from grpokit.checkpoint import folders

MODES = ("ddp", "fsdp")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton") is not None
BASIC = ("plain", "one-group", "idle-rank", "saved")
VARIANTS = [name for name in scenarios.SAME if name not in BASIC]
SAVING = ("resumed", "same-bits", "raises", "terminated", "own-folders")
FAULTS = ("extra-key", "two-steps", "nan-once", "nan-fp16", "nan-always", "different-seeds")

JOBS = [f"{name}:{mode}" for name in (*BASIC, *SAVING) for mode in MODES]
JOBS += [f"{name}:ddp" for name in (*FAULTS, "out-of-memory", "other-rows", "fewer-rows", "counted")]
SLOW_JOBS = [f"{name}:{mode}" for name in VARIANTS for mode in MODES] + [f"{name}:fsdp" for name in FAULTS]
SLOW_JOBS += ["fused-layers:fsdp"] * INTERPRETED

slow = pytest.mark.slow
both_modes = pytest.mark.parametrize("mode", MODES)
fsdp_is_slow = pytest.mark.parametrize("mode", ["ddp", pytest.param("fsdp", marks=slow)])


@pytest.fixture
def played(request, tmp_path_factory):
    """The folder of results: of SLOW_JOBS for a slow test, and else of JOBS. The first test to ask launches them."""
    name, jobs = ("two-ranks-slow", SLOW_JOBS) if request.node.get_closest_marker("slow") else ("two-ranks", JOBS)
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            code, output = finish(torchrun([*HERE, "--nproc-per-node=2"], folder, *jobs))
            assert code == 0, output[-8000:]
    return folder


@pytest.mark.parametrize("name", [*BASIC, *(pytest.param(name, marks=slow) for name in VARIANTS)])
def test_the_rank_count_does_not_change_the_training(played, tmp_path, name):
    alone = scenarios.play(name, tmp_path)
    for mode in MODES:
        assert_same_run(results(played, name, mode, 2), alone, mode)


@slow
@pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")
def test_sharded_fused_layers_train_as_the_models_own(played, tmp_path):
    ranks = results(played, "fused-layers", "fsdp", 2)
    assert_same_update(ranks, scenarios.train(scenarios.build(tmp_path, **scenarios.SHORT)))
    assert [(rank["off"], rank["unfused"]) for rank in ranks] == [(None, 0)] * 2
    assert ranks[0]["logs"][0]["kl"] == 0  # The reference ran the same kernels.


def test_a_group_that_spans_ranks_has_no_twins(played):
    first, second = results(played, "one-group", "ddp", 2)
    assert second["completions"] == []  # It sampled half of each group, and the reward saw them whole.
    assert all(group[:4] != group[4:] for group in first["completions"])
    assert len(first["completions"]) == 3


@both_modes
def test_a_checkpoint_resumes_under_any_launch(played, tmp_path, mode):
    unbroken, source = scenarios.play("saved", tmp_path / "whole"), played / f"saved-{mode}" / "checkpoint-3"
    assert len(list(source.glob("optimizer_shards/*.safetensors"))) == (2 if mode == "fsdp" else 0)
    assert_same_update([scenarios.train(scenarios.build(tmp_path / "alone", **scenarios.SAVED), source)], unbroken)
    assert_same_update(results(played, "resumed", mode, 2), unbroken)
    with pytest.raises(ValueError, match="other prompts: processes was 2 and is 1"):
        scenarios.build(tmp_path / "halved", batch=4, **scenarios.SAVED).train(source)


@both_modes
def test_bf16_weights_resume_on_the_same_bits_and_load_as_a_plain_model(played, mode):
    first, _ = results(played, "same-bits", mode, 2)
    assert first["error"] is None
    assert not torch.equal(first["weights"], first["start"])
    assert torch.equal(first["weights"], first["unbroken"])
    loaded = AutoModelForCausalLM.from_pretrained(played / f"same-bits-{mode}" / "final")
    assert loaded.config.architectures == ["Qwen2ForCausalLM"]
    assert torch.equal(torch.cat([weight.double().flatten() for weight in loaded.parameters()]), first["unbroken"])


@fsdp_is_slow
def test_a_key_that_one_rank_logs_reaches_the_log(played, mode):
    first, _ = results(played, "extra-key", mode, 2)
    assert [log.get("rare") for log in first["logs"][:3]] == [None, 5, None]


@both_modes
def test_the_first_ranks_output_dir_is_that_of_all(played, mode):
    first, second = results(played, "own-folders", mode, 2)
    assert first["error"] is second["error"] is None
    [folder] = (played / f"own-folders-{mode}").iterdir()
    assert folder.name == "rank-0"
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded(torch.tensor([[5, 6, 7]])).logits, second["logits"])


def test_metrics_add_no_collective(played):
    meetings = 2 + 3  # the groups and the update, then what callbacks decide before, in and after the log
    for rank in results(played, "counted", "ddp", 2):
        assert sum("allgather" in name for name in rank["collectives"]) == 2 * meetings  # sizes, then bytes
        assert [name for name in rank["collectives"] if "allgather" not in name] == ["c10d::allreduce_"]
        assert set(rank["worlds"]) == {2}


@both_modes
@pytest.mark.parametrize(
    ("name", "error"), [("raises", "KeyError('no such answer')"), ("terminated", "SystemExit(143)")]
)
def test_one_rank_stops_all_after_the_last_finished_step_is_saved(played, mode, name, error):
    first, second = results(played, name, mode, 2)
    assert first["error"].startswith(error)
    assert second["error"].startswith(error)
    assert "comes from rank 1" in first["error"]
    assert ["dataset row" in rank["error"] for rank in (first, second)] == [name == "raises"] * 2
    [(step, folder)] = folders.listed(played / f"{name}-{mode}").items()
    assert (step, folders.fault(folder)) == (2, None)


@fsdp_is_slow
def test_a_callback_on_one_rank_decides_for_all(played, mode):
    assert [rank["logs"][-1]["step"] for rank in results(played, "two-steps", mode, 2)] == [2, 2]
    assert list(folders.listed(played / f"two-steps-{mode}")) == [2]


@fsdp_is_slow
def test_a_nan_on_one_rank_is_skipped_by_all(played, mode):
    before, _ = results(played, "two-steps", mode, 2)
    for rank in results(played, "nan-once", mode, 2):
        assert torch.equal(rank["weights"], before["weights"])
        assert [log["frac_skipped_steps"] for log in rank["logs"][:3]] == [0, 0, 1]
    for rank in results(played, "nan-fp16", mode, 2):
        assert rank["error"] is None
        assert torch.equal(rank["weights"], rank["start"])
    for rank in results(played, "nan-always", mode, 2):
        assert "5 steps in a row" in rank["error"]
        assert torch.equal(rank["weights"], rank["start"])


@fsdp_is_slow
def test_ranks_start_from_the_first_ones_weights_with_the_users_optimizer(played, tmp_path, mode):
    assert_same_update(results(played, "different-seeds", mode, 2), scenarios.play("masked", tmp_path))


def test_one_rank_runs_again_after_running_out_of_memory(played, tmp_path):
    assert_same_run(results(played, "out-of-memory", "ddp", 2), scenarios.play("entropy", tmp_path), "ddp")


@pytest.mark.parametrize("name", ["other-rows", "fewer-rows"])
def test_ranks_with_different_datasets_train_nothing(played, name):
    for rank in results(played, name, "ddp", 2):
        assert "different datasets" in rank["error"]
        assert torch.equal(rank["weights"], rank["start"])

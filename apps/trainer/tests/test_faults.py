"""Kills, signals, full disks, damaged files and failing rewards cost no finished step."""

import errno
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tiny import Recorder, flat
from transformers import TrainerCallback

RUN = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 6, "num_iterations": 2, "use_cpu": True}
SAVING = {"save_strategy": "steps", "save_steps": 2}
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals")


def saved(tmp_path):
    return sorted(path.name for path in (tmp_path / "run").iterdir() if path.is_dir())


@pytest.fixture(scope="module")
def unbroken():
    """The final weights of whole runs, by their reward and settings. Most tests share one."""
    return {}


@pytest.fixture
def assert_resumes(make_trainer, tmp_path, unbroken):
    def check(reward=None, **settings):
        if (key := (reward, repr(settings))) not in unbroken:
            whole = make_trainer(reward=reward, output_dir=str(tmp_path / "whole"), **RUN | settings)
            whole.train()
            unbroken[key] = flat(whole.model)
        resumed = make_trainer(reward=reward, **RUN | settings)
        resumed.train(resume_from_checkpoint="auto")
        assert torch.equal(flat(resumed.model), unbroken[key])

    return check


@posix
@pytest.mark.slow
def test_twenty_kills_at_random_moments_end_on_the_same_bits(tmp_path):
    script, environment = Path(__file__).with_name("killed_runs.py"), os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, env=environment)
    assert "same bits: True" in result.stdout, result.stderr[-3000:]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "grpokit_state.json", "grpokit_manifest.json"])
@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_newest_checkpoint_is_set_aside(make_trainer, assert_resumes, tmp_path, caplog, capsys, name, damage):
    make_trainer(**RUN | SAVING | {"max_steps": 4}).train()
    path = tmp_path / "run/checkpoint-4" / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data if damage == "flipped" else data[:10])
    with pytest.raises(ValueError, match=f"not a whole checkpoint: {name}"):
        make_trainer(**RUN).train(resume_from_checkpoint=path.parent)
    assert_resumes()
    assert f"checkpoint-4 is damaged ({name}" in caplog.text
    assert "checkpoint-2, after step 2" in capsys.readouterr().err
    assert saved(tmp_path) == ["_damaged-checkpoint-4", "checkpoint-2"]


def test_auto_does_not_start_afresh_over_checkpoints_that_it_cannot_read(make_trainer, tmp_path):
    make_trainer(**SAVING, max_steps=2).train()
    (tmp_path / "run/checkpoint-2/scheduler.pt").unlink()
    with pytest.raises(ValueError, match=r"No checkpoint.*scheduler.pt is missing"):
        make_trainer().train(resume_from_checkpoint="auto")
    (tmp_path / "run/checkpoint-2/grpokit_manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        make_trainer().train(resume_from_checkpoint="auto")


def test_a_full_disk_keeps_the_last_good_checkpoint(make_trainer, assert_resumes, tmp_path, monkeypatch):
    save = torch.save

    def fill(value, path, **options):
        if "checkpoint-4" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(value, path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill)
        with pytest.raises(OSError, match=r"Step 4 could not be written.*No space left"):
            make_trainer(**RUN | SAVING, save_total_limit=1).train()
    assert saved(tmp_path) == ["checkpoint-2"]
    assert_resumes()


def test_rotation_keeps_the_newest_and_the_best(make_trainer, tmp_path):
    def falling(completion_ids, trainer_state):
        return [sum(ids) % 3 - 10 * trainer_state.global_step for ids in completion_ids]

    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "reward",
        "eval_strategy": "steps",
        "eval_steps": 2,
    }
    make_trainer(reward=falling, eval_dataset=[{"prompt": "a"}], save_total_limit=2, **RUN | SAVING | best).train()
    assert saved(tmp_path) == ["checkpoint-2", "checkpoint-6"]
    state = json.loads((tmp_path / "run/checkpoint-2/trainer_state.json").read_text())
    assert Path(state["best_model_checkpoint"]) == tmp_path / "run/checkpoint-2"


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_fresh_run_replaces_an_earlier_one_only_when_asked(make_trainer, tmp_path, checkpointed):
    first = make_trainer(max_steps=4, **SAVING if checkpointed else {})
    first.train()
    first.save_model()
    with pytest.raises(ValueError, match=r"already holds a run.*overwrite_output_dir"):
        make_trainer().train()
    make_trainer(**SAVING, max_steps=2, overwrite_output_dir=True).train()
    assert saved(tmp_path) == ["checkpoint-2"]


def noisy(completion_ids, **_):
    return [random.random() + float(torch.rand(())) for _ in completion_ids]


@pytest.mark.parametrize(
    "geometry", [{}, {"num_iterations": 1, "steps_per_generation": 3, "gradient_accumulation_steps": 2}]
)
def test_a_failing_reward_is_named_after_the_last_step_is_saved(make_trainer, assert_resumes, tmp_path, geometry):
    was_saved = []

    def flaky(completion_ids, trainer_state):
        scores = noisy(completion_ids)
        if trainer_state.global_step:
            was_saved.append(bool(saved(tmp_path)))
            raise KeyError("score")
        return scores

    with pytest.raises(KeyError) as caught:
        make_trainer(reward=flaky, **RUN | geometry).train()
    notes = " ".join(caught.value.__notes__)
    assert was_saved[:2] == [False, True], "the search for the row may hang, so it must come after the save"
    assert "'flaky'" in notes
    assert "dataset row" in notes
    assert f"Step {1 if geometry else 2} is saved" in notes
    assert_resumes(noisy, **geometry)


@posix
@pytest.mark.parametrize(("number", "expected"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize(("event", "step"), [("on_pre_optimizer_step", 3), ("on_step_begin", 2), ("on_step_end", 2)])
def test_a_signal_saves_the_last_finished_step(make_trainer, assert_resumes, tmp_path, number, expected, event, step):
    def send(self, args, state, *_, **__):
        if state.global_step == 2:
            signal.raise_signal(number)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        with pytest.raises(expected):
            make_trainer(**RUN, callbacks=[type("Sender", (TrainerCallback,), {event: send})()]).train()
    finally:
        signal.signal(signal.SIGINT, before)
    assert saved(tmp_path) == [f"checkpoint-{step}"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_resumes()


@posix
def test_a_signal_ends_a_reward_that_hangs(make_trainer, tmp_path):
    def hanging(trainer_state, **arguments):
        if trainer_state.global_step:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(60)
            raise AssertionError("the signal had to wait")
        return Recorder()(**arguments)

    with pytest.raises(SystemExit, match="143"):
        make_trainer(reward=hanging, **RUN).train()
    assert saved(tmp_path) == ["checkpoint-2"]


@posix
def test_a_reward_that_hangs_is_ended_by_its_timeout(make_trainer, tmp_path):
    def hanging(trainer_state, **arguments):
        time.sleep(60 * trainer_state.global_step)
        return Recorder()(**arguments)

    with pytest.raises(RuntimeError, match=r"'hanging' took over 0\.3 s"):
        make_trainer(reward=hanging, reward_timeout=0.3, max_retries=0, max_steps=9).train()
    assert saved(tmp_path) == ["checkpoint-3"]


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_process_of_a_reward_can_still_be_terminated(make_trainer):
    def forking(**arguments):
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        child = context.Process(target=lambda: (ready.set(), time.sleep(20)))
        child.start()
        assert ready.wait(20)
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        return Recorder()(**arguments)

    make_trainer(reward=forking).train()


def test_an_evaluation_that_was_cut_short_runs_on_resuming(make_trainer, tmp_path):
    outages = [KeyError()]

    def peaking(completion_ids, prompts, trainer_state):
        if prompts[0] == "q" and trainer_state.global_step == 4 and outages:
            raise outages.pop()
        return [sum(ids) % 3 - 10 * abs(trainer_state.global_step - 4) for ids in completion_ids]

    settings = {"load_best_model_at_end": True, "metric_for_best_model": "reward", "eval_strategy": "steps"}
    settings |= {"eval_steps": 2, "eval_dataset": [{"prompt": "q"}], "save_total_limit": 1, **RUN, **SAVING}
    with pytest.raises(KeyError):
        make_trainer(reward=peaking, **settings).train()
    resumed = make_trainer(reward=peaking, **settings)
    resumed.train(resume_from_checkpoint="auto")
    assert [entry["step"] for entry in resumed.state.log_history if "eval_reward" in entry] == [2, 4, 6]
    assert Path(resumed.state.best_model_checkpoint) == tmp_path / "run/checkpoint-4"


@pytest.mark.parametrize(("event", "step"), [("on_log", 4), ("on_step_end", 3), ("on_step_begin", 4)])
def test_an_error_in_a_callback_saves_the_step_even_at_the_end_of_an_epoch(make_trainer, assert_resumes, event, step):
    def fail(self, args, state, *_, **__):
        if state.global_step == step:
            raise ConnectionError

    callbacks, settings = [type("Tracker", (TrainerCallback,), {event: fail})()], {"num_iterations": 1}
    with pytest.raises(ConnectionError) as caught:
        make_trainer(reward=noisy, callbacks=callbacks, **RUN | settings).train()
    assert f"Step {step} is saved" in caught.value.__notes__[0]
    assert_resumes(noisy, **settings)


def test_auto_stays_on_a_run_that_was_taken_back(make_trainer, tmp_path):
    make_trainer(**RUN | SAVING).train()
    make_trainer(**RUN | SAVING | {"max_steps": 3}).train(resume_from_checkpoint=tmp_path / "run/checkpoint-2")
    assert saved(tmp_path) == ["_abandoned-checkpoint-4", "_abandoned-checkpoint-6", "checkpoint-2", "checkpoint-3"]


def test_a_trainer_that_was_built_earlier_does_not_overwrite_either(make_trainer):
    first, second = (make_trainer(**SAVING, max_steps=2) for _ in range(2))
    first.save_model()
    first.train()
    with pytest.raises(ValueError, match="already holds a run"):
        second.train()

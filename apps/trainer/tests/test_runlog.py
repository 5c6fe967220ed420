"""The log that training keeps for `grpokit report`."""

import errno
import json
import logging
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub.utils import filter_repo_objects
from tiny import PROMPTS, Recorder, make_model
from transformers import TrainerCallback, TrainerState

from grpokit import GRPOConfig
from grpokit.checkpoint.lock import LOCK_NAME
from grpokit.records import Group, Member, Prompt, ScoredGroup, StepReport
from grpokit.reporting.html import log, runs
from grpokit.reporting.runlog import RunLog
from grpokit_generation import Completion
from grpokit_profiling import Profiler


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def rewards_of(trainer):
    return [log.rounded(entry["reward"]) for entry in trainer.state.log_history if "loss" in entry]


def group_of(text, size=2):
    member = Member("p", (1,), Completion((1,), (0.0,), True))
    group = Group(Prompt(0, "p", (1,), {}, 0), (member,) * size)
    zeros, scores = (0.0,) * size, ((float("nan"),),) * size
    return ScoredGroup(group, (text,) * size, scores, extras={}, rewards=zeros, advantages=zeros, zero_variance=True)


def drive(folder, steps, groups_at=lambda step: (), **settings):
    """Call the hooks as the trainer does."""
    runlog, state = RunLog(GRPOConfig(str(folder), **settings), ["r"], Profiler()), TrainerState(max_steps=10**6)
    with runlog.recording():
        runlog.on_train_begin(None, state, None)
        for step in range(steps):
            runlog.add_step(StepReport(0.0, groups_at(step + 1), {}), replace(state, global_step=step), {"reward": 1})
        runlog.on_train_end(None, state, None)
    return runlog


def test_it_holds_what_the_run_did(make_trainer, folder):
    reward, rows = Recorder(), [{"prompt": prompt} for prompt in PROMPTS[:2]]
    settings = {"eval_strategy": "steps", "eval_steps": 2, "optim": "adamw_torch", "hub_token": "hf_secret"}
    trainer = make_trainer(reward=reward, eval_dataset=rows, max_steps=4, logging_steps=2, beta=0.1, **settings)
    trainer.train()
    run, logged = runs.load(folder), [entry for entry in trainer.state.log_history if "loss" in entry]

    assert (run["status"], run["steps"], run["settings"]["beta"]) == ("finished", 4, "0.1")
    for name in ("reward", "kl", "entropy", "completions/clipped_ratio"):
        assert run["curves"][name]["steps"] == [1, 2, 3, 4]
        assert sum(run["curves"][name]["values"][2:]) / 2 == pytest.approx(logged[1][name], rel=1e-4)
    assert run["curves"]["eval_reward"]["steps"] == [2, 4]
    timings = [entry["profiling/Time taken: GRPOTrainer.rollout"] for entry in logged]
    assert run["seconds"]["GRPOTrainer.rollout"] == pytest.approx(sum(timings) / 2, rel=1e-4)
    weights = sum(weight.nbytes for weight in trainer.model.parameters()) / 2**30
    assert run["memory"] == pytest.approx({"weights": weights, "gradients": weights, "optimizer": 2 * weights}, 0.01)

    members = [member for group in run["samples"][0]["groups"] for member in group["members"]]
    assert [member["text"] for member in members] == reward.calls[0]["completions"]
    assert [member["advantage"] for member in members] == pytest.approx([row[2] for row in reward.rows(0)], abs=1e-4)
    assert b"hf_secret" not in (folder / "report.html").read_bytes() + (folder / log.NAME).read_bytes()


def test_a_resumed_run_has_the_steps_that_led_to_its_checkpoint(make_trainer, folder, tmp_path):
    first = make_trainer(max_steps=3, save_strategy="steps", save_steps=1)
    first.train()
    with (folder / log.NAME).open("ab") as file:
        file.write(b'{"kind":"step","step":4,"val')
    assert log.read(folder / log.NAME).damaged == []

    other = make_trainer(reward=Recorder(lambda prompt, ids: len(ids) + 10), max_steps=2)
    other.train(folder / "checkpoint-1")
    run = runs.load(folder)
    assert run["curves"]["reward"]["values"] == rewards_of(other) != rewards_of(first)[:2]
    assert [sample["step"] for sample in run["samples"]] == [1, 2]

    # Step 2 of the log is now on another branch than checkpoint-3, and the second folder has no log at all.
    for output, sampled in ((folder, [1, 4]), (tmp_path / "elsewhere", [4])):
        back = make_trainer(max_steps=4, output_dir=str(output))
        back.train(folder / "checkpoint-3")
        run = runs.load(output)
        assert run["curves"]["reward"]["values"] == rewards_of(back)
        assert [sample["step"] for sample in run["samples"]] == sampled


def test_a_failed_run_replaces_an_earlier_log_and_leaves_no_stale_page(make_trainer, folder):
    drive(folder, 5)

    class Look(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            self.run = runs.load(folder)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        make_trainer(max_steps=3, callbacks=[look := Look()]).train()
    assert (look.run["status"], look.run["steps"], len(look.run["samples"])) == ("running or killed", 1, 1)
    assert runs.load(folder)["status"] == "stopped"
    assert not (folder / "report.html").exists()


def test_warnings_of_construction_and_of_training_are_kept(make_trainer, folder):
    make_trainer(reward=Recorder(lambda prompt, ids: 1.0), max_steps=3, model=make_model("bloom")).train()
    steps = {warning["text"][:14]: warning["step"] for warning in runs.load(folder)["warnings"]}
    assert steps["Packing is off"] == 0
    assert steps["Rewards have n"] == 3


def test_listening_does_not_silence_a_warning(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("grpokit"), "propagate", False)  # away from pytest's handlers
    monkeypatch.setattr(logging.getLogger("grpokit"), "handlers", [])
    with RunLog.early_warnings() as outer, RunLog.early_warnings() as inner:
        logging.getLogger("grpokit.rewards").warning("%d apples", 3)
    assert (outer, inner, capsys.readouterr().err) == (["3 apples"], ["3 apples"], "3 apples\n")
    assert logging.getLogger("grpokit").handlers == []


def test_the_sample_is_small_and_spread_out(folder):
    groups = (group_of("a" + "x" * 100_000 + "z", size=64),) * 32
    drive(folder, 2000, lambda step: groups if step % 4 == 1 else ())
    samples = runs.load(folder)["samples"]
    steps = [sample["step"] for sample in samples]
    assert (steps[0], steps[-1]) == (1, 1997)
    assert len(steps) < 70
    assert {step // 200 for step in steps} == set(range(10))
    assert max(len(json.dumps(sample)) for sample in samples) < 60_000
    assert {(one["text"][0], one["text"][-1]) for one in samples[0]["groups"][0]["members"]} == {("a", "z")}


def test_a_conversation_keeps_its_tool_calls(folder):
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]},
        {"role": "tool", "content": "\ud800"},
    ]
    drive(folder, 1, lambda step: (group_of(turns),))
    member = runs.load(folder)["samples"][0]["groups"][0]["members"][0]
    assert (member["text"], member["scores"]) == ('[assistant] {"name": "add"}\n[tool] \ud800', [None])


def test_a_full_disk_costs_only_the_lines_that_did_not_fit(make_trainer, folder, monkeypatch, caplog):
    trainer, real = make_trainer(max_steps=3), Path.open

    def full(path, mode="r", *args, **kwargs):
        if (path.name == log.NAME and mode == "ab" and trainer.state.global_step == 1) or "report.html" in path.name:
            with real(path, "ab") as file:
                file.write(b'{"kind":"st')
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", full)
    assert trainer.train().global_step == 3
    assert caplog.text.count("log could not be written") == caplog.text.count("report was not written") == 1
    run = runs.load(folder)
    assert run["curves"]["reward"]["steps"] == [1, 3]
    assert "Damaged lines" in run["warnings"][0]["text"]
    assert {path.name for path in folder.iterdir()} == {log.NAME, LOCK_NAME}


def test_an_upload_would_hold_no_prompt(folder):
    def uploaded():
        names = [path.name for path in folder.iterdir()]
        assert len(names) == 2
        return list(filter_repo_objects(names, ignore_patterns=["_*", "checkpoint-*"]))  # as the Trainer uploads

    drive(folder, 1, push_to_hub=True)
    assert uploaded() == []


def test_a_page_of_the_users_own_is_left_alone(folder, caplog):
    folder.mkdir()
    (folder / "report.html").write_text("mine")
    drive(folder, 1)
    assert (folder / "report.html").read_text() == "mine"
    assert "not a grpokit report" in caplog.text

import json
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from tiny import PROMPTS, STOP_IDS, Recorder, flat, logprobs, make_model
from transformers import TrainerCallback

from grpokit.reporting.console import one_line
from grpokit_profiling import profiling_decorator

TIME = "profiling/Time taken: GRPOTrainer."
STAGES = ["rollout", "slow_on_second_step", "scoring", "forward", "backward", "optimizer"]
PAUSE = 0.5
EVAL_ROWS = [{"prompt": prompt} for prompt in PROMPTS[:3]]


def slow_on_second_step(completion_ids, trainer_state):
    time.sleep(PAUSE * (trainer_state.global_step == 1))
    return [sum(ids) for ids in completion_ids]


def check_timings(series):
    """`series` maps each logged name to {step: value}. The pause marks which step a value belongs to."""
    for stage in STAGES:
        [values] = [values for name, values in series.items() if name.endswith(TIME + stage)]
        assert sorted(values) == [1, 2, 3], stage
        assert min(values.values()) > 0
        if stage in ("slow_on_second_step", "scoring"):
            assert [step for step, seconds in values.items() if seconds >= PAUSE] == [2]


def by_name(entries, step_key):
    names = {name for entry in entries for name in entry}
    return {name: {entry[step_key]: entry[name] for entry in entries if name in entry} for name in names}


def test_timings_reach_the_history_and_tensorboard_at_their_step(make_trainer, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = make_trainer(reward=slow_on_second_step, max_steps=3, report_to="tensorboard")
    trainer.train()
    check_timings(by_name(trainer.state.log_history, "step"))
    [file] = tmp_path.rglob("events.out.tfevents.*")
    events = EventAccumulator(str(file)).Reload()
    check_timings({tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]})


def test_timings_and_completions_reach_offline_wandb(make_trainer, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_CONSOLE", "off")  # It would go on capturing the output of later tests.
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        make_trainer(reward=slow_on_second_step, max_steps=3, report_to="wandb", log_completions=True).train()
        assert wandb.run.config["gradient_checkpointing"] is True
    finally:
        wandb.teardown()
    [file] = tmp_path.rglob("*.wandb")
    check_timings(by_name([row for row in wandb_history(file) if "train/global_step" in row], "train/global_step"))
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/table/completions_*"))) == 3


def wandb_history(file):
    """An offline run is a LevelDB log: 32 KiB blocks of fragments, each behind a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, message = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        message += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            items, message = Record.FromString(message).history.item, b""
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_users_own_spans_are_logged_too(make_trainer):
    @profiling_decorator
    def parse(ids):
        return sum(ids)

    trainer = make_trainer(reward=Recorder(lambda _, ids: parse(ids)))
    trainer.train()
    assert any(name.startswith("profiling/") and name.endswith("parse") for name in trainer.state.log_history[0])
    assert "GRPOTrainer.backward" in trainer.profiler.summary()


def test_metrics_are_means_over_the_steps_since_the_last_log(make_trainer):
    reward, model = Recorder(), make_model()
    trainer = make_trainer(model, reward, max_steps=2, logging_steps=2, learning_rate=0.0)
    trainer.train()
    log, steps = trainer.state.log_history[0], [reward.rows(0), reward.rows(1)]

    def mean(measure):
        return pytest.approx(sum(measure(rows) for rows in steps) / 2, rel=1e-5, abs=1e-7)

    def entropy(prompt, ids):
        logits = model(torch.tensor([prompt + ids], device=model.device)).logits[0, len(prompt) - 1 : -1]
        return torch.distributions.Categorical(logits=logits).entropy().sum().item()

    def tokens(rows):
        return sum(len(ids) for _, ids, _ in rows)

    assert log["reward"] == mean(lambda rows: sum(reward.score("", ids) for _, ids, _ in rows) / 8)
    assert log["completions/mean_length"] == mean(lambda rows: tokens(rows) / 8)
    assert log["completions/min_length"] == mean(lambda rows: min(len(ids) for _, ids, _ in rows))
    assert log["completions/clipped_ratio"] == mean(lambda rows: sum(ids[-1] not in STOP_IDS for _, ids, _ in rows) / 8)
    assert log["entropy"] == mean(lambda rows: sum(entropy(prompt, ids) for prompt, ids, _ in rows) / tokens(rows))
    assert log["loss"] == mean(lambda rows: -sum(advantage * len(ids) for _, ids, advantage in rows) / tokens(rows))
    assert log["num_tokens"] == sum(len(prompt) + len(ids) for rows in steps for prompt, ids, _ in rows)


def test_entropy_still_covers_groups_that_the_update_skips(make_trainer):
    reward, model = Recorder(lambda *_: 1.0), make_model()
    trainer = make_trainer(model, reward, per_device_train_batch_size=32)
    trainer.train()
    surprisal = torch.cat([-logprobs(model, prompt, ids, 1.0) for prompt, ids, _ in reward.rows(0)]).mean().item()
    assert trainer.state.log_history[0]["entropy"] == pytest.approx(surprisal, rel=0.02)


def test_callbacks_get_the_trainers_events_and_can_stop_it(make_trainer):
    events = []

    class Watch(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            events.append("substep")

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            events.append(all(parameter.grad is not None for parameter in model.parameters()))

        def on_step_end(self, args, state, control, **_):
            events.append(state.global_step)
            control.should_training_stop = state.global_step == 2

    make_trainer(callbacks=[Watch()], gradient_accumulation_steps=2, max_steps=9).train()
    assert events == ["substep", True, 1, "substep", True, 2]


def test_no_prompt_is_dropped_from_an_epoch(make_trainer):
    reward = Recorder()
    rows = [{"prompt": prompt} for prompt in PROMPTS[:7]]
    trainer = make_trainer(None, reward, rows, gradient_accumulation_steps=2, max_steps=-1, num_train_epochs=1)
    trainer.train()
    assert sorted(prompt for call in reward.calls for prompt in call["prompts"][::4]) == sorted(PROMPTS[:7])
    assert (trainer.state.global_step, trainer.state.epoch) == (2, 1)


def test_evaluation_reports_rewards_and_leaves_training_unchanged(make_trainer):
    plain, reward = make_trainer(max_steps=2, use_cpu=True), Recorder()
    plain.train()
    settings = {"eval_dataset": {"sums": EVAL_ROWS}, "eval_strategy": "steps", "eval_steps": 1, "use_cpu": True}
    watched = make_trainer(reward=reward, max_steps=2, num_generations_eval=1, **settings)
    watched.train()
    assert torch.equal(flat(watched.model), flat(plain.model))
    assert [entry["step"] for entry in watched.state.log_history if "eval_sums_reward" in entry] == [1, 2]

    reward.calls.clear()
    metrics = watched.evaluate(EVAL_ROWS * 3)
    scores = [reward.score("", ids) for call in reward.calls for ids in call["completion_ids"]]
    assert len(scores) == 9
    assert metrics["eval_reward"] == pytest.approx(sum(scores) / 9)
    assert metrics["eval_loss"] == 0


def test_log_completions_writes_the_rollout(make_trainer, capsys):
    def tagged(completions, log_extra):
        log_extra("note", [1, "two"] * 4)
        return [len(text) for text in completions]

    trainer = make_trainer(reward=tagged, log_completions=True, num_completions_to_print=3)
    trainer.train()
    rows = pq.read_table(Path(trainer.args.output_dir) / "completions" / "completions_00001.parquet").to_pylist()
    assert list(rows[0]) == ["step", "prompt", "completion", "tagged", "note", "advantage"]
    assert [row["tagged"] for row in rows] == [len(row["completion"]) for row in rows]
    assert (len(rows), capsys.readouterr().out.count("  -> ")) == (8, 3)
    trainer.evaluate({"org/set": [{"prompt": "a"}] * 2})
    assert Path(trainer.args.output_dir, "completions/eval_org_set_completions_00001.parquet").is_file()


def test_escape_codes_in_a_completion_stay_text():
    assert one_line([{"content": "\x1b[2Jgone\n"}]) == "\\x1b[2Jgone\\n"

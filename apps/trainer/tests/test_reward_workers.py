import asyncio
import threading

import pytest
import torch
from tiny import PROMPTS, Recorder, flat

from grpokit.checkpoint import folders


def by_group(completion_ids, prompts, log_metric, log_extra):
    log_metric("size", sum(map(len, prompts)) / len(prompts))
    log_extra("first", [ids[0] for ids in completion_ids])
    groups = [completion_ids[first : first + 4] for first in range(0, len(prompts), 4)]
    return [sum(ids) / max(map(sum, group)) for group in groups for ids in group]


async def waiting(completions):
    await asyncio.sleep(0.001 * len(completions[0]))
    return list(map(len, completions))


@pytest.mark.parametrize("more", [{"scale_rewards": "batch"}, {"cache_implementation": "dynamic"}])
def test_the_result_is_the_serial_one(make_trainer, more):
    def trained(workers):
        settings = {"reward_workers": workers, "per_device_train_batch_size": 16, "max_steps": 2}
        trainer = make_trainer(reward=[by_group, waiting], **settings, **more)
        trainer.train()
        return flat(trainer.model), [(log["size"], log["reward"]) for log in trainer.state.log_history[:2]]

    (serial, serial_logs), (pooled, pooled_logs) = trained(None), trained(3)
    assert torch.equal(serial, pooled)
    assert serial_logs == pooled_logs


def test_chunks_give_the_serial_training_logs_and_evaluation(make_trainer):
    def by_row(completion_ids, log_metric, log_extra):
        log_metric("size", sum(map(len, completion_ids)) / len(completion_ids))
        log_extra("answer_parsed", [ids[0] % 2 for ids in completion_ids])
        return [sum(ids) % 3 for ids in completion_ids]

    def trained(**settings):
        seen, recorder = [], Recorder()
        trainer = make_trainer(
            reward=[by_row, waiting, recorder],
            pass_reward="waiting",
            compute_metrics=lambda samples: seen.append(samples) or {},
            **settings,
        )
        trainer.train()
        log, metrics = trainer.state.log_history[0], trainer.evaluate([{"prompt": prompt} for prompt in PROMPTS[:2]])
        figures = [log["size"], log["reward"], metrics["eval_size"], metrics["eval_maj@4"]]
        columns = seen[0].predictions, seen[0].extras, seen[0].rewards.tolist()
        return flat(trainer.model), columns, figures, {len(call["prompts"]) for call in recorder.calls}

    serial, chunked = trained(), trained(reward_workers=3, reward_chunk_size=3)
    assert torch.equal(chunked[0], serial[0])
    assert chunked[1] == serial[1]
    assert chunked[2] == pytest.approx(serial[2], rel=1e-12)
    assert chunked[3] == {3, 1}


def test_a_column_that_one_chunk_logs_stays_with_its_rows(make_trainer):
    def reward(completions, log_extra):
        if len(completions) == 1:
            log_extra("alone", [True])
        return list(map(len, completions))

    seen = []
    settings = {"reward_workers": 2, "reward_chunk_size": 3, "eval_dataset": [{"prompt": PROMPTS[0]}]}
    make_trainer(reward=reward, compute_metrics=lambda samples: seen.append(samples) or {}, **settings).evaluate()
    assert seen[0].extras == [{"alone": [None, None, None, True]}]


def test_a_reward_that_needs_its_group_is_told_of_the_chunks(make_trainer):
    trainer = make_trainer(reward=lambda **_: [0] * 4, reward_workers=2, reward_chunk_size=2)
    with pytest.raises(ValueError, match=r"2 of the 4 completions of dataset row \d+\. .* drop reward_chunk_size"):
        trainer.train()


def test_a_group_is_scored_once_while_others_decode(make_trainer):
    scored, overlapped = threading.Event(), []
    reward = Recorder(lambda _, ids: scored.set() or sum(ids))
    sizes = {"per_device_train_batch_size": 32, "max_completion_length": 40}
    trainer = make_trainer(reward=reward, reward_workers=2, use_cpu=True, **sizes)  # A CUDA graph runs no hook.

    def watch(_, inputs):
        if inputs[0].numel() < len(PROMPTS):  # With fewer rows left than groups, a group has ended.
            overlapped.append(scored.wait(10))

    trainer.model.get_input_embeddings().register_forward_pre_hook(watch)
    trainer.train()
    assert set(overlapped) == {True}
    assert sorted(call["prompts"] for call in reward.calls) == sorted([prompt] * 4 for prompt in PROMPTS)


@pytest.mark.parametrize(("calls", "chunk"), [(2, None), (8, 1)])
def test_calls_run_side_by_side(make_trainer, calls, chunk):
    barrier, settings = threading.Barrier(calls, timeout=10), {"reward_workers": calls, "reward_chunk_size": chunk}
    trainer = make_trainer(reward=lambda completions: [barrier.wait()] * len(completions), **settings)
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == (calls - 1) / 2


@pytest.mark.parametrize(
    ("error", "raised", "words", "step"),
    [
        (KeyError, KeyError, "dataset row", 1),
        (SystemExit, RuntimeError, "tried to end the program", 3),
        (TimeoutError, RuntimeError, "over 0.2 s", 3),
    ],
)
def test_a_bug_or_a_lasting_failure_stops_the_run_and_saves(make_trainer, tmp_path, error, raised, words, step):
    release = threading.Event()

    def reward(completions, trainer_state):
        if trainer_state.global_step and (error is not TimeoutError or release.wait(20)):
            raise error("x")
        return list(map(len, completions))

    with pytest.raises(raised, match=words):
        make_trainer(reward=reward, reward_workers=2, reward_timeout=0.2, max_retries=0, max_steps=9).train()
    release.set()
    assert list(folders.listed(tmp_path / "run")) == [step]

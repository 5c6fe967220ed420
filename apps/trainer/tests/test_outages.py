"""Sandboxes and judges that fail, hang or exit."""

import asyncio
import copy
import gc
import math
import random
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from types import ModuleType

import psutil
import pytest
import torch
from agent_parts import CHAT, builder, echo  # noqa: F401
from scripted import call
from tiny import Recorder, flat, make_model, sgd_step, update_error, with_unknown_routers
from transformers import TrainerCallback

from grpokit.retries import Failure, Retries

either_thread = pytest.mark.parametrize("workers", [None, 0])
with_and_without_workers = pytest.mark.parametrize("workers", [None, 2])


class TooManyRequestsError(Exception):
    status_code = 429


def hang():
    while True:
        time.sleep(0.005)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def results(trainer):
    return [
        [one["content"] for one in messages if one["role"] == "tool"] for messages in trainer.seen[0]["completions"]
    ]


def sandbox(on_reset=lambda task: None, on_run=lambda: None):
    """A class of environments that counts how often each is closed."""

    class Sandbox:
        def __init__(self):
            self.number = len(Sandbox.closed)
            Sandbox.closed[self.number] = 0

        def reset(self, task=None, **row):
            self.ready = False
            on_reset(task)
            self.ready = True

        def run(self) -> str:
            """Run."""
            return str(on_run())

        def get_reward(self):
            assert self.ready
            assert not Sandbox.closed[self.number]
            return 0.0

        def close(self):
            Sandbox.closed[self.number] += 1

    Sandbox.closed = Counter()
    return Sandbox


def failing(times, fail):
    """Calls `fail` on those calls, counted from 0."""
    calls = iter(range(10**6))
    return lambda *_: fail() if next(calls) in times else None


def throttle():
    raise TooManyRequestsError


def refuse():
    raise ConnectionError("the sandbox is down")


def test_waits_double_and_an_outage_is_not_waited_out_for_every_call():
    waits, failure = [], Failure("down", may_pass=True)
    assert Retries(3, 1.0).run({"a": failure}, lambda _: failure, waits.append) == {"a": failure}
    assert waits == [1, 2, 4]
    assert len(Retries(3, 1.0).run(dict.fromkeys(range(100), failure), lambda _: failure, waits.append)) == 100
    assert waits[3:] == [1, 2, 4, 4, 4, 4]


@with_and_without_workers
def test_a_judge_that_fails_once_changes_nothing(make_trainer, workers):
    steady, fault = Recorder(), failing([0, 2], throttle)

    def judge(completion_ids):
        fault()
        return [ids[0] % 3 for ids in completion_ids]

    trainer = make_trainer(reward=[steady, judge], reward_workers=workers)
    trainer.train()
    assert sum(len(one["prompts"]) for one in steady.calls) == 8, "only the function that failed is called again"
    unbroken = make_trainer(reward=[steady, judge], overwrite_output_dir=True)
    unbroken.train()
    assert torch.equal(flat(trainer.model), flat(unbroken.model))
    assert logged(trainer, "frac_left_out") == [0]


@with_and_without_workers
@pytest.mark.parametrize("fail", [refuse, sys.exit, hang])
def test_a_group_that_cannot_be_scored_is_left_out_of_the_gradient(make_trainer, caplog, workers, fail):
    steady = Recorder()

    def judge(prompts):
        if "a" in prompts:
            fail()
        return [0.0] * len(prompts)

    limit = {"reward_timeout": 0.3} if fail is hang else {}
    options = {"per_device_train_batch_size": 12, "shuffle_dataset": False, "beta": 0.5, "max_retries": 1}
    trainer = make_trainer(reward=[steady, judge], reward_workers=workers, **limit | options)
    trainer.train()
    groups = {str(row): row for at in range(len(steady.calls)) for row in [steady.rows(at)] if len(row[0][0]) > 1}
    rows = [row for group in groups.values() for row in group if len(row[0]) > 1]
    expected = make_model()
    sgd_step(expected, rows, trainer.args, reference=make_model())
    assert len(rows) == 8
    assert update_error(trainer.model, expected, make_model()) < 2e-5
    assert logged(trainer, "frac_left_out") == [pytest.approx(1 / 3)]
    assert "4 of 12 completions are left out" in caplog.text


def failing_on(prompt, fail=refuse):
    return lambda prompts, completion_ids: fail() if prompt in prompts else [sum(ids) % 11 for ids in completion_ids]


def test_the_group_that_exits_is_found_without_retries(make_trainer):
    trainer = make_trainer(reward=failing_on("a", sys.exit), shuffle_dataset=False, max_retries=0)
    trainer.train()
    assert logged(trainer, "frac_left_out") == [0.5]


def test_a_rollout_that_is_left_out_does_not_count_among_a_steps_rows(make_trainer):
    rows = [{"prompt": prompt} for prompt in ("b c", "77?", "a", "a")]
    options = {"loss_type": "grpo", "shuffle_dataset": False, "steps_per_generation": 1, "overwrite_output_dir": True}
    runs = [make_trainer(None, failing_on("a"), rows, gradient_accumulation_steps=n, **options) for n in (2, 1)]
    for trainer in runs:
        trainer.train()
    assert update_error(runs[0].model, runs[1].model, make_model()) < 2e-5


@pytest.mark.parametrize(("error", "calls", "saved"), [(ConnectionError("down"), None, 3), (KeyError("down"), 1, 1)])
def test_a_failure_that_lasts_and_a_bug_save_and_stop(make_trainer, tmp_path, error, calls, saved):
    def judge(completion_ids, trainer_state):
        if trainer_state.global_step:
            raise error
        return [ids[0] % 3 for ids in completion_ids]

    with pytest.raises(KeyError if calls else RuntimeError, match="down"):
        make_trainer(reward=judge, max_steps=9).train()
    assert [path.name for path in tmp_path.glob("run/checkpoint-*")] == [f"checkpoint-{saved}"]


def test_a_service_that_never_worked_stops_the_first_step(make_trainer):
    trainer = make_trainer(reward=lambda completions: refuse())
    with pytest.raises(RuntimeError, match=r"from the start.*the sandbox is down"):
        trainer.train()


def test_an_evaluation_does_not_count_what_was_left_out_as_wrong(make_trainer):
    def judge(prompts):
        return [refuse() if prompt == "a" else 1.0 for prompt in prompts]

    metrics = make_trainer(reward=judge).evaluate([{"prompt": prompt} for prompt in "abcd"])
    assert (metrics["eval_reward"], metrics["eval_pass@1"], metrics["eval_frac_left_out"]) == (1, 1, 0.25)


def test_an_evaluations_loss_is_of_what_it_kept_and_it_may_keep_nothing(make_trainer, capsys):
    trainer = make_trainer(reward=failing_on("a"), per_device_eval_batch_size=4)
    whole, part, none = (trainer.evaluate([{"prompt": prompt} for prompt in rows]) for rows in ("b", "ba", "a"))
    assert part["eval_loss"] == whole["eval_loss"] != 0
    assert "eval_loss" not in none
    assert "eval at step 0: left out 100%" in capsys.readouterr().out


def test_an_alarm_that_was_imported_by_name_is_noticed(make_trainer, monkeypatch):
    def timed(prompts):
        module.alarm(0)
        return [threading.current_thread() is threading.main_thread()] * len(prompts)

    monkeypatch.setitem(sys.modules, "timed", module := ModuleType("timed"))
    module.alarm = signal.alarm
    trainer = make_trainer(reward=timed, reward_workers=2)
    earlier = signal.signal(signal.SIGALRM, lambda *_: None)
    try:
        trainer.train()
    finally:
        signal.signal(signal.SIGALRM, earlier)
    assert logged(trainer, "reward") == [1]
    assert module.alarm is signal.alarm


def test_an_evaluation_that_is_lost_whole_is_not_the_best(make_trainer, tmp_path):
    def judge(prompts, completion_ids, trainer_state):
        if prompts[0] == "q" and trainer_state.global_step == 2:
            refuse()
        return [ids[0] % 3 - 10 * trainer_state.global_step for ids in completion_ids]

    best = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best |= {"load_best_model_at_end": True, "lr_scheduler_type": "reduce_lr_on_plateau", "max_steps": 3}
    trainer = make_trainer(reward=judge, eval_dataset=[{"prompt": "q"}], **best)
    trainer.train()
    assert logged(trainer, "eval_frac_left_out") == [0, 1, 0]
    assert Path(trainer.state.best_model_checkpoint).name == "checkpoint-1"


@pytest.mark.parametrize("model", [lambda: make_model("mixtral"), with_unknown_routers])
def test_a_rollout_that_is_lost_whole_balances_no_experts(make_trainer, model):
    options = {"per_device_train_batch_size": 4, "router_aux_loss_coef": 0.5}
    trainer = make_trainer(model(), lambda completions: refuse(), **options)
    trainer.train()
    assert torch.equal(flat(trainer.model), flat(model()))


def test_a_reward_with_an_alarm_scores_the_same_on_workers(make_trainer, caplog):
    def timed(completion_ids):
        scores = []
        for ids in completion_ids:
            try:
                earlier = signal.signal(signal.SIGALRM, lambda *_: None)
                signal.alarm(5)
                scores.append(1 + ids[0] % 3)
                signal.alarm(0)
                signal.signal(signal.SIGALRM, earlier)
            except BaseException:
                scores.append(0)
        return scores

    def slow(completions):
        threads.append(threading.current_thread() is threading.main_thread())
        return [0] * len(completions)

    threads, alarm = [], signal.alarm
    runs = [
        make_trainer(reward=[timed, slow], reward_workers=workers, max_steps=2, overwrite_output_dir=True)
        for workers in (None, 2)
    ]
    for trainer in runs:
        trainer.train()
    assert logged(runs[1], "reward") == logged(runs[0], "reward")
    assert min(logged(runs[0], "reward")) >= 1
    assert threads == [True] * 2 + [False] * 4
    assert signal.alarm is alarm
    assert caplog.text.count("'timed' uses signals") == 1


@either_thread
@pytest.mark.parametrize("fail", [refuse, hang])
def test_a_reset_that_fails_is_tried_on_a_new_environment(build, workers, fail):
    kind = sandbox(failing([1], fail))
    trainer = build(environment_factory=kind, tool_workers=workers, tool_timeout=0.3)
    trainer.train()
    assert logged(trainer, "frac_left_out") == [0]
    assert list(kind.closed.values()) == [1, 1, 1]


def test_an_episode_whose_reset_keeps_failing_is_left_out_alone(build):
    kind = sandbox(failing([1, 3, 4], refuse))
    trainer = build([["a"], ["bc"], ["d"]], environment_factory=kind, max_retries=2, log_completions=True)
    trainer.train()
    assert [messages[0]["content"] for messages in trainer.seen[0]["completions"]] == ["a", "bc"]
    assert logged(trainer, "frac_left_out") == [pytest.approx(1 / 3)]
    assert logged(trainer, "completions/min_length") == [2]
    assert set(kind.closed.values()) == {1}


async def waits() -> str:
    """Wait."""
    await asyncio.sleep(1000)


async def quits() -> str:
    """Quit."""
    sys.exit(0)


def spins() -> str:
    """Spin."""
    while True:
        pass


def exits() -> str:
    """Exit."""
    exec("import sys; sys.exit(0)")


@either_thread
def test_the_model_reads_a_hang_or_an_exit_as_an_error(build, workers):
    tools = [waits, spins, quits, exits]
    trainer = build(
        [[call(tool.__name__), "ok"] for tool in tools], tools=tools, tool_workers=workers, tool_timeout=0.3
    )
    trainer.train()
    assert results(trainer)[:2] == [["{'error': 'The call timed out after 0.3 s.'}"]] * 2
    assert results(trainer)[2:] == [["{'error': 'The code tried to end the program with SystemExit(0).'}"]] * 2
    assert logged(trainer, "tools/timeout_frequency") == [0.5]
    assert logged(trainer, "tools/call_seconds")[0] >= 0.15


def test_an_environment_goes_on_after_a_call_that_never_returns_and_is_then_replaced(build):
    released = threading.Event()
    kind = sandbox(on_run=failing([0], released.wait))
    script = [call("run"), call("run"), "ok"]
    trainer = build([script, ["b"]], environment_factory=kind, tool_timeout=0.3, max_steps=2)
    trainer.train()
    released.set()
    assert results(trainer)[0] == ["{'error': 'The call timed out after 0.3 s.'}", "None"]
    assert list(kind.closed.values()) == [1, 1, 1]


@either_thread
@pytest.mark.parametrize("ending", [None, KeyError, SystemExit])
def test_environments_are_closed_once_however_the_run_ends(build, workers, ending):
    def end(task):
        if ending is SystemExit:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            time.sleep(0.2)
        elif ending:
            raise ending

    kind = sandbox(end)
    trainer = build(environment_factory=kind, tool_workers=workers)
    if ending:
        with pytest.raises(ending):
            trainer.train()
    else:
        trainer.train()
        assert trainer.seen[0]["environments"][0].number == 0
        assert "[close]" not in trainer.processing_class.decode(trainer._reader.for_environment(None).encode(CHAT, 0))
        trainer.evaluate([{"prompt": CHAT}])
        assert len(kind.closed) == 4
    assert set(kind.closed.values()) == {1}


def test_a_trainer_that_never_trains_closes_its_environment(build):
    build(environment_factory=(kind := sandbox()))
    gc.collect()
    assert kind.closed == {0: 1}


def test_why_episodes_end_and_every_turn_in_the_logs(build, capsys, tmp_path):
    short, long = call("echo", text="hi"), call("echo", text="x" * 90)
    scripts = [[short, "done"], ["y" * 300], [long], [short, short]]
    options = {"max_tool_calling_iterations": 1, "max_completion_length": 200, "log_completions": True}
    trainer = build(scripts, tools=[echo], **options)
    trainer.train()
    for ending in ("answer", "length", "long_result", "max_iterations"):
        assert logged(trainer, f"episodes/ended_by/{ending}") == [0.25]
    assert logged(trainer, "episodes/turns") == [1.5]
    turns = ['[assistant] echo({"text": "hi"})', "[tool] echo\\nhi", "[assistant] done"]
    assert "\n     ".join(turns) in capsys.readouterr().out
    assert "\\n".join(turns).replace('"', '\\"') in Path(tmp_path / "report.html").read_text()


class GradientCheck(TrainerCallback):
    """Compares each step's gradient with that of the episodes that were kept, a row at a time."""

    def __init__(self, trainer, score):
        self.trainer, self.score, self.steps, self.groups = trainer, score, 0, ()
        add_step = trainer.observers.add_step
        trainer.observers.add_step = lambda report, *a, **k: (
            setattr(self, "groups", report.groups),
            add_step(report, *a, **k),
        )

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        twin, loss, tokens = copy.deepcopy(model).double(), 0, 0
        twin.zero_grad()
        for kept in (scored.group.kept for scored in self.groups):
            rewards = torch.tensor([self.score(member.completion.token_ids) for member in kept], dtype=torch.float64)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4) if len(kept) > 1 else 0 * rewards
            for member, advantage in zip(kept, advantages, strict=True):
                assert member.arguments["environments"].ready
                ids, start = torch.tensor([*member.prompt_ids, *member.completion.token_ids]), len(member.prompt_ids)
                logprobs = twin(ids[None]).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[start:, None])[:, 0]
                loss, tokens = loss - advantage * logprobs[list(member.mask)].sum(), tokens + sum(member.mask)
        found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
        expected = 0 * found
        if tokens:
            expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss / tokens, twin.parameters())])
        assert (found - expected).norm() <= 1e-4 * expected.norm()
        self.steps += 1


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "retries"), [(None, 1), (2, 0)])
def test_a_night_in_which_one_call_in_twenty_fails_or_hangs(build, workers, retries):
    def score(ids):
        return sum(ids) % 7

    def flaky(place):
        draws = random.Random(place)

        def maybe(*_):
            if (draw := draws.random()) < 0.05:
                faults[place, draw < 0.025] += 1
                (hang if draw < 0.025 else refuse)()

        return maybe

    def judge(completion_ids):
        judge_fault()
        return list(map(score, completion_ids))

    def alive():
        return {
            thread for thread in threading.enumerate() if thread.name.startswith(("grpokit-tool", "grpokit-reward"))
        }

    earlier, faults, judge_fault = alive(), Counter(), flaky("judge")
    kind = sandbox(flaky("reset"), flaky("tool"))
    scripts = [[call("run"), "a"], ["bc"], [call("run"), call("run"), "d"], [call("run"), "efg"]]
    limits = {"tool_timeout": 0.25, "reward_timeout": 0.25, "max_retries": retries, "reward_workers": workers}
    run = {"max_steps": 200, "learning_rate": 0.01, "per_device_train_batch_size": 8, "rows": [{"prompt": CHAT}] * 2}
    trainer = build(scripts, environment_factory=kind, reward=judge, **limits | run)
    trainer.add_callback(check := GradientCheck(trainer, score))
    children = psutil.Process().children(recursive=True)
    trainer.train()
    assert check.steps == 200
    assert len(faults) == 6
    assert 0 < math.fsum(logged(trainer, "frac_left_out")) < 0.2 * 200
    assert set(kind.closed.values()) == {1}
    assert psutil.Process().children(recursive=True) == children
    for thread in alive() - earlier:
        thread.join(5)
    assert not alive() - earlier

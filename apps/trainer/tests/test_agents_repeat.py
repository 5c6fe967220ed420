"""An agent's run depends neither on how long its tools take nor on a stop or a restart."""

import random
import threading
import time

import pytest
import torch
from agent_parts import CHAT, Counter, builder, results  # noqa: F401
from scripted import END, SETTINGS, byte_tokenizer, call, model_for
from tiny import Recorder, flat

from grpokit import GRPOConfig, GRPOTrainer
from grpokit.rollout.agents.chat import ToolChat
from grpokit.rollout.agents.tools import Call
from grpokit_models import tiny_model


@pytest.fixture
def sampling_agent(tmp_path, monkeypatch):
    """Its tokens are really sampled. A random model writes no calls, so most turns are read as one."""

    def read_reply(self, ids, before, schemas, finished):
        calls = [Call("look", {"key": sum(ids)})] if finished and sum(ids) % 5 else []
        return {"role": "assistant", "content": str(ids)}, calls

    monkeypatch.setattr(ToolChat, "read_reply", read_reply)

    def make(name, family=None, **settings):
        delays = random.Random(name)

        def look(key: int) -> str:
            """Look up.

            Args:
                key: What.
            """
            time.sleep(0.03 * delays.random())
            return "x" * (key % 7)

        tokenizer = byte_tokenizer()
        model = model_for(tokenizer)
        if family:
            sizes = {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer)}
            model = tiny_model(family, **sizes, max_position_embeddings=4096)
        model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(40)]
        run = {"max_steps": 4, "max_completion_length": 70, "per_device_train_batch_size": 16, "num_generations": 4}
        args = GRPOConfig(str(tmp_path / name), **SETTINGS | run | settings)
        return GRPOTrainer(model, Recorder(), args, [{"prompt": CHAT}] * 8, None, tokenizer, tools=[look])

    return make


@pytest.mark.parametrize(
    ("settings", "overlaps"),
    [
        ({}, True),
        ({"num_iterations": 3, "reward_workers": 2}, True),
        ({"use_vllm": True}, False),
        ({"bf16": True}, False),
    ],
)
def test_a_resumed_run_ends_on_the_same_bits(sampling_agent, tmp_path, settings, overlaps):
    whole = sampling_agent("whole", save_strategy="steps", save_steps=2, **settings)
    whole.train()
    resumed = sampling_agent("resumed", **settings)
    resumed.train(tmp_path / "whole" / "checkpoint-2")
    assert whole.state.log_history[0]["tools/call_frequency"] > 1
    assert (whole.fast_paths["Decoding during tool calls"] is None) == overlaps
    assert torch.equal(flat(resumed.model), flat(whole.model))


@pytest.mark.parametrize(
    "family",
    ["qwen3_5_moe_text", *(pytest.param(name, marks=pytest.mark.slow) for name in ("lfm2", "gemma4_text", "gpt_oss"))],
)
def test_newer_families_score_their_turns_as_they_sampled_them(sampling_agent, family):
    trainer = sampling_agent("run", family, max_steps=1, per_device_train_batch_size=8, draft_tokens=1)
    trainer.train()
    log = trainer.state.log_history[0]
    assert trainer.fast_paths["Rollout engine"] is trainer.fast_paths["Packing"] is None
    assert log["tools/call_frequency"] > 1
    assert log["sampling/sampling_logp_difference/max"] < 2e-4
    assert log.get("sampling/flipped_routes") == (0 if "Routing replay" in trainer.fast_paths else None)


@pytest.mark.parametrize("settings", [{"tool_workers": 0}, {"draft_tokens": 3}, {"cache_implementation": "dynamic"}])
def test_every_way_to_run_the_tools_trains_the_same(sampling_agent, settings):
    default, other = sampling_agent("default", max_steps=2), sampling_agent("other", max_steps=2, **settings)
    default.train()
    other.train()
    assert torch.equal(flat(other.model), flat(default.model))


def run_out_of_memory(trainer, when, then):
    """Once, in the first forward pass for which `when` holds."""

    def fail(*_):
        if when():
            hook.remove()
            then()
            raise torch.OutOfMemoryError

    hook = trainer.model.get_input_embeddings().register_forward_pre_hook(fail)


@pytest.mark.parametrize("workers", [None, 0])
@pytest.mark.parametrize("rounding_differs", [False, True])
def test_running_out_of_memory_runs_no_tool_and_no_reset_twice(build, caplog, rounding_differs, workers):
    made = []

    def change_the_first_tokens():
        for place in [place for place in trainer.drawn if place[1] == 0 and rounding_differs]:
            trainer.drawn[place] += 1

    scripts = [[call("bump", by=2), call("bump", by=3), "a"], ["b"]]
    trainer = build(scripts, environment_factory=lambda: made.append(Counter()) or made[-1], tool_workers=workers)
    run_out_of_memory(trainer, lambda: getattr(made[0], "total", 0) == 5, change_the_first_tokens)
    trainer.train()
    seen, tokenizer = trainer.seen[0], trainer.processing_class
    assert "ran out of memory" in caplog.text
    assert [(one.total, one.resets) for one in seen["environments"]] == [(5, 1), (0, 1)]
    whole = f"{scripts[0][0]}{END}\nt:2{END}\na:{scripts[0][1]}{END}"
    texts = [whole if rounding_differs else f"{whole}\nt:5{END}\na:a{END}", "b" + END]
    assert [tokenizer.decode(ids) for ids in seen["completion_ids"]] == texts
    assert results(trainer) == [["2"] if rounding_differs else ["2", "5"], []]
    assert ("is cut off" in caplog.text) == rounding_differs
    assert trainer.state.log_history[0]["completions/clipped_ratio"] == rounding_differs / 2


@pytest.mark.parametrize("fails", [False, True])
def test_a_call_in_flight_when_memory_runs_out_is_not_run_again(build, fails):
    started, answered, restarted, calls = threading.Event(), threading.Event(), threading.Event(), []

    def slow() -> object:
        """Outlast the first attempt."""
        calls.append("slow")
        started.set()
        waited = restarted.wait(20)
        return [{"type": "image"}] if fails else waited

    def fast() -> bool:
        """Let the row decode on once the other's call runs."""
        calls.append("fast")
        started.wait(20)
        answered.set()
        return True

    trainer = build([[call("slow"), "a"], [call("fast"), "b"]], tools=[slow, fast])
    run_out_of_memory(trainer, answered.is_set, lambda: threading.Timer(0.5, restarted.set).start())
    if fails:
        with pytest.raises(ValueError, match="takes only text"):
            trainer.train()
    else:
        trainer.train()
        assert results(trainer) == [["True"], ["True"]]
    assert sorted(calls) == ["fast", "slow"]

"""`stop_strings` in `generation_kwargs`. Both tokenizers have a token a letter, so these strings span tokens."""

import json
from pathlib import Path

import pytest
import torch
from agent_parts import add, builder, results  # noqa: F401
from command import DATA, command  # noqa: F401
from scripted import END, TEMPLATE, byte_tokenizer, call
from tiny import PROMPTS, STOP_IDS, Recorder, flat, make_tokenizer

STRINGS = [first + second for first in "bcdfgh" for second in "abcdefghijklmnopq"]
STOPPING = {"generation_kwargs": {"stop_strings": STRINGS}}


def up_to_a_string(ids):
    decode = make_tokenizer().decode
    ends = (end for end in range(len(ids) + 1) if decode(ids[:end]).endswith(tuple(STRINGS)))
    return ids[: next(ends, len(ids))]


def is_finished(ids):
    return ids[-1] in STOP_IDS or make_tokenizer().decode(ids).endswith(tuple(STRINGS))


@pytest.mark.parametrize("more", [{}, {"cache_implementation": "dynamic"}, {"eval_temperature": 0.5}])
def test_training_and_evaluation_end_at_a_string_and_count_as_terminated(make_trainer, more):
    def sampled(**settings):
        reward = Recorder()
        trainer = make_trainer(reward=reward, per_device_train_batch_size=16, **more, **settings)
        metrics = trainer.evaluate([{"prompt": prompt} for prompt in PROMPTS[:2]])
        trainer.train()
        clipped = metrics["eval_completions/clipped_ratio"], trainer.state.log_history[0]["completions/clipped_ratio"]
        return [call["completion_ids"] for call in reward.calls], clipped

    (plain, _), (stopped, clipped) = sampled(), sampled(**STOPPING)
    for whole, rows, share in zip(plain, stopped, clipped, strict=True):
        assert rows == list(map(up_to_a_string, whole)) != whole
        assert share == pytest.approx(1 - sum(map(is_finished, rows)) / len(rows))


def test_a_completion_that_ends_at_a_string_is_not_masked(build):
    def trained(masks):
        stopping = {"generation_kwargs": {"stop_strings": "</a>"}, "mask_truncated_completions": masks}
        trainer = build([["1</a>2"], ["345</a>6"]], reward=Recorder(lambda _, ids: len(ids)), **stopping)
        start = flat(trainer.model)
        trainer.train()
        assert [reply["content"] for [reply] in trainer.seen[0]["completions"]] == ["1</a>", "345</a>"]
        return flat(trainer.model) - start

    masked = trained(True)
    assert masked.any()
    assert torch.equal(masked, trained(False))


@pytest.mark.parametrize(("string", "rest"), [("</call>", ""), ("}}</", "call>")])
def test_a_call_that_ends_at_a_string_gets_the_templates_end_of_turn(build, string, rest):
    tokenizer, turn = byte_tokenizer(), call("add", a=1, b=2)
    encode = tokenizer.encode
    scripts = [[encode(turn.removesuffix(rest)), encode("3!!")], [encode("no" + string)]]
    trainer = build(scripts, tools=[add], generation_kwargs={"stop_strings": [string, "!!"]})
    trainer.train()
    seen, log = trainer.seen[0], trainer.state.log_history[0]
    assert seen["completion_ids"] == [encode(f"{turn}{END}\nt:3{END}\na:3!!"), encode("no" + string)]
    assert [[message["content"] for message in row] for row in seen["completions"]] == [
        ["", "3", "3!!"],
        ["no" + string],
    ]
    assert log["completions/max_length"] == len(turn) - len(rest) + len("3!!")
    assert log["completions/clipped_ratio"] == 0


def test_a_token_that_overhangs_the_string_is_not_written_twice(build):
    tokenizer = byte_tokenizer(TEMPLATE.replace("</call>", "</call>ok."))
    turn = call("add", a=1, b=2) + "ok"
    stopping = {"generation_kwargs": {"stop_strings": "</call>o"}}
    trainer = build([[tokenizer.encode(turn), "3"], ["b"]], tools=[add], tokenizer=tokenizer, **stopping)
    trainer.train()
    assert results(trainer) == [["3"], []]
    assert tokenizer.decode(trainer.seen[0]["completion_ids"][0]) == f"{turn}.{END}\nt:3{END}\na:3{END}"


def test_a_rollout_funcs_completion_is_finished_where_its_last_token_completes_a_string(make_trainer):
    def rollout(prompts, trainer):
        assert list(trainer.generation_config.stop_strings) == ["ab"]
        ids = [trainer.processing_class.encode(text) for text in ("cab", "abc", "abab", "b") * 2]
        return {"prompt_ids": [[5]] * 8, "completion_ids": ids, "logprobs": None}

    trainer = make_trainer(rollout_func=rollout, generation_kwargs={"stop_strings": "ab"})
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["completions/clipped_ratio"], log["completions/mean_terminated_length"]) == (0.5, 3.5)


def test_a_rollout_in_a_checkpoint_keeps_what_a_string_has_ended(make_trainer, tmp_path):
    settings = {**STOPPING, "mask_truncated_completions": True, "num_iterations": 2, "max_steps": 2, "use_cpu": True}
    whole = make_trainer(save_strategy="steps", save_steps=1, **settings)
    whole.train()
    resumed = make_trainer(output_dir=str(tmp_path / "again"), **settings)
    resumed.train(tmp_path / "run" / "checkpoint-1")
    assert torch.equal(flat(resumed.model), flat(whole.model))


def test_the_command_takes_strings_from_a_flag_and_from_yaml(grpokit):
    Path("stopped.py").write_text(
        "def reward(completions):\n"
        "    with open('texts.txt', 'a') as file:\n"
        "        file.writelines(text + '\\n' for text in completions)\n"
        "    return [len(text) for text in completions]\n"
    )
    Path("run.yaml").write_text(f"generation_kwargs:\n  stop_strings: [{', '.join(STRINGS)}]\n")
    flag = "--generation_kwargs " + json.dumps(STOPPING["generation_kwargs"], separators=(",", ":"))
    for name, flags in [("train", f"--output_dir run {flag}"), ("eval", "--config run.yaml --eval_top_k 25")]:
        status, _, err = grpokit(f"{DATA} --reward_funcs stopped.py:reward {flags}", name)
        assert status == 0, err
        texts = Path("texts.txt").read_text().splitlines()
        assert any(text.endswith(tuple(STRINGS)) for text in texts)
        assert not any(string in text[:-1] for text in texts for string in STRINGS)
        Path("texts.txt").unlink()

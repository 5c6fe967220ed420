"""`grpokit check` and `grpokit eval`."""

import json
import re
from pathlib import Path

import pytest
from command import DATA, command  # noqa: F401
from tiny import make_model, make_tokenizer

DIGITS = f"{DATA} --reward_funcs rewards.py:digits"
MORE_REWARDS = """
def constant(completions):
    return [0.0] * len(completions)

calls = []

def lucky(completions):
    calls.append(1)
    return [float(len(calls) == 1 and i == 0) for i in range(len(completions))]
"""


def test_check_describes_a_run_and_leaves_nothing_behind(grpokit):
    status, out, err = grpokit(f"{DIGITS} answer_reward --as_chat --output_dir run --dynamic_sampling", "check")
    assert status == 0, err
    for line in (
        r"\| .:1 \+ 1\?<turn>a:",
        r"64 completions: mean [\d.]+, from \d to 6",
        r"\d+% are cut off at max_completion_length=6",
        r"digits: mean [\d.]+, from 0 to \d, deviation [\d.]+, varies in 8 groups",
        r"8 of 8 groups \(100%\) carry signal",
        "Rollout engine: on",
        "Packing: on",
        r"Memory plan: .* tokens a pass",
        r"Expected time: [\d.]+ s a step, and 0:00:\d\d for 2 steps",
        "This run can learn",
    ):
        assert re.search(line, out), out
    assert sorted(path.name for path in Path().iterdir() if path.name != "__pycache__") == [
        "rewards.py",
        "seen.jsonl",
        "sums.jsonl",
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{DATA} --reward_funcs more.py:constant", "In each of 32 groups all completions got the same reward"),
        (f"{DATA} --reward_funcs more.py:lucky", "only 1 of 32 groups"),
        (f"{DIGITS} --learning_rate 0", "--learning_rate is 0"),
        (f'{DIGITS} --mask_truncated_completions --generation_kwargs {{"min_new_tokens":6}}', "leaves nothing"),
    ],
)
def test_check_fails_a_run_that_could_not_learn(grpokit, flags, cause):
    Path("more.py").write_text(MORE_REWARDS)
    status, out, err = grpokit(flags, "check")
    assert status == 1, err
    assert re.search(f"This run could not learn.*{cause}", out)


def test_check_says_why_a_fast_path_is_off_and_refuses_what_train_would(grpokit):
    make_model("bloom").save_pretrained("bloom")
    make_tokenizer().save_pretrained("bloom")
    _, out, _ = grpokit(f"{DIGITS} --model_name_or_path bloom", "check")
    assert re.search(r"Packing: off \(.*'bloom'.*Rollout engine: off \(.*'bloom'", out, re.DOTALL)
    status, _, err = grpokit(f"{DIGITS} --output_dir bloom", "check")
    assert (status, "already holds a run" in err) == (2, True)


@pytest.mark.parametrize("kind", ["", "--use_peft"])
def test_eval_of_a_saved_run_repeats_its_last_evaluation(grpokit, kind):
    flags = f"{DIGITS} answer_reward --pass_threshold 2 --eval_dataset_name sums.jsonl --output_dir run {kind}"
    assert grpokit(f"{flags} --eval_strategy steps --eval_steps 2 --learning_rate 0.1")[0] == 0
    [during] = [
        log for log in json.loads(Path("run/trainer_state.json").read_text())["log_history"] if "eval_reward" in log
    ]
    files = sorted(Path("run").rglob("*"))

    status, out, err = grpokit(f"{flags} --model_name_or_path run --results after.json", "eval")
    assert status == 0, err
    after = json.loads(Path("after.json").read_text())
    for name in ("eval_reward", "eval_pass@1", "eval_pass@8/ci_low", "eval_maj@8"):
        assert after["metrics"][name] == during[name]
    assert re.search(rf"eval_pass@1 +{during['eval_pass@1']:.1%} +95% interval", out)
    assert [(group["prompt"], len(group["completions"])) for group in after["groups"]] == [("1 + 1?", 8), ("2 + 2?", 8)]

    _, _, err = grpokit(f"{flags} --results before.json", "eval")
    assert "add --model_name_or_path run" in err
    assert json.loads(Path("before.json").read_text())["groups"] != after["groups"]
    assert sorted(Path("run").rglob("*")) == files
    status, _, err = grpokit(f"{flags} --results after.json", "eval")
    assert (status, "after.json exists" in err) == (2, True)


def test_eval_asks_which_reward_means_correct(grpokit):
    Path("more.py").write_text(MORE_REWARDS)
    flags = f"{DIGITS} more.py:constant --eval_dataset_name sums.jsonl"
    status, out, err = grpokit(flags, "eval")
    assert status == 0, err
    assert "eval_pass@" not in out
    assert "--pass_reward (digits, constant)" in out
    assert re.search(
        r"when constant reaches 1.\neval_pass@1 +0.0%", grpokit(f"{flags} --pass_reward constant", "eval")[1]
    )


def test_eval_takes_any_group_size_and_says_what_it_measured(grpokit):
    Path("more.py").write_text("def first(prompts):\n    return [1 if text[0] == '1' else None for text in prompts]")
    status, out, err = grpokit(f"{DATA} --reward_funcs more.py:first --num_generations 3 --max_memory_gib 1e-4", "eval")
    assert status == 0, err
    assert re.search(r"eval_pass@3 +100.0%.*\n1 of 2 prompts are left out", out)
    assert "sums.jsonl may be what the model was trained on" in err

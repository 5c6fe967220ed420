"""Tools and environments that the command's flags name."""

import sys
from pathlib import Path

import pytest
from command import command  # noqa: F401
from scripted import byte_tokenizer, call, dictate, model_for

AGENT = '''
def double(n: int) -> int:
    """Double.

    Args:
        n: What.
    """
    return 2 * n

TOOLS = [double]

class Game:
    def __init__(self):
        print("made a game")

    def reset(self, **row):
        self.moves = 0
        return "play"

    def move(self) -> str:
        """Move."""
        self.moves += 1
        return "moved"

    def get_reward(self):
        return self.moves

    def close(self):
        print("closed a game")

class Flaky(Game):
    resets = 0

    def reset(self, **row):
        Flaky.resets += 1
        if Flaky.resets <= 3:
            raise ConnectionError("no game")
        return super().reset()

    def get_reward(self):
        return 0
'''


@pytest.fixture
def run(grpokit, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained("agent")
    model_for(tokenizer).save_pretrained("agent")
    Path("agent.py").write_text(AGENT)
    Path("agent.yaml").write_text("environment_factory: agent.py:Game\ntools: [agent.py:double]\n")
    dictate(monkeypatch, tokenizer, [[call("move"), call("double", n=21), "done"], ["no"]])
    base = "--model_name_or_path agent --use_cpu --num_generations 2 --max_completion_length 200 --output_dir run"
    return lambda flags, verb: grpokit(f"{base} --per_device_train_batch_size 4 {flags}", verb)


def test_an_environment_needs_no_dataset_and_check_shows_an_episode(run):
    status, out, err = run("--config agent.yaml", "check")
    assert status == 0, err
    lines = ["[assistant] move({})", "[tool] move", "moved", '[assistant] double({"n": 21})', "[tool] double", "42"]
    assert "\n  | ".join(["One whole episode", *lines, "[assistant] done"]) in out
    assert out.count("closed a game") == out.count("made a game") > 0
    status, out, err = run("--config agent.yaml", "eval")
    assert status == 0, err
    assert "eval_pass@1     50.0%" in out
    assert run("--config agent.yaml --eval_strategy steps --eval_steps 2", "train")[0] == 0
    assert Path("run/model.safetensors").exists()


@pytest.mark.slow
def test_what_is_left_out_is_not_blamed_on_the_reward(run):
    flags = "--environment_factory agent.py:Flaky --max_retries 0"
    status, out, err = run(flags, "check")
    assert status == 1, err
    assert "3 completions are left out. The environment's reset raised ConnectionError: no game" in out
    assert "None for" not in out
    assert "of a group\n  play\n    reward 0: " in out
    sys.modules["grpokit_reward_agent"].Flaky.resets = 0
    assert "2 of 32 prompts are left out: a reward or an environment failed on 4.7%" in run(flags, "eval")[1]


def test_tools_make_chats_of_a_files_prompts(run):
    Path("a.csv").write_text("prompt\none\ntwo\n")
    status, _, err = run("--tools agent.py:TOOLS --dataset_name a.csv --reward_funcs rewards.py:digits", "train")
    assert status == 0, err
    assert '{"role": "user", "content": "one"}' in Path("seen.jsonl").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tools agent.py", "Write file.py:name"),
        ("--tools absent.py:double", "The tool file 'absent.py' does not exist"),
        ("--environment_factory agent.py:Gaem", "Did you mean Game?"),
        ("--tools agent.py:Game", "not a Python function"),
    ],
)
def test_a_wrong_name_is_explained(run, flags, message):
    status, _, err = run(flags, "train")
    assert status == 2
    assert message in err

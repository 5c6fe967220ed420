"""Tools, an environment and a trainer for the tests of agents."""

import pytest
from scripted import SETTINGS, byte_tokenizer, dictate, model_for
from tiny import Recorder

from grpokit import GRPOConfig, GRPOTrainer

CHAT = [{"role": "user", "content": "go"}]


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def echo(text: str) -> str:
    """Repeat.

    Args:
        text: What.
    """
    return text


class Counter:
    def reset(self, **row):
        self.row, self.total = row, 0
        self.resets = getattr(self, "resets", 0) + 1
        return row.get("hint")

    def bump(self, by: int) -> int:
        """Count up.

        Args:
            by: How far.
        """
        self.total += by
        return self.total

    def get_reward(self):
        return self.total


@pytest.fixture(name="build")
def builder(tmp_path, monkeypatch):
    """A trainer whose model says what the scripts dictate."""

    def make(scripts=(["a"], ["b"]), rows=({"prompt": CHAT},), tokenizer=None, **settings):
        tokenizer = tokenizer or byte_tokenizer()
        agent = {name: settings.pop(name) for name in ("tools", "environment_factory") if name in settings}
        sizes = {"num_generations": len(scripts), "per_device_train_batch_size": len(scripts)}
        defaults = {**SETTINGS, **sizes, "max_completion_length": 250}
        reward = settings.pop("reward", Recorder())
        args = GRPOConfig(str(tmp_path / settings.pop("output_dir", "")), **defaults | settings)
        model = model_for(tokenizer)
        trainer = GRPOTrainer(model, reward, args, rows and list(rows), None, tokenizer, **agent)
        trainer.drawn, trainer.seen = dictate(monkeypatch, tokenizer, scripts), getattr(reward, "calls", None)
        return trainer

    return make


def results(trainer):
    completions = trainer.seen[-1]["completions"]
    return [[message["content"] for message in messages if message["role"] == "tool"] for messages in completions]

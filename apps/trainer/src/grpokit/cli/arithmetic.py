"""The task that `grpokit train` runs when given no dataset: small sums, learnt in minutes on a laptop."""

import random
from typing import Any

from grpokit.data.files.columns import Record

HELD_OUT = 100

_SETTINGS: dict[str, object] = {
    "max_steps": 25,
    "learning_rate": 2e-5,
    "per_device_train_batch_size": 32,
    "max_completion_length": 16,
    "logging_steps": 5,
}


def settings(given: dict[str, object]) -> dict[str, Any]:
    """The task's own settings, each giving way to a flag."""
    defaults = dict(_SETTINGS)
    if "num_train_epochs" in given:
        del defaults["max_steps"]
    if not any(name.startswith("save_") for name in given):
        defaults["save_strategy"] = "no"
    return defaults | given


def problems() -> tuple[list[Record], list[Record]]:
    """Training and held-out rows. No held-out sum is trained on, in either order of its terms."""
    pairs = [(a, b) for a in range(30) for b in range(a, 30)]
    chance = random.Random(0)
    chance.shuffle(pairs)
    held_out = [pair if chance.random() < 0.5 else pair[::-1] for pair in pairs[:HELD_OUT]]
    training = sorted({order for pair in pairs[HELD_OUT:] for order in (pair, pair[::-1])})
    return [_row(*pair) for pair in training], [_row(*pair) for pair in held_out]


def _row(a: int, b: int) -> Record:
    return {"prompt": f"What is {a} + {b}?", "answer": str(a + b)}

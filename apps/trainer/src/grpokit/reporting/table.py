"""A run's logs as lines for people: a few figures in columns. The run log and the trackers get the rest."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from transformers import TrainerState

from grpokit.escaping import escaped
from grpokit.metrics.rollout import is_built_in

Logs = Mapping[str, float]

_HEADING_EVERY = 20  # rows
_MOST_REWARDS = 3  # that get a column each
_WIDTH = 7
_NAME_WIDTH = 14


@dataclass(frozen=True)
class _Column:
    title: str
    key: str
    spec: str

    def cell(self, logs: Logs) -> str:
        """Blank in a step that reused its rollout."""
        return format(logs[self.key], self.spec) if self.key in logs else ""


class LogTable:
    def __init__(self, reward_names: Sequence[str], has_kl: bool) -> None:
        self._reward_names = reward_names
        self._columns = [_Column("reward", "reward", ".3f")]
        if 1 < len(reward_names) <= _MOST_REWARDS:
            self._columns += [_Column(_title(name), f"rewards/{name}/mean", ".3f") for name in reward_names]
        self._columns += [
            _Column("no signal", "frac_reward_zero_std", ".0%"),
            _Column("length", "completions/mean_length", ".0f"),
            _Column("cut off", "completions/clipped_ratio", ".0%"),
            _Column("entropy", "entropy", ".3f"),
        ]
        if has_kl:
            self._columns.append(_Column("kl", "kl", ".2g"))
        self._columns += [_Column("grad norm", "grad_norm", ".3g"), _Column("s/step", "step_time", ".2f")]
        self.start(step=0)

    def start(self, step: int) -> None:
        self._first_step = step
        self._started = time.monotonic()
        self._rows = 0

    def lines(self, logs: Logs, state: TrainerState) -> list[str]:
        if "loss" in logs:
            return self._step(logs, state)
        if "train_runtime" in logs:
            steps = state.global_step - self._first_step
            return [f"Trained {steps:,} steps in {_duration(logs['train_runtime'])}."]
        prefix = next((key.removesuffix("scored_prompts") for key in logs if key.endswith("scored_prompts")), None)
        if prefix:
            return self._evaluation(logs, prefix, state.global_step)
        return _listed({name: value for name, value in logs.items() if name != "epoch"})

    def _step(self, logs: Logs, state: TrainerState) -> list[str]:
        pace = (time.monotonic() - self._started) / max(1, state.global_step - self._first_step)
        left = _duration(pace * (state.max_steps - state.global_step))
        titles = ["step".rjust(2 * len(str(state.max_steps)) + 1), *(one.title for one in self._columns), "time left"]
        cells = [f"{state.global_step}/{state.max_steps}", *(one.cell(logs) for one in self._columns), left]
        rows = [titles, cells] if self._rows % _HEADING_EVERY == 0 else [cells]
        self._rows += 1
        widths = [max(_WIDTH, len(title)) for title in titles]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return lines + _listed(self._users_own(logs))

    def _evaluation(self, logs: Logs, prefix: str, step: int) -> list[str]:
        logs = {key.removeprefix(prefix): value for key, value in logs.items()}
        figures = []
        if "reward" in logs:
            figures.append(f"reward {logs['reward']:.3f}")
        if "pass@1" in logs:
            figures.append(f"pass@1 {logs['pass@1']:.1%} ({logs['pass@1/ci_low']:.1%} to {logs['pass@1/ci_high']:.1%})")
        if "completions/mean_length" in logs:
            figures.append(f"length {logs['completions/mean_length']:.0f}")
            figures.append(f"cut off {logs['completions/clipped_ratio']:.0%}")
        if logs.get("frac_left_out"):
            figures.append(f"left out {logs['frac_left_out']:.0%}")
        own = {
            name: value
            for name, value in self._users_own(logs).items()
            if not re.match(r"(pass|maj)@|scored_prompts$|runtime$|.*_per_second$|model_preparation_time$", name)
        }
        return [escaped(f"{prefix.removesuffix('_')} at step {step}: {', '.join(figures)}"), *_listed(own)]

    def _users_own(self, logs: Logs) -> Logs:
        """What rewards and `compute_metrics` have logged."""
        return {name: value for name, value in logs.items() if not is_built_in(name, self._reward_names)}


def _listed(logs: Logs) -> list[str]:
    if not logs:
        return []
    pairs = [f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in logs.items()]
    return [escaped(f"    {' '.join(pairs)}")]


def _title(name: str) -> str:
    return escaped(name.removesuffix("_reward"))[:_NAME_WIDTH]


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))

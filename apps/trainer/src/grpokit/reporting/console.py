"""What a run shows in the terminal."""

import re
from collections.abc import Mapping
from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.escaping import escaped, shortened
from grpokit.records import Messages

# Logged, but too many to read as they scroll by.
_UNPRINTED = re.compile(
    r"profiling/|clip_ratio/|sampling/(?!kept|disc)|/ci_|total_flos|skipped|rewards/.*/std|completions/(min|max|mean_term)"
)


class ProgressBar(ProgressCallback):
    """The Trainer's bar with the latest reward and speed beside it."""

    def __init__(self, latest: Mapping[str, float]) -> None:
        super().__init__()
        self._latest = latest

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.training_bar is not None:
            shown = {"reward": ("reward", ".3f"), "tokens/s": ("tokens_per_second", ",.0f")}
            values = {
                label: format(self._latest[key], spec) for label, (key, spec) in shown.items() if key in self._latest
            }
            self.training_bar.set_postfix(values, refresh=False)
        super().on_step_end(args, state, control, **kwargs)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **_: Any
    ) -> None:
        _print_log(state, logs)


class LogPrinter(PrinterCallback):
    """The same lines without a bar."""

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **_: Any
    ) -> None:
        _print_log(state, logs)


def one_line(content: str | Messages, width: int = 200) -> str:
    """Text, or a chat's last message, made safe for a terminal: a model can write escape codes."""
    text = content if isinstance(content, str) else str(content[-1].get("content"))
    return escaped(shortened(text, width, gap=" "))


def _print_log(state: TrainerState, logs: Mapping[str, Any]) -> None:
    if state.is_world_process_zero:
        shown = {name: value for name, value in logs.items() if not _UNPRINTED.search(name)}
        fields = [
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}" for name, value in shown.items()
        ]
        tqdm.write(escaped(f"step {state.global_step}: {' '.join(fields)}"))

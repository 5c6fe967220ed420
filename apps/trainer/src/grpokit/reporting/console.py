"""What a run shows in the terminal."""

from collections.abc import Mapping

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.data.images.messages import flat_text
from grpokit.escaping import escaped, shortened
from grpokit.records import Messages
from grpokit.reporting.table import Logs, LogTable
from grpokit.reporting.turns import turns


class LogPrinter(PrinterCallback):
    def __init__(self, table: LogTable) -> None:
        self._table = table

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._table.start(state.global_step)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Logs | None = None,
        **_: object,
    ) -> None:
        if state.is_world_process_zero:
            for line in self._table.lines(logs or {}, state):
                tqdm.write(line)


class ProgressBar(ProgressCallback):
    """The same lines above the Trainer's bar, with the latest reward and speed beside it."""

    def __init__(self, table: LogTable, latest: Mapping[str, float]) -> None:
        super().__init__()
        self._printer = LogPrinter(table)
        self._latest = latest

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._printer.on_train_begin(args, state, control)
        super().on_train_begin(args, state, control)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.training_bar is not None and {"reward", "tokens_per_second"} <= self._latest.keys():
            figures = f"reward {self._latest['reward']:.3f}, {self._latest['tokens_per_second']:,.0f} tokens/s"
            self.training_bar.set_postfix_str(figures, refresh=False)
        super().on_step_end(args, state, control)

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Logs | None = None,
        **_: object,
    ) -> None:
        self._printer.on_log(args, state, control, logs)


def every_turn(content: str | Messages, width: int = 200) -> list[str]:
    return [one_line(text, width) for text in turns(content)]


def one_line(content: str | Messages, width: int = 200) -> str:
    """Text, or a chat's last message, escaped for a terminal: a model can write escape codes."""
    text = content if isinstance(content, str) else flat_text(content[-1].get("content"))
    return escaped(shortened(text, width, gap=" "))

"""Keep the log that `grpokit report` reads, and write the page when training ends. No fault here stops a run."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.config import GRPOConfig
from grpokit.escaping import escaped
from grpokit.records import ScoredGroup, StepReport
from grpokit.reporting.html import log, page, samples
from grpokit.reporting.html.log import Record
from grpokit.reporting.listening import listening
from grpokit.reporting.memory_use import GIB, memory_held, memory_in_use
from grpokit_profiling import Profiler

logger = logging.getLogger("grpokit")

_WARNINGS = 200
_WARNING_CHARACTERS = 2000


class RunLog(TrainerCallback):
    def __init__(
        self, args: GRPOConfig, reward_names: Sequence[str], profiler: Profiler, early_warnings: Sequence[str] = ()
    ) -> None:
        self._args = args
        self._reward_names = reward_names
        self._profiler = profiler
        self._early = early_warnings
        self._per_step: set[str] = set()
        self._warnings: list[str] = []
        self._reset(step=0)

    def _reset(self, step: int) -> None:
        self._path: Path | None = None  # None outside a run, and if the log could not be started
        self._step = step
        self._next_sample = 0
        self._next_memory = 0
        self._unsampled: tuple[Sequence[ScoredGroup], int] | None = None  # the latest rollout, unless it is in the log
        self._torn = False  # whether the log's last line may be unfinished
        self._complained = False

    @staticmethod
    @contextmanager
    def early_warnings() -> Iterator[list[str]]:
        """Collect the warnings of a block, for the constructor."""
        messages: list[str] = []
        with listening(messages.append):
            yield messages

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around `train`."""
        self._warnings = []
        self._step = 0
        try:
            with listening(self._add_warning):
                yield
        finally:
            self._end(finished=False)

    @property
    def report_path(self) -> Path:
        return self._folder / (page.PRIVATE_NAME if self._args.push_to_hub else page.NAME)

    def add_step(self, report: StepReport, state: TrainerState, metrics: Mapping[str, float]) -> None:
        """Call it before `state.global_step` counts the step."""
        if self._path is None:
            return
        step = state.global_step + 1
        self._step = step
        with self._never_failing():
            self._per_step.update(metrics)
            values = log.numbers({**metrics, **memory_in_use(self._args.device)})
            self._append({"kind": "step", "step": step, "values": values})
            if report.groups and step >= self._next_sample:
                self._next_sample = samples.next_sample(step)
                self._unsampled = None
                self._append(samples.sample(report.groups, self._reward_names, step, self._args.log_multimodal))
            elif report.groups:
                self._unsampled = report.groups, step

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._reset(state.global_step)
        with self._never_failing():
            path = self._folder / log.NAME
            earlier = []
            for stale in (self._folder / page.NAME, self._folder / page.PRIVATE_NAME):
                if page.is_report(stale):
                    stale.unlink()
            if state.global_step:
                with suppress(OSError, ValueError):  # The checkpoint's history stands in.
                    earlier = log.read(path).records
                earlier = log.up_to_checkpoint(earlier, state.global_step, state.log_history)
                sampled = [record["step"] for record in earlier if record["kind"] == "groups"]
                self._next_sample = samples.next_sample(max(sampled, default=0))
            else:
                path.unlink(missing_ok=True)  # Even if the new log cannot be written, this one is another run's.
            header = _header(self._args, state, kwargs.get("model"))
            warnings = [self._warning(text) for text in [*self._early, *self._warnings][:_WARNINGS]]
            self._folder.mkdir(parents=True, exist_ok=True)
            with log.replacing(path) as file:
                file.write(log.encode([header, *earlier, *warnings]))
            self._path = path

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Gradients and the optimizer's state both exist now."""
        if self._path is not None and self._step >= self._next_memory:
            self._next_memory = 2 * self._step
            with self._never_failing():
                held = memory_held(kwargs["model"], kwargs["optimizer"])
                self._append({"kind": "memory", "step": self._step, "values": log.numbers(held)})

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        # Not `logs`, which other callbacks may have changed: a resumed run compares this with the history.
        with self._never_failing():
            for record in log.from_history(state.log_history[-1:]):
                values = {name: value for name, value in record["values"].items() if name not in self._per_step}
                self._append({**record, "values": values})

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        path = self._path
        self._end(finished=True)
        if path is not None:
            try:
                page.write([path], self.report_path)
            except Exception as error:
                logger.warning("The report was not written; `grpokit report` can try again. %s", escaped(str(error)))

    @property
    def _folder(self) -> Path:
        return Path(self._args.output_dir or ".")

    def _end(self, finished: bool) -> None:
        if self._path is None:
            return
        with self._never_failing():
            if self._unsampled:
                groups, step = self._unsampled
                self._append(samples.sample(groups, self._reward_names, step, self._args.log_multimodal))
            peaks = {f"peak in {name}": size / GIB for name, size in self._profiler.peak_memory().items()}
            self._append({"kind": "memory", "step": self._step, "values": log.numbers(peaks)})
            self._append({"kind": "end", "step": self._step, "finished": finished, "spans": self._profiler.summary()})
        self._path = None
        self._unsampled = None

    def _add_warning(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < _WARNINGS:
            self._warnings.append(text)
            with self._never_failing():
                self._append(self._warning(text))

    def _warning(self, text: str) -> Record:
        return {"kind": "warning", "step": self._step, "text": text[:_WARNING_CHARACTERS]}

    def _append(self, record: Record) -> None:
        if self._path is not None:
            line = log.encode([record])
            if self._torn:
                line = b"\n" + line
            self._torn = True  # until the whole line is known to be there
            with self._path.open("ab") as file:
                file.write(line)
            self._torn = False

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._complained:
                self._complained = True
                logger.warning(
                    "The run's log could not be written, so its report is incomplete: %s", escaped(str(error))
                )


def _header(args: GRPOConfig, state: TrainerState, model: object) -> Record:
    """It lists the plain settings that are not at their defaults, except those that can hold a secret."""
    settings = {}
    for item in fields(args):
        value = getattr(args, item.name, None)
        if isinstance(value, Enum):
            value = value.value
        plain = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
        if plain and value != item.default and item.init and not item.name.endswith(("_token", "_url")):
            settings[item.name] = value
    name = str(getattr(model, "name_or_path", None) or type(model).__name__)
    return {"format": log.FORMAT, "model": name, "max_steps": int(state.max_steps), "settings": settings}

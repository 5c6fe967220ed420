"""Keep the log that `grpokit report` reads, and write the page when training ends. No fault here stops a run."""

import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from enum import Enum
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.config import GRPOConfig
from grpokit.escaping import escaped
from grpokit.records import ScoredGroup, StepReport
from grpokit.reporting.html import log, page, samples
from grpokit.reporting.html.log import Record
from grpokit_profiling import Profiler

logger = logging.getLogger("grpokit")

_WARNINGS, _WARNING_CHARACTERS = 200, 2000
_GIB = 2**30


class RunLog(TrainerCallback):
    def __init__(
        self, args: GRPOConfig, reward_names: Sequence[str], profiler: Profiler, early_warnings: Sequence[str] = ()
    ) -> None:
        self._args, self._reward_names, self._profiler, self._early = args, reward_names, profiler, early_warnings
        self._path: Path | None = None  # None outside a run, and if the log could not be started
        self._step = self._next_sample = self._next_memory = 0
        self._unsampled: tuple[Sequence[ScoredGroup], int] | None = None  # the latest rollout, unless it is in the log
        self._per_step: set[str] = set()
        self._warnings: list[str] = []
        self._torn = self._complained = False

    @staticmethod
    @contextmanager
    def early_warnings() -> Iterator[list[str]]:
        """Collect the warnings of a block, for the constructor."""
        messages: list[str] = []
        with _listening(messages.append):
            yield messages

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around `train`."""
        self._warnings, self._step = [], 0
        try:
            with _listening(self._add_warning):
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
        self._step = step = state.global_step + 1
        with self._never_failing():
            self._per_step.update(metrics)
            values = log.numbers({**metrics, **_memory_in_use(self._args.device)})
            self._append({"kind": "step", "step": step, "values": values})
            if report.groups and step >= self._next_sample:
                self._next_sample, self._unsampled = samples.next_sample(step), None
                self._append(samples.sample(report.groups, self._reward_names, step))
            elif report.groups:
                self._unsampled = report.groups, step

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._path, self._unsampled, self._torn, self._complained = None, None, False, False
        self._step, self._next_sample, self._next_memory = state.global_step, 0, 0
        with self._never_failing():
            path, earlier = self._folder / log.NAME, []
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
                held = _memory_held(kwargs["model"], kwargs["optimizer"])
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
                self._append(samples.sample(self._unsampled[0], self._reward_names, self._unsampled[1]))
            peaks = {f"peak in {name}": size / _GIB for name, size in self._profiler.peak_memory().items()}
            self._append({"kind": "memory", "step": self._step, "values": log.numbers(peaks)})
            self._append({"kind": "end", "step": self._step, "finished": finished, "spans": self._profiler.summary()})
        self._path = self._unsampled = None

    def _add_warning(self, text: str) -> None:
        if text not in self._warnings and len(self._warnings) < _WARNINGS:
            self._warnings.append(text)
            with self._never_failing():
                self._append(self._warning(text))

    def _warning(self, text: str) -> Record:
        return {"kind": "warning", "step": self._step, "text": text[:_WARNING_CHARACTERS]}

    def _append(self, record: Record) -> None:
        if self._path is not None:
            line = b"\n" * self._torn + log.encode([record])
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


class _Listener(logging.Handler):
    def __init__(self, receive: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._receive = receive

    def emit(self, record: logging.LogRecord) -> None:
        # logging prints a warning by itself only while it finds no handler, and now it finds this one.
        handlers = list(_handlers(logging.getLogger(record.name)))
        if logging.lastResort and handlers[:1] == [self] and all(isinstance(one, _Listener) for one in handlers):
            logging.lastResort.handle(record)
        self._receive(record.getMessage())


def _handlers(source: logging.Logger | None) -> Iterator[logging.Handler]:
    while source is not None:
        yield from source.handlers
        source = source.parent if source.propagate else None


@contextmanager
def _listening(receive: Callable[[str], None]) -> Iterator[None]:
    logger.addHandler(listener := _Listener(receive))
    try:
        yield
    finally:
        logger.removeHandler(listener)


def _header(args: GRPOConfig, state: TrainerState, model: Any) -> Record:
    """With the plain settings that are not at their defaults, but for those that can hold a secret."""
    settings = {}
    for item in fields(args):
        value = getattr(args, item.name, None)
        value = value.value if isinstance(value, Enum) else value
        plain = isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))
        if plain and value != item.default and item.init and not item.name.endswith(("_token", "_url")):
            settings[item.name] = value
    name = str(getattr(model, "name_or_path", None) or type(model).__name__)
    return {"format": log.FORMAT, "model": name, "max_steps": int(state.max_steps), "settings": settings}


def _memory_in_use(device: torch.device) -> dict[str, float]:
    """GiB. The allocator's counters live on the host, so reading them waits for nothing."""
    used = {"memory/process": psutil.Process().memory_info().rss}
    if sys.platform != "win32":
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        used["memory/process_peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if device.type == "cuda":
        counters = torch.cuda.memory_stats(device)
        used["memory/gpu_allocated"] = counters["allocated_bytes.all.current"]
        used["memory/gpu_reserved"] = counters["reserved_bytes.all.current"]
        used["memory/gpu_peak"] = counters["allocated_bytes.all.peak"]
    return {name: size / _GIB for name, size in used.items()}


def _memory_held(model: torch.nn.Module, optimizer: Any) -> dict[str, float]:
    weights = list(model.parameters())
    states = (value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values())
    return {"weights": _gib(weights), "gradients": _gib(one.grad for one in weights), "optimizer": _gib(states)}


def _gib(values: Iterable[Any]) -> float:
    """Of a sharded tensor, this process's part."""
    tensors = (getattr(value, "_local_tensor", value) for value in values if isinstance(value, torch.Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) / _GIB

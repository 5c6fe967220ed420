"""All that watches a run: the Trainer's log, the run log, the console, and the warnings about its health."""

from collections.abc import Sequence
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerState

from grpokit.config import GRPOConfig
from grpokit.metrics.health import Health
from grpokit.records import StepReport
from grpokit.reporting.console import LogPrinter, ProgressBar
from grpokit.reporting.journal import Journal
from grpokit.reporting.runlog import RunLog
from grpokit.reporting.table import LogTable
from grpokit_profiling import Profiler
from grpokit_rewards import Rewards


class Observers:
    def __init__(self, args: GRPOConfig, rewards: Rewards, profiler: Profiler, early_warnings: Sequence[str]) -> None:
        self._args = args
        self._rewards = rewards
        self.journal = Journal(args, rewards.names, profiler)
        self.runlog = RunLog(args, rewards.names, profiler, early_warnings)
        self.start_run()

    def attach(self, trainer: Trainer) -> None:
        if trainer.is_world_process_zero():
            trainer.add_callback(self.runlog)
        table = LogTable(self._rewards.names, has_kl=bool(self._args.beta))
        if self._args.disable_tqdm:
            trainer.remove_callback(PrinterCallback)
            trainer.add_callback(LogPrinter(table))
        else:
            trainer.remove_callback(ProgressCallback)
            trainer.add_callback(ProgressBar(table, self.journal.latest))

    def start_run(self) -> None:
        self._health = Health(self._args, self._rewards.names, self._rewards.weights)

    def add_step(self, report: StepReport, state: TrainerState, optimizer: Any, *, skipped: bool, zero: bool) -> None:
        """`skipped` says that the gradient was not finite, and `zero` that it is all zero."""
        self.runlog.add_step(report, state, self.journal.add_step(report, state, skipped))
        self._health.check(report, state, optimizer, zero)

"""A `transformers.Trainer` that loses no finished step: not to a crash, a signal, an error or another run."""

import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from tqdm.auto import tqdm

from grpokit.checkpoint import folders
from grpokit.checkpoint import resume as resuming
from grpokit.checkpoint.signals import StopSignals
from grpokit.distributed import restarts
from grpokit.hf.callbacks import OnTrainBegin
from grpokit.hf.overrides import ParallelTrainer

_EVALUATION_DUE = "grpokit_evaluation_due"


class DurableTrainer(ParallelTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._signals = StopSignals()
        self._saved_step: int | None = None  # None outside `train`
        self._staging: Path | None = None
        self._saved_model = False  # whether a model in the output folder is this trainer's own
        self._between_steps = True  # whether weights, optimizer and pipeline all belong to one finished step
        self._evaluation_due = self._may_stop = False

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        self._saved_model |= Path(output_dir or self._run_folder) == self._run_folder

    def _save_state(self, folder: Path) -> None:
        """Add a subclass's files to a checkpoint."""
        raise NotImplementedError

    @property
    def _run_folder(self) -> Path:
        return Path(self.args.output_dir or ".")

    def _check_output(self, checkpoint: Path | None) -> None:
        if not self.args.overwrite_output_dir:
            self._ranks.on_main(lambda: folders.check_free(self._run_folder, checkpoint, own_model=self._saved_model))

    @contextmanager
    def _running(self, checkpoint: Path | None) -> Iterator[None]:
        """Around `train`: if it fails or is told to stop, the last finished step is saved."""
        if self.args.overwrite_output_dir and not folders.continues(self._run_folder, checkpoint):
            self._ranks.on_main(lambda: [*map(folders.remove, folders.listed(self._run_folder).values())])
        self._saved_step = resuming.step_of(checkpoint) if checkpoint else 0
        self._between_steps, self._evaluation_due = False, bool(checkpoint and (checkpoint / _EVALUATION_DUE).exists())
        if checkpoint:
            self._say(f"Resuming from {checkpoint}, after step {self._saved_step}.")
        self.add_callback(starter := OnTrainBegin(self._catch_up))
        with self._signals.installed():
            try:
                with self._ranks.together():
                    restarts.claim(self._run_folder, self._ranks)
                    yield
                    self._signals.check()
            except BaseException as error:
                if self._ranks.all_know(error) and self._can_rescue(error):
                    self._rescue(error)
                raise
            finally:
                self._saved_step = None
                self.remove_callback(starter)

    def _can_rescue(self, error: BaseException) -> bool:
        # Diverged weights are not worth keeping, and a second Ctrl-C may have struck anywhere.
        struck = isinstance(error, KeyboardInterrupt) and error is not self._signals.requested
        unsound = isinstance(error, FloatingPointError) or (struck and not self._ranks.was_told(error))
        steps = set(self._ranks.gather(self.state.global_step if self._between_steps and not unsound else 0))
        return len(steps) == 1 and steps != {0}

    def _say(self, sentence: str) -> None:
        if self._ranks.is_main:
            tqdm.write(sentence, file=sys.stderr)

    def _catch_up(self) -> None:
        """Make good the evaluation that the resumed checkpoint's run was stopped in."""
        self._between_steps = True
        due = self._evaluation_due and self.args.eval_strategy != "no"
        if due and self._determine_best_metric(self._evaluate(None, None), None):
            self.state.best_model_checkpoint = str(self._run_folder / f"checkpoint-{self.state.global_step}")
        self._evaluation_due = False

    @contextmanager
    def _stoppable(self, *, step: bool) -> Iterator[None]:
        """Around a step's gradient, or an evaluation. Only a step that completes moves the global random states."""
        generators, self._may_stop = _generators(self.args.device), self._saved_step is not None
        try:
            with self._stop_point(anywhere=False):
                yield
            if step:
                generators, self._between_steps = None, False
        finally:
            self._may_stop = False
            if generators:
                _restore(generators, self.args.device)

    @contextmanager
    def _stop_point(self, anywhere: bool) -> Iterator[None]:
        """A signal takes effect at the start of this block, or anywhere in it."""
        self._stop_if_asked()
        with self._signals.at_once() if self._may_stop and anywhere else nullcontext():
            yield

    def _stop_if_asked(self) -> None:
        if self._may_stop and not self._ranks.in_lockstep:
            self._signals.check()

    def _rescue(self, error: BaseException) -> None:
        step = self.state.global_step
        try:
            with self._ranks.together():
                if step != self._saved_step:
                    self.model.zero_grad()
                    self._write_checkpoint(None, self._evaluation_due or self.control.should_evaluate)
                    self.callback_handler.on_save(self.args, self.state, self.control)
        except Exception as failure:  # It must not hide the first error.
            note = f"While saving step {step}: {failure}"
        else:
            note = f"Step {step} is saved. resume_from_checkpoint=auto continues the run in {self._run_folder}."
        error.add_note(note)
        self._say(note)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._evaluation_due = self.control.should_evaluate  # The control forgets it after the first of several sets.
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self._evaluation_due = False

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        self._evaluation_due = False
        if self.state.global_step != self._saved_step:
            self._write_checkpoint(trial, evaluation_due=False)

    def _write_checkpoint(self, trial: Any, evaluation_due: bool) -> None:
        run, state, ranks = Path(self._get_output_dir(trial)), self.state, self._ranks
        try:
            with ranks.together(), ExitStack() as on_main:
                folder = ranks.on_main(lambda: on_main.enter_context(self._staged(run)))
                self._staging = folder.parent
                super()._save_checkpoint(self.model, trial)
                best = run / f"checkpoint-{state.best_global_step}"
                if state.best_global_step == state.global_step or best.is_dir():
                    state.best_model_checkpoint = str(best)
                ranks.meet()
                self._save_state(folder)
                if ranks.is_main:
                    state.save_to_json(str(folder / "trainer_state.json"))
                if ranks.is_main and evaluation_due:
                    (folder / _EVALUATION_DUE).touch()
                ranks.meet()
        except (OSError, RuntimeError, SafetensorError) as error:  # torch reports a full disk as a RuntimeError.
            self._between_steps = False  # A second try would fail as well.
            raise OSError(
                f"Step {state.global_step} could not be written to {run}: {error}. Earlier checkpoints are untouched. "
                "If the disk is full, make room, and continue with resume_from_checkpoint=auto."
            ) from error
        finally:
            self._staging = None
        if self._saved_step is not None:
            self._saved_step = state.global_step
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run / folder.name))
        limit = self.args.save_total_limit
        ranks.on_main(lambda: folders.rotate(run, state.global_step, limit, state.best_global_step))

    def _staged(self, run: Path) -> AbstractContextManager[Path]:
        for step, folder in folders.listed(run).items():
            if self._saved_step is not None and step > self._saved_step:  # The run was taken back to an earlier step.
                self._say(f"{folder} is now {folders.set_aside(folder, 'abandoned').name}.")
        return folders.staged(run, self.state.global_step)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # transformers would add a step to a run that is resumed after its last.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)


def _generators(device: torch.device) -> tuple[Any, ...] | None:
    """The global random states, which the user's rewards and rollouts may draw from."""
    on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_device


def _restore(states: tuple[Any, ...], device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if states[3] is not None:
        torch.cuda.set_rng_state(states[3], device)

"""A `transformers.Trainer` that loses no finished step: not to a crash, a signal, an error or another run."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from tqdm.auto import tqdm
from transformers import Trainer

from grpokit import checkpoints, resuming
from grpokit.config import GRPOConfig
from grpokit.signals import StopSignals


class DurableTrainer(Trainer):
    args: GRPOConfig
    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._signals = StopSignals()
        self._foreign = checkpoints.earlier_output(self._run_folder)  # what another trainer left there
        self._saved_step: int | None = None  # None outside `train`
        self._staging: Path | None = None
        self._doomed: list[Path] = []  # checkpoints that `overwrite_output_dir` removes once the run starts
        self._stoppable = False

    def _save_state(self, folder: Path) -> None:
        """Add a subclass's files to a checkpoint."""
        raise NotImplementedError

    @property
    def _run_folder(self) -> Path:
        return Path(self.args.output_dir or ".")

    def _check_output(self, checkpoint: Path | None) -> None:
        continues = checkpoint is not None and checkpoint.resolve().parent == self._run_folder.resolve()
        if self._foreign and self._foreign.exists() and not continues and not self.args.overwrite_output_dir:
            raise ValueError(
                f"output_dir already holds a run ({self._foreign}). Choose another folder, continue from a checkpoint "
                "in it with resume_from_checkpoint=auto, or replace it with overwrite_output_dir."
            )
        if self.args.overwrite_output_dir and not continues:
            self._doomed = list(checkpoints.listed(self._run_folder).values())

    @contextmanager
    def _running(self, checkpoint: Path | None) -> Iterator[None]:
        for folder in self._doomed:
            checkpoints.remove(folder)
        self._foreign, self._doomed = None, []
        self._saved_step = resuming.step_of(checkpoint) if checkpoint else 0
        if checkpoint:
            tqdm.write(f"Resuming from {checkpoint}, after step {self._saved_step}.", file=sys.stderr)
        try:
            with self._signals.installed():
                yield
                with self._rescuing():  # for a signal that came during the last step
                    pass
        finally:
            self._saved_step = None

    @contextmanager
    def _rescuing(self) -> Iterator[None]:
        """For work that changes no weight. If it fails or is told to stop, the last finished step is saved."""
        if self._saved_step is None:
            yield
            return
        generators, self._stoppable = self._generators(), True
        try:
            self._signals.check()
            yield
        except BaseException as error:
            # Diverged weights are not worth keeping, and a second Ctrl-C may have struck anywhere.
            sound = error is self._signals.requested or not isinstance(error, FloatingPointError | KeyboardInterrupt)
            if sound and self.state.global_step:
                self._restore_generators(generators)
                self._rescue(error)
            raise
        finally:
            self._stoppable = False

    @contextmanager
    def _stop_point(self, anywhere: bool) -> Iterator[None]:
        """A signal takes effect at the start of this block, or anywhere in it."""
        if self._stoppable:
            self._signals.check()
        with self._signals.at_once() if self._stoppable and anywhere else nullcontext():
            yield

    def _rescue(self, error: BaseException) -> None:
        step = self.state.global_step
        try:
            if step != self._saved_step:
                self.model.zero_grad()
                self._save_checkpoint(self.model, None)
                self.callback_handler.on_save(self.args, self.state, self.control)
        except Exception as failure:  # It must not hide the first error.
            note = f"Step {step} could not be saved: {failure}"
        else:
            note = f"Step {step} is saved. resume_from_checkpoint=auto continues the run in {self._run_folder}."
        error.add_note(note)
        tqdm.write(note, file=sys.stderr)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        run, state = Path(self._get_output_dir(trial)), self.state
        if state.global_step == self._saved_step:
            return
        try:
            with checkpoints.staged(run, state.global_step) as folder:
                self._staging = folder.parent
                super()._save_checkpoint(model, trial)
                best = run / f"checkpoint-{state.best_global_step}"
                if state.best_global_step == state.global_step or best.is_dir():
                    state.best_model_checkpoint = str(best)
                    state.save_to_json(str(folder / "trainer_state.json"))
                self._save_state(folder)
        except (OSError, RuntimeError, SafetensorError) as error:  # torch reports a full disk as a RuntimeError.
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
        checkpoints.rotate(run, state.global_step, self.args.save_total_limit, state.best_global_step)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # transformers would add a step to a run that is resumed after its last.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not resuming.load_renamed_weights(self.model, Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not resuming.load_renamed_weights(self.model, Path(str(self.state.best_model_checkpoint))):
            super()._load_best_model()

    def _generators(self) -> tuple[Any, ...]:
        """The global random states, which the user's rewards and rollouts may draw from."""
        device = torch.cuda.get_rng_state(self.args.device) if self.args.device.type == "cuda" else None
        return random.getstate(), np.random.get_state(), torch.get_rng_state(), device

    def _restore_generators(self, states: tuple[Any, ...]) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        if states[3] is not None:
            torch.cuda.set_rng_state(states[3], self.args.device)

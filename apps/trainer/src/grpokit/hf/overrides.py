"""Every private method of `transformers.Trainer` that grpokit overrides or calls. No other file may use one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from grpokit.checkpoint import text_only
from grpokit.checkpoint.best import choose_best_again
from grpokit.checkpoint.folders import SaveError
from grpokit.checkpoint.model_files import ModelWriter
from grpokit.checkpoint.output import WRITE_ERRORS, OutputFolder
from grpokit.checkpoint.placing import file_names
from grpokit.checkpoint.resume import Run
from grpokit.checkpoint.stopping import Stopper
from grpokit.checkpoint.weights import load_weights
from grpokit.config import GRPOConfig
from grpokit.distributed import optimizer_state
from grpokit.distributed.ddp import Replicas
from grpokit.distributed.ranks import Ranks
from grpokit.distributed.tensors import whole
from grpokit.escaping import notify
from grpokit.hf.hub import Hub
from grpokit.model.places import Model
from grpokit.step import Algorithm
from grpokit.update.checks import FiniteGradients

PRIVATE_HOOKS = (
    "_clip_grad_norm",
    "_determine_best_metric",
    "_evaluate",
    "_get_grad_norm",
    "_get_learning_rate",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_maybe_log_save_evaluate",
    "_run_epoch",
    "_save",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_rng_state",
    "_save_scaler",
)
_DECISIONS = ("should_log", "should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")


def check_upstream() -> None:
    """A hook that transformers has renamed would silently stop being called."""
    if gone := [name for name in PRIVATE_HOOKS if not hasattr(Trainer, name)]:
        raise ImportError(
            f"The Trainer of transformers {transformers.__version__} no longer has {', '.join(gone)}, which grpokit "
            "relies on. Upgrade grpokit, or install an earlier transformers."
        )


class Overrides(Trainer):
    """The Trainer, with the ranks, the checkpoints and the saved model left to grpokit."""

    args: GRPOConfig
    model: Model
    algorithm: Algorithm
    _ranks: Ranks
    _output: OutputFolder
    _stopper: Stopper
    _writer: ModelWriter
    _hub: Hub
    _run: Run
    _gradients: FiniteGradients

    @property
    def _weights(self) -> Replicas:
        return self.algorithm.updater.weights

    # Logging and evaluating

    def _maybe_log_save_evaluate(
        self,
        tr_loss: torch.Tensor,
        grad_norm: Any,
        model: torch.nn.Module,
        trial: Any,
        epoch: float,
        ignore_keys_for_eval: list[str] | None,
        start_time: float,
        learning_rate: float | None = None,
    ) -> None:
        self._agree()
        anything_due = self.control.should_log or self.control.should_evaluate or self.control.should_save
        self._run.evaluation_due = self.control.should_evaluate  # The control forgets it after the first dataset.
        if self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            self.log(self._take_loss(tr_loss, grad_norm, learning_rate), start_time)
            self._agree()
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time)
        self._run.evaluation_due = False
        if anything_due:
            self._agree()

    def _take_loss(self, total: torch.Tensor, grad_norm: Any, learning_rate: float | None) -> dict[str, float]:
        """Every rank has the whole loss already, and the Trainer would gather it again."""
        logs = {"loss": float(total) / (self.state.global_step - self._globalstep_last_logged)}
        if grad_norm is not None:
            logs["grad_norm"] = float(grad_norm)
        logs["learning_rate"] = self._get_learning_rate() if learning_rate is None else learning_rate
        self._total_loss_scalar += float(total)
        self._globalstep_last_logged = self.state.global_step
        total.zero_()
        return logs

    def store_flos(self) -> None:
        """The Trainer counts operations from its batches, which are empty, so there is nothing to gather."""

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super()._evaluate(*args, **kwargs)
        self._agree()
        return self._ranks.all_gather(metrics)[0]  # Timings differ, and any metric may choose the best checkpoint.

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        is_best = super()._determine_best_metric(metrics, trial)
        if is_best and self.args.load_best_model_at_end:  # Between two saves, the best model would be lost.
            self.control.should_save = True
        return is_best

    def _agree(self) -> None:
        """What a callback decides on one rank holds for all."""
        votes = self._ranks.all_gather([getattr(self.control, name) for name in _DECISIONS])
        for name, *wishes in zip(_DECISIONS, *votes, strict=True):
            setattr(self.control, name, any(wishes))

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        """The step has measured the norm already."""
        norm = self._gradients.clip(self.args.max_grad_norm)
        return super()._clip_grad_norm(model) if norm is None else norm

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None:
            grad_norm = self._gradients.clip(math.inf)
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        return whole(norm) if torch.is_tensor(norm) else norm

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step < self.state.max_steps:  # It would add a step to a run resumed after its last.
            super()._run_epoch(*args, **kwargs)

    # Saving

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self._output.path)
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        self._writer.write(self.model, folder, tokenizer, self.args, state_dict)

    def _write_model(self, folder: Path, is_checkpoint: bool) -> None:
        """Ranks wait for each other only where all must call it anyway."""
        with self._weights.gathered():
            if is_checkpoint:
                self._ranks.on_main(lambda: self._save(str(folder)))
            elif self._weights.sharded:
                self._ranks.on_main(lambda: self._output.save_model(folder, self._save))
            elif self._ranks.is_main:
                self._output.save_model(folder, self._save)

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        self._run.evaluation_due = False
        if self.state.global_step != self._run.saved_step:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        step = self.state.global_step
        try:
            with self._output.new_checkpoint(step, self._run.saved_step) as folder:
                self.save_model(str(folder), _internal_call=True)
                model_files = file_names(folder) if self._ranks.is_main else []
                self._ranks.barrier()
                self._add_training_state(folder)
        except WRITE_ERRORS as error:
            self._stopper.between_steps = False  # A second try would fail as well.
            raise SaveError(
                f"Step {step} could not be written to {self._output.path}: {error}. Earlier checkpoints are untouched. "
                f"If the disk is full, make room, and continue with resume_from_checkpoint=auto. {self._spare(error)}"
            ) from error
        self._run.saved_step = step
        if self.args.push_to_hub:
            self._hub.push_checkpoint(self._output.path / folder.name, model_files)
        self._output.rotate(step, self.state.best_global_step)

    def _add_training_state(self, folder: Path) -> None:
        if not self.args.save_only_model:
            self._save_optimizer_and_scheduler(str(folder))
            self._save_scaler(str(folder))
            self._save_rng_state(str(folder))
        best = self._output.path / f"checkpoint-{self.state.best_global_step}"
        if self.state.best_global_step == self.state.global_step or best.is_dir():
            self.state.best_model_checkpoint = str(best)
        self._ranks.barrier()
        self.algorithm.updater.save_state(folder, self.state.global_step)
        if self._ranks.is_main:
            self._run.save(folder, self.model, self.algorithm.updater)
            self.state.stateful_callbacks = _states_of([*self.callback_handler.callbacks, self.control])
            self.state.save_to_json(str(folder / "trainer_state.json"))

    def _spare(self, error: BaseException) -> str:
        if not self._ranks.all_know(error):
            return ""
        with self._weights.gathered():
            return self._ranks.on_main(lambda: self._output.spare_copy(self._save))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._weights.sharded:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        optimizer_state.save_shards(self.optimizer, Path(output_dir), self._ranks)
        if self._ranks.is_main and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Around `train`: if it fails or is told to stop, the last finished step is saved."""
        with self._stopper.training():
            try:
                with self._ranks.together():
                    yield
                    self._stopper.raise_pending_signal()
            except BaseException as error:
                if self._stopper.can_save(error, self.state.global_step):
                    error.add_note(note := self._save_last_step())
                    if self._ranks.is_main:
                        notify(note)
                raise

    def _save_last_step(self) -> str:
        step = self.state.global_step
        try:
            with self._ranks.together():
                if step != self._run.saved_step:
                    self.model.zero_grad()
                    self._run.evaluation_due |= self.control.should_evaluate
                    self._write_checkpoint()
                    self.callback_handler.on_save(self.args, self.state, self.control)
        except Exception as failure:  # It must not hide the first error.
            return f"While saving step {step}: {failure}"
        return f"Step {step} is saved. resume_from_checkpoint=auto continues the run in {self._output.path}."

    # Resuming

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self._weights.gathered(write_back=True):
            load_weights(self.model, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))
        self._ranks.barrier()  # The first rank goes on to remove other checkpoints.

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not optimizer_state.exists(folder := Path(checkpoint)):
            return
        cpu_ranks = self._ranks.size > 1 and self.args.device.type == "cpu"  # which transformers 5.17 cannot load to
        with text_only.as_stored(self.optimizer, folder, self.model):
            if not (self._weights.sharded or cpu_ranks or (folder / optimizer_state.FOLDER).is_dir()):
                super()._load_optimizer_and_scheduler(checkpoint)
                return
            optimizer_state.load(self.optimizer, folder)
        assert self.lr_scheduler is not None
        self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))

    def _catch_up(self) -> None:
        """Once the state is loaded, make good the evaluation that the checkpoint's run was stopped in."""
        self._stopper.between_steps = True
        choose_best_again(self.state, self.args)
        due = self._run.evaluation_due and self.args.eval_strategy != "no"
        if due and self._determine_best_metric(self._evaluate(None, None), None):
            self.state.best_model_checkpoint = str(self._output.path / f"checkpoint-{self.state.global_step}")
            self.control.should_save = False  # It is the checkpoint that was resumed.
        self._run.evaluation_due = False


def _states_of(callbacks: list[Any]) -> Any:
    """In the Trainer's form: by class, and a list where there are several of one."""
    states: dict[str, list[Any]] = {}
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            states.setdefault(type(callback).__name__, []).append(callback.state())
    return {name: several if len(several) > 1 else several[0] for name, several in states.items()}

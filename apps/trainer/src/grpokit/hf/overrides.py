"""A `transformers.Trainer` that leaves the ranks to grpokit, and saves and loads weights that may be sharded."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from grpokit.checkpoint import resume as resuming
from grpokit.config import GRPOConfig
from grpokit.distributed import optimizer_state
from grpokit.distributed.ddp import Replicas
from grpokit.distributed.ranks import ranks_of
from grpokit.distributed.tensors import whole

_DECISIONS = ("should_log", "should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")


class ParallelTrainer(Trainer):
    args: GRPOConfig
    model: Any
    _weights: Replicas

    def __init__(self, model: Any, args: GRPOConfig, **kwargs: Any) -> None:
        self._ranks, self._until_loss_is_read = ranks_of(args), ExitStack()
        with _without_fsdp(args):
            super().__init__(model, args, **kwargs)
        if self._ranks.group is not None:
            self.accelerator.prepare_model = lambda model, *_, **__: model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a folder that `from_pretrained` loads. Under FSDP, call it on every rank."""
        with self._weights.gathered():
            super().save_model(output_dir, _internal_call)
        if self._weights.sharded or _internal_call:
            self._ranks.meet()

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._agree()
        anything_due = self.control.should_log or self.control.should_evaluate or self.control.should_save
        with self._until_loss_is_read as undo:
            # Every rank has the whole loss, and on seeing several the Trainer would gather it again for the log.
            if self.control.should_log and self.state.global_step > self._globalstep_last_logged:
                undo.callback(setattr, self.args, "distributed_state", self.args.distributed_state)
                self.args.distributed_state = None
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if anything_due:
            self._agree()

    def store_flos(self) -> None:
        """The Trainer counts operations from its batches, which are empty, so there is nothing to gather.

        For a log it calls this straight after reading the loss, before any code of the user's runs.
        """
        self._until_loss_is_read.close()

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super()._evaluate(*args, **kwargs)
        self._agree()
        return self._ranks.gather(metrics)[0]  # Timings differ, and any metric may choose the best checkpoint.

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._until_loss_is_read.close()
        super().log(logs, start_time)
        if self.is_in_train and "loss" in logs:
            self._agree()

    def _agree(self) -> None:
        """What a callback decides on one rank holds for all."""
        votes = self._ranks.gather([getattr(self.control, name) for name in _DECISIONS])
        for name, *wishes in zip(_DECISIONS, *votes, strict=True):
            setattr(self.control, name, any(wishes))

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._get_grad_norm(*args, **kwargs)
        return whole(norm) if torch.is_tensor(norm) else norm

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._weights.sharded:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        optimizer_state.save_shards(self.optimizer, Path(output_dir), self._ranks)
        if self._ranks.is_main and self.lr_scheduler is not None:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, "scheduler.pt"))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not optimizer_state.exists(folder := Path(checkpoint)):
            return
        cpu_ranks = self._ranks.size > 1 and self.args.device.type == "cpu"  # which transformers 5.17 cannot load to
        if not (self._weights.sharded or cpu_ranks or (folder / optimizer_state.FOLDER).is_dir()):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        optimizer_state.load(self.optimizer, folder)
        assert self.lr_scheduler is not None
        self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self._weights.gathered(write_back=True):
            if not resuming.load_renamed_weights(self.model, Path(resume_from_checkpoint)):
                super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        with self._weights.gathered(write_back=True):
            if not resuming.load_renamed_weights(self.model, Path(str(self.state.best_model_checkpoint))):
                super()._load_best_model()
        self._ranks.meet()  # The first rank goes on to remove other checkpoints.


@contextmanager
def _without_fsdp(args: Any) -> Iterator[None]:
    """accelerate's FSDP would shard before the fast paths are probed, and on a CPU it turns into DDP in silence."""
    with ExitStack() as undo:
        if value := os.environ.pop("ACCELERATE_USE_FSDP", None):
            undo.callback(os.environ.__setitem__, "ACCELERATE_USE_FSDP", value)
        undo.callback(setattr, args, "fsdp", args.fsdp)
        args.fsdp = None
        yield

"""The places where `transformers.Trainer` would do a job that grpokit does itself, reached through public hooks."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.checkpoint.stopping import Stopper
from grpokit.config import GRPOConfig
from grpokit.distributed.ranks import Ranks
from grpokit.memory.collector import frozen_objects
from grpokit.model.places import Model
from grpokit.records import Span
from grpokit.update.updater import Updater

# On seeing these, `Trainer.train` installs transformers' checkpointing and Liger's forward over ours.
_OUR_SWITCHES = ("activation_checkpointing", "gradient_checkpointing", "use_liger_kernel")


class Hooks(TrainerCallback):
    """Runs ahead of every other callback."""

    def __init__(self, span: Span, updater: Updater, stopper: Stopper) -> None:
        self._span = span
        self._updater = updater
        self._stopper = stopper
        self._until_train_begin = ExitStack()
        self._until_train_end = ExitStack()
        self._optimizer_span = ExitStack()

    @contextmanager
    def training(self, args: GRPOConfig) -> Iterator[None]:
        """Hide our switches while `Trainer.train` sets up. They are back before a tracker or checkpoint reads them."""
        with self._until_train_begin, self._until_train_end, self._optimizer_span:
            for name in _OUR_SWITCHES:
                self._until_train_begin.callback(setattr, args, name, getattr(args, name))
                setattr(args, name, False)
            yield

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._until_train_begin.close()
        self._until_train_end.enter_context(frozen_objects())  # The Trainer has just collected the garbage.
        # accelerate wraps the forward in an autocast that caches casts, and widens all logits to fp32.
        # Its own `unwrap_model` would also strip transformers' decorators, which some models need.
        if original := vars(kwargs["model"]).pop("_original_forward", None):
            kwargs["model"].forward = original

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer_span.enter_context(self._span("optimizer"))

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer_span.close()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._updater.after_step(state.global_step)
        self._stopper.between_steps = True


class _OnTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()


@contextmanager
def on_train_begin(trainer: Trainer, action: Callable[[], None]) -> Iterator[None]:
    """Run it after every other callback has begun."""
    trainer.add_callback(callback := _OnTrainBegin(action))
    try:
        yield
    finally:
        trainer.remove_callback(callback)


def set_mode(optimizer: Any, mode: str) -> None:
    """Schedule-free optimizers hold other weights outside training."""
    if callable(switch := getattr(optimizer, mode, None)):
        switch()


@contextmanager
def constructing(model: Model, args: GRPOConfig) -> Iterator[None]:
    """Around `Trainer.__init__`."""
    with ExitStack() as undo:
        # It switches the cache off in the config, and the saved model would inherit that.
        if (use_cache := getattr(model.config, "use_cache", None)) is not None:
            undo.callback(setattr, model.config, "use_cache", use_cache)
        # accelerate's FSDP would shard before the fast paths are probed, and on a CPU it turns into DDP in silence.
        if value := os.environ.pop("ACCELERATE_USE_FSDP", None):
            undo.callback(os.environ.__setitem__, "ACCELERATE_USE_FSDP", value)
        undo.callback(setattr, args, "fsdp", args.fsdp)
        args.fsdp = None
        yield


def adapt_accelerator(accelerator: Accelerator, args: GRPOConfig, ranks: Ranks) -> None:
    if ranks.group is not None:  # grpokit sums the gradients itself.
        accelerator.prepare_model = lambda model, *_, **__: model
    # accelerate scales the loss on a GPU only, and fp16 gradients underflow just as well on a CPU.
    if args.fp16 and accelerator.scaler is None:
        accelerator.scaler = torch.amp.GradScaler(args.device.type)
        accelerator.native_amp = True


def empty_batches(count: int) -> DataLoader[Any]:
    """They only drive the Trainer's loop. The schedule says what a step trains on."""
    # Without a generator of its own, each epoch would draw from the global one.
    return DataLoader(range(count), collate_fn=lambda _: {}, generator=torch.Generator())  # type: ignore[arg-type]

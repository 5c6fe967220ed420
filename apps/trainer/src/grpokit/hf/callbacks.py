"""The places where `transformers.Trainer` would do a job that grpokit does itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from grpokit.config import GRPOConfig
from grpokit.spans import Span

# On seeing these, `Trainer.train` installs transformers' checkpointing and Liger's forward over ours.
_OUR_SWITCHES = ("activation_checkpointing", "gradient_checkpointing", "use_liger_kernel")


class Hooks(TrainerCallback):
    """Runs ahead of every other callback."""

    def __init__(self, accelerator: Accelerator, span: Span, after_step: Callable[[int], None]) -> None:
        self._accelerator, self._span, self._after_step = accelerator, span, after_step
        self._until_train_begin, self._optimizer_span = ExitStack(), ExitStack()

    @contextmanager
    def training(self, args: GRPOConfig) -> Iterator[None]:
        """Hide our switches while `Trainer.train` sets up. They are back before a tracker or checkpoint reads them."""
        with self._until_train_begin, self._optimizer_span:
            for name in _OUR_SWITCHES:
                self._until_train_begin.callback(setattr, args, name, getattr(args, name))
                setattr(args, name, False)
            yield

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._until_train_begin.close()
        # accelerate wraps the forward in an autocast that caches casts, and widens all logits to fp32.
        self._accelerator.unwrap_model(kwargs["model"], keep_fp32_wrapper=False)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer_span.enter_context(self._span("optimizer"))

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._optimizer_span.close()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._after_step(state.global_step)


class OnTrainBegin(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._action()


@contextmanager
def keeping_use_cache(model: Any) -> Iterator[None]:
    """`Trainer.__init__` switches the cache off in the config, and the saved model would inherit that."""
    use_cache = getattr(model.config, "use_cache", None)
    yield
    if use_cache is not None:
        model.config.use_cache = use_cache


def ticks(count: int) -> DataLoader[Any]:
    """Empty batches that only drive the Trainer's loop. The schedule says what a step trains on."""
    # Without a generator of its own, each epoch would draw from the global one.
    return DataLoader(range(count), collate_fn=lambda _: {}, generator=torch.Generator())  # type: ignore[arg-type]


def scale_fp16_on_cpu(accelerator: Accelerator, args: GRPOConfig) -> None:
    """accelerate scales the loss on a GPU only, and fp16 gradients underflow just as well on a CPU."""
    if args.fp16 and accelerator.scaler is None:
        accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler(args.device.type), True

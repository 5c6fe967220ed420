"""Stop an update that would not train the model, or would ruin it."""

import logging
import math

import torch

from grpokit.distributed.tensors import is_sharded, whole
from grpokit.model.walking import parameters_with_gradient

logger = logging.getLogger("grpokit")

_MOST_SKIPS = 5


def check_optimizer(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not any(parameter.requires_grad and id(parameter) in held for parameter in model.parameters()):
        raise ValueError(
            "The optimizer holds none of the model's trainable parameters. "
            "Build it from the final model: with LoRA, call get_peft_model first and drop peft_config."
        )
    kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    if (kind.startswith("bitsandbytes") or "Adafactor" in kind) and any(map(is_sharded, model.parameters())):
        raise ValueError(f"{kind} cannot step sharded weights. Use AdamW, or drop fsdp.")


class FiniteGradients:
    """Drops a gradient that is not finite, which makes the optimizer leave weights and state alone."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._parameters: list[torch.nn.Parameter] = []  # those of the latest gradient
        self._in_a_row = 0
        self.all_zero = False  # of the latest gradient
        self._norm: torch.Tensor | None = None  # of the latest gradient, if it is finite and not scaled

    def check(self, step: int, scaler: torch.amp.GradScaler | None) -> bool:
        """Whether the step goes ahead."""
        self._parameters = parameters_with_gradient(self._model)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm_type = math.inf if scaler else 2
        total = whole(torch.nn.utils.get_total_norm(gradients, norm_type))
        norm = float(total)
        self.all_zero = norm == 0
        self._norm = total if scaler is None and math.isfinite(norm) else None
        if math.isfinite(norm):
            self._in_a_row = 0
            return True
        if scaler is None:
            for parameter in self._parameters:
                parameter.grad = None
        elif scaler.get_scale() > 1:
            return False  # Under fp16 an overflow is routine: the loss scaler skips the step, and lowers its scale.
        self._in_a_row += 1
        if self._in_a_row >= _MOST_SKIPS:
            fix = "fp16=False, as float16 may overflow, or " if scaler else ""
            raise FloatingPointError(
                f"The gradient was NaN or infinite in {_MOST_SKIPS} steps in a row, up to step {step}. None of them "
                f"reached the weights. Start again from an earlier checkpoint's model, with {fix}a lower learning_rate."
            )
        logger.warning("Step %d is skipped: its gradient is NaN or infinite.", step)
        return False

    def forget_norm(self) -> None:
        self._norm = None

    def clip(self, most: float) -> torch.Tensor | None:
        """Clip the gradient that was just checked and return its norm, or return None if that is not known."""
        norm, self._norm = self._norm, None
        if norm is None or not float(most / (norm + 1e-6)) < 1:  # torch's own factor
            return norm
        if any(map(is_sharded, self._parameters)):
            return None
        torch.nn.utils.clip_grads_with_norm_(self._parameters, most, norm)
        return norm

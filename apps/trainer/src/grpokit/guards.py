"""Stop a run that would go on without training as the user meant."""

import logging
from collections.abc import Sequence

import torch
from transformers import Trainer

logger = logging.getLogger("grpokit")

# Hooks of TRL's trainer and of transformers' that nothing here calls.
_UNUSED_HOOKS = (
    "compute_loss",
    "prediction_step",
    "_calculate_rewards",
    "_compute_loss",
    "_generate",
    "_generate_and_score_completions",
    "_generate_single_turn",
    "_get_per_token_logps_and_entropies",
    "_get_train_sampler",
    "_prepare_inputs",
)
_MOST_SKIPS = 5


def check_overrides(trainer_class: type) -> None:
    for name in _UNUSED_HOOKS:
        if getattr(trainer_class, name, None) is not getattr(Trainer, name, None):
            raise TypeError(
                f"{trainer_class.__name__} overrides {name}, which grpokit never calls. "
                "Move that logic into a reward function or a callback, or use TRL for this run."
            )


def check_optimizer(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not any(parameter.requires_grad and id(parameter) in held for parameter in model.parameters()):
        raise ValueError(
            "The optimizer holds none of the model's trainable parameters. "
            "Build it from the final model: with LoRA, call get_peft_model first and drop peft_config."
        )


class FiniteGradients:
    """Drops a gradient that is not finite, which makes the optimizer leave weights and state alone."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._parameters = parameters
        self._in_a_row = 0

    def check(self, step: int) -> bool:
        """Whether the step goes ahead."""
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if torch.nn.utils.get_total_norm(gradients).isfinite():
            self._in_a_row = 0
            return True
        for parameter in self._parameters:
            parameter.grad = None
        self._in_a_row += 1
        if self._in_a_row >= _MOST_SKIPS:
            raise FloatingPointError(
                f"The gradient was NaN or infinite in {_MOST_SKIPS} steps in a row, up to step {step}. None of them "
                "reached the weights. Resume from an earlier checkpoint with a lower learning rate, or train in fp32."
            )
        logger.warning("Step %d is skipped: its gradient is NaN or infinite.", step)
        return False

"""Which loss to compute, and how it weighs the tokens of an optimizer step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpokit_loss._batch import PolicyTokens
from grpokit_loss._errors import check_choice, check_count, check_number

CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
_CISPO_CAP = 5.0


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A token's loss is `policy term x masks x sampler correction + beta x KL`.

    `loss_type` picks the policy term and the normaliser. `policy_loss_func` replaces the term.
    """

    loss_type: str = "dapo"
    epsilon_low: float = 0.2
    epsilon_high: float | None = None  # default: epsilon_low; for cispo, the ratio's cap, by default 5
    delta: float | None = None  # caps the unclipped ratio
    beta: float = 0.0
    importance_sampling_level: str = "token"
    use_bias_correction_kl: bool = True
    max_completion_length: int | None = None
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    off_policy_mask_threshold: float | None = None
    sampler_correction: str | None = None
    sampler_clip_min: float | None = None
    sampler_clip_max: float | None = 3.0
    policy_loss_func: Callable[[PolicyTokens], Tensor] | None = None

    def __post_init__(self) -> None:
        check_choice("loss_type", self.loss_type, _DIVISORS)
        check_choice("importance_sampling_level", self.importance_sampling_level, ("token", "sequence"))
        for name in ("epsilon_low", "beta", "vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"):
            check_number(name, getattr(self, name), zero=True)
        for name in ("sapo_temperature_pos", "sapo_temperature_neg"):
            check_number(name, getattr(self, name))
        for name in ("epsilon_high", "off_policy_mask_threshold", "sampler_clip_min", "delta", "sampler_clip_max"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), zero=name not in ("delta", "sampler_clip_max"))
        if not isinstance(self.use_bias_correction_kl, bool):
            raise TypeError(f"use_bias_correction_kl={self.use_bias_correction_kl!r} is not valid. Use True or False.")
        if self.max_completion_length is not None:
            check_count("max_completion_length", self.max_completion_length)
        elif self.loss_type == "dr_grpo":
            raise ValueError("loss_type='dr_grpo' divides by max_completion_length, which is None. Set it.")
        if self.policy_loss_func is not None and not callable(self.policy_loss_func):
            raise TypeError(f"policy_loss_func={self.policy_loss_func!r} is not valid. Pass a function of the tokens.")
        if self.sampler_correction is not None:
            self._check_correction(self.sampler_correction)

    def _check_correction(self, mode: str) -> None:
        check_choice("sampler_correction", mode, CORRECTIONS)
        low, high = self.sampler_clip_min, self.sampler_clip_max
        if low is not None and high is not None and low >= high:
            raise ValueError(f"sampler_clip_min={low} is not below sampler_clip_max={high}. Lower it.")
        if low is None and high is None and mode.endswith("truncate"):
            raise ValueError(f"sampler_correction={mode!r} has no bound. Set sampler_clip_max or sampler_clip_min.")
        if term_name(self) == "vespo" and mode.startswith("sequence"):
            raise ValueError(f"vespo weighs whole rows itself. Use a token mode, not sampler_correction={mode!r}.")


def term_name(objective: Objective) -> str:
    """Which policy term the objective has: custom, clipped, cispo, sapo or vespo."""
    if objective.policy_loss_func is not None:
        return "custom"
    return objective.loss_type if objective.loss_type in ("cispo", "sapo", "vespo") else "clipped"


def clip_range(objective: Objective) -> tuple[float, float]:
    high = objective.epsilon_high
    if objective.loss_type == "cispo":
        return 0.0, _CISPO_CAP if high is None else high
    return 1 - objective.epsilon_low, 1 + (objective.epsilon_low if high is None else high)


def _row_means(counts: Tensor, objective: Objective) -> Tensor:
    return counts.clamp(min=1) * len(counts)


def _row_sums(counts: Tensor, objective: Objective) -> Tensor:
    return counts.new_full((), len(counts))


def _token_mean(counts: Tensor, objective: Objective) -> Tensor:
    return counts.sum().clamp(min=1)


def _slot_mean(counts: Tensor, objective: Objective) -> Tensor:
    assert objective.max_completion_length is not None
    return counts.new_full((), len(counts) * objective.max_completion_length)


_DIVISORS = {
    "dapo": _token_mean,
    "grpo": _row_means,
    "dr_grpo": _slot_mean,
    "bnpo": _token_mean,
    "cispo": _token_mean,
    "sapo": _row_means,
    "luspo": _row_sums,
    "vespo": _token_mean,
}


def row_weights(
    token_counts: Tensor | Sequence[int], objective: Objective, *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The weight of each token of each row, given the number of trained tokens in every row of an optimizer step.

    With these weights the step's loss is a plain sum, however its rows are split into micro-batches or over ranks.
    """
    counts = torch.as_tensor(token_counts)
    if counts.ndim != 1:
        raise ValueError(f"token_counts has shape {list(counts.shape)}. Pass one count for each row of the step.")
    if (counts < 0).any():
        raise ValueError(f"token_counts holds {counts.min().item()}. Pass counts of 0 or more.")
    return (counts > 0).to(dtype) / _DIVISORS[objective.loss_type](counts.long(), objective).to(dtype)

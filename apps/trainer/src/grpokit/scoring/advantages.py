"""From a rollout's scores to its advantages, by the config's rule or by a function of the user's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from grpokit_loss import Advantages, group_advantages

AdvantageFunc = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class AdvantageRule:
    scale: str
    aggregation: str
    func: AdvantageFunc | None

    def __post_init__(self) -> None:
        if self.func is not None and not callable(self.func):
            raise TypeError(f"advantage_func={self.func!r} is not valid. Pass a function of the rewards.")
        if self.func is not None and (self.scale, self.aggregation) != ("group", "sum_then_normalize"):
            raise ValueError("advantage_func replaces scale_rewards and multi_objective_aggregation. Leave them unset.")

    def __call__(self, scores: Tensor, group_size: int, weights: Sequence[float]) -> Advantages:
        result = group_advantages(scores, group_size, weights=weights, scale=self.scale, aggregation=self.aggregation)
        if self.func is not None:
            return replace(result, values=_custom(self.func, result.rewards.view(-1, group_size)))
        # `frac_reward_zero_std` tests the deviation that the advantages are divided by.
        if self.aggregation == "normalize_then_sum":
            return replace(result, zero_variance=result.zero_variance.all().expand_as(result.zero_variance))
        if self.scale == "batch":
            constant = len(result.rewards[~result.rewards.isnan()].unique()) <= 1
            return replace(result, zero_variance=torch.full_like(result.zero_variance, constant))
        return result


def _custom(func: AdvantageFunc, rewards: Tensor) -> Tensor:
    values = func(rewards.clone())
    if not isinstance(values, Tensor) or values.shape != rewards.shape:
        got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise ValueError(f"advantage_func returned {got} for rewards of shape {list(rewards.shape)}. Keep that shape.")
    values = values.detach().to(rewards).masked_fill(rewards.isnan(), 0)
    if not values.isfinite().all():
        group = int((~values.isfinite()).any(1).nonzero()[0])
        raise ValueError(
            f"advantage_func gave {values[group].tolist()} for the rewards {rewards[group].tolist()}. "
            "Return finite numbers: add a small constant to a divisor, and skip unscored rows with nanmean."
        )
    return values.flatten()

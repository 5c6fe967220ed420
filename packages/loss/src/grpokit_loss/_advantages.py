"""Rewards to advantages."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from grpokit_loss._errors import check_choice, check_count, check_vector

STD_EPSILON = 1e-4


@dataclass(frozen=True)
class Advantages:
    values: Tensor  # [R], 0 for an unscored row
    rewards: Tensor  # [R] weighted totals, NaN where no function scored
    zero_variance: Tensor  # [R // group_size] bool: the group's scored rows all have the same reward


def group_advantages(
    rewards: Tensor, group_size: int, *, weights: Tensor | Sequence[float] | None = None, scale: str = "group"
) -> Advantages:
    """Centre each reward on its group of `group_size` consecutive rows.

    `rewards` is [R], or [R, K] for K reward functions, which are summed with `weights`. NaN means "not scored".
    `scale` divides by the standard deviation of the "group" or of the whole "batch", or by nothing ("none").
    """
    check_count("group_size", group_size, minimum=1)
    check_choice("scale", scale, ("group", "batch", "none"))
    rewards = torch.as_tensor(rewards).detach()
    dtype = torch.promote_types(rewards.dtype, torch.float32)
    # The statistics are tiny, so they run in fp64 on the host, which not every device offers. The totals are rounded
    # first so that "equal" means equal in the rewards that the caller gets back.
    totals = _weighted_totals(rewards.cpu().double(), weights).to(dtype).double()
    if len(totals) % group_size:
        raise ValueError(f"{len(totals)} rewards do not make whole groups of group_size={group_size}.")

    groups = totals.view(-1, group_size)
    zero_variance = groups.nan_to_num(-torch.inf).amax(1) <= groups.nan_to_num(torch.inf).amin(1)
    values = groups - groups.nanmean(1, keepdim=True)
    if scale != "none":
        values = values / (_std(groups if scale == "group" else totals[None]) + STD_EPSILON)
    values = values.masked_fill(groups.isnan() | zero_variance[:, None], 0.0).flatten()
    device = rewards.device
    return Advantages(values.to(dtype).to(device), totals.to(dtype).to(device), zero_variance.to(device))


def _weighted_totals(rewards: Tensor, weights: Tensor | Sequence[float] | None) -> Tensor:
    if rewards.ndim not in (1, 2):
        raise ValueError(f"rewards has shape {list(rewards.shape)}. Pass [rows] or [rows, reward functions].")
    table = rewards[:, None] if rewards.ndim == 1 else rewards
    if table.isinf().any():
        row, column = table.isinf().nonzero()[0].tolist()
        raise ValueError(
            f"Reward function {column} gave {table[row, column].item()} for row {row}. "
            "Give a finite number, or NaN to leave the row unscored."
        )
    unscored = table.isnan().all(1)
    if weights is not None:
        factors = torch.as_tensor(weights, dtype=torch.float64, device="cpu")
        check_vector("weights", factors, table.shape[1], "reward function")
        if not factors.isfinite().all():
            raise ValueError(f"weights={factors.tolist()} is not valid. Use finite numbers.")
        table = table * factors
    return table.nansum(1).masked_fill(unscored, torch.nan)


def _std(groups: Tensor) -> Tensor:
    """The sample standard deviation of each group's scored rows."""
    squares = (groups - groups.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
    return (squares / (groups.isfinite().sum(1, keepdim=True) - 1)).sqrt()

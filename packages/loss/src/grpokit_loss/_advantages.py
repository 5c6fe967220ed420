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
    rewards: Tensor,
    group_size: int,
    *,
    weights: Tensor | Sequence[float] | None = None,
    scale: str = "group",
    aggregation: str = "sum_then_normalize",
) -> Advantages:
    """Centre each reward on its group of `group_size` consecutive rows.

    `rewards` is [R], or [R, K] for K reward functions, which are summed with `weights`. NaN means "not scored".
    `scale` divides by the standard deviation of the "group" or of the whole "batch", or by nothing ("none").
    "normalize_then_sum" standardises each function within the group, and then their sum over the batch.
    """
    check_count("group_size", group_size, minimum=1)
    check_choice("scale", scale, ("group", "batch", "none"))
    check_choice("aggregation", aggregation, ("sum_then_normalize", "normalize_then_sum"))
    rewards = torch.as_tensor(rewards).detach()
    dtype = torch.promote_types(rewards.dtype, torch.float32)
    # The statistics are tiny, so they run in fp64 on the host, which not every device offers. The totals are rounded
    # first so that "equal" means equal in the rewards that the caller gets back.
    table = rewards.cpu().double()
    signal = totals = _weighted_totals(table, weights).to(dtype).double()
    if len(totals) % group_size:
        raise ValueError(f"{len(totals)} rewards do not make whole groups of group_size={group_size}.")
    if aggregation == "normalize_then_sum":
        columns = (table[:, None] if table.ndim == 1 else table).unbind(1)
        standardised = [_centred(column.reshape(-1, group_size), "group")[0].flatten() for column in columns]
        # Each group of these sums to 0, so centring on the group below is centring on the batch.
        signal, scale = _weighted_totals(torch.stack(standardised, 1), weights), "batch"

    values, zero_variance = _centred(signal.view(-1, group_size), scale)
    results = values.nan_to_num(0.0).flatten().to(dtype), totals.to(dtype), zero_variance
    return Advantages(*(result.to(rewards.device) for result in results))


def _centred(groups: Tensor, scale: str) -> tuple[Tensor, Tensor]:
    """Each row's distance from its group's mean, NaN if it is unscored, and which groups are constant."""
    constant = groups.nan_to_num(-torch.inf).amax(1) <= groups.nan_to_num(torch.inf).amin(1)
    values = groups - groups.nanmean(1, keepdim=True)
    if scale != "none":
        values = values / (_std(groups if scale == "group" else groups.reshape(1, -1)) + STD_EPSILON)
    return values.masked_fill(constant[:, None] & ~groups.isnan(), 0.0), constant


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

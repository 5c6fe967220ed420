from math import inf, nan
from statistics import mean, stdev

import pytest
import torch

from grpokit_loss import Objective, group_advantages, row_weights


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_weighted_rewards_against_the_formula(scale):
    rewards = [[1, 2], [0, nan], [nan, nan], [3, -1], [0.5, 4], [nan, 1], [2, 2], [7, 0]]
    groups = [[3, 0, None, 5.5], [3, 0.5, 5, 14]]
    expected = []
    for group in groups:
        scored = [value for value in group if value is not None]
        spread = stdev(scored if scale == "group" else [3, 0, 5.5, *groups[1]]) + 1e-4
        expected += [0 if x is None else (x - mean(scored)) / (1 if scale == "none" else spread) for x in group]
    result = group_advantages(torch.tensor(rewards), 4, weights=[2, 0.5], scale=scale)
    assert result.values.tolist() == pytest.approx(expected, rel=1e-6)
    assert result.rewards.tolist() == pytest.approx([3, 0, nan, 5.5, *groups[1]], nan_ok=True)
    assert result.zero_variance.tolist() == [False, False]


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("group", [[0.3] * 7, [0.3] * 8, [100.1] * 7, [100.1] * 8, [nan] * 3, [nan, 2.0, nan]])
def test_a_group_without_variance_gets_exactly_zero(group, dtype, scale):
    size = len(group)
    result = group_advantages(torch.tensor([*group, *range(size)], dtype=dtype), size, scale=scale)
    assert result.values[:size].tolist() == [0] * size
    assert result.values[-1] > 0
    assert result.zero_variance.tolist() == [True, False]


def test_the_smallest_difference_counts_as_variance():
    result = group_advantages(torch.tensor([1.0, 1.0 + 2**-23]), 2)
    assert not result.zero_variance.item()
    assert result.values[0] == -result.values[1] < 0


def test_infinity_names_the_function_and_row():
    with pytest.raises(ValueError, match="Reward function 1 gave -inf for row 0"):
        group_advantages(torch.tensor([[0, -inf], [1, 1]]), 2)


@pytest.mark.parametrize(
    ("loss_type", "expected"),
    [
        ("dapo", [1 / 8, 0, 1 / 8]),
        ("bnpo", [1 / 8, 0, 1 / 8]),
        ("grpo", [1 / 6, 0, 1 / 18]),
        ("dr_grpo", [1 / 30, 0, 1 / 30]),
    ],
)
def test_a_masked_row_counts_as_a_row_but_has_no_tokens(loss_type, expected):
    objective = Objective(loss_type=loss_type, max_completion_length=10)
    assert row_weights(torch.tensor([2, 0, 6]), objective).tolist() == pytest.approx(expected)
    assert row_weights([0, 0], objective).tolist() == [0, 0]


def test_normalize_then_sum_follows_its_formula():
    torch.manual_seed(0)
    rewards, weights = torch.randn(4, 5, 2, dtype=torch.float64) * torch.tensor([1, 100]), torch.tensor([1.0, 0.5])
    rewards[0, 0, 0] = rewards[1, 2] = torch.nan
    rewards[2, :, 1], rewards[3] = 0.3, 100.1
    centred = rewards - rewards.nanmean(1, keepdim=True)
    spread = (centred.square().nansum(1, keepdim=True) / (rewards.isfinite().sum(1, keepdim=True) - 1)).sqrt()
    sums, scored = (centred / (spread + 1e-4) * weights).nansum(2).flatten(), rewards.isfinite().any(2).flatten()
    expected = scored * (sums - sums[scored].mean()) / (sums[scored].std() + 1e-4)
    result = group_advantages(rewards.flatten(0, 1), 5, weights=weights, aggregation="normalize_then_sum")
    torch.testing.assert_close(result.values, expected, rtol=0, atol=1e-9)
    assert not result.values[15:].any()
    assert result.zero_variance.tolist() == [False, False, False, True]
    torch.testing.assert_close(result.rewards[scored], (rewards * weights).nansum(2).flatten()[scored])

import math
from itertools import accumulate

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_cases import make_case, reference, run

import grpokit_loss as gl

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)
scales = st.sampled_from(["group", "batch", "none"])
aggregations = st.sampled_from(["sum_then_normalize", "normalize_then_sum"])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@st.composite
def tables(draw, values=None):
    """Rewards [groups, members, functions]. Eighths add without rounding, and often tie."""
    shape = draw(st.tuples(st.integers(1, 4), st.integers(2, 5), st.integers(1, 3)))
    values = st.integers(-40, 40).map(lambda n: math.nan if n > 32 else n / 8) if values is None else values
    cells = draw(st.lists(values, min_size=math.prod(shape), max_size=math.prod(shape)))
    return torch.tensor(cells, dtype=torch.float64).view(shape)


def advantages(table, scale, aggregation="sum_then_normalize"):
    result = gl.group_advantages(table.flatten(0, 1), table.shape[1], scale=scale, aggregation=aggregation)
    return result.values.view(table.shape[:2])


@seeded
@given(tables(), scales, aggregations)
def test_a_groups_advantages_sum_to_zero_and_unscored_rows_get_none(table, scale, aggregation):
    values = advantages(table, scale, aggregation)
    assert_same(values.sum(1), torch.zeros(len(table), dtype=torch.float64))
    assert not values[table.isnan().all(2)].any()


@seeded
@given(tables(), scales)
def test_a_higher_reward_gets_a_higher_advantage(table, scale):
    rewards = table[:, :, 0]
    values, gaps = advantages(rewards[:, :, None], scale), rewards[:, :, None] - rewards[:, None]
    assert torch.equal((values[:, :, None] - values[:, None]).sign()[~gaps.isnan()], gaps.sign()[~gaps.isnan()])


@seeded
@given(tables(), scales, st.integers(-1000, 1000))
def test_shifting_rewards_changes_no_advantage(table, scale, shift):
    table = table[:, :, :1]
    shifts = shift if scale == "batch" else shift * torch.arange(1, len(table) + 1)[:, None, None]
    assert_same(advantages(table + shifts, scale), advantages(table, scale))


@seeded
@given(tables(), scales, aggregations, st.data())
def test_advantages_follow_their_rows_through_any_reordering(table, scale, aggregation, data):
    groups, members, functions = (data.draw(st.permutations(range(size))) for size in table.shape)
    moved = advantages(table[groups][:, members][:, :, functions], scale, aggregation)
    assert_same(moved, advantages(table, scale, aggregation)[groups][:, members])


@seeded
@given(tables(st.floats(-1e6, 1e6)), scales, aggregations, st.sampled_from([torch.float32, torch.float64]))
def test_equal_rewards_give_exactly_zero(table, scale, aggregation, dtype):
    table[0] = table[0, 0].clone()
    assert not advantages(table.to(dtype), scale, aggregation)[0].any()


@st.composite
def cases(draw):
    loss_type = draw(st.sampled_from(["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]))
    corrections = ["token_truncate", "token_mask", *["sequence_truncate", "sequence_mask"] * (loss_type != "vespo")]
    return make_case(
        tuple(draw(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(sum))),
        vocab=11,
        width=4,
        loss_type=loss_type,
        beta=draw(st.sampled_from([0.0, 0.1])),
        importance_sampling_level=draw(st.sampled_from(["token", "sequence"])),
        off_policy_mask_threshold=draw(st.sampled_from([None, 0.1])),
        sampler=True,
        sampler_correction=draw(st.none() | st.sampled_from(corrections)),
        **{name: draw(st.booleans()) for name in ("off_policy", "mask", "policy_mask", "use_bias_correction_kl")},
    ).double()


def micro_batch(case, rows):
    batch, ends = case.batch, list(accumulate(case.batch.lengths))
    tokens = [token for row in rows for token in range(ends[row] - batch.lengths[row], ends[row])]
    cut = {
        name: value[rows if name in ("advantages", "weights") else tokens]
        for name, value in vars(batch).items()
        if torch.is_tensor(value)
    }
    return case.hidden[tokens], case.head, gl.LossBatch(lengths=[batch.lengths[row] for row in rows], **cut)


@seeded
@given(cases(), st.data())
def test_any_split_of_a_step_gives_the_same_loss_and_gradient(case, data):
    order = data.draw(st.permutations(range(len(case.batch.lengths))))
    homes = {row: data.draw(st.integers(0, 2)) for row in order}
    parts = [micro_batch(case, [row for row in order if homes[row] == home]) for home in set(homes.values())]
    chunk_size = data.draw(st.integers(1, 12))
    loss = sum(gl.grpo_loss(*part, case.objective, backend="torch", chunk_size=chunk_size).loss for part in parts)
    whole, gradients = run(case, "logits-torch")
    assert_same([loss, *torch.autograd.grad(loss, case.leaves)], [whole.loss, *gradients])


@seeded
@given(cases(), st.sampled_from([math.nan, math.inf, -math.inf, -1e10]))
def test_values_in_masked_slots_change_nothing(case, junk):
    mask = torch.arange(len(case.hidden), device=case.hidden.device) % 3 > 0
    clean = case.with_batch(mask=mask)
    logprobs = {name: value for name, value in vars(clean.batch).items() if "logprobs" in name and value is not None}
    dirty = clean.with_batch(**{name: value.masked_fill(~mask, junk) for name, value in logprobs.items()})
    (expected, expected_gradients), (output, gradients) = run(clean, "torch"), run(dirty, "torch")
    assert_same([output.loss, *gradients], [expected.loss, *expected_gradients])
    assert not gradients[0][~mask].any()


@seeded
@given(cases())
def test_any_combination_of_settings_has_the_textbook_gradient(case):
    logprobs = {name: value for name, value in vars(case.batch).items() if "logprobs" in name and value is not None}
    case = case.with_batch(**{name: value.double() for name, value in logprobs.items()})
    assert_same(run(case, "torch")[1], list(reference(case)[1]))

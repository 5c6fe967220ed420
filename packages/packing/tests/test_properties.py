from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st

from grpokit_packing import pack

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
shapes = st.lists(st.tuples(st.integers(1, 20), st.lists(st.integers(0, 20), max_size=6)), max_size=8)
budgets = st.integers(1, 120)


def distinct_tokens(shape):
    fresh = count()
    prompts = [[next(fresh) for _ in range(size)] for size, _ in shape]
    return prompts, [[[next(fresh) for _ in range(size)] for size in rows] for _, rows in shape]


@seeded
@given(shapes, budgets)
def test_every_row_is_packed_once_within_the_budget(shape, budget):
    prompts, completions = distinct_tokens(shape)
    packs = pack(prompts, completions, token_budget=budget)
    rows = [(group, member) for group, (_, sizes) in enumerate(shape) for member in range(len(sizes))]
    assert sorted(row for batch in packs for row in batch.rows) == rows
    for batch in packs:
        needed = {token for g, m in batch.rows for token in prompts[g] + completions[g][m][:-1]}
        assert sorted(batch.input_ids[0].tolist()) == sorted(needed)
        assert len(needed) <= budget or len(batch.rows) == 1


@seeded
@given(shapes, budgets | st.none())
def test_each_target_is_predicted_by_the_token_before_it_at_its_unpacked_position(shape, budget):
    prompts, completions = distinct_tokens(shape)
    for batch in pack(prompts, completions, token_budget=budget):
        expected = [
            ((prompts[g] + completions[g][m])[position], position, token)
            for g, m in batch.rows
            for position, token in enumerate(completions[g][m], start=len(prompts[g]) - 1)
        ]
        found = batch.input_ids[0, batch.predictors], batch.position_ids[0, batch.predictors], batch.target_ids
        assert list(zip(*(values.tolist() for values in found), strict=True)) == expected
        assert batch.lengths == tuple(len(completions[g][m]) for g, m in batch.rows)


@seeded
@given(shapes, budgets)
def test_what_fits_the_budget_is_not_split(shape, budget):
    packs = pack(*distinct_tokens(shape), token_budget=budget)
    costs = {g: size + sum(max(n - 1, 0) for n in rows) for g, (size, rows) in enumerate(shape) if rows}
    for group in (group for group, cost in costs.items() if cost <= budget):
        assert sum(group in dict(batch.rows) for batch in packs) == 1
    if 0 < sum(costs.values()) <= budget:
        assert len(packs) == 1

from collections import Counter
from dataclasses import replace
from itertools import count, product, takewhile

from hypothesis import given, settings
from hypothesis import strategies as st

from grpokit.data.schedule import Schedule

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@st.composite
def schedules(draw):
    rows, slots = draw(st.integers(2, 8)), draw(st.integers(1, 4))
    return Schedule(
        prompts=draw(st.integers(1, 20)),
        group_size=draw(st.sampled_from([size for size in range(2, 9) if rows * slots % size == 0])),
        rows_per_batch=rows,
        batches_per_rollout=slots,
        batches_per_step=draw(st.integers(1, 9)),
        iterations=draw(st.integers(1, 3)),
        seed=draw(st.integers(0, 2**32 - 1)),
        data_seed=draw(st.integers(0, 2**32 - 1)),
        shuffle=draw(st.booleans()),
    )


def steps_through(plan, epoch):
    return list(takewhile(lambda shares: shares[0].epoch <= epoch, map(plan.shares, count())))


def draws(plan, epoch):
    rollouts = dict.fromkeys(s.rollout for step in steps_through(plan, epoch) for s in step if s.epoch == epoch)
    return {rollout: plan.draw(plan.places(epoch, rollout)) for rollout in rollouts}


@seeded
@given(schedules(), st.integers(0, 2))
def test_an_epoch_draws_each_prompt_once_and_trains_each_completion_once_an_iteration(plan, epoch):
    drawn, size = draws(plan, epoch), plan.group_size
    assert sorted(row for rollout in drawn.values() for row, _ in rollout) == list(range(plan.prompts))
    shares = [share for step in steps_through(plan, epoch) for share in step if share.epoch == epoch]
    trained = Counter((drawn[share.rollout][row // size][0], row % size) for share in shares for row in share.rows)
    assert trained == dict.fromkeys(product(range(plan.prompts), range(size)), plan.iterations)


@seeded
@given(schedules())
def test_steps_are_never_empty_or_overfull_and_keep_a_rollout_only_while_it_is_needed(plan):
    steps = steps_through(plan, 1)
    for number, step in enumerate(steps):
        assert 0 < sum(len(share.rows) for share in step) <= plan.rows_per_batch * plan.batches_per_step
        later = {(share.epoch, share.rollout) for following in steps[number + 1 :] for share in following}
        assert [share.outlives_step for share in step] == [(share.epoch, share.rollout) in later for share in step]


@seeded
@given(schedules(), schedules())
def test_order_and_seeds_do_not_depend_on_the_batch_sizes_and_no_seed_repeats(plan, other):
    def sequence(schedule):
        return [draw for epoch in (0, 1) for rollout in draws(schedule, epoch).values() for draw in rollout]

    other = replace(other, **{name: getattr(plan, name) for name in ("prompts", "seed", "data_seed", "shuffle")})
    assert sequence(other) == sequence(plan)
    assert len({seed for _, seed in sequence(plan)}) == 2 * plan.prompts

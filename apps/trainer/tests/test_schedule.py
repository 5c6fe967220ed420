from collections import Counter
from itertools import product

import pytest

from grpokit.data.schedule import Schedule


def schedule(**changes):
    sizes = {"prompts": 7, "group_size": 4, "rows_per_batch": 8, "batches_per_rollout": 2, "batches_per_step": 2}
    return Schedule(**{**sizes, "iterations": 1, "seed": 0, "data_seed": 0, "shuffle": True, **changes})


GEOMETRIES = [
    {"prompts": p, "rows_per_batch": b, "batches_per_rollout": s, "batches_per_step": k, "iterations": mu}
    for p, (b, s), k, mu in product([1, 7, 12], [(8, 2), (2, 2), (6, 2), (4, 1)], [1, 2, 3, 8], [1, 2])
]


def steps_in_epoch(plan):
    return -(-plan.batches_per_epoch // plan.batches_per_step)


@pytest.mark.parametrize("epoch", [0, 1])
def test_an_epoch_trains_on_every_completion_once_per_iteration(epoch):
    for geometry in GEOMETRIES:
        plan, seen = schedule(**geometry), Counter()
        for step in range(epoch * steps_in_epoch(plan), (epoch + 1) * steps_in_epoch(plan)):
            for share in plan.shares(step):
                assert share.epoch == epoch
                drawn = plan.draw(plan.places(epoch, share.rollout))
                seen.update((drawn[row // 4][0], row % 4) for row in share.rows)
        assert seen == dict.fromkeys(product(range(plan.prompts), range(4)), plan.iterations), geometry


def test_a_rollout_is_kept_exactly_when_the_next_step_needs_it():
    for geometry in GEOMETRIES:
        plan = schedule(**geometry)
        for step in range(2 * steps_in_epoch(plan)):
            following = plan.shares(step + 1)[0]
            for share in plan.shares(step):
                needed = (share.epoch, share.rollout) == (following.epoch, following.rollout)
                assert share.outlives_step == needed, geometry


def test_order_and_seeds_change_with_the_epoch_and_the_seed():
    plan = schedule(prompts=50, batches_per_rollout=25)
    draws = [
        plan.draw(plan.places(0, 0)),
        plan.draw(plan.places(1, 0)),
        schedule(prompts=50, batches_per_rollout=25, seed=5, data_seed=5).draw(range(50)),
    ]
    assert len({tuple(row for row, _ in draw) for draw in draws}) == 3
    assert len({seed for draw in draws for _, seed in draw}) == 150
    assert plan.draw(plan.places(0, 0)) == draws[0]


def test_unshuffled_prompts_come_in_the_order_of_the_file():
    plan = schedule(shuffle=False)
    assert [[row for row, _ in plan.draw(plan.places(1, rollout))] for rollout in (0, 1)] == [[0, 1, 2, 3], [4, 5, 6]]

import dataclasses
import subprocess
import sys
from random import Random

import pytest
import torch

from grpokit_packing import pack


def groups(*shapes):
    return [[1] * prompt for prompt, _ in shapes], [[[2] * length for length in rows] for _, rows in shapes]


def sizes(packs):
    return [batch.input_ids.shape[1] for batch in packs]


def test_a_worked_example():
    (batch,) = pack([[1, 2], [9], [3]], [[[4, 5, 6], [7]], [], [[8, 0]]])
    assert batch.input_ids.tolist() == [[1, 2, 3, 4, 5, 8]]
    assert batch.position_ids.tolist() == [[0, 1, 0, 2, 3, 1]]
    assert batch.predictors.tolist() == [1, 3, 4, 1, 2, 5]
    assert batch.target_ids.tolist() == [4, 5, 6, 7, 8, 0]
    assert batch.lengths == (3, 1, 2)
    assert batch.rows == ((0, 0), (0, 1), (2, 0))
    with pytest.raises(dataclasses.FrozenInstanceError):
        batch.lengths = ()


@pytest.mark.parametrize("seed", range(100))
def test_invariants(seed):
    random, fresh = Random(seed), iter(range(10**6))
    prompts = [[next(fresh) for _ in range(random.randint(1, 20))] for _ in range(random.randint(0, 9))]
    completions = [
        [[next(fresh) for _ in range(random.randint(0, 15))] for _ in range(random.randint(0, 8))] for _ in prompts
    ]
    budget = random.choice([1, 10, 20, 35, 60, 150, 10**6])
    packs = pack(prompts, completions, token_budget=budget)

    assert sorted(row for p in packs for row in p.rows) == [
        (g, m) for g, rows in enumerate(completions) for m in range(len(rows))
    ]
    assert [p.rows for p in packs] == [p.rows for p in pack(prompts, completions, token_budget=budget)]
    for batch in packs:
        ids, positions = batch.input_ids[0], batch.position_ids[0]
        needed = {token for g, m in batch.rows for token in prompts[g] + completions[g][m][:-1]}
        assert sorted(ids.tolist()) == sorted(needed)
        assert len(ids) <= budget or len(batch.rows) == 1
        split = batch.predictors.split(batch.lengths), batch.target_ids.split(batch.lengths)
        for (g, m), predictors, targets in zip(batch.rows, *split, strict=True):
            row, start = completions[g][m], len(prompts[g]) - 1
            assert targets.tolist() == row
            assert ids[predictors].tolist() == (prompts[g] + row)[start:-1]
            assert positions[predictors].tolist() == list(range(start, start + len(row)))
    for g, rows in enumerate(completions):
        if len(prompts[g]) + sum(len(row[:-1]) for row in rows) <= budget:
            assert sum(any(group == g for group, _ in p.rows) for p in packs) == bool(rows)


def test_packs_are_few_and_even():
    assert sizes(pack(*groups(*[(4, (4, 4))] * 10), token_budget=90)) == [50, 50]
    assert sizes(pack(*groups((10, (11,) * 9)), token_budget=50)) == [40, 40, 40]
    assert sizes(pack(*groups(*[(6, (1,))] * 7), token_budget=11)) == [6] * 7
    assert sizes(pack(*groups((2, (30, 3, 3)), (2, (3,))), token_budget=10)) == [31, 10]


def test_no_budget_gives_one_pack_and_no_rows_give_none():
    assert sizes(pack(*groups((500, (900, 2)), (3, (4,))))) == [1406]
    assert pack([], []) == pack([[1], []], [[], []]) == []


def test_to_moves_every_tensor():
    batch = pack(*groups((2, (3,))))[0].to("meta")
    tensors = [batch.predictors, batch.target_ids, *filter(torch.is_tensor, batch.model_inputs().values())]
    assert [tensor.device.type for tensor in tensors] == ["meta"] * 5


@pytest.mark.parametrize(
    ("prompts", "completions", "budget", "error", "message"),
    [
        ([[1]], [], None, ValueError, "1 prompts and 0 groups"),
        ([[]], [[[1]]], None, ValueError, r"prompts\[0\] is empty"),
        (["text"], [[[1]]], None, TypeError, r"prompts\[0\] is 'text'"),
        ([[1]], [[2, 3]], None, TypeError, r"completions\[0\]\[0\] is 2"),
        ([[1]], [[[2], [-100]]], None, ValueError, r"completions\[0\]\[1\] holds ids from -100"),
        ([[1]], [[[2]]], 0, ValueError, "token_budget is 0"),
        ([[1]], [[[2]]], 2.5, ValueError, "token_budget is 2.5"),
    ],
)
def test_bad_input_is_named(prompts, completions, budget, error, message):
    with pytest.raises(error, match=message):
        pack(prompts, completions, token_budget=budget)


@pytest.mark.slow
def test_importing_leaves_transformers_alone():
    code = "import sys, grpokit_packing; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

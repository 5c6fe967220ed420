from itertools import combinations_with_replacement, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from grpokit.distributed.partition import balanced, pieces_per_group, shard_of, tokens_of
from grpokit.records import Row
from grpokit_generation import Completion

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@seeded
@given(st.integers(1, 12), st.integers(2, 8), st.integers(1, 8))
def test_every_rank_samples_as_many_completions_whenever_they_divide(groups, size, ranks):
    pieces = pieces_per_group(groups, size, ranks)
    parts = [shard_of(range(groups * pieces), rank, ranks) for rank in range(ranks)]
    assert size % pieces == 0
    assert [piece for part in parts for piece in part] == list(range(groups * pieces))
    assert max(map(len, parts)) - min(map(len, parts)) <= bool(groups * size % ranks)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from([1, 9]), st.integers(1, 30)), min_size=1, max_size=8),
    st.integers(1, 4),
    st.booleans(),
)
def test_no_other_cuts_give_the_busiest_rank_fewer_tokens(lengths, ranks, shared):
    rows = [Row((0,) * prompt, Completion((0,) * length, (0.0,) * length, True), 1.0) for prompt, length in lengths]
    parts = balanced(rows, ranks, shared)
    assert (len(parts), [i for part in parts for i in part]) == (ranks, list(range(len(rows))))
    best = min(
        max(tokens_of(rows[start:end], shared) for start, end in pairwise([0, *cuts, len(rows)]))
        for cuts in combinations_with_replacement(range(len(rows) + 1), ranks - 1)
    )
    assert max(tokens_of(rows[part.start : part.stop], shared) for part in parts) == best

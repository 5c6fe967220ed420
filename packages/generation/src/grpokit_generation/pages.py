"""Which pages of the cache are free, and how many there may be. No tensors here.

A page holds `PAGE` tokens of every layer in one pool. A prompt is shifted to end where a page ends, so its members
share all its pages, and their own tokens start on pages of their own.
"""

from collections.abc import Sequence
from typing import NamedTuple

PAGE = 64
MAX_WIDTH = 128  # The most tokens that a row is fed before the host looks at its pages again.
_GROWTH = 1.5


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PoolShape(NamedTuple):
    """Layers that keep the same tokens."""

    window: int | None
    token_bytes: int  # of all these layers
    state_bytes: int = 0  # Recurrent layers have this instead: one page holds their state, after however many tokens.

    @property
    def page_bytes(self) -> int:
        return self.state_bytes or PAGE * self.token_bytes

    def columns(self, tokens: int) -> int:
        """Of a page table, for a prompt or for a row's own tokens."""
        return min(tokens, 1) if self.state_bytes else pages_for(tokens)

    def prompt_pages(self, tokens: int) -> range:
        """Those that a prompt's members can see, as columns of their page table."""
        end = self.columns(tokens)
        return range(end - self.columns(min(tokens, self.window or tokens)), end)

    def first_visible(self, tokens: int) -> int:
        """The first of a row's own pages that anything after these tokens can see."""
        return max(0, tokens - self.window + 1) // PAGE if self.window else 0

    def own_pages(self, tokens: int) -> int:
        """The most that a row holds on its way to this many tokens."""
        return min(self.columns(tokens), pages_for((self.window or tokens) + MAX_WIDTH) + 1)

    def row_pages(self, prompt_tokens: int, own_tokens: int) -> int:
        return len(self.prompt_pages(prompt_tokens)) + self.own_pages(own_tokens)


class Pages:
    """Pools that grow on demand within one budget, and never shrink."""

    def __init__(self, shapes: Sequence[PoolShape], budget: int, one_row: Sequence[int], max_rows: int) -> None:
        """Each pool can always grow to its count in `one_row`, so that no row is ever too long to finish."""
        self.shapes = shapes
        self.sizes = [0] * len(shapes)
        self._one_row = one_row
        self._max_rows = max_rows
        self._budget = max(budget, self._bytes(one_row))
        self._free: list[list[int]] = [[] for _ in shapes]

    @property
    def nbytes(self) -> int:
        return self._bytes(self.sizes)

    def has_room(self, counts: Sequence[int]) -> bool:
        return self._slack(self._sizes_for(counts)) >= 0

    def make_free(self, counts: Sequence[int]) -> None:
        """Grow until each pool has its count of free pages, for which there must be room."""
        needed = self._sizes_for(counts)
        spare = self._slack(needed) // len(self.shapes)
        for pool, (size, least) in enumerate(zip(self.sizes, needed, strict=True)):
            if least == size:
                continue
            affordable = max(least, self._one_row[pool]) + spare // self.shapes[pool].page_bytes
            grown = max(least, min(int(size * _GROWTH), affordable, self._max_rows * self._one_row[pool]))
            self._free[pool] += reversed(range(size, grown))
            self.sizes[pool] = grown

    def take(self, pool: int, count: int) -> list[int]:
        return [self._free[pool].pop() for _ in range(count)]

    def release(self, pool: int, pages: Sequence[int]) -> None:
        self._free[pool] += pages

    def _sizes_for(self, counts: Sequence[int]) -> list[int]:
        pools = zip(self.sizes, self._free, counts, strict=True)
        return [size + max(0, count - len(free)) for size, free, count in pools]

    def _slack(self, sizes: Sequence[int]) -> int:
        return self._budget - self._bytes(list(map(max, sizes, self._one_row)))

    def _bytes(self, sizes: Sequence[int]) -> int:
        return sum(size * shape.page_bytes for size, shape in zip(sizes, self.shapes, strict=True))

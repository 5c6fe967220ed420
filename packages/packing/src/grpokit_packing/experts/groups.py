"""Pairs of token and expert, sorted by expert, and matmuls that give each expert's rows its own weight.

Shapes: T tokens, each sent to K of E experts, which makes P = T * K pairs.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

ALIGNMENT = 8  # entries, which make at least the 16 bytes that `grouped_mm` wants
_MOST_EXPERTS = 1023  # that it takes on a GPU


class Groups(NamedTuple):
    pairs: Tensor  # [P]: each row's place among the routes
    experts: Tensor  # [P]: each row's expert, ascending
    rows: Tensor  # [T, K]: each pair's row
    ends: Tensor  # [E]: where each expert's rows end

    @classmethod
    def of(cls, routes: Tensor, count: int) -> "Groups":
        experts, pairs = routes.flatten().int().sort(stable=True)
        numbers = torch.arange(max(len(pairs), count), dtype=torch.int32, device=routes.device)
        rows = torch.empty_like(experts).index_copy_(0, pairs, numbers[: len(pairs)])
        ends = torch.searchsorted(experts, numbers[:count], right=True, out_int32=True)
        return cls(pairs, experts, rows.view(routes.shape), ends)

    def spread(self, x: Tensor) -> Tensor:
        """From a row for each token to a row for each pair."""
        return x.index_select(0, self.pairs // self.rows.shape[1])

    def matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x` [P, inputs] times `weight` [E, inputs, outputs]."""
        if self._is_native(x, weight):
            return grouped_mm(x, weight, offs=self.ends)
        return torch.cat([rows @ matrix for rows, matrix in zip(self._split(x), weight, strict=True)])

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right` over each expert's rows: [E, left's width, right's width]."""
        if not self._is_native(left, right):
            return torch.stack([a.T @ b for a, b in zip(self._split(left), self._split(right), strict=True)])
        # On some GPUs the product over no rows is left unwritten.
        idle = self.ends.diff(prepend=self.ends.new_zeros(1)) == 0
        return grouped_mm(left.T, right, offs=self.ends).masked_fill_(idle[:, None, None], 0)

    def _split(self, x: Tensor) -> list[Tensor]:
        return [x[begin:end] for begin, end in pairwise([0, *self.ends.tolist()])]

    def _is_native(self, left: Tensor, right: Tensor) -> bool:
        """`grouped_mm` is one kernel in bfloat16 on Hopper and datacenter Blackwell. Elsewhere it loops, but in C++."""
        widths = (left.shape[1], *right.shape[1:])
        aligned = not any(width % ALIGNMENT for width in widths) and not (left.data_ptr() % 16 or right.data_ptr() % 16)
        if not aligned or left.dtype == torch.float64 or len(self.ends) > _MOST_EXPERTS:
            return False
        return left.is_cpu or (left.is_cuda and torch.cuda.get_device_capability(left.device) >= (8, 0))

"""Bring the output of retired rows to the host, no sooner than someone needs it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from grpokit_generation.completion import Completion
from grpokit_generation.scheduler import Row

OnGroup = Callable[[int, list[Completion]], object]


class Retired(NamedTuple):
    """Copies of some rows' output, on the device."""

    rows: list[Row]
    counts: Tensor
    tokens: Tensor
    logprobs: Tensor


class Harvest:
    def __init__(self, group_size: int, stop_token_ids: Sequence[int], on_group: OnGroup | None) -> None:
        self._group_size, self._stops, self._on_group = group_size, set(stop_token_ids), on_group
        self._on_device: list[Retired] = []
        self._ended: Counter[int] = Counter()  # rows of each prompt
        self._completions: dict[tuple[int, int], Completion] = {}

    def add(self, retired: Retired) -> None:
        self._on_device.append(retired)
        if self._on_group is None:
            return
        for row in retired.rows:
            self._ended[row.prompt] += 1
            if self._ended[row.prompt] == self._group_size:
                self._fetch()
                self._on_group(row.prompt, [self._completions[row.prompt, i] for i in range(self._group_size)])

    def completions(self) -> list[Completion]:
        self._fetch()
        return [self._completions[key] for key in sorted(self._completions)]

    def _fetch(self) -> None:
        if not self._on_device:
            return
        batches, *outputs = zip(*self._on_device, strict=True)
        counts, tokens, logprobs = (torch.cat(output).cpu() for output in outputs)
        rows, self._on_device = [row for batch in batches for row in batch], []
        for index, (row, count) in enumerate(zip(rows, counts.tolist(), strict=True)):
            ids = tuple(tokens[index, :count].tolist())
            completion = Completion(ids, tuple(logprobs[index, :count].tolist()), finished=ids[-1] in self._stops)
            self._completions[row.prompt, row.member] = completion

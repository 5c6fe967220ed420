"""Bring the output of retired rows to the host while the others decode."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from grpokit_generation.completion import Completion
from grpokit_generation.scheduler import Row

OnGroup = Callable[[int, list[Completion]], object]


class Download:
    """Tensors as they are at one point of the device's queue. Asking for them does not stall the device."""

    def __init__(self, *tensors: Tensor) -> None:
        device = tensors[0].device
        self._copies = [tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True) for tensor in tensors]
        self._arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> list[Tensor]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copies


class Harvest:
    def __init__(self, group_size: int, stop_token_ids: Sequence[int], on_group: OnGroup | None) -> None:
        self._group_size, self._stops, self._on_group = group_size, set(stop_token_ids), on_group
        self._under_way: tuple[list[Row], Download] | None = None
        self._ended: Counter[int] = Counter()  # rows of each prompt
        self._completions: dict[tuple[int, int], Completion] = {}

    def add(self, rows: list[Row], output: Download) -> None:
        """`output` holds the rows' counts, tokens and log-probs. It is read once the next rows retire."""
        self._read()
        self._under_way = rows, output
        if self._on_group is None:
            return
        for row in rows:
            self._ended[row.prompt] += 1
            if self._ended[row.prompt] == self._group_size:
                self._read()
                self._on_group(row.prompt, [self._completions[row.prompt, i] for i in range(self._group_size)])

    def completions(self) -> list[Completion]:
        self._read()
        return [self._completions[key] for key in sorted(self._completions)]

    def _read(self) -> None:
        if self._under_way is None:
            return
        (rows, output), self._under_way = self._under_way, None
        counts, tokens, logprobs = output.wait()
        for index, (row, count) in enumerate(zip(rows, counts.tolist(), strict=True)):
            ids = tuple(tokens[index, :count].tolist())
            completion = Completion(ids, tuple(logprobs[index, :count].tolist()), finished=ids[-1] in self._stops)
            self._completions[row.prompt, row.member] = completion

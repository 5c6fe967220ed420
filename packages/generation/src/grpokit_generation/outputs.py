"""Bring the output of retired requests to the host while the others decode."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from grpokit_generation.completion import Completion
from grpokit_generation.scheduler import Request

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


class OutputCollector:
    def __init__(self, group_size: int, stop_token_ids: Sequence[int], on_group: OnGroup | None) -> None:
        self._group_size = group_size
        self._stops = set(stop_token_ids)
        self._on_group = on_group
        self._pending: tuple[list[Request], Download] | None = None
        self._ended: Counter[int] = Counter()  # requests of each prompt
        self._completions: dict[tuple[int, int], Completion] = {}

    def add(self, requests: list[Request], output: Download) -> None:
        """`output` holds the requests' counts, tokens and log-probs. It is read once the next requests retire."""
        self._read()
        self._pending = requests, output
        if self._on_group is None:
            return
        for request in requests:
            self._ended[request.prompt] += 1
            if self._ended[request.prompt] == self._group_size:
                self._read()
                group = [self._completions[request.prompt, member] for member in range(self._group_size)]
                self._on_group(request.prompt, group)

    def completions(self) -> list[Completion]:
        self._read()
        return [self._completions[key] for key in sorted(self._completions)]

    def _read(self) -> None:
        if self._pending is None:
            return
        requests, output = self._pending
        self._pending = None
        counts, tokens, logprobs = output.wait()
        for index, (request, count) in enumerate(zip(requests, counts.tolist(), strict=True)):
            ids = tuple(tokens[index, :count].tolist())
            sampler_logprobs = tuple(logprobs[index, :count].tolist())
            self._completions[request.key] = Completion(ids, sampler_logprobs, finished=ids[-1] in self._stops)

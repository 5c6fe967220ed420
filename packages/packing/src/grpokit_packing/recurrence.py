"""Recurrent layers on a pack: each prompt runs once, and its completions start from what it leaves.

Shapes: T tokens and C channels. A run is a prompt or a completion.
"""

from itertools import accumulate, chain

import torch
from torch import Tensor
from torch.nn import functional

from grpokit_models import gated_delta_rule
from grpokit_packing.devices import kernels_serve
from grpokit_packing.layout import Layout, send


class PackedRecurrence:
    """The `Recurrence` of one pack. It keeps no activation between calls, so a layer can be recomputed."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout = layout
        self._completions = tuple(chain.from_iterable(layout.completions))
        owners = [prompt for prompt, rows in enumerate(layout.completions) for _ in rows]
        self._owners = send(torch.tensor(owners, dtype=torch.int64, device="cpu"), device)
        lengths = torch.tensor([*layout.prompts, *self._completions], device="cpu")
        self._ends = send(lengths.cumsum(0).int().repeat_interleave(lengths), device)  # of each token's run
        self._windows: dict[int, _Windows] = {}

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
        if x.dtype != torch.float64 and kernels_serve(x.device):
            from grpokit_packing import convolution  # It imports Triton.

            tiles = self._layout.tiles(x.device, convolution.TILE)
            return convolution.convolve(x, weight, bias, tiles, self._ends, silu)
        channels, width = weight.shape
        if width not in self._windows:
            self._windows[width] = _Windows(self._layout, width - 1, x.device)
        windows = self._windows[width]
        spaced = _rows(x, windows.sources).masked_fill_(windows.blank, 0)
        bias = None if bias is None else bias.to(x.dtype)
        mixed = functional.conv1d(spaced.T, weight[:, None].to(x.dtype), bias, groups=channels)
        mixed = mixed.T.contiguous().index_select(0, windows.outputs)
        return functional.silu(mixed) if silu else mixed

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
    ) -> Tensor:
        prompts = self._layout.prompts
        sizes = [sum(prompts), sum(self._completions)]
        queries, keys, values, log_decays, betas = (one.split(sizes) for one in (query, key, value, log_decay, beta))
        first, states = gated_delta_rule(queries[0], keys[0], values[0], log_decays[0], betas[0], prompts)
        if not self._completions:
            return first
        states = _rows(states.flatten(1), self._owners).unflatten(1, states.shape[1:])
        rest, _ = gated_delta_rule(queries[1], keys[1], values[1], log_decays[1], betas[1], self._completions, states)
        return torch.cat([first, rest])


class _Windows:
    """The pack with `reach` more tokens ahead of each run: blanks for a prompt, and a prompt's last for a completion.

    One plain convolution of that is right at the pack's own tokens.
    """

    def __init__(self, layout: Layout, reach: int, device: torch.device) -> None:
        # Each run's length, and the range of the tokens that it continues.
        runs = [(length, 0, 0) for length in layout.prompts]
        for prompt, end, rows in zip(layout.prompts, accumulate(layout.prompts), layout.completions, strict=False):
            runs += [(length, end - prompt, end) for length in rows]
        lengths, starts, ends = torch.tensor(runs, device="cpu").T
        tokens = torch.arange(layout.size, device="cpu")
        outputs = tokens + reach * torch.repeat_interleave(lengths)  # where each token's window starts
        ahead = torch.arange(reach, device="cpu")
        earlier = ends[:, None] - reach + ahead
        sources = tokens.new_empty(layout.size + reach * len(runs))
        sources[outputs + reach] = tokens
        sources[outputs[lengths.cumsum(0) - lengths, None] + ahead] = earlier.masked_fill(earlier < starts[:, None], -1)
        self.sources = send(sources.clamp(min=0), device)
        self.blank = send(sources[:, None] < 0, device)
        self.outputs = send(outputs, device)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """Unlike indexing, this sums the gradients of a repeated row in a fixed order on every device."""
    return functional.embedding(index, table)

"""Where a pack's prompts and completions lie, and the variable-length attention problems that follow from it."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise, repeat

import torch
from torch import Tensor

from grpokit_models import ImageBlocks, Placed, Run


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`. From the host to a GPU, go through pinned memory, so that the host does not wait."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Segments:
    """Runs of queries, each attending to its own run of keys. No run is empty.

    When causal, a run's last query is aligned with its last key, and a query sees the `window` keys that end there.
    """

    def __init__(
        self,
        queries: Sequence[int],
        keys: Sequence[int],
        device: torch.device,
        *,
        causal: bool,
        window: int | None = None,
    ) -> None:
        self.causal, self.window = causal, window
        self.query_starts = list(accumulate(queries, initial=0))
        self.key_starts = list(accumulate(keys, initial=0))
        self.max_queries, self.max_keys = max(queries), max(keys)
        offsets = torch.tensor([self.query_starts, self.key_starts], dtype=torch.int32, device="cpu")
        self.query_offsets, self.key_offsets = send(offsets, device)


class SharedPlan:
    """Every prompt and completion attends to itself. Then a group's completions, as one run, attend to its prompt."""

    def __init__(self, layout: "Layout", device: torch.device) -> None:
        runs = [*layout.prompts, *chain.from_iterable(layout.completions)]
        continued = layout.prompts[: len(layout.completions)]
        self.own = Segments(runs, runs, device, causal=True)
        self.prompt_keys = slice(0, sum(continued))
        self.completion_queries = slice(sum(layout.prompts), layout.size)
        totals = [sum(lengths) for lengths in layout.completions]
        self.shared = Segments(totals, continued, device, causal=False) if totals else None


class WindowPlan:
    """Under a sliding window, each completion's keys are a copy of its prompt's last keys followed by its own."""

    def __init__(self, layout: "Layout", device: torch.device, window: int) -> None:
        queries, keys = list(layout.prompts), list(layout.prompts)
        start = sum(layout.prompts)
        ramp = torch.arange(layout.size, device="cpu")
        sources = [ramp[:start]]
        for prompt, end, lengths in zip(layout.prompts, accumulate(layout.prompts), layout.completions, strict=False):
            visible = min(prompt, window - 1)
            for length in lengths:
                queries.append(length)
                keys.append(visible + length)
                sources += [ramp[end - visible : end], ramp[start : start + length]]
                start += length
        self.segments = Segments(queries, keys, device, causal=True, window=window)
        self.key_sources = send(torch.cat(sources), device)


class SharedTiles:
    """Every run cut into tiles of at most `size` tokens, as int32 [tiles, 5]. The ones with most work come first.

    `queries`: first token, end, start of the run, start and end of the prompt that it continues.
    `keys`, and the `prompt_keys` among them: first token, end, end of the run, start and end of its completions.
    """

    def __init__(self, layout: "Layout", device: torch.device, size: int) -> None:
        runs = []  # start, end, and the ranges of its prompt and its completions
        prompt, start = 0, sum(layout.prompts)
        for length, rows in zip(layout.prompts, chain(layout.completions, repeat(())), strict=False):
            ends = list(accumulate(rows, initial=start))
            runs.append((prompt, prompt + length, (0, 0), (start, ends[-1])))
            runs += [(*row, (prompt, prompt + length), (0, 0)) for row in pairwise(ends)]
            prompt, start = prompt + length, ends[-1]
        tiles = [(first, min(first + size, run[1]), run) for run in runs for first in range(run[0], run[1], size)]
        queries = [(first, end, run[0], *run[2]) for first, end, run in tiles]
        keys = [(first, end, run[1], *run[3]) for first, end, run in tiles]
        queries.sort(key=lambda tile: tile[2] - tile[1] + tile[3] - tile[4])
        keys.sort(key=lambda tile: tile[0] - tile[2])
        prompt_keys = sorted((tile for tile in keys if tile[0] < prompt), key=lambda tile: tile[3] - tile[4])
        self.prompt_tokens = prompt
        self.queries, self.keys, self.prompt_keys = (
            send(torch.tensor(table, dtype=torch.int32, device="cpu"), device) for table in (queries, keys, prompt_keys)
        )


class Layout:
    """The lengths of a pack's runs: all prompts come first, then each prompt's completions in turn.

    Prompts with no completion token to feed are the last prompts, and have no entry in `completions`.
    This is not a dataclass, because distributed wrappers rebuild those when they pass as arguments.
    """

    def __init__(
        self, prompts: Sequence[int], completions: Sequence[Sequence[int]], images: Sequence[Placed] = ()
    ) -> None:
        """`images` holds those of each run, in the order of the pack."""
        self.prompts, self.completions, self.images = prompts, completions, images
        self.image_blocks: ImageBlocks | None = None  # Set by a model whose images see themselves, as it starts.
        self.size = sum(prompts) + sum(map(sum, completions))
        self._longest = max([*prompts, *(p + max(c) for p, c in zip(prompts, completions, strict=False))])
        self._plans: dict[tuple[torch.device, int | None], SharedPlan | WindowPlan] = {}
        self._tiles: dict[tuple[torch.device, int], SharedTiles] = {}

    def runs(self) -> list[Run]:
        owners = [*[None] * len(self.prompts), *(prompt for prompt, rows in enumerate(self.completions) for _ in rows)]
        return list(map(Run, chain(self.prompts, *self.completions), self.images, owners))

    def is_cut_by(self, window: int | None) -> bool:
        return window is not None and window < self._longest

    def tiles(self, device: torch.device, size: int) -> SharedTiles:
        if (device, size) not in self._tiles:
            self._tiles[device, size] = SharedTiles(self, device, size)
        return self._tiles[device, size]

    def plan(self, device: torch.device, window: int | None) -> SharedPlan | WindowPlan:
        """Return the plan for a layer, built once for all layers and passes."""
        window = window if self.is_cut_by(window) else None
        if (device, window) not in self._plans:
            plan = SharedPlan(self, device) if window is None else WindowPlan(self, device, window)
            self._plans[device, window] = plan
        return self._plans[device, window]

"""Turn groups of token ids into packs.

Shapes: T tokens are fed to the model, and they predict N completion tokens.
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from grpokit_models import Placed, check_placed
from grpokit_packing.budget import assign_rows
from grpokit_packing.layout import Layout, send
from grpokit_packing.mask import PackMask


@dataclass(frozen=True, slots=True, eq=False)
class Pack:
    """One micro-batch: its prompts, then its completions without their last tokens, in a single sequence."""

    input_ids: Tensor  # [1, T]
    position_ids: Tensor  # [1, T]; a completion's continue from its prompt's
    predictors: Tensor  # [N]; the index in T whose output predicts each target
    target_ids: Tensor  # [N]; the rows' completions, end to end
    lengths: tuple[int, ...]  # of each row's completion
    rows: tuple[tuple[int, int], ...]  # (group, member) of each row, ascending
    _layout: Layout = field(repr=False)

    def to(self, device: torch.device | str) -> "Pack":
        """Return this pack on `device`. A copy from the host to a GPU does not wait for that GPU."""
        device = torch.device(device)
        return replace(
            self,
            input_ids=send(self.input_ids, device),
            position_ids=send(self.position_ids, device),
            predictors=send(self.predictors, device),
            target_ids=send(self.target_ids, device),
        )

    def model_inputs(self) -> dict[str, Any]:
        """Keyword arguments for a causal LM or its decoder. Outside `packed_attention`, the model raises on them."""
        return {
            "input_ids": self.input_ids,
            "position_ids": self.position_ids,
            # Given no mask, transformers looks for sequence starts in the positions, which waits for the device.
            "attention_mask": PackMask.of(self.input_ids),
            "use_cache": False,
            "packed_layout": self._layout,
        }


def pack(
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[Sequence[int]]],
    *,
    token_budget: int | None = None,
    images: Sequence[Sequence[Placed]] | None = None,
) -> list[Pack]:
    """Pack each `prompts[g]` with its `completions[g]`, feeding at most `token_budget` tokens a pack.

    A group over the budget is split, with its prompt repeated. A single row over it gets a pack of its own.
    `images[g][m]` are those of a prompt and one of its completions, counted as one text.
    """
    if token_budget is not None and (
        isinstance(token_budget, bool) or not isinstance(token_budget, Integral) or token_budget < 1
    ):
        raise ValueError(f"token_budget is {token_budget!r}. Pass a positive integer, or None for a single pack.")
    if len(prompts) != len(completions):
        raise ValueError(
            f"Got {len(prompts)} prompts and {len(completions)} groups of completions. "
            "Pass one list of completions for each prompt."
        )
    prompt_ids = [_token_ids(prompt, f"prompts[{g}]") for g, prompt in enumerate(prompts)]
    row_ids = [
        [_token_ids(row, f"completions[{g}][{m}]") for m, row in enumerate(rows)] for g, rows in enumerate(completions)
    ]
    for group, prompt in enumerate(prompt_ids):
        if row_ids[group] and not prompt:
            raise ValueError(
                f"prompts[{group}] is empty, so nothing predicts its completions' first tokens. "
                "Give it at least one token, such as the beginning-of-sequence token."
            )
    images = _checked_images(images, prompt_ids, row_ids)
    fed = [[max(len(row) - 1, 0) for row in rows] for rows in row_ids]
    assignments = assign_rows([len(prompt) for prompt in prompt_ids], fed, token_budget)
    return [_build(members, prompt_ids, row_ids, images) for members in assignments]


def _checked_images(
    images: Sequence[Sequence[Placed]] | None, prompts: list[array], completions: list[list[array]]
) -> Sequence[Sequence[Placed]] | None:
    if images is None or not any(map(any, images)):
        return None
    if list(map(len, images)) != list(map(len, completions)):
        raise ValueError("images must have one entry for each completion. Pass () for one that has none.")
    for group, (prompt, rows) in enumerate(zip(prompts, images, strict=True)):
        for member, placed in enumerate(rows):
            check_placed(prompt + completions[group][member], placed, f"The text of completions[{group}][{member}]")
        if len({_between(placed, 0, len(prompt)) for placed in rows}) > 1:
            raise ValueError(f"prompts[{group}] has different images for its completions. Make a group of each.")
    return images


def _between(placed: Placed, first: int, end: float = math.inf) -> Placed:
    return tuple((start - first, images) for start, images in placed if first <= start < end)


def _token_ids(tokens: Sequence[int], name: str) -> array:
    try:
        # Unsigned, so that the conversion itself refuses negative ids.
        return array("Q", list(tokens))
    except TypeError as error:
        raise TypeError(f"{name} is {tokens!r:.60}. Pass a sequence of integer token ids.") from error
    except OverflowError as error:
        raise ValueError(
            f"{name} holds ids from {min(tokens)} to {max(tokens)}. Pass ids in the vocabulary."
        ) from error


def _build(
    members: dict[int, list[int]],
    prompts: list[array],
    completions: list[list[array]],
    images: Sequence[Sequence[Placed]] | None,
) -> Pack:
    fed = {g: [len(completions[g][m]) - 1 for m in ms if len(completions[g][m]) > 1] for g, ms in members.items()}
    order = sorted(members, key=lambda group: not fed[group])
    placed = []
    if images:
        placed = [_between(images[group][0], 0, len(prompts[group])) for group in order]
        fed_rows = [(g, m) for g in order for m in members[g] if len(completions[g][m]) > 1]
        placed += [_between(images[g][m], len(prompts[g])) for g, m in fed_rows]
    layout = Layout([len(prompts[group]) for group in order], [fed[group] for group in order if fed[group]], placed)
    ramp = array("Q", range(layout.size))
    ids, positions, predictors, targets = (array("Q") for _ in range(4))
    prompt_end = {}
    for group in order:
        ids += prompts[group]
        positions += ramp[: len(prompts[group])]
        prompt_end[group] = len(ids)
    rows = tuple((group, member) for group in members for member in members[group])
    for group, member in rows:
        if row := completions[group][member]:
            start, count = len(prompts[group]), len(row) - 1
            predictors.append(prompt_end[group] - 1)
            predictors += ramp[len(ids) : len(ids) + count]
            ids += row[:-1]
            positions += ramp[start : start + count]
            targets += row
    lengths = tuple(len(completions[group][member]) for group, member in rows)
    return Pack(
        _tensor(ids)[None], _tensor(positions)[None], _tensor(predictors), _tensor(targets), lengths, rows, layout
    )


def _tensor(values: array) -> Tensor:
    return torch.frombuffer(values, dtype=torch.int64) if values else torch.empty(0, dtype=torch.int64, device="cpu")

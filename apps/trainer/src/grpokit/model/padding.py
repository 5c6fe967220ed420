"""Padded micro-batches, for models that cannot be packed."""

from collections.abc import Sequence

import torch

from grpokit.records import Padded
from grpokit_models import Placed


def pad(
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[int]],
    seen: Sequence[int] = (),
    images: Placed = (),
) -> Padded:
    """Lay out one completion per prompt. A completion's last token predicts nothing, so it is left out.

    Unless `seen` is given: then every token is there, and the attention mask covers that many of each completion's.
    """
    pairs = list(zip(prompts, completions, strict=True))
    rows = [torch.tensor([*prompt, *(completion if seen else completion[:-1])]) for prompt, completion in pairs]
    width = max(map(len, rows))
    # A real token, as Gemma 3n's gradient is NaN at a pad token's zero embedding, even where nothing reads it.
    input_ids = torch.stack([torch.cat([row, row[-1].expand(width - len(row))]) for row in rows])
    ends = [len(prompt) + count for prompt, count in zip(prompts, seen, strict=True)] if seen else [*map(len, rows)]
    positions = [torch.arange(len(completion)) + len(prompt) - 1 for prompt, completion in pairs]
    return Padded(
        input_ids=input_ids,
        attention_mask=(torch.arange(width) < torch.tensor(ends)[:, None]).long(),
        row_index=torch.repeat_interleave(torch.tensor([len(completion) for completion in completions])),
        predictors=torch.cat(positions) - width,
        tail=width - min(map(len, prompts)) + 1,
        images=images,
    )


def split_by_length(lengths: Sequence[int], token_budget: int) -> list[list[int]]:
    """Indices of rows of like length, in batches that fit the budget with their padding. A longer row goes alone."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= token_budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches

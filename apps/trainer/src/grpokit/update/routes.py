"""Lay a mixture's recorded routes out over the tokens of a micro-batch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch

from grpokit.records import Padded, RoutedTokens, Row
from grpokit_packing import Pack


def has_all_routes(row: Row) -> bool:
    routes = row.completion.routes
    return routes is not None and len(routes.completion) >= len(row.completion.token_ids)


def share_a_prompt(row: Row, other: Row) -> bool:
    """Rounding may have routed the same text in two ways, which makes two prompts of it."""
    first, second = row.completion.routes, other.completion.routes
    if row.prompt != other.prompt or (first is None) != (second is None):
        return False
    return not (first and second) or first.prompt is second.prompt or np.array_equal(first.prompt, second.prompt)


def routed_tokens(rows: Sequence[Row], seen: Sequence[int], inputs: Pack | Padded) -> RoutedTokens:
    """`inputs` feed every token of these rows. `seen` says how many of each completion's tokens count."""
    size = inputs.input_ids.numel()
    weights, known = np.zeros(size, np.float32), np.zeros(size, bool)
    table = None
    for row, count, (prompt, completion) in zip(rows, seen, _starts(rows, inputs), strict=True):
        weights[prompt : prompt + len(row.prompt_ids)] += 1
        weights[completion : completion + count] = 1
        if routes := row.completion.routes:
            if table is None:
                table = np.zeros((size, *routes.prompt.shape[1:]), routes.prompt.dtype)
            own = routes.completion[: len(row.completion.token_ids)]
            for start, part in ((prompt, routes.prompt), (completion, own)):
                table[start : start + len(part)] = part
                known[start : start + len(part)] = True
    return RoutedTokens(
        weights=torch.from_numpy(weights),
        routes=None if table is None else torch.from_numpy(table),
        known=torch.from_numpy(known),
        complete=all(map(has_all_routes, rows)),
    )


def without_last_targets(inputs: Pack | Padded, lengths: Sequence[int]) -> Pack | Padded:
    """From inputs whose completions were given one token more than `lengths`, so that their last ones are fed."""
    kept = torch.ones(len(inputs.predictors), dtype=torch.bool)
    kept[[end - 1 for end in accumulate(length + 1 for length in lengths)]] = False
    if isinstance(inputs, Padded):
        return replace(inputs, row_index=inputs.row_index[kept], predictors=inputs.predictors[kept])
    targets = inputs.target_ids[kept]
    return replace(inputs, predictors=inputs.predictors[kept], target_ids=targets, lengths=tuple(lengths))


def _starts(rows: Sequence[Row], inputs: Pack | Padded) -> list[tuple[int, int]]:
    """Where each row's prompt and completion begin, among all tokens end to end."""
    if isinstance(inputs, Padded):
        width = inputs.input_ids.shape[1]
        return [(i * width, i * width + len(row.prompt_ids)) for i, row in enumerate(rows)]
    starts = []
    for row, predictors in zip(rows, inputs.predictors.split(inputs.lengths), strict=True):
        prompt_end, *following = predictors[:2].tolist()  # A row's first target follows its prompt's last token.
        starts.append((prompt_end + 1 - len(row.prompt_ids), following[0] if following else 0))
    return starts

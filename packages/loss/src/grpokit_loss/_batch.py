"""What goes into a loss and what comes out."""

from dataclasses import dataclass, replace
from operator import index
from typing import Any

import torch
from torch import Tensor

from grpokit_loss._errors import check_vector


@dataclass(frozen=True)
class LossBatch:
    """Whole rows of one optimizer step, laid end to end with no padding."""

    token_ids: Tensor  # [N]
    lengths: tuple[int, ...]  # R token counts, on the host so that nothing waits for the device
    advantages: Tensor  # [R]
    weights: Tensor  # [R] weight of each token of the row, from `row_weights`
    mask: Tensor | None = None  # [N] false for a token that is not trained on; its other values are never used
    old_logprobs: Tensor | None = None  # [N]; None means on-policy
    ref_logprobs: Tensor | None = None  # [N]; needed when beta is not 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "lengths", tuple(map(index, self.lengths)))
        if min(self.lengths, default=0) < 0:
            raise ValueError(f"lengths holds {min(self.lengths)}. Pass each row's number of tokens, 0 or more.")
        for name in ("advantages", "weights"):
            check_vector(name, getattr(self, name), len(self.lengths), "row in lengths")
        for name in ("token_ids", "mask", "old_logprobs", "ref_logprobs"):
            if name == "token_ids" or getattr(self, name) is not None:
                check_vector(name, getattr(self, name), sum(self.lengths), "token that lengths counts")
        if self.token_ids.is_floating_point():
            raise TypeError(f"token_ids has dtype {self.token_ids.dtype}. Pass integers.")


@dataclass(frozen=True)
class LossOutput:
    """Only `loss` carries a gradient. Per-token values are 0 where the batch's mask is false."""

    loss: Tensor  # [] the weighted sum over tokens
    policy_logprobs: Tensor  # [N]
    entropy: Tensor  # [N]
    kl: Tensor | None  # [N], None when beta is 0
    clipped_low: Tensor  # [N] bool: the ratio is below 1 - epsilon_low and the advantage is negative
    clipped_high: Tensor  # [N] bool: the ratio is above 1 + epsilon_high and the advantage is positive


@dataclass(frozen=True)
class Tokens:
    """A batch, or a stretch of one, with every value spelt out per token and masked slots set to 0."""

    row_count: int
    rows: Tensor  # [N] each token's row
    ids: Tensor
    advantages: Tensor
    weights: Tensor
    mask: Tensor | None
    old_logprobs: Tensor | None
    ref_logprobs: Tensor | None

    @classmethod
    def of(cls, batch: LossBatch, device: torch.device, dtype: torch.dtype) -> "Tokens":
        lengths = send(torch.tensor(batch.lengths, dtype=torch.int64), device)
        rows = torch.repeat_interleave(lengths, output_size=len(batch.token_ids))
        mask = None if batch.mask is None else send(batch.mask, device).bool()

        def floats(values: Tensor) -> Tensor:
            return send(values.detach().to(dtype), device)

        def clean(logprobs: Tensor | None) -> Tensor | None:
            return None if logprobs is None else masked(floats(logprobs), mask)

        return cls(
            row_count=len(batch.lengths),
            rows=rows,
            ids=masked(send(batch.token_ids, device).long(), mask).contiguous(),
            advantages=masked(floats(batch.advantages)[rows], mask),
            weights=masked(floats(batch.weights)[rows], mask),
            mask=mask,
            old_logprobs=clean(batch.old_logprobs),
            ref_logprobs=clean(batch.ref_logprobs),
        )

    def __getitem__(self, span: slice) -> "Tokens":
        cut: dict[str, Any] = {name: value[span] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **cut)

    def row_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its row's trained tokens. The rows must be whole."""
        # index_add sums term by term, which in fp32 drifts over a long row. Apple's GPUs have no fp64.
        terms = values if values.device.type == "mps" else values.double()
        zeros = terms.new_zeros(self.row_count)
        sums = zeros.index_add(0, self.rows, masked(terms, self.mask))
        counts = zeros.index_add(0, self.rows, masked(torch.ones_like(terms), self.mask))
        return (sums / counts.clamp(min=1)).index_select(0, self.rows).to(values.dtype)


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zero the masked tokens of [N] or [N, H] by selection, as a product would keep their NaNs."""
    if mask is None:
        return values
    return torch.where(mask if values.ndim == 1 else mask[:, None], values, 0)


def send(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the work that a GPU has queued."""
    if values.is_cpu and device.type == "cuda":
        # A private copy, as the caller may change its own before the transfer runs.
        return (
            torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values).to(device, non_blocking=True)
        )
    return values.to(device)

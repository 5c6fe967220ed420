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
    sampler_logprobs: Tensor | None = None  # [N], NaN where unknown; for the sampler correction and off-policy mask
    policy_mask: Tensor | None = None  # [N] false for a token that keeps only its KL term
    entropy_bonus: float = 0.0  # the loss falls by this times each token's entropy, where both masks are true

    def __post_init__(self) -> None:
        object.__setattr__(self, "lengths", tuple(map(index, self.lengths)))
        if min(self.lengths, default=0) < 0:
            raise ValueError(f"lengths holds {min(self.lengths)}. Pass each row's number of tokens, 0 or more.")
        for name in ("advantages", "weights"):
            check_vector(name, getattr(self, name), len(self.lengths), "row in lengths")
        for name in ("token_ids", "mask", "old_logprobs", "ref_logprobs", "sampler_logprobs", "policy_mask"):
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
    vespo_weight: Tensor | None = None  # [N] the weight of the token's row under vespo
    sampler_ratio: Tensor | None = None  # [N] old policy over sampler, of the token or its row, under the correction
    sampler_weight: Tensor | None = None  # [N] that ratio once truncated or masked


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
    sampler_logprobs: Tensor | None
    policy_mask: Tensor | None
    entropy_bonus: float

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
            sampler_logprobs=clean(batch.sampler_logprobs),
            policy_mask=None if batch.policy_mask is None else send(batch.policy_mask, device).bool(),
            entropy_bonus=batch.entropy_bonus,
        )

    def __getitem__(self, chunk: slice) -> "Tokens":
        cut: dict[str, Any] = {name: value[chunk] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **cut)

    def row_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its row's trained tokens. The rows must be whole."""
        return self._spread(self._sums(values), values.dtype)

    def row_mean(self, values: Tensor) -> Tensor:
        means = self._sums(values) / self._sums(torch.ones_like(values)).clamp(min=1)
        return self._spread(means, values.dtype)

    def _spread(self, by_row: Tensor, dtype: torch.dtype) -> Tensor:
        # Masking here also keeps a masked slot's gradient, which may be NaN, out of its row's.
        return masked(by_row.index_select(0, self.rows).to(dtype), self.mask)

    def _sums(self, values: Tensor) -> Tensor:
        # index_add sums term by term, which in fp32 drifts over a long row. Apple's GPUs have no fp64.
        terms = values if values.device.type == "mps" else values.double()
        return terms.new_zeros(self.row_count).index_add(0, self.rows, masked(terms, self.mask))


@dataclass(frozen=True)
class PolicyTokens:
    """What a policy term reads: the tokens of some whole rows. Each is [N]. Only the first two have gradients."""

    policy_logprobs: Tensor
    ratio: Tensor  # policy over old, of the token or of its row as `importance_sampling_level` says
    advantages: Tensor
    entropy: Tensor
    _tokens: Tokens

    @property
    def old_logprobs(self) -> Tensor:
        old = self._tokens.old_logprobs
        return self.policy_logprobs.detach() if old is None else old

    @property
    def ref_logprobs(self) -> Tensor | None:
        return self._tokens.ref_logprobs

    @property
    def sampler_logprobs(self) -> Tensor | None:
        return self._tokens.sampler_logprobs

    def row_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its row's trained tokens."""
        return self._tokens.row_sum(values.to(self.ratio.dtype))

    def row_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its row's trained tokens."""
        return self._tokens.row_mean(values.to(self.ratio.dtype))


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

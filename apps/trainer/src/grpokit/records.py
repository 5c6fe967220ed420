"""What passes from stage to stage.

    Prompt -> Group -> JudgedGroup -> ScoredGroup -> StepBatch[MicroBatch] -> LossOutput -> StepReport

Shapes: G completions of one prompt, K reward functions, N completion tokens of a micro-batch laid end to end.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from grpokit_generation import Completion
from grpokit_loss import LossBatch
from grpokit_models import Placed
from grpokit_packing import Pack

Messages = list[dict[str, Any]]
Metrics = dict[str, float]
Span = Callable[[str], AbstractContextManager[None]]  # times a block under a name


@dataclass(frozen=True, slots=True)
class Prompt:
    index: int  # row of the dataset
    content: str | Messages
    token_ids: tuple[int, ...]
    columns: Mapping[str, Any]  # the rest of the dataset row
    seed: int
    images: Placed = ()


@dataclass(frozen=True, slots=True)
class Member:
    """One attempt at a prompt. An environment or a `rollout_func` may give each its own version of that prompt."""

    prompt: str | Messages
    prompt_ids: tuple[int, ...]
    completion: Completion  # with any tool output; its `sampler_logprobs` are NaN where they are not known
    mask: tuple[bool, ...] | None = None  # per token: whether the model wrote it; None if it wrote all
    messages: Messages | None = None  # the completion's turns; None if it is one reply, to be decoded from its ids
    arguments: Mapping[str, Any] = field(default_factory=dict)  # its entries of more arguments for reward functions
    images: Placed = ()  # of the prompt and the completion, counted as one text
    left_out: str | None = None  # why it has no score and is not trained on; after a failed reset, it has no tokens

    @property
    def written(self) -> int:
        """How many tokens the model wrote."""
        return len(self.completion.token_ids) if self.mask is None else sum(self.mask)


@dataclass(frozen=True, slots=True)
class Group:
    prompt: Prompt
    members: tuple[Member, ...]  # [G]

    @property
    def kept(self) -> list[Member]:
        return [member for member in self.members if not member.left_out]


@dataclass(frozen=True, slots=True)
class Row:
    """One completion with all that an update needs. A group's rows may go to different optimizer steps."""

    prompt_ids: tuple[int, ...]
    completion: Completion
    advantage: float
    mask: tuple[bool, ...] | None = None  # as in `Member`
    old_logprobs: tuple[float, ...] | None = None  # None while the weights that sampled the row are still current
    ref_logprobs: tuple[float, ...] | None = None  # recorded with `old_logprobs`, if there is a reference
    images: Placed = ()  # as in `Member`

    @property
    def is_stand_in(self) -> bool:
        """Whether it is `NO_ROW`, which may have gained log-probs or been stored."""
        return (self.prompt_ids, self.completion, self.mask) == (NO_ROW.prompt_ids, NO_ROW.completion, NO_ROW.mask)

    @property
    def prompt(self) -> tuple[tuple[int, ...], Placed]:
        """What identifies its prompt."""
        return self.prompt_ids, tuple(pair for pair in self.images if pair[0] < len(self.prompt_ids))


# It stands in where every completion was left out, so that the step has a gradient of zero.
NO_ROW = Row((1,), Completion((1,), (0.0,), True), advantage=0.0, mask=(False,))


@dataclass(frozen=True, slots=True)
class JudgedGroup:
    group: Group
    texts: tuple[str | Messages, ...]  # [G], as the reward functions saw them
    scores: tuple[tuple[float, ...], ...]  # [G, K], NaN where a function does not apply
    extras: Mapping[str, list[Any]]  # [G] each, from `log_extra`


@dataclass(frozen=True, slots=True)
class ScoredGroup(JudgedGroup):
    rewards: tuple[float, ...]  # [G], the weighted totals
    advantages: tuple[float, ...]  # [G]
    zero_variance: bool

    @property
    def has_signal(self) -> bool:
        """Whether the total rewards differ. Totals such as 0.3 and 0.1 + 0.2 count as equal."""
        known = [reward for reward in self.rewards if not math.isnan(reward)]
        return bool(known) and not math.isclose(min(known), max(known), rel_tol=1e-12, abs_tol=1e-12)

    def rows(self) -> list[Row]:
        pairs = zip(self.group.members, self.advantages, strict=True)
        return [
            Row(one.prompt_ids, one.completion, advantage, one.mask, images=one.images)
            for one, advantage in pairs
            if not one.left_out
        ]


@dataclass(frozen=True, slots=True)
class Rollout:
    epoch: int
    index: int  # counted within the epoch
    rows: Sequence[Row]


@dataclass(frozen=True, slots=True)
class Progress:
    """What one step hands to the next."""

    kept: Rollout | None = None  # the rollout that later steps still train on
    ahead: int = 0  # prompts that dynamic sampling has taken beyond the schedule


@dataclass(frozen=True, slots=True)
class Padded:
    """B rows of width L with N completion tokens in all.

    Padding goes on the right, where no causal model can see it, whatever its positions or recurrent state.
    """

    input_ids: Tensor  # [B, L]
    attention_mask: Tensor  # [B, L]
    row_index: Tensor  # [N]
    predictors: Tensor  # [N] the position that predicts each token, counted from the end, so negative
    tail: int  # how many of the last positions hold all predictors
    images: Placed = ()  # of every row

    def to(self, device: torch.device) -> "Padded":
        names = ("input_ids", "attention_mask", "row_index", "predictors")
        return replace(self, **{name: getattr(self, name).to(device) for name in names})


@dataclass(frozen=True, slots=True)
class RoutedTokens:
    """The T tokens that a pass feeds to a mixture with L routers, each of which picks `top_k` experts."""

    weights: Tensor  # [T] how many of the step's tokens each stands for: several in a shared prompt, none in padding
    routes: Tensor | None  # [T, L, top_k] the experts that the sampler chose, if it recorded any
    known: Tensor  # [T] whether `routes` holds the token's
    complete: bool  # whether it holds those of all rows' tokens

    def to(self, device: torch.device) -> "RoutedTokens":
        routes = None if self.routes is None else self.routes.to(device)
        return RoutedTokens(self.weights.to(device), routes, self.known.to(device), self.complete)


@dataclass(frozen=True, slots=True)
class MicroBatch:
    rows: tuple[int, ...]  # positions in `StepBatch.rows`
    inputs: Pack | Padded
    targets: LossBatch
    routed: RoutedTokens | None = None  # for a mixture whose routers are known


@dataclass(frozen=True, slots=True)
class StepBatch:
    """One optimizer step, as one rank sees it. Its loss is the plain sum over all ranks' micro-batches."""

    rows: tuple[Row, ...]
    counts: tuple[int, ...]  # per row: how many of its tokens count in the loss
    own: tuple[int, ...]  # the rows that this rank answers for
    micro_batches: tuple[MicroBatch, ...]  # of those rows, less the ones that add nothing to the gradient
    fixed_passes: int  # of all ranks, where the loss depends on the split; otherwise 0


@dataclass(frozen=True, slots=True)
class StepReport:
    loss: float
    groups: tuple[ScoredGroup, ...]  # sampled in this step; none when it reused a rollout
    metrics: Metrics
    progress: Progress = field(default_factory=Progress)

"""The gated delta rule in plain torch, on any device. Arguments and shapes are those of `gated_delta_rule`."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

UNIT_EPS = 1e-6  # under the root, where queries and keys are scaled to unit length
DELTA_CHUNK = 64  # tokens between two states, here and in transformers' own layers
_MOST_SEQUENCES = 64  # in one step, which bounds its working memory


def torch_delta_rule(inputs: Sequence[Tensor], lengths: Sequence[int], states: Tensor) -> tuple[Tensor, Tensor]:
    """Computes in the type of `states`."""
    steps = _schedule(tuple(lengths), states.device)
    return _Chunked.apply(steps, torch.is_grad_enabled(), states, *inputs)


class _Step(NamedTuple):
    """One chunk of each of n sequences, padded to the longest."""

    sequences: Tensor  # [n]
    sources: Tensor  # [n, tokens]; padding repeats the sequence's last token
    targets: Tensor  # [n, tokens]; padding goes to a spare row, T
    padding: Tensor  # [n, tokens, 1]

    def read(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        query, key, value, log_decay, beta = (one[self.sources] for one in inputs)
        # Padding has a decay of 1 and a beta of 0, and so leaves the state alone.
        return [query, key, value, log_decay.masked_fill_(self.padding, 0), beta.masked_fill_(self.padding, 0)]


@lru_cache(maxsize=4)  # Every layer asks for the same.
def _schedule(lengths: tuple[int, ...], device: torch.device) -> list[_Step]:
    ends = list(accumulate(lengths))
    bounds = torch.tensor([range(len(ends)), ends, lengths], device="cpu")
    steps = []
    for batch in _similar_lengths(lengths):
        columns = bounds[:, batch]
        if device.type == "cuda":  # From pinned memory, the host does not wait for the copy.
            columns = columns.pin_memory()
        sequences, end, length = columns.to(device, non_blocking=True)[..., None]
        longest = lengths[batch[0]]
        tokens = end - length + torch.arange(longest, device=device)
        padding = tokens >= end
        tables = tokens.minimum(end - 1), tokens.masked_fill(padding, ends[-1]), padding[..., None]
        for start in range(0, longest, DELTA_CHUNK):
            alive = sum(lengths[sequence] > start for sequence in batch)
            chunk = (table[:alive, start : start + DELTA_CHUNK] for table in tables)
            steps.append(_Step(sequences[:alive, 0], *chunk))
    return steps


def _similar_lengths(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Batches of sequences, each with its longest first. Padding at most doubles a sequence."""
    order = sorted(range(len(lengths)), key=lambda sequence: -lengths[sequence])
    for _, similar in groupby(order, key=lambda sequence: min(lengths[sequence], DELTA_CHUNK // 2).bit_length()):
        members = list(similar)
        for first in range(0, len(members), _MOST_SEQUENCES):
            yield members[first : first + _MOST_SEQUENCES]


class _Chunked(torch.autograd.Function):
    """Saves its inputs and the state before each chunk, where autograd would save about five times as much."""

    @staticmethod
    def forward(ctx: Any, steps: list[_Step], saves: bool, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        states = states.clone()
        output = _with_spare_row(inputs[2])
        befores = []
        for step in steps:
            before = states[step.sequences]
            output[step.targets], states[step.sequences] = _advance(before, *step.read(inputs))
            if saves:
                befores.append(before)
        ctx.steps = steps
        ctx.save_for_backward(*inputs, *befores)
        return output[:-1], states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor, states_grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, befores = saved[:5], saved[5:]
        states_grad = states_grad.clone()
        grads = [_with_spare_row(one) for one in inputs]
        for step, before in zip(reversed(ctx.steps), reversed(befores), strict=True):
            leaves = [one.detach().requires_grad_() for one in (before, *step.read(inputs))]
            upstream = output_grad[step.sources].masked_fill_(step.padding[..., None], 0), states_grad[step.sequences]
            with torch.enable_grad(), torch.autocast(before.device.type, enabled=False):
                states_grad[step.sequences], *parts = torch.autograd.grad(_advance(*leaves), leaves, upstream)
            for grad, part in zip(grads, parts, strict=True):
                grad[step.targets] = part
        return None, None, states_grad, *(grad[:-1] for grad in grads)


def _with_spare_row(like: Tensor) -> Tensor:
    return like.new_empty(len(like) + 1, *like.shape[1:])


def _advance(states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs and the output are [n, tokens, heads, ...]."""
    query, key, value, log_decay, beta = (one.transpose(1, 2).to(states.dtype) for one in inputs)
    with torch.autocast(states.device.type, enabled=False):
        group = value.shape[1] // key.shape[1]
        query, key = (_unit(heads).repeat_interleave(group, 1) for heads in (query, key))
        output, states = _through_chunk(states, query * key.shape[3] ** -0.5, key, value, log_decay, beta)
    return output.transpose(1, 2).to(inputs[2].dtype), states


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()


def _through_chunk(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """All are [N, V, tokens, ...]. A token's correction depends on the earlier ones: a triangular system."""
    since_start = log_decay.cumsum(-1)[..., None]
    between = (since_start - since_start.mT).tril().exp().tril()  # the decay from each token to each later one
    wanted = beta[..., None] * (value - since_start.exp() * (key @ states))
    overlaps = beta[..., None] * between * (key @ key.mT)
    corrections = torch.linalg.solve_triangular(overlaps.tril(-1), wanted, upper=False, unitriangular=True)
    output = since_start.exp() * (query @ states) + (between * (query @ key.mT)) @ corrections
    whole = since_start[..., -1:, :]
    return output, whole.exp() * states + (key * (whole - since_start).exp()).mT @ corrections

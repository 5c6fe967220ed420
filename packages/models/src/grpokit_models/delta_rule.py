"""The gated delta rule over sequences that lie end to end.

For each value head, a token with unit key k and value v turns the state S [Dk, Dv] into
`S' = decay * S + beta * k (v - decay * k S)`, and its unit query q reads `q S' / sqrt(Dk)`.
Shapes: T tokens, N sequences, K key heads of width Dk, and V value heads of width Dv.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

UNIT_EPS = 1e-6  # under the root, where queries and keys are scaled to unit length
_CHUNK = 64


def gated_delta_rule(
    query: Tensor,  # [T, K, Dk]
    key: Tensor,  # [T, K, Dk]
    value: Tensor,  # [T, V, Dv]
    log_decay: Tensor,  # [T, V]
    beta: Tensor,  # [T, V]
    lengths: Sequence[int],
    states: Tensor | None = None,  # [N, V, Dk, Dv] before each sequence; zeros by default
) -> tuple[Tensor, Tensor]:
    """The outputs [T, V, Dv] in the values' type, and the states after each sequence, in at least float32."""
    dtype = torch.promote_types(value.dtype, torch.float32)
    with torch.autocast(value.device.type, enabled=False):
        group = value.shape[1] // key.shape[1]
        query, key = (_unit(heads.to(dtype)).repeat_interleave(group, 1) for heads in (query, key))
        inputs = query * key.shape[2] ** -0.5, key, value.to(dtype), log_decay.to(dtype), beta.to(dtype)
        # Padding has a decay of 1 and a beta of 0, and so leaves the state alone.
        padded = [pad_sequence([*one.split(list(lengths))], batch_first=True).transpose(1, 2) for one in inputs]
        if states is None:
            states = key.new_zeros(len(lengths), *key.shape[1:], value.shape[2])
        outputs = []
        for chunk in zip(*(one.split(_CHUNK, dim=2) for one in padded), strict=True):
            output, states = _through_chunk(states.to(dtype), *chunk)
            outputs.append(output)
    rows = torch.cat(outputs, dim=2).transpose(1, 2).to(value.dtype)
    return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)]), states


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

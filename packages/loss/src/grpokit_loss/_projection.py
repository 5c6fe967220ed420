"""The head's three matmuls, a chunk of tokens at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from grpokit_loss._errors import check_count
from grpokit_loss._head import Head
from grpokit_loss._softmax import Backend, Statistics, Transform, pick_backend, wide
from grpokit_models import compute_dtype


@dataclass(frozen=True)
class Plan:
    """How one call runs."""

    backend: Backend
    transform: Transform
    dtype: torch.dtype  # of the matmuls' operands and the logits
    chunk_size: int

    @classmethod
    def of(cls, hidden: Tensor, head: Head, temperature: float, backend: str, chunk_size: int | None) -> "Plan":
        vocab_size, hidden_size = head.weight.shape
        if hidden.ndim != 2 or hidden.shape[1] != hidden_size:
            raise ValueError(f"hidden has shape {list(hidden.shape)}. This head needs [tokens, {hidden_size}].")
        if hidden.device != head.weight.device:
            raise ValueError(f"hidden is on {hidden.device} and the head on {head.weight.device}. Move hidden there.")
        dtype = min(head.weight.dtype, hidden.dtype, key=lambda dtype: dtype.itemsize)
        dtype = compute_dtype(dtype, hidden.device)
        chosen = pick_backend(backend, hidden.device, dtype)
        if chunk_size is None:
            chunk_size = default_chunk_size(chosen, vocab_size)
            # Every chunk reads and writes the [V, H] accumulator, beside which a wide head's buffer is small.
            if hidden_size > 2048 and head.weight.requires_grad and torch.is_grad_enabled():
                chunk_size *= 2
        check_count("chunk_size", chunk_size)
        return cls(chosen, Transform(temperature, head.logit_scale, head.softcap), dtype, chunk_size)


def default_chunk_size(backend: Backend, vocab_size: int) -> int:
    # A power of two fills whole matmul tiles.
    tokens = max(1, backend.chunk_elements() // vocab_size)
    return 1 << (tokens.bit_length() - 1)


def even_chunks(count: int, size: int) -> list[slice]:
    """At least one chunk, so that an empty batch takes the same path as any other."""
    return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]


def whole_row_chunks(lengths: Sequence[int], size: int) -> list[slice]:
    """Chunks of whole rows, none of which is longer than `size`."""
    chunks = [slice(0, 0)]
    for end in accumulate(lengths):
        last = chunks[-1]
        if end - last.start <= size:
            chunks[-1] = slice(last.start, end)
        else:
            chunks.append(slice(last.stop, end))
    return chunks


class Projection:
    """Computes each chunk's logits into one buffer. Use it with autocast and gradients off."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, chunks: Sequence[slice]) -> None:
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self._buffer = self.weight.new_empty(max(chunk.stop - chunk.start for chunk in chunks), len(weight))

    def logits(self, hidden: Tensor) -> Tensor:
        out = self._buffer[: len(hidden)]
        if self.bias is None:
            return torch.mm(hidden, self.weight.T, out=out)
        return torch.addmm(self.bias, hidden, self.weight.T, out=out)

    def linearized(self, hidden: Tensor, ids: Tensor, plan: Plan) -> tuple[Tensor, Statistics, Tensor]:
        """The buffer as `Backend.linearize_` leaves the logits, and what that returns."""
        if self.bias is None and (fused := plan.backend.fused_matmul(hidden, self.weight, plan.transform)):
            out = self._buffer[: len(hidden)]
            return out, *fused(hidden, self.weight, out, ids, plan.transform)
        out = self.logits(hidden)
        return out, *plan.backend.linearize_(out, ids, plan.transform)


def wide_matmul(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """`left @ right` in at least fp32, added to `total` inside the matmul if there is one."""
    dtype = wide(left.dtype)
    if left.dtype != dtype and left.numel() and _widens_in_the_matmul(left.device, left.dtype):
        if total is None:
            return torch.mm(left, right, out_dtype=dtype)
        return torch.addmm(total, left, right, out_dtype=dtype, out=total)
    left, right = left.to(dtype), right.to(dtype)
    return torch.mm(left, right) if total is None else total.addmm_(left, right)


@cache
def _widens_in_the_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch takes `out_dtype`. Before Ampere it does for float16, and refuses bfloat16."""
    return device.type == "cuda" and (dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0))

"""The vocabulary-sized work that a backend does on a chunk of logits, and the choice of backend."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from grpokit_loss._errors import check_choice, check_number
from grpokit_models import UnsupportedError, reason_against_triton

# fp16 flushes values below 6e-8, which is a common probability. This lifts 1 close to the top of its range.
FP16_LIFT = 2.0**14


@dataclass(frozen=True)
class Transform:
    """From the head's raw output to the input of the softmax: scale, then cap, then temperature."""

    temperature: float
    scale: float = 1.0
    softcap: float | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature)

    @property
    def slope(self) -> float:
        """The derivative at 0, and everywhere without a cap."""
        return self.scale / self.temperature


class Statistics(NamedTuple):
    """Of each token's distribution, each [C]."""

    logprobs: Tensor
    entropy: Tensor
    logsumexp: Tensor


# (states, weight, out, ids, transform)
FusedMatmul = Callable[[Tensor, Tensor, Tensor, Tensor, Transform], tuple[Statistics, Tensor]]


class Backend(Protocol):
    """Logits are [C, V] with unit stride along V. Vectors are [C] and contiguous."""

    def chunk_elements(self) -> int:
        """How many logits to hold at once."""

    def reduce(self, logits: Tensor, ids: Tensor, transform: Transform) -> Statistics: ...

    def linearize_(self, logits: Tensor, ids: Tensor, transform: Transform) -> tuple[Statistics, Tensor]:
        """Reduce, and overwrite `logits` so that `factor[:, None] * logits` is each log-prob's gradient.

        Returns the statistics and `factor`. Leaving the factor out keeps the buffer in range whatever the weights.
        """

    def fused_matmul(self, states: Tensor, weight: Tensor, transform: Transform) -> FusedMatmul | None:
        """A function that does `linearize_` inside the logits' own matmul, if there is one for these operands."""

    def gradient(
        self,
        logits: Tensor,
        ids: Tensor,
        transform: Transform,
        statistics: Statistics,
        upstream: tuple[Tensor, Tensor | None],
        out: Tensor,
    ) -> None:
        """Write the logits' gradient to `out`, which may be `logits`, from those of the log-probs and entropy."""

    def weigh(self, states: Tensor, scalars: Tensor) -> Tensor:
        """[C, H] times [C, 1], in the dtype of `states` and the layout that suits the weight gradient's matmul."""

    def rescale(self, values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
        """Contiguous `values` times a scalar, as `dtype`. May overwrite `values`."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums and of per-token results."""
    return torch.promote_types(dtype, torch.float32)


def pick_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    check_choice("backend", name, ("auto", "triton", "torch"))
    if name == "auto":
        name = "triton" if device.type == "cuda" and triton_obstacle(device, dtype) is None else "torch"
    elif name == "triton" and (obstacle := triton_obstacle(device, dtype)):
        raise UnsupportedError(f"backend='triton' cannot run: {obstacle}. Use backend='torch'.")
    return cast(Backend, import_module(f"grpokit_loss._softmax_{name}"))


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why Triton kernels cannot run on such tensors, or None if they can."""
    if dtype == torch.float64:
        return "the kernels do not compute in float64"
    if device.type == "cuda":
        return reason_against_triton(device)
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != "cpu" or not import_module("triton").knobs.runtime.interpret:
        return f"it needs a CUDA GPU, and the device is {device}"
    return "Triton's interpreter does not compute bfloat16 correctly" if dtype == torch.bfloat16 else None

"""The LoRA adapters of linear layers with one input, joined so that they read it and their gradient once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpokit_models import Linear


class Joined(NamedTuple):
    """They add `low @ up.T` to the layers' outputs, side by side. R is the sum of their ranks."""

    down: Tensor  # [R, inputs]
    up: Tensor  # [outputs, R], with each adapter's scaled weight in a block of its own
    low: Tensor  # [T, R], the input times `down.T`


def join(x: Tensor, linears: Sequence[Linear]) -> Joined | None:
    if not any(linear.lora for linear in linears):
        return None
    down, up = joined_weights(linears, x.dtype)
    return Joined(down, up, x @ down.T)


def joined_weights(linears: Sequence[Linear], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    down = stacked([linear.lora.down for linear in linears if linear.lora], dtype)
    make = down.new_empty if len(linears) == 1 else down.new_zeros
    up = make((sum(linear.weight.shape[0] for linear in linears), down.shape[0]))
    for linear, (rows, ranks) in zip(linears, blocks(linears), strict=True):
        if linear.lora:
            torch.mul(linear.lora.up, linear.lora.scale, out=up[rows, ranks])
    return down, up


def adapter_gradients(
    linears: Sequence[Linear], grad_down: Tensor, grad_up: Tensor
) -> list[tuple[Tensor | None, Tensor | None]]:
    """Those of each layer's two adapter weights, from the joint ones."""
    return [
        (grad_down[ranks], grad_up[rows, ranks] * linear.lora.scale) if linear.lora else (None, None)
        for linear, (rows, ranks) in zip(linears, blocks(linears), strict=True)
    ]


def tensors_of_joined(joined: Joined | None) -> Sequence[Tensor | None]:
    return joined or (None, None, None)


def joined_of(tensors: Sequence[Any]) -> Joined | None:
    return None if tensors[0] is None else Joined(*tensors)


def blocks(linears: Sequence[Linear]) -> list[tuple[slice, slice]]:
    """Where each layer's outputs and ranks lie among the joint ones."""
    found = []
    row = rank = 0
    for linear in linears:
        rows, ranks = slice(row, row + linear.weight.shape[0]), slice(rank, rank + linear.rank)
        found.append((rows, ranks))
        row, rank = rows.stop, ranks.stop
    return found


def stacked(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    joint = tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors))
    return joint if joint.dtype == dtype else joint.to(dtype)

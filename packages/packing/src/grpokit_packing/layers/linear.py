"""Linear layers with optional LoRA adapters, forward and backward, computed in their input's dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpokit_models import Linear, Lora


def tensors_of(linears: Sequence[Linear]) -> list[Tensor | None]:
    """Four for each layer, as autograd needs its inputs: weight, bias, and the adapter's two."""
    tensors: list[Tensor | None] = []
    for weight, bias, lora in linears:
        tensors += [weight, bias, lora.down, lora.up] if lora else [weight, bias, None, None]
    return tensors


def scales_of(linears: Sequence[Linear]) -> list[float | None]:
    return [linear.lora.scale if linear.lora else None for linear in linears]


def linears_of(tensors: Sequence[Any], scales: Sequence[float | None]) -> list[Linear]:
    """The inverse of `tensors_of` and `scales_of`."""
    linears = []
    for index, scale in enumerate(scales):
        weight, bias, down, up = tensors[4 * index : 4 * index + 4]
        linears.append(Linear(weight, bias, None if scale is None else Lora(down, up, scale)))
    return linears


def project(x: Tensor, linears: Sequence[Linear]) -> Tensor:
    """The layers' outputs side by side, from one matmul. All of them have a bias, or none."""
    biases = [linear.bias for linear in linears if linear.bias is not None]
    weight = _stacked([linear.weight for linear in linears], x.dtype)
    out = torch.nn.functional.linear(x, weight, _stacked(biases, x.dtype) if biases else None)
    for linear, columns in zip(linears, _columns(linears), strict=True):
        if lora := linear.lora:
            out[:, columns].addmm_(x @ lora.down.to(x.dtype).T, lora.up.to(x.dtype).T, alpha=lora.scale)
    return out


def project_backward(
    grad: Tensor, x: Tensor, linears: Sequence[Linear], grad_x: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradient of `x`, added to `grad_x` inside the matmul, and those of `tensors_of(linears)`."""
    weight = _stacked([linear.weight for linear in linears], x.dtype)
    grad_x = grad @ weight if grad_x is None else grad_x.addmm_(grad, weight)
    trained = [linear.weight.requires_grad for linear in linears]
    grad_weight = grad.T @ x if any(trained) else None
    grad_bias = None
    if any(linear.bias is not None and linear.bias.requires_grad for linear in linears):
        grad_bias = (grad.new_ones(len(grad), 8).T @ grad)[0]  # `sum` is slow down the columns.
    gradients: list[Tensor | None] = []
    for linear, columns in zip(linears, _columns(linears), strict=True):
        gradients += [_part(stacked, columns, copy=not all(trained)) for stacked in (grad_weight, grad_bias)]
        if linear.lora is None:
            gradients += [None, None]
        else:
            gradients += _lora_backward(grad[:, columns], x, linear.lora, grad_x)
    return grad_x, gradients


def _lora_backward(grad: Tensor, x: Tensor, lora: Lora, grad_x: Tensor) -> list[Tensor]:
    """Add the adapter's share to `grad_x`, and return the gradients of its two weights."""
    down = lora.down.to(x.dtype)
    grad_low_rank = (grad @ lora.up.to(x.dtype)).mul_(lora.scale)
    grad_x.addmm_(grad_low_rank, down)
    return [grad_low_rank.T @ x, grad.T @ (x @ down.T).mul_(lora.scale)]


def _part(stacked: Tensor | None, rows: slice, *, copy: bool) -> Tensor | None:
    """A view would keep the rows of frozen layers alive too."""
    if stacked is None:
        return None
    return stacked[rows].clone() if copy else stacked[rows]


def _stacked(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Made again for the backward pass, so that no copy of a weight waits for it."""
    stacked = tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors))
    return stacked if stacked.dtype == dtype else stacked.to(dtype)


def _columns(linears: Sequence[Linear]) -> list[slice]:
    """Where each layer's outputs lie in the joint result."""
    columns = []
    start = 0
    for linear in linears:
        columns.append(slice(start, start + linear.weight.shape[0]))
        start = columns[-1].stop
    return columns

"""Linear layers with optional LoRA adapters, forward and backward, computed in their input's dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None  # [rank, inputs]
    up: Tensor | None = None  # [outputs, rank]
    scale: float = 0.0


def tensors_of(linears: Sequence[Linear]) -> list[Tensor | None]:
    return [tensor for linear in linears for tensor in linear[:4]]


def linears_of(tensors: Sequence[Any], scales: Sequence[float]) -> list[Linear]:
    return [Linear._make((*tensors[4 * i : 4 * i + 4], scale)) for i, scale in enumerate(scales)]


def project(x: Tensor, linears: Sequence[Linear]) -> Tensor:
    """The layers' outputs side by side, from one product. All of them have a bias, or none."""
    biases = [linear.bias for linear in linears if linear.bias is not None]
    weight = _stacked([linear.weight for linear in linears], x.dtype)
    out = torch.nn.functional.linear(x, weight, _stacked(biases, x.dtype) if biases else None)
    for (_, _, down, up, scale), own in zip(linears, _spans(linears), strict=True):
        if down is not None and up is not None:
            out[:, own].addmm_(x @ down.to(x.dtype).T, up.to(x.dtype).T, alpha=scale)
    return out


def project_backward(
    grad: Tensor, x: Tensor, linears: Sequence[Linear], total: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradient of `x`, added to `total` inside the product, and those of `tensors_of(linears)`."""
    weight = _stacked([linear.weight for linear in linears], x.dtype)
    total = grad @ weight if total is None else total.addmm_(grad, weight)
    by_weight = grad.T @ x if any(linear.weight.requires_grad for linear in linears) else None
    biased = any(linear.bias is not None and linear.bias.requires_grad for linear in linears)
    by_bias = (grad.new_ones(len(grad), 8).T @ grad)[0] if biased else None  # `sum` is slow down the columns.
    gradients: list[Tensor | None] = []
    shares = all(linear.weight.requires_grad for linear in linears)  # A view would keep the frozen ones' rows too.
    for (_, _, down, up, scale), own in zip(linears, _spans(linears), strict=True):
        for stacked in (by_weight, by_bias):
            gradients.append(None if stacked is None else stacked[own] if shares else stacked[own].clone())
        if down is None or up is None:
            gradients += [None, None]
            continue
        down, part = down.to(x.dtype), grad[:, own]
        by_low = (part @ up.to(x.dtype)).mul_(scale)
        total.addmm_(by_low, down)
        gradients += [by_low.T @ x, part.T @ (x @ down.T).mul_(scale)]
    return total, gradients


def _stacked(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Made again for the backward pass, so that no copy of a weight waits for it."""
    stacked = tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors))
    return stacked if stacked.dtype == dtype else stacked.to(dtype)


def _spans(linears: Sequence[Linear]) -> list[slice]:
    spans = [slice(0, 0)]
    for linear in linears:
        spans.append(slice(spans[-1].stop, spans[-1].stop + linear.weight.shape[0]))
    return spans[1:]

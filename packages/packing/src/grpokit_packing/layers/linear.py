"""Linear layers with optional LoRA adapters, forward and backward, computed in their input's dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpokit_models import FourBit, Linear, Lora
from grpokit_packing.layers.adapters import Joined, adapter_gradients, blocks, stacked


class Constants(NamedTuple):
    """What a layer has besides the tensors that autograd can save."""

    lora_scale: float | None
    four_bit: FourBit | None


def tensors_of(linears: Sequence[Linear]) -> list[Tensor | None]:
    """Four for each layer, as autograd needs its inputs: weight, bias, and the adapter's two."""
    tensors: list[Tensor | None] = []
    for weight, bias, lora in linears:
        tensors += None if isinstance(weight, FourBit) else weight, bias
        tensors += (lora.down, lora.up) if lora else (None, None)
    return tensors


def constants_of(linears: Sequence[Linear]) -> list[Constants]:
    return [
        Constants(lora.scale if lora else None, weight if isinstance(weight, FourBit) else None)
        for weight, _, lora in linears
    ]


def linears_of(tensors: Sequence[Any], constants: Sequence[Constants]) -> list[Linear]:
    """The inverse of `tensors_of` and `constants_of`."""
    linears = []
    for index, (scale, four_bit) in enumerate(constants):
        weight, bias, down, up = tensors[4 * index : 4 * index + 4]
        lora = None if scale is None else Lora(down, up, scale)
        linears.append(Linear(weight if four_bit is None else four_bit, bias, lora))
    return linears


def project(x: Tensor, linears: Sequence[Linear], adapters: Joined | None) -> Tensor:
    """The layers' outputs side by side, from one matmul. All of them have a bias, or none."""
    biases = [linear.bias for linear in linears if linear.bias is not None]
    bias = stacked(biases, x.dtype) if biases else None
    weight = _weight(linears, x.dtype)
    if adapters is None:
        return torch.nn.functional.linear(x, weight, bias)
    # The adapters go first: the large matmul has time to spare for reading their result, and a small one has not.
    return torch.nn.functional.linear(adapters.low, adapters.up, bias).addmm_(x, weight.T)


def project_backward(
    grad: Tensor,
    x: Tensor,
    linears: Sequence[Linear],
    adapters: Joined | None,
    total: Tensor | None = None,
    grad_x: Tensor | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradient of `x`, added to `grad_x` inside the matmul, and those of `tensors_of(linears)`.

    With `total`, the weights' gradient is added to that and not returned.
    """
    of_adapters: list[tuple[Tensor | None, Tensor | None]] = [(None, None)] * len(linears)
    if adapters is not None:
        grad_low = grad @ adapters.up
        grad_x = _add_product(grad_x, grad_low, adapters.down)
        of_adapters = adapter_gradients(linears, grad_low.T @ x, grad.T @ adapters.low)
    grad_x = _add_product(grad_x, grad, _weight(linears, grad.dtype))
    gradients: list[Tensor | None] = []
    for own, adapter in zip(weight_gradients(grad, x, linears, total), of_adapters, strict=True):
        gradients += *own, *adapter
    return grad_x, gradients


def weight_gradients(
    grad: Tensor, x: Tensor, linears: Sequence[Linear], total: Tensor | None
) -> list[tuple[Tensor | None, Tensor | None]]:
    """Of each layer's weight and bias."""
    trained = [linear.weight.requires_grad for linear in linears]
    grad_weight = grad_bias = None
    if total is not None:
        total.addmm_(grad.T, x)
    elif any(trained):
        grad_weight = grad.T @ x
    if any(linear.bias is not None and linear.bias.requires_grad for linear in linears):
        grad_bias = (grad.new_ones(grad.shape[0], 8).T @ grad)[0]  # `sum` is slow down the columns.
    copy = not all(trained)
    return [(_part(grad_weight, rows, copy=copy), _part(grad_bias, rows, copy=copy)) for rows, _ in blocks(linears)]


def total_of(weight: Tensor | FourBit, dtype: torch.dtype) -> Tensor | None:
    """The weight's gradient so far, if a matmul in `dtype` can add to it and no hook waits for the new part."""
    if isinstance(weight, FourBit) or not (weight.requires_grad and weight.is_leaf):
        return None
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    total = weight.grad
    return total if type(total) is Tensor and total.dtype == dtype and not total.is_sparse else None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left @ right if total is None else total.addmm_(left, right)


def _part(joint: Tensor | None, rows: slice, *, copy: bool) -> Tensor | None:
    """A view would keep the rows of frozen layers alive too."""
    if joint is None:
        return None
    return joint[rows].clone() if copy else joint[rows]


def _weight(linears: Sequence[Linear], dtype: torch.dtype) -> Tensor:
    """Made again for the backward pass, so that no copy of a weight waits for it."""
    weights = [linear.weight for linear in linears]
    return stacked([weight.to(dtype) if isinstance(weight, FourBit) else weight for weight in weights], dtype)

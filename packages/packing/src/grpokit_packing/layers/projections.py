"""Linear layers that read one input [T, W], as one operation. Their matmuls add up its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_models import Linear
from grpokit_packing.layers.adapters import join, joined_of, tensors_of_joined
from grpokit_packing.layers.linear import constants_of, linears_of, project, project_backward, tensors_of, total_of


def projections(x: Tensor, *groups: Sequence[Linear], accumulate: bool) -> tuple[Tensor, ...]:
    """One matmul for each group, with its layers' outputs side by side. Only a layer by itself accumulates."""
    tensors = [tensor for group in groups for tensor in tensors_of(group)]
    return _Projections.apply(groups, accumulate, x, *tensors)


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, groups: Sequence[Sequence[Linear]], accumulate: bool, x: Tensor, *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        outputs, saved = [], []
        for group in groups:
            adapters = join(x, group)
            outputs.append(project(x, group, adapters))
            saved += [*tensors_of_joined(adapters), *tensors_of(group)]
        ctx.save_for_backward(x, *saved)
        ctx.constants = [constants_of(group) for group in groups]
        # Under a checkpoint, a saved weight comes back as an alias that has no `grad`.
        ctx.accumulating = [group[0].weight if accumulate and len(group) == 1 else None for group in groups]
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        grad_x, gradients = None, []
        for grad, constants, weight in zip(grads, ctx.constants, ctx.accumulating, strict=True):
            adapters, linears = joined_of(saved[:3]), linears_of(saved[3:], constants)
            saved = saved[3 + 4 * len(linears) :]
            total = None if weight is None else total_of(weight, x.dtype)
            grad_x, of_group = project_backward(grad, x, linears, adapters, total, grad_x)
            gradients += of_group
        return None, None, grad_x, *gradients

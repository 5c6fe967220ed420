"""Differentiable attention over a pack. But for `one_pass`, every device runs this logic on its own kernel.

Shapes: queries and outputs are [T, H, D], keys and values [T, G, D], and log-sum-exps [H, T].
Sinks [H] are one more score in each head's softmax, which has no value.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from grpokit_packing import one_pass
from grpokit_packing.flash import FlashKernel, can_flash
from grpokit_packing.layout import Layout, SharedPlan, WindowPlan
from grpokit_packing.tiled import CpuKernel, TiledKernel

Kernel = FlashKernel | TiledKernel


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    *,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Let each prompt attend to itself, and each completion to its prompt and itself."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out = _causal(q, k, v, layout, scale, window, softcap, sinks)
    return layout.image_blocks.mend(out, q, k, v, scale, window) if layout.image_blocks else out


def _causal(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if softcap is None and not layout.is_cut_by(window) and one_pass.serves(q, scale):
        return one_pass.OnePassAttention.apply(q, k, v, sinks, layout, scale)
    kernel: Kernel
    if softcap is None and can_flash(q):
        kernel = FlashKernel(scale)
    elif softcap is None and q.is_cpu:
        kernel = CpuKernel(scale)
    else:
        kernel = TiledKernel(scale, softcap)
    plan = layout.plan(q.device, window)
    function = _SharedAttention if isinstance(plan, SharedPlan) else _WindowAttention
    return function.apply(q, k, v, sinks, plan, kernel)


def _add_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> None:
    """In place. A kernel's backward pass against the new output and log-sum-exp then needs no change."""
    if sinks is not None:
        out.mul_((lse.T - sinks).sigmoid()[..., None])
        lse.copy_(torch.logaddexp(lse, sinks[:, None].to(lse.dtype)))


def _sinks_gradient(ctx: Any, grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor | None) -> Tensor | None:
    if sinks is None or not ctx.needs_input_grad[3]:
        return None
    products = (grad.to(lse.dtype) * out).sum(-1).T
    return -((sinks[:, None] - lse).exp() * products).sum(1)


class _SharedAttention(torch.autograd.Function):
    """Two calls, merged by their log-sum-exps.

    No key is copied, and the kernel itself sums a prompt's gradient over its group, in fp32 and in a fixed order.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: SharedPlan, kernel: Kernel
    ) -> Tensor:
        out, lse = kernel.forward(q, k, v, plan.own)
        if plan.shared is not None:
            rows, keys = plan.completion_queries, plan.prompt_keys
            prompt_out, prompt_lse = kernel.forward(q[rows], k[keys], v[keys], plan.shared)
            own_lse = lse[:, rows]
            gap = (own_lse - prompt_lse).T[..., None]
            out[rows].mul_(gap.sigmoid()).addcmul_(prompt_out, gap.neg().sigmoid_())
            own_lse.copy_(torch.logaddexp(own_lse, prompt_lse))
        _add_sinks(out, lse, sinks)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.plan, ctx.kernel = plan, kernel
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        plan, grad = ctx.plan, grad.contiguous()
        # Given the merged output and log-sum-exp, each call yields its own keys' part of the whole softmax's gradient.
        dq, dk, dv = ctx.kernel.backward(grad, q, k, v, out, lse, plan.own)
        if plan.shared is not None:
            rows, keys = plan.completion_queries, plan.prompt_keys
            parts = ctx.kernel.backward(grad[rows], q[rows], k[keys], v[keys], out[rows], lse[:, rows], plan.shared)
            for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
                total.add_(part)
        return dq, dk, dv, _sinks_gradient(ctx, grad, out, lse, sinks), None, None


class _WindowAttention(torch.autograd.Function):
    """One call on gathered keys. The backward pass gathers them again, so the copies are never kept."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: WindowPlan, kernel: Kernel
    ) -> Tensor:
        sources = plan.key_sources
        out, lse = kernel.forward(q, k.index_select(0, sources), v.index_select(0, sources), plan.segments)
        _add_sinks(out, lse, sinks)
        ctx.save_for_backward(q, k, v, out, lse, sinks)
        ctx.plan, ctx.kernel = plan, kernel
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, sinks = ctx.saved_tensors
        sources = ctx.plan.key_sources
        dq, *copies = ctx.kernel.backward(
            grad.contiguous(), q, k.index_select(0, sources), v.index_select(0, sources), out, lse, ctx.plan.segments
        )
        dk, dv = (torch.zeros_like(k, dtype=lse.dtype).index_add_(0, sources, part.to(lse.dtype)) for part in copies)
        return dq, dk, dv, _sinks_gradient(ctx, grad, out, lse, sinks), None, None

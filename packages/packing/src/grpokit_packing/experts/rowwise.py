"""The work between the experts' matmuls, in plain torch. `kernels` does the same in Triton.

Shapes: T tokens, each sent to K experts, which makes P pairs, and I the width inside an expert.
"""

import torch
from torch import Tensor

from grpokit_models import Gate, apply_gate
from grpokit_packing.experts.groups import Groups


def gate_forward(joint: Tensor, bias: Tensor | None, shares: Tensor, groups: Groups, gate: Gate) -> Tensor:
    """From gates and values [P, 2I] without their bias, to [P, I] times each pair's share [T, K]."""
    wide = joint.to(torch.promote_types(joint.dtype, torch.float32))
    if bias is not None:
        wide = wide + bias[groups.experts]
    return (apply_gate(wide, gate) * shares.flatten()[groups.pairs, None]).to(joint.dtype)


def gate_backward(
    grad: Tensor, joint: Tensor, bias: Tensor | None, shares: Tensor, groups: Groups, gate: Gate
) -> tuple[Tensor, Tensor]:
    """The gradients of `joint` and of `shares`."""
    joint, shares = joint.detach().requires_grad_(), shares.detach().requires_grad_()
    with torch.enable_grad():
        gated = gate_forward(joint, None if bias is None else bias.detach(), shares, groups, gate)
    grad_joint, grad_shares = torch.autograd.grad(gated, (joint, shares), grad)
    return grad_joint, grad_shares


def collect(parts: Tensor, groups: Groups, dtype: torch.dtype) -> Tensor:
    """For each token, the sum of its pairs' rows."""
    return parts[groups.rows].sum(1, dtype=torch.promote_types(dtype, torch.float32)).to(dtype)

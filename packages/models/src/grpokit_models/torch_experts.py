"""What an experts module computes, in plain torch, one expert at a time. It is the twin of every faster path.

Shapes: T tokens, each sent to K experts, and W the hidden size.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from grpokit_models.expert_weights import ExpertWeights, Gate, Stacked


def mix_experts(x: Tensor, routes: Tensor, shares: Tensor, weights: ExpertWeights) -> Tensor:
    """For each token of `x` [T, W], the sum of its experts' outputs, each times its share. The others are [T, K]."""
    order = routes.flatten().argsort(stable=True)
    experts, counts = routes.flatten()[order].unique_consecutive(return_counts=True)
    inputs = x[order // routes.shape[1]].to(weights.gate_up.weight.dtype).split(counts.tolist())
    outputs = []
    for expert, rows in zip(experts.tolist(), inputs, strict=True):
        gated = apply_gate(_project(rows, weights.gate_up, expert), weights.gate)
        outputs.append(_project(gated, weights.down, expert))
    by_token = torch.cat(outputs)[order.argsort()].unflatten(0, routes.shape)
    return (by_token * shares[..., None]).sum(1).to(x.dtype)


def apply_gate(joint: Tensor, gate: Gate) -> Tensor:
    """From gates and values, [..., 2I], to [..., I]."""
    gates, values = (joint[..., ::2], joint[..., 1::2]) if gate.interleaved else joint.chunk(2, dim=-1)
    if gate.limit is not None:
        gates = gates.clamp(max=gate.limit)
        values = values.clamp(-gate.limit, gate.limit)
    slope = gate.slope + gate.cubic * gates.square() if gate.cubic else gate.slope
    return gates * torch.sigmoid(gates * slope) * (values + gate.shift)


def _project(x: Tensor, stacked: Stacked, expert: int) -> Tensor:
    weight, bias, lora = stacked
    out = linear(x, weight[expert], None if bias is None else bias[expert].to(x.dtype))
    if lora is None:
        return out
    return out + lora.scale * linear(linear(x, lora.down[expert].to(x.dtype)), lora.up[expert].to(x.dtype))

"""Compile each kernel for the card on the command line, with the arguments that its launcher passes."""

import sys

import torch

import triton_harness
from grpokit_models import Gate, Norm
from grpokit_packing import convolution, kernels
from grpokit_packing.experts import kernels as experts
from grpokit_packing.experts.groups import Groups
from grpokit_packing.layers import adapted_gating, gating, heads, norm
from grpokit_packing.layers.adapters import Joined
from grpokit_packing.layout import Layout
from grpokit_packing.one_pass import OnePassAttention

KERNELS = {
    kernels: ("attend", "query_gradient", "key_gradients"),
    gating: ("_gate", "_gate_backward"),
    adapted_gating: ("_gate", "_gate_backward"),
    norm: ("_normalise", "_normalise_backward"),
    heads: ("_finish", "_finish_backward"),
    convolution: ("_convolve", "_weight_gradient", "_input_gradient"),
    experts: ("_gate_experts", "_gate_experts_backward", "_collect"),
}


class Compiler(triton_harness.Compiler):
    def compile(self, *args, **kwargs):
        compiled = super().compile(*args, **kwargs)
        print(self.kernel.__name__)
        assert "st.global.v4.b32" in compiled.asm["ptx"], "memory is not written in 16-byte pieces"


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)


if __name__ == "__main__":
    for module, names in KERNELS.items():
        for name in names:
            setattr(module, name, Compiler(getattr(module, name)))
    Compiler.capability = int(sys.argv[1])
    if Compiler.capability == 90:  # Other cards take FlashAttention for these heads.
        qkv = zeros(3, 12, 128), zeros(3, 2, 128), zeros(3, 2, 128)
        OnePassAttention.apply(*qkv, None, Layout([2], [[1]]), 0.1).sum().backward()
        qkv = zeros(3, 64, 64), zeros(3, 8, 64), zeros(3, 8, 64)
        OnePassAttention.apply(*qkv, zeros(64), Layout([2], [[1]]), 0.1).sum().backward()
    qkv = zeros(3, 8, 512), zeros(3, 1, 512), zeros(3, 1, 512)
    OnePassAttention.apply(*qkv, None, Layout([2], [[1]]), 1.0).sum().backward()
    for activation in ("sigmoid", "silu", "gelu_pytorch_tanh"):
        gating.gate(zeros(3, 8960), zeros(3, 8960), activation).sum().backward()
    for rank, dtype in ((32, torch.bfloat16), (16, torch.float32)):
        wide, low, down = (zeros(*shape).to(dtype) for shape in ((3, 8960), (3, 2 * rank), (rank, 8960)))
        first = Joined(None, zeros(2 * 8960, 2 * rank).to(dtype), low)
        _, last_low = adapted_gating.forward(wide, wide, first, down, "silu")
        adapted_gating.backward(wide, wide, wide, first, down, last_low, "gelu_pytorch_tanh")
    for update in (None, zeros(3, 1536)):
        sum(norm.add_and_normalise(zeros(3, 1536), update, Norm(zeros(1536), 1e-6), torch.bfloat16)).sum().backward()
    for head_norm in (None, Norm(None, 1e-6), Norm(zeros(128), 1e-6, 1.0), Norm(zeros(1536), 1e-6)):
        kinds = [heads.Heads(0, 12, 128, head_norm, rotated=True), heads.Heads(1536, 2, 128)]
        heads.cut_heads(zeros(3, 1792), kinds, 128, zeros(1, 3, 64), zeros(1, 3, 64))[0].sum().backward()
    tiles, ends = Layout([2], [[1]]).tiles(torch.device("cpu"), 64), torch.zeros(3, dtype=torch.int32)
    convolution.convolve(zeros(3, 6144), zeros(6144, 4), None, tiles, ends, silu=True).sum().backward()
    groups, shares = Groups.of(torch.zeros(3, 4, dtype=torch.int64), 32), zeros(12)
    for gate, bias in ((Gate(), None), (Gate(1.702, 0.0, 1.0, 7.0, interleaved=True), zeros(32, 5760))):
        gated = experts.gate_forward(zeros(12, 5760), bias, shares, groups, gate)
        experts.gate_backward(gated, zeros(12, 5760), bias, shares, groups, gate)
    experts.collect(zeros(12, 2880), groups, torch.bfloat16)

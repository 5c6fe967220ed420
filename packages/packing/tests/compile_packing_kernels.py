"""Compile each kernel for sm_90 with the arguments that its launcher passes. No GPU is needed."""

import torch

import triton_harness
from grpokit_packing import kernels
from grpokit_packing.layers import adapted_gating, gating, norm, rotation
from grpokit_packing.layers.adapters import Joined
from grpokit_packing.layout import Layout
from grpokit_packing.one_pass import OnePassAttention

KERNELS = {
    kernels: ("attend", "query_gradient", "key_gradients"),
    gating: ("_gate", "_gate_backward"),
    adapted_gating: ("_gate", "_gate_backward"),
    norm: ("_normalise", "_normalise_backward"),
    rotation: ("_rotate", "_rotate_backward"),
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
    heads = zeros(3, 12, 128), zeros(3, 2, 128), zeros(3, 2, 128)
    OnePassAttention.apply(*heads, None, Layout([2], [[1]]), 0.1).sum().backward()
    heads = zeros(3, 64, 64), zeros(3, 8, 64), zeros(3, 8, 64)
    OnePassAttention.apply(*heads, zeros(64), Layout([2], [[1]]), 0.1).sum().backward()
    gating.backward(gating.forward(zeros(3, 8960), zeros(3, 8960)), zeros(3, 8960), zeros(3, 8960))
    Compiler.shared_bytes = 99 * 1024  # Wide heads and the layers also run on consumer GPUs.
    for Compiler.capability in (86, 90):
        heads = zeros(3, 8, 512), zeros(3, 1, 512), zeros(3, 1, 512)
        OnePassAttention.apply(*heads, None, Layout([2], [[1]]), 1.0).sum().backward()
    for rank, dtype in ((32, torch.bfloat16), (16, torch.float32)):
        wide, low, down = (zeros(*shape).to(dtype) for shape in ((3, 8960), (3, 2 * rank), (rank, 8960)))
        first = Joined(None, zeros(2 * 8960, 2 * rank).to(dtype), low)
        adapted_gating.backward(wide, wide, wide, first, down, adapted_gating.forward(wide, wide, first, down)[1])
    for update in (None, zeros(3, 1536)):
        stream, out, scales = norm.forward(zeros(1, 3, 1536), update, zeros(1536), 1e-6, torch.bfloat16)
    norm.backward(out, stream, stream, zeros(1536), scales)
    for joint, weight in ((None, None), (zeros(3, 2048), zeros(128))):
        shared = zeros(1, 3, 128), zeros(1, 3, 128), (weight, weight), 1e-6
        rotation.backward(rotation.forward(zeros(3, 2048), *shared, [12, 2, 2]), joint, *shared)

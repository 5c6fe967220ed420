"""Compile the experts' kernels for the card on the command line, at real widths. No GPU is needed."""

import sys

import torch
from compile_kernels import GPUS

import triton_harness
from grpokit_generation.kernels import expert_blocks, experts
from grpokit_models import ExpertWeights, Gate, Lora, Stacked


class Compiler(triton_harness.Compiler):
    def compile(self, *args, **kwargs):
        kwargs |= {"PDL": self.capability >= 90, "launch_pdl": self.capability >= 90}
        compiled = super().compile(*args, **kwargs)
        tiles = [kwargs.get(name) for name in ("SIZE", "ROWS", "LINES", "INPUTS")]
        print(f"{self.kernel.__name__} sm_{self.capability} {tiles}: {compiled.metadata.shared} bytes of shared memory")
        if self.kernel.__name__ == "_project" and self.capability >= 80:
            assert "cp.async.cg" in compiled.asm["ptx"], "memory is not read in pipelined 16-byte pieces"
            assert "ld.global.b16" not in compiled.asm["ptx"] or args[5] is not None, "weights are read one by one"
            assert "cp.async.ca" not in compiled.asm["ptx"] or kwargs["RANK"], "memory is read in smaller pieces"


def mix(tokens, width, inner, gate, rank=0, dtype=torch.bfloat16):
    def stacked(outputs, inputs):
        def empty(*shape):
            return torch.empty(8, *shape, dtype=dtype)

        lora = Lora(empty(rank, inputs), empty(outputs, rank), 2.0) if rank else None
        if gate.interleaved:
            return Stacked(empty(inputs, outputs).mT, empty(outputs), lora)
        return Stacked(empty(outputs, inputs), None, lora)

    weights = ExpertWeights(stacked(2 * inner, width), stacked(width, inner), gate)
    x, routes = torch.empty(tokens, width, dtype=dtype), torch.zeros(tokens, 2, dtype=torch.int64)
    experts.mix_experts(x, routes, routes.float(), weights, routes.new_ones(tokens) if tokens <= 640 else None)


if __name__ == "__main__":
    expert_blocks._sort = Compiler(expert_blocks._sort)
    experts._project, experts._sum = Compiler(experts._project), Compiler(experts._sum)
    experts.gpu_of = lambda _: GPUS[Compiler.capability]
    for Compiler.capability in map(int, sys.argv[1:]):
        for tokens in (8, 64, 128, 1000):
            mix(tokens, 2048, 768, Gate())
            mix(tokens, 2880, 2880, Gate(slope=1.702, shift=1.0, limit=7.0, interleaved=True))
        mix(64, 2048, 768, Gate(), rank=16, dtype=torch.float16)
        mix(1000, 2048, 768, Gate(), rank=64)
        mix(64, 2048, 768, Gate(), dtype=torch.float32)

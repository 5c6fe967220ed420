"""Compile each different choice of a matmul's tiles for real models. No GPU is needed."""

import re
import subprocess
import sys
from itertools import product
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from compile_kernels import GPUS, Compiler

from grpokit_generation.kernels import four_bit, projection
from grpokit_models import FourBit, Linear, Lora

MLPS = [(1152, 6912), (1536, 8960), (4096, 12288)]
MOST_SPILLED = 128  # bytes a thread


class EachOnce(Compiler):
    seen = set()  # noqa: RUF012

    def compile(self, *args, **kwargs):
        if (key := (self.capability, args[0].dtype, *kwargs.items())) not in self.seen:
            self.seen.add(key)
            with NamedTemporaryFile() as file:
                file.write(super().compile(*args, **kwargs).asm["cubin"])
                file.flush()
                usage = subprocess.check_output(
                    [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
                )
            spilled = int(re.search(r"STACK:(\d+)", usage)[1])
            assert spilled <= MOST_SPILLED, f"{spilled} bytes of registers spill with {key}"


def linear(outputs, inputs, rank):
    weight, down, up = (torch.empty(shape).bfloat16() for shape in ((outputs, inputs), (rank, inputs), (outputs, rank)))
    return Linear(weight, None, Lora(down, up, 2.0) if rank else None)


def in_four_bits(dense, dtype, nested):
    def ones(count, dtype=torch.float32):
        return torch.ones(count, dtype=dtype)

    shape, blocks = dense.weight.shape, dense.weight.numel() // 64
    state = SimpleNamespace(shape=shape, quant_type="nf4", blocksize=64, code=ones(16), absmax=ones(blocks))
    state.nested, state.offset = nested, ones(1)
    state.state2 = SimpleNamespace(blocksize=256, code=ones(256), absmax=ones(blocks))
    if nested:
        state.absmax = ones(blocks, torch.uint8)
    lora = dense.lora and Lora(dense.lora.down.to(dtype), dense.lora.up.to(dtype), 2.0)
    return Linear(FourBit(ones(32 * blocks, torch.uint8), state, dtype), None, lora)


if __name__ == "__main__":
    projection._project = EachOnce(projection._project)
    projection.gpu_of = lambda _: GPUS[Compiler.capability]
    Compiler.capability = int(sys.argv[1])
    for (width, inner), rank in product(MLPS, (0, 16, 64)):
        up, down = linear(inner, width, rank), linear(width, inner, rank)
        for rows in (32, 64, 256):
            x = torch.empty(rows, width, dtype=torch.bfloat16)
            projection.project(projection.project_gated(x, up, up, "silu"), [down])
    four_bit._unpack_scales = EachOnce(four_bit._unpack_scales)
    cases = *product([torch.bfloat16], (0, 16, 64)), (torch.float16, 32)
    for (dtype, rank), rows in product(cases, (16, 32, 64, 256)):
        layer = in_four_bits(linear(1024, 2560, rank), dtype, nested=rows == 16)
        projection.project(torch.empty(rows, 2560, dtype=dtype), [layer])
